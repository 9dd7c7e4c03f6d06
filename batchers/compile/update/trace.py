"""Rehearses a call of an update, and describes all that a graph needs in order to repeat it."""

import contextlib
import functools
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree

from .. import cache
from ..captured import Snapshot, checksum
from ..reachable import GENERATORS, Reachable
from ..recording import view_of
from ..refusals import NotCompilable, line_of, summary
from ..side_effects import (
    FOREIGN_GENERATORS,
    GLOBAL_GENERATORS,
    content_hash,
    line_that_changes,
    refuse_new_generators,
)
from . import rewrites
from .recorder import DATA, NUMBERS, Stage, UpdateRecorder
from .rehearsal import Rehearsal

Call = Callable[[list[Any]], Any]  # calls the update with the leaves of its arguments

_HOW_TO_DRAW = "Draw with torch or batchers.distributions, or draw before the call."


class Trace:
    """One recorded call. It keeps none of the call's intermediate results.

    Attributes:
        key: the key of its graph in the cache.
        stages: what follows each stage of the graph.
        arguments: the inputs that are leaves of the arguments, with the index of each.
        gradients: the inputs that are the `grad` of a weight, with that weight.
        tensors: the other inputs, except random ones: weights, buffers and constants.
        weights: each weight that was used, with its gradient before the call.
        modes: the attributes of each module whose `training` flag the call sets, with that flag.
        numbers: the indices of the leaves that the `number_guards` may depend on.
        results: the leaves of the result. A `Result` stands for an output of the graph.
    """

    def __init__(self, call: Call, leaves: list[Any], rehearsal: Rehearsal, watching: Any) -> None:
        recorder = self.recorder = UpdateRecorder(rehearsal)
        self.arguments, stand_ins = {}, list(map(_stand_in, leaves))
        for i, (leaf, stand_in) in enumerate(zip(leaves, stand_ins, strict=True)):
            if isinstance(stand_in, Tensor):
                level = DATA if isinstance(leaf, Tensor) else NUMBERS
                self.arguments[recorder.add_argument(stand_in, level)] = i
        with recorder.running(), watching(recorder):
            result = call(stand_ins)
        results, self.structure = _pytree.tree_flatten(result)
        self.results = [_described(leaf, recorder) for leaf in results]
        recorder.finish()

        self.stages: list[Stage] = recorder.stages
        self.draws, self.first_stage = recorder.draws, recorder.first_stage
        self.changing = recorder.changing_inputs()
        self.layouts = {name: (x.shape, x.dtype) for name, x in recorder.inputs.items()}
        self.weights = {w: b for w, b in rehearsal.weights.items() if recorder.outlives_call(w)}
        self.modes: list[tuple[dict[str, Any], bool]] = []
        owners = {view_of(b.grad): w for w, b in self.weights.items() if b.grad is not None}
        others = recorder.inputs.keys() - self.arguments.keys() - self.draws.keys()
        inputs = {name: x for name, x in recorder.inputs.items() if name in others}
        self.gradients = {k: owners[view_of(x)] for k, x in inputs.items() if view_of(x) in owners}
        self.tensors = {name: x for name, x in inputs.items() if name not in self.gradients}
        self.number_guards = list(recorder.number_guards.values())
        self.read_numbers = self._number_function()
        self.numbers = [
            i for i, leaf in enumerate(leaves) if self.number_guards and is_number(leaf)
        ]
        outputs = {name: node.name for name, (node, _) in recorder.outputs.items()}
        self.key = cache.key_for(recorder.text(), outputs)

    @contextlib.contextmanager
    def modes_restored(self) -> Iterator[None]:
        """A block after which the `modes` are as they were."""
        before = [(attributes, attributes["training"]) for attributes, _ in self.modes]
        try:
            yield
        finally:
            for attributes, flag in before:
                attributes["training"] = flag

    def _number_function(self) -> Callable[[list[Any]], list[Any]]:
        """A function of the arguments' leaves that computes the values of the `number_guards`."""
        recorder, graph = self.recorder, fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in recorder.number_nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in recorder.number_guards])
        graph.eliminate_dead_code()
        forward = fx.GraphModule(nn.Module(), graph).forward
        names = [node.name for node in copies if node.op == "placeholder"]
        sources = [self.arguments.get(name, recorder.inputs[name]) for name in names]

        def read(leaves: list[Any]) -> list[Any]:
            inputs = [x if isinstance(x, Tensor) else _stand_in(leaves[x]) for x in sources]
            return [value.item() for value in forward(*inputs)]

        return read


class Result(str):
    """The name of the graph's output that holds a tensor of the update's result."""


