"""Runs an answer with its weights frozen, and records the gradient of each network output.

Some buggy answers still learn, only less well, so their learned values do not reveal the bug, but
their gradients do. Here every frame is unique, and every optimizer step is undone. The input of a
network's last layer therefore identifies the frame that a row belongs to, however the answer
batches and shuffles its steps.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..assertions import Answer, CheckFailed
from .answer_outputs import Array, Learned
from .training_runs import Assignment, train_answer

Indices = NDArray[np.int64]

STEPS, GAMMA = 5000, 0.9
N_ACTIONS, _FRAME_SIZE = 4, 6
_MAX_ROWS = 200_000  # of all recorded calls together
_STEP = np.dtype(
    [
        ("env", np.int64),
        ("frame", np.float32, _FRAME_SIZE),
        ("action", np.int64),
        ("reward", np.float64),
        ("next_frame", np.float32, _FRAME_SIZE),
        ("done", bool),
    ]
)


class _RandomFramesEnv(gym.Env[Any, Any]):
    """Returns random frames, and logs each step to a file that worker processes share.

    With a `mean_length`, every reward is 0 and episodes are truncated at random. With None, every
    step gives a random reward and terminates.
    """

    def __init__(self, folder: Path, mean_length: float | None) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (_FRAME_SIZE,))
        self.action_space = gym.spaces.Discrete(N_ACTIONS)
        self._log, self._mean_length = folder / "steps", mean_length
        with (folder / "envs").open("ab", buffering=0) as file:
            file.write(b".")
            self._number = file.tell()
        self._rng = np.random.default_rng(self._number)  # the answer may reuse one seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._frame = self._rng.standard_normal(_FRAME_SIZE, np.float32)
        return self._frame.copy(), {}

    def step(self, action: int) -> Any:
        frame, self._frame = self._frame, self._rng.standard_normal(_FRAME_SIZE, np.float32)
        terminated = self._mean_length is None
        truncated = self._mean_length is not None and self._rng.random() * self._mean_length < 1
        reward = self._rng.uniform(-1, 1) if terminated else 0.0
        step = self._number, frame, action, reward, self._frame, terminated or truncated
        with self._log.open("ab", buffering=0) as file:
            file.write(np.array(step, _STEP).tobytes())
        return self._frame.copy(), reward, terminated, truncated, {}


@dataclass(frozen=True)
class _Call:
    """One call of a linear layer that is narrow enough to be a network's last."""

    layer: int  # the address of its weights, which an alias of the network shares
    inputs: Array  # [N, 8]: a fingerprint of each row
    outputs: Array  # [N, K], or their gradient
    update: int  # the optimizer steps so far
    played: int  # the environment steps so far


@dataclass
class _Layer:
    """Tracks a layer's gradients, so that those cleared before an optimizer step are ignored."""

    weight: Tensor
    pending: list[_Call] = field(default_factory=list)  # in the `backward()` that is running
    accumulated: list[_Call] = field(default_factory=list)  # since the last step
    has_stale_gradient: bool = False  # whether `weight.grad` was not cleared after the last step

    def is_cleared(self) -> bool:
        return self.weight.grad is None or not self.weight.grad.any()

    def before_accumulating(self, _: Tensor) -> None:
        if self.is_cleared():
            self.accumulated, self.has_stale_gradient = [], False
        self.accumulated += self.pending
        self.pending = []


