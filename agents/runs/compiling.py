"""Decides whether a run compiles its agent and its update, and compiles the update if so.

Only the settings decide, and only at step 0. A timing or the state of the cache must not, because
compiled and eager code round differently, and one seed must always give the same weights.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import nn

from batchers import compile_update

from ..networks import DeterministicAgent, updates_due
from ..networks.collectives import n_ranks
from .building import is_recurrent
from .learner import BaseLearner
from .task import Task

Method = TypeVar("Method", bound=Callable[..., Any])

# By default, a shorter run is not compiled: it would save less time than a first export takes.
MIN_AGENT_CALLS = 5_000
MIN_UPDATES = 500
# A compiled convolution needs a new session for each set of weights, which this many steps repay.
MIN_TIMESTEPS_WITH_CONVOLUTIONS = 64
# With more weights than this, matrix products take nearly all the time of an update.
MAX_WEIGHTS = 1_000_000

_current: ContextVar["Compiling | None"] = ContextVar("compiling", default=None)


def compilable(method: Method) -> Method:
    """Mark a learner's method that takes one gradient step, so that a run can compile it.

    The method must be one that `batchers.compile_update` accepts. If it is not, the run calls it as
    it is, and records why.
    """

    @functools.wraps(method)
    def call(learner: BaseLearner, *args: Any, **kwargs: Any) -> Any:
        compiling = _current.get()
        if compiling is None or compiling.learner is not learner or not compiling.update:
            return method(learner, *args, **kwargs)
        return compiling.call(method, *args, **kwargs)

    vars(call)["is_compilable"] = True
    return cast(Method, call)


class Compiling:
    """What a run compiles.

    Args:
        config: the run's settings.
        task: its task.
        learner: its learner.
        sizes: the batcher's `n_envs`, and its `n_timesteps` if it collects segments. An offline
            run has no batcher, and gives `None`.
        is_ours: whether the algorithm, with its learner and its loop, is a ready-made one.
        saved: the checkpoint that the run resumes from, or else empty.
    """

    def __init__(
        self,
        config: Any,
        task: Task,
        learner: BaseLearner,
        sizes: Mapping[str, Any] | None,
        is_ours: bool,
        saved: Mapping[str, Any],
    ) -> None:
        self.learner = learner
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        obstacle = None if config.compile is False else _obstacle(config, task, learner)
        # For each of the two parts, why it is eager, or `None` if it is compiled.
        self._why_not: dict[str, str | None]
        if saved and config.compile in (None, saved.get("settings", {}).get("compile")):
            self._why_not = {"agent": None, "update": None, **saved["compiled"]["why_not"]}
        elif config.compile is None:
            users_code = not is_ours or config.agent or config.encoder
            reason = "Your own code is compiled only with --compile." if users_code else None
            self._why_not = {
                "agent": reason or _why_agent_would_not_pay(config, learner, sizes or {}),
                "update": obstacle
                or reason
                or _why_update_would_not_pay(config, learner, sizes or {}),
            }
        else:
            reason = None if config.compile else "compile is false."
            self._why_not = {"agent": reason, "update": reason}
        # A resumed run may have moved to another device.
        if config.worker_device != "cpu" and not config.compile:
            self._why_not["agent"] = "The workers are not on the CPU."
        if sizes is None:
            self._why_not["agent"] = "An offline run collects nothing."
        if obstacle:
            self._why_not["update"] = obstacle

    @property
    def agent(self) -> bool:
        """Whether the workers run a compiled agent."""
        return self._why_not["agent"] is None

    @property
    def update(self) -> bool:
        """Whether the learner's `compilable` methods are compiled."""
        return self._why_not["update"] is None

    def description(self) -> dict[str, Any]:
        """The choices and their reasons, for `run.json` and checkpoints."""
        why_not = {part: reason for part, reason in self._why_not.items() if reason}
        return {"agent": self.agent, "update": self.update, "why_not": why_not}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, this thread's calls of `compilable` methods go through `call`."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `method` compiled. If that is refused, call it eagerly, now and from now on."""
        if method not in self._functions:
            self._functions[method] = compile_update(method.__get__(self.learner))
        token = _current.set(None)  # any `compilable` method that it calls is part of its graph
        try:
            return self._functions[method](*args, **kwargs)
        except (ValueError, TypeError) as refusal:  # a refused call has changed nothing
            self._why_not["update"] = str(refusal).removesuffix(" Or leave compile_update out.")
        finally:
            _current.reset(token)
        return method(self.learner, *args, **kwargs)


def _obstacle(config: Any, task: Task, learner: BaseLearner) -> str | None:
    """Why the update cannot be compiled, or would gain nothing, whatever `compile` says."""
    methods = inspect.getmembers_static(type(learner), inspect.isfunction)
    if not any(getattr(method, "is_compilable", False) for _, method in methods):
        return "The learner has no compilable method."
    if torch.device(config.device).type != "cpu":
        return "The learner is not on the CPU."
    if n_ranks() > 1:
        return "The ranks exchange gradients in the middle of an update."
    if is_recurrent(learner.actor) and not isinstance(learner.actor, DeterministicAgent):
        return "A recurrent network would make a very large graph."
    if any(layer.weight.requires_grad for layer in _convolutions(learner)):
        return "ONNX has no gradient of a convolution."
    if (task.is_vector or task.n_players) and not hasattr(config, "updates_per_step"):
        return "The batches of a vector environment or a game vary in size."
    return None


def _why_agent_would_not_pay(
    config: Any, learner: BaseLearner, sizes: Mapping[str, Any]
) -> str | None:
    if config.steps / sizes.get("n_envs", 1) < MIN_AGENT_CALLS:
        return f"The run has fewer than {MIN_AGENT_CALLS:,} steps per environment."
    n_timesteps = sizes.get("n_timesteps", math.inf)
    if _convolutions(learner) and n_timesteps < MIN_TIMESTEPS_WITH_CONVOLUTIONS:
        return "Convolutions gain nothing in such short segments."
    return None


def _why_update_would_not_pay(
    config: Any, learner: BaseLearner, sizes: Mapping[str, Any]
) -> str | None:
    if config.callbacks:
        return "A callback may change what the update reads, so it needs --compile."
    if config.n_threads > 1:
        return "A compiled update has one thread, and n_threads asks for more."
    weights = {w for network in learner.named_networks().values() for w in network.parameters()}
    if sum(weight.numel() for weight in weights if weight.requires_grad) > MAX_WEIGHTS:
        return f"The networks have more than {MAX_WEIGHTS:,} weights, and would gain little."
    if _n_updates(config, sizes.get("n_envs", 1) * sizes.get("n_timesteps", 1)) < MIN_UPDATES:
        return f"The run has fewer than {MIN_UPDATES:,} gradient steps."
    return None


def _n_updates(config: Any, rollout: int) -> float:
    """The number of gradient steps in a whole run whose batches have `rollout` steps."""
    if hasattr(config, "learning_starts"):
        return len(updates_due(0, config.steps, config.updates_per_step, config.learning_starts))
    n_minibatches = math.ceil(rollout / getattr(config, "batch_size", rollout))
    return config.steps / rollout * getattr(config, "n_epochs", 1) * n_minibatches


def _convolutions(learner: BaseLearner) -> list[Any]:
    layers = (layer for net in learner.named_networks().values() for layer in net.modules())
    return [layer for layer in layers if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