def rehearse(call: Call, leaves: list[Any], reachable: Reachable) -> tuple[Trace, str | None]:
    """Record `call(leaves)`, and leave everything as it was.

    Returns:
        The trace, and the name of anything that the call sets up in Python, such as a cache. The
            trace is then that of a second call, and cannot be used yet.
    """
    for leaf in (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad):
        raise NotCompilable(
            None, f"an argument of shape {list(leaf.shape)} requires a gradient.",
            "Detach it, or compute it inside the function.",
        )  # fmt: skip
    state = _PythonState(reachable)
    try:
        with Rehearsal().running():
            return _record_steady_call(call, leaves, state)
    except Exception as error:
        failure = error
    finally:
        state.restore()
    # If the function fails on its own, that error is the more useful one.
    with state.restored(), Rehearsal().running(), rewrites.plain_kernels():
        call([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    if isinstance(failure, NotCompilable):
        raise failure
    raise NotCompilable(
        line_of(failure), f"torch cannot trace this line ({summary(failure)}).",
        "Numbers among the arguments arrive as tensors here, so use torch's operations on them.",
    ) from failure  # fmt: skip


def _record_steady_call(
    call: Call, leaves: list[Any], state: "_PythonState"
) -> tuple[Trace, str | None]:
    def run_eagerly() -> None:
        with Rehearsal().running():
            call([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves])

    set_up = None
    for _ in range(2):
        rehearsal, first_snapshot = Rehearsal(), len(state.snapshots)
        generators = {name: content_hash(GLOBAL_GENERATORS[name]()) for name in FOREIGN_GENERATORS}
        with rehearsal.running(undo=False):
            trace = Trace(call, leaves, rehearsal, state.watching)
        changes = [c for snapshot in state.snapshots[first_snapshot:] for c in snapshot.changes()]
        drawn = [k for k, v in generators.items() if content_hash(GLOBAL_GENERATORS[k]()) != v]
        drawn = [] if state.reachable.is_ready_made() else drawn  # then another thread has drawn
        modes = [change for change in changes if change.path.rpartition(".")[2] == "training"]
        trace.modes = [(change.holder, change.new) for change in modes]
        changed = [change.path for change in changes if not any(change is mode for mode in modes)]
        if any(w.requires_grad != before.requires_grad for w, before in trace.weights.items()):
            changed.append("requires_grad")
        if not (changed or drawn):
            if state.reachable.has_executed("random"):
                refuse_new_generators(run_eagerly, _HOW_TO_DRAW)
            return trace, set_up
        set_up = [*changed, *drawn][0]
    for name in drawn:
        line = line_that_changes(lambda: content_hash(GLOBAL_GENERATORS[name]()), run_eagerly)  # noqa: B023
        cause = f"it draws {name} random numbers, which a graph cannot repeat."
        raise NotCompilable(line, cause, _HOW_TO_DRAW)
    path = changed[0]
    line = line_that_changes(functools.partial(state.fingerprint, path), run_eagerly)
    if any(change.path == path and isinstance(change.old, GENERATORS) for change in changes):
        cause = f'it draws from the generator "{path}", which a graph cannot repeat.'
        raise NotCompilable(line, cause, _HOW_TO_DRAW)
    raise NotCompilable(
        line, f'it changes "{path}", which a graph would never update.',
        "Do that before or after the call, change a tensor in place, or return the value.",
    )  # fmt: skip


class _PythonState:
    """Takes a snapshot of each Python value before the code that can reach it runs."""

    def __init__(self, reachable: Reachable) -> None:
        self.reachable = reachable
        self.snapshots: list[Snapshot] = []

    @contextlib.contextmanager
    def watching(self, recorder: UpdateRecorder | None = None) -> Iterator[None]:
        def take_snapshot() -> None:
            with recorder.paused() if recorder else contextlib.nullcontext():
                self.snapshots.append(Snapshot(self.reachable))

        take_snapshot()
        with self.reachable.following(take_snapshot):
            yield

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        try:
            with self.watching():
                yield
        finally:
            self.restore()

    def restore(self) -> None:
        while self.snapshots:
            self.snapshots.pop().restore()

    def fingerprint(self, path: str) -> list[tuple[int, ...]]:
        values = (holder.get(key) for each, holder, key in self.reachable if each == path)
        return [
            (id(value), checksum(value), *map(id, value if isinstance(value, deque) else ()))
            for value in values
        ]


def is_number(leaf: Any) -> bool:
    """Whether an argument is a number, which a graph takes as an input. A bool is not."""
    return isinstance(leaf, numbers.Real) and not isinstance(leaf, bool)


def _stand_in(leaf: Any) -> Any:
    """What the function gets in place of an argument while it is recorded."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    if is_number(leaf):
        return torch.tensor(int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf))
    return leaf


def _described(leaf: Any, recorder: UpdateRecorder) -> Any:
    if isinstance(leaf, Tensor):
        return Result(recorder.add_output(leaf))
    if leaf is None or isinstance(leaf, numbers.Number | str):
        return leaf
    raise NotCompilable(
        None, f"it returns a {type(leaf).__name__}, which a graph cannot make.",
        "Return tensors and numbers, alone or in dicts, tuples or DictTensors.",
    )  # fmt: skip