class _Recorder:
    """Records forward calls and gradients through global module and optimizer hooks."""

    def __init__(self, log: Path) -> None:
        self.forward: list[_Call] = []
        self.backward: list[_Call] = []  # the calls whose gradients an optimizer step used
        self.n_stale_updates = 0  # steps that used an earlier step's gradient again
        self._log, self._n_updates, self._n_rows = log, 0, 0
        self._layers: dict[int, _Layer] = {}
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._hooks = ExitStack()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._hooks as hooks:
            hooks.enter_context(register_module_forward_hook(self._on_forward))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    def _on_forward(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not isinstance(module, nn.Linear) or module.out_features > N_ACTIONS + 1:
            return
        if not inputs or self._n_rows >= _MAX_ROWS:
            return
        weight, features = module.weight, _rows(inputs[0])
        fingerprints = features @ _projection(features.shape[1])
        call = _Call(weight.data_ptr(), fingerprints, _rows(output), *self._now())
        self._n_rows += len(features)
        self.forward.append(call)
        if output.requires_grad and weight.requires_grad:
            if id(weight) not in self._layers:
                layer = self._layers[id(weight)] = _Layer(weight)
                self._hooks.enter_context(weight.register_hook(layer.before_accumulating))
            output.register_hook(partial(self._on_backward, self._layers[id(weight)], call))

    def _on_backward(self, layer: _Layer, call: _Call, gradient: Tensor | None) -> None:
        if gradient is not None:
            layer.pending.append(replace(call, outputs=_rows(gradient), played=self._now()[1]))

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._weights = [(p, p.detach().clone()) for p in parameters]
        for layer in filter(None, (self._layers.get(id(p)) for p in parameters)):
            if layer.accumulated and not layer.is_cleared():
                self.backward += [replace(c, update=self._n_updates) for c in layer.accumulated]
                self.n_stale_updates += layer.has_stale_gradient
                layer.accumulated, layer.has_stale_gradient = [], True

    def _after_step(self, *_: Any) -> None:
        for parameter, old in self._weights:
            parameter.data.copy_(old)
        self._n_updates += 1

    def _now(self) -> tuple[int, int]:
        return self._n_updates, self._log.stat().st_size // _STEP.itemsize


@dataclass(frozen=True)
class Rows:
    """Rows that went through a last layer, `[N]` each."""

    frame: Indices  # an index into the recording's frames, or -1 if it is none of them
    update: Indices  # the optimizer steps before it
    played: Indices  # the environment steps before it
    gradient: Array  # [N, K]: the gradient of the loss with respect to the layer's outputs


@dataclass(frozen=True)
class Head:
    """The last layer of a network that the answer returned."""

    with_gradient: Rows  # the rows that got a gradient: one for each frame in each update
    evaluated: Rows  # all rows that went through the layer
    in_copies: Rows  # all rows that went through its copies, such as a target network


@dataclass(frozen=True)
class Recording:
    """A run of S steps, which showed F frames. A head is None if it could not be identified."""

    steps: NDArray[Any]  # [S], with the fields "env", "action", "reward" and "done"
    next_frame: Indices  # [S]: the frame that each step returned
    step_of: Indices  # [F]: the step that was played from each frame, or S if none was
    outputs: Learned  # the networks' outputs for each frame
    preferences: Head | None  # the layer that gives the logits or the action values
    values: Head | None  # the layer that gives the state values


def record(assignment: Assignment, answer: Answer, mean_length: float | None) -> Recording:
    """Run the answer on random frames. For `mean_length`, see `_RandomFramesEnv`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        log = Path(name, "steps")
        log.touch()
        make = partial(_RandomFramesEnv, log.parent, mean_length)
        training, reading = _Recorder(log), _Recorder(log)
        frozen = training.attached()(answer)
        with train_answer(frozen, make, STEPS, GAMMA, 0, assignment.probe_seconds) as result:
            steps = np.fromfile(log, _STEP)
            shown = np.concatenate([steps["frame"], steps["next_frame"]])
            frames, index = np.unique(shown, axis=0, return_inverse=True)
            with reading.attached():
                outputs = assignment.read(result, list(frames), N_ACTIONS)
    if training.n_stale_updates > 1:
        raise CheckFailed(
            "Gradients accumulate from one update to the next. Call `zero_grad()` on each "
            "optimizer before its `backward()`."
        )

    frame, next_frame = index.reshape(2, -1)
    step_of = np.full(len(frames), len(steps))
    step_of[frame] = np.arange(len(steps))
    heads = (
        _find_head(training, reading.forward, wanted)
        for wanted in (outputs.preferences, outputs.values[:, None])
    )
    return Recording(steps, next_frame, step_of, outputs, *heads)


def _find_head(training: _Recorder, candidates: list[_Call], wanted: Array) -> Head | None:
    """Find the layer with output columns that are a positive multiple of `wanted`, `[F, K]`."""
    for call in candidates:
        for start in range(call.outputs.shape[1] - wanted.shape[1] + 1):
            columns = slice(start, start + wanted.shape[1])
            if len(call.outputs) == len(wanted) and _is_proportional(
                call.outputs[:, columns], wanted
            ):
                return _collect_rows(training, call, columns)
    return None


def _is_proportional(outputs: Array, wanted: Array) -> bool:
    if wanted.shape[1] > 1:  # a softmax ignores a row's mean, and a dueling network replaces it
        outputs, wanted = (x - x.mean(1, keepdims=True) for x in (outputs, wanted))
    upper_bound = np.linalg.norm(outputs) * np.linalg.norm(wanted)  # Cauchy-Schwarz
    return bool((outputs * wanted).sum() > (1 - 1e-8) * upper_bound)


def _collect_rows(training: _Recorder, head: _Call, columns: slice) -> Head | None:
    def rows(calls: list[_Call], *, is_original: bool) -> Rows:
        width = head.outputs.shape[1]
        calls = [
            c
            for c in calls
            if (c.layer == head.layer) == is_original and c.outputs.shape[1] == width
        ]
        sizes = np.array([len(call.inputs) for call in calls], np.int64)
        return Rows(
            _match_frames(
                np.concatenate([head.inputs[:0], *(c.inputs for c in calls)]), head.inputs
            ),
            np.array([call.update for call in calls], np.int64).repeat(sizes),
            np.array([call.played for call in calls], np.int64).repeat(sizes),
            np.concatenate([head.outputs[:0], *(call.outputs for call in calls)])[:, columns],
        )

    backward_rows = rows(training.backward, is_original=True)
    # The last round of updates is left out: it may have a smaller batch, or be recorded in part.
    kept = (backward_rows.frame >= 0) & (backward_rows.played < backward_rows.played.max(initial=0))
    keys = np.stack([backward_rows.frame, backward_rows.update, backward_rows.played])[:, kept]
    keys, index = np.unique(keys, axis=1, return_inverse=True)
    gradient = np.zeros((keys.shape[1], backward_rows.gradient.shape[1]))
    np.add.at(gradient, index.reshape(-1), backward_rows.gradient[kept])
    size = np.abs(gradient).max(1)
    is_significant = size > 1e-5 * size.max(initial=0)
    if not is_significant.any():
        return None
    frame, update, played = keys[:, is_significant]
    return Head(
        Rows(frame, update, played, gradient[is_significant]),
        evaluated=rows(training.forward, is_original=True),
        in_copies=rows(training.forward, is_original=False),
    )


def _match_frames(fingerprints: Array, known: Array) -> Indices:
    """For each row, the index of the one known row that equals it up to rounding, or else -1."""
    order = known[:, 0].argsort()
    position = np.searchsorted(known[order, 0], fingerprints[:, 0])
    tolerance = 1e-4 * known.std(0).mean()
    found, n_found = np.zeros((2, len(fingerprints)), np.int64)
    for offset in range(-4, 4):
        neighbour = order[(position + offset) % len(order)]
        is_equal = np.abs(known[neighbour] - fingerprints).max(1) < tolerance
        found[is_equal] = neighbour[is_equal]
        n_found += is_equal
    return np.where(n_found == 1, found, -1)


def _rows(tensor: Tensor) -> Array:
    return np.array(tensor.detach().double().numpy(force=True)).reshape(-1, tensor.shape[-1])


@cache
def _projection(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((width, 8))
