"""Runs a translated update on the tensors that one trace has used."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...data.arrays import Array
from .. import cache, onnx_runtime
from ..captured import Change, Watch
from ..reachable import Reachable
from ..recording import storage_of
from .optimizers import Stepper
from .recorder import Guard, Stage
from .rehearsal import is_rehearsing
from .trace import Result, Trace


class GuardFailed(Exception):
    """Raised if Python would read another value than it did in the trace. Nothing has changed."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard


class GraphFailed(Exception):
    """Raised if ONNX Runtime fails before anything has changed."""


class Graph:
    """The sessions of an update's stages. Any trace with the same key can use them.

    Attributes:
        n_calls: how often it has run.
    """

    def __init__(self, entry: cache.Entry) -> None:
        self.sessions = [model and onnx_runtime.open_session(model) for model in entry.models]
        self.layouts: dict[str, tuple[list[int], str]] = entry.description
        self.n_calls = 0


class Plan:
    """A `graph` with buffers for its inputs and outputs, and the conditions for using it.

    The graph never writes to the update's own tensors. Its outputs are copied to them after each
    stage, so a call can still be abandoned once the first stage has run.
    """

    def __init__(self, graph: Graph, trace: Trace, reachable: Reachable) -> None:
        self.graph, self.trace, self._reachable = graph, trace, reachable
        self._has_grad = [before.grad is not None for before in trace.weights.values()]
        self._optimizers = [stage.optimizer for stage in trace.stages if stage.optimizer]
        self._group_sizes = self._sizes_of_groups()
        self._guarded_numbers: list[Any] = []  # the last ones that passed the `number_guards`
        self._traced_flags, self._layout = self._flags(), _layout(trace.tensors)
        self._bind()

    def fits_gradients(self) -> bool:
        """Whether the same weights have a gradient as when the call was recorded."""
        return [weight.grad is not None for weight in self.trace.weights] == self._has_grad

    def outdated_by(self) -> str | None:
        """The name of something that has changed so that the trace is no longer valid."""
        if self._flags() != self._traced_flags:
            return "requires_grad, or a tensor's hooks"
        has_moved = list(map(Tensor.data_ptr, self._tensors)) != self._addresses
        if has_moved or not self._watch.unchanged():
            changes = list(self._watch.changes())
            for change in changes:
                if not self._is_new_tensor(change):
                    return change.path
            new = {id(change.old): change.new for change in changes}
            tensors = {name: new.get(id(x), x) for name, x in self.trace.tensors.items()}
            if _layout(tensors) != self._layout:
                return changes[0].path if changes else "a tensor's memory"
            self.trace.tensors = tensors
            self._bind()
        return "param_groups" if self._sizes_of_groups() != self._group_sizes else None

    def run(self, leaves: list[Any]) -> Any:
        """Do what the update would do with arguments that have these `leaves`."""
        trace = self.trace
        if (numbers := [leaves[i] for i in trace.numbers]) != self._guarded_numbers:
            for guard, value in zip(trace.number_guards, trace.read_numbers(leaves), strict=True):
                if value != guard.value:
                    raise GuardFailed(guard)
            self._guarded_numbers = numbers
        live = {name: leaves[i] for name, i in trace.arguments.items()}
        live |= {name: weight.grad for name, weight in trace.gradients.items()}
        random_state = torch.get_rng_state() if trace.draws else None
        live |= {name: draw() for name, draw in trace.draws.items()}
        for name, buffer in self._live_buffers:
            value = live[name]
            buffer[...] = value.numpy() if isinstance(value, Tensor) else value
        with _denormals_flushed():
            try:
                self._stages[0].compute()
            except (GuardFailed, GraphFailed):
                if random_state is not None:
                    torch.set_rng_state(random_state)
                raise
            self._stages[0].commit(live)
            for stage in self._stages[1:]:
                stage.compute_after_step()
                stage.commit(live)
        for attributes, flag in trace.modes:
            attributes["training"] = flag
        results = [
            torch.from_numpy(self._buffers[leaf].copy()) if isinstance(leaf, Result) else leaf
            for leaf in trace.results
        ]
        return trace.structure.unflatten(results)

    def _bind(self) -> None:
        trace, sessions = self.trace, self.graph.sessions
        read = {value.name for each in sessions if each for value in each.get_inputs()}
        arrays = {name: tensor.detach().numpy() for name, tensor in trace.tensors.items()}
        # A tensor that the update never changes is read in place. The others are copied in.
        buffers = {
            k: v for k, v in arrays.items() if k not in trace.changing and v.flags.c_contiguous
        }
        loaded = [name for name in arrays if name in read and name not in buffers]
        for name, (shape, dtype) in trace.layouts.items():
            if name in read and name not in buffers:
                buffers[name] = torch.zeros(shape, dtype=dtype).numpy()
        buffers |= {name: np.zeros(*layout) for name, layout in self.graph.layouts.items()}
        self._buffers = buffers
        self._live_buffers = [
            (k, buffers[k]) for k in trace.layouts if k in read and k not in arrays
        ]
        self._stages = [
            _BoundStage(
                stage, session, buffers, trace.tensors,
                [(buffers[k], arrays[k]) for k in loaded if trace.first_stage.get(k, 0) == i],
            )
            for i, (stage, session) in enumerate(zip(trace.stages, sessions, strict=True))
        ]  # fmt: skip
        self._watch = Watch(self._reachable, is_input=lambda _: True, sample=None)
        self._tensors = list(trace.tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _is_new_tensor(self, change: Change) -> bool:
        """Whether a tensor has new memory or was replaced, in a way that the graph can follow."""
        old, new = change.old, change.new
        if not (isinstance(old, Tensor) and type(new) is type(old)):
            return False
        is_input = any(old is x for x in self._tensors)
        if old is new:
            return is_input
        # If two names referred to the tensor, the trace does not say which of them was read.
        others = (x for x in self._watch.values if isinstance(x, Tensor) and not is_lazy(x))
        has_one_name = sum(x.is_sparse or storage_of(x) == storage_of(old) for x in others) == 1
        is_read = any(storage_of(x) == storage_of(old) for x in self._tensors)
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        is_weight = old.requires_grad or new.requires_grad or old in self.trace.weights
        return has_one_name and is_alike and (not is_read or (is_input and not is_weight))

    def _flags(self) -> list[tuple[bool, int]]:
        return [(w.requires_grad, len(w._backward_hooks or ())) for w in self.trace.weights]

    def _sizes_of_groups(self) -> list[int]:
        return [len(group["params"]) for each in self._optimizers for group in each.param_groups]


def _layout(tensors: dict[str, Tensor]) -> list[Any]:
    """The layout of each tensor, and which earlier one it shares its memory with."""
    first: dict[int, str] = {}
    return [
        (x.shape, x.stride(), x.dtype, x.device, first.setdefault(storage_of(x), name))
        for name, x in tensors.items()
    ]


class _BoundStage:
    """A stage's session, with its inputs and outputs bound to `buffers`."""

    def __init__(
        self,
        stage: Stage,
        session: Any,
        buffers: dict[str, Array],
        tensors: dict[str, Tensor],
        loads: list[tuple[Array, Array]],
    ) -> None:
        self._session, self._loads, self._optimizer = session, loads, stage.optimizer
        if stage.optimizer:
            self._step = Stepper(stage.optimizer)
        self._guards = [(buffers[name], guard) for name, guard in stage.guards.items()]
        writes = [
            (target, torch.from_numpy(buffers[name])) for name, target in stage.writes.items()
        ]
        self._live_writes = [(target, values) for target, values in writes if target not in tensors]
        self._targets = [tensors[target].detach() for target, _ in writes if target in tensors]
        self._values = [values for target, values in writes if target in tensors]
        self._grads = [
            (weight, buffers[name] if name else None) for weight, name in stage.grads.items()
        ]
        self._strided = [w for w, name in stage.grads.items() if name and not w.is_contiguous()]
        if session:
            wrap = onnx_runtime.load().OrtValue.ortvalue_from_numpy
            self._binding = session.io_binding()
            for value in session.get_inputs():
                self._binding.bind_ortvalue_input(value.name, wrap(buffers[value.name]))
            for value in session.get_outputs():
                self._binding.bind_ortvalue_output(value.name, wrap(buffers[value.name]))

    def compute(self) -> None:
        """Run the session, and check the guards. This changes only the buffers."""
        for buffer, values in self._loads:
            buffer[...] = values
        try:
            if self._session:
                self._session.run_with_iobinding(self._binding)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise GraphFailed(error) from error
        for buffer, guard in self._guards:
            if buffer != guard.value:
                raise GuardFailed(guard)

    def compute_after_step(self) -> None:
        """`compute`, when it is too late to let the eager function raise its own error."""
        try:
            self.compute()
        except (GuardFailed, GraphFailed) as error:
            line = error.guard.line if isinstance(error, GuardFailed) else None
            where = (
                'A check in File "{}", line {}'.format(*line) if line else f"The graph ({error})"
            )
            raise RuntimeError(
                f"{where} failed after an optimizer's step, perhaps because the weights hold NaN. "
                "Call the function without compile_update to see its own error."
            ) from None

    def commit(self, live: dict[str, Any]) -> None:
        """Copy the results to the update's tensors, and step the optimizer."""
        if self._targets:
            torch._foreach_copy_(self._targets, self._values)
        for name, values in self._live_writes:
            if isinstance(live[name], Tensor):  # a number is not changed by `+=`
                live[name].copy_(values)
        for weight, buffer in self._grads:  # each is a new tensor, as after `backward`
            weight.grad = None if buffer is None else torch.from_numpy(buffer.copy())
        for weight in self._strided:  # a gradient has the memory layout of its weight
            weight.grad = torch.empty_like(weight).copy_(weight.grad)  # type: ignore[arg-type]
        if self._optimizer:
            (self._optimizer.step if is_rehearsing() else self._step)()


@contextlib.contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Treat numbers below 1e-38 as zero, since processors are many times slower on them.

    Adam's averages decay into that range for every weight that gets no gradient.
    """
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
