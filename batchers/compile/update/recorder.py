"""Records one call of an update, and refuses whatever a graph could not repeat."""

import contextlib
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from ..recording import Arguments, Keywords, Recorder, storage_of, tensors_in, view_of, written_by
from ..refusals import Line, NotCompilable, refuse_here, users_line
from . import rewrites
from .rehearsal import FunctionMode, Rehearsal, listening

aten = torch.ops.aten
MAX_OPERATIONS = 20_000

# What the values in a piece of memory depend on. A value that also depends on the k-th optimizer
# step has the level DATA + k.
CONSTANT, NUMBERS, DATA = range(3)


@dataclass
class Guard:
    """A value that Python has read, on which the recorded operations may therefore depend."""

    value: bool | int | float
    line: Line | None


@dataclass
class Stage:
    """What is done after one part of the graph has run. The strings name outputs of the graph."""

    guards: dict[str, Guard] = field(default_factory=dict)
    writes: dict[str, str] = field(default_factory=dict)  # the input that each is copied into
    grads: dict[Tensor, str | None] = field(default_factory=dict)  # the new `grad` of each weight
    optimizer: Optimizer | None = None


class UpdateRecorder(Recorder):
    """Records an update within a `rehearsal`, in stages that end at the optimizers' steps.

    Attributes:
        stages: the stages so far. The last has no optimizer.
        outputs: the node and an example of each output of the graph, by name.
        first_stage: for each input, the first stage at which its tensor has the right values.
        draws: the function that makes new values for each random input.
        number_guards: the guards that depend only on the numbers among the arguments.
        number_nodes: the nodes that depend on nothing but those numbers.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.stages = [Stage()]
        self.outputs: dict[str, tuple[fx.Node, Tensor]] = {}
        self.first_stage: dict[str, int] = {}
        self.draws: dict[str, Callable[[], Tensor]] = {}
        self.number_guards: dict[fx.Node, Guard] = {}
        self.number_nodes: list[fx.Node] = []
        self._changing: set[int] = set()  # the memory that the graph or an optimizer changes
        self._rehearsal = rehearsal
        self._levels: defaultdict[int, int] = defaultdict(int)
        self._inputs_in: defaultdict[int, list[Tensor]] = defaultdict(list)  # by their memory
        self._input_names: dict[tuple[Any, ...], str] = {}
        self._arguments: set[str] = set()
        self._written: set[int] = set()  # the memory that this stage has written
        self._stepped: dict[int, int] = {}  # the stage after the last step that changed a memory
        self._outdated: set[int] = set()  # the part of it that the graph has not read again yet
        self._grads: dict[Tensor, Tensor | None] = {}  # each weight's, after the last stage
        self._settings: list[tuple[Optimizer, str, Line | None]] = []
        self._is_paused, self._step_depth = False, 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Record the block."""
        with rewrites.plain_kernels(self.draw), listening(self), FunctionMode(self._call), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block out of the recording."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def add_argument(self, tensor: Tensor, level: int) -> str:
        """Make `tensor`, which has memory of its own, an input. Returns the input's name."""
        self._levels[storage_of(tensor)] = level
        node = self._add_source(tensor)
        self.number_nodes += [node] * (level < DATA)
        self._arguments.add(node.name)
        return node.name

    def outlives_call(self, tensor: Tensor) -> bool:
        """False for a tensor that the call has made, and for the stand-in of an argument."""
        name = self._input_names.get(view_of(tensor))
        return name not in self._arguments if name else not self.knows(tensor)

    def changing_inputs(self) -> set[str]:
        """The names of the inputs whose tensors change during a call."""
        return {name for name, x in self.inputs.items() if storage_of(x) in self._changing}

    def add_output(self, tensor: Tensor) -> str:
        """Output the present values of `tensor`. The name begins with the stage that computes it.

        That is the first stage that can, so the last stage often needs no graph.
        """
        with self.paused():
            node = self.graph.call_function(aten.clone.default, (self.node_of(tensor),))
            name = f"{max(self._levels[storage_of(tensor)] - DATA, 0)}/{len(self.outputs)}"
            self.outputs[name] = node, tensor
        return name

    def draw(self, sample: Callable[[], Tensor]) -> Tensor:
        """Draw now, and make the result an input that is drawn anew for each call."""
        with self.paused():
            values = sample()
            self.draws[self.add_argument(values, DATA)] = sample
        return values

    def finish(self) -> None:
        """End the last stage. Call this after the block, but within the rehearsal."""
        self._end_stage()
        for optimizer, settings, line in self._settings:
            if _settings_of(optimizer) != settings:
                cause = "it changes an optimizer's settings after this step."
                raise NotCompilable(line, cause, "Set the learning rate before the call.")

    def run(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self._is_paused or op.namespace == "profiler":
            return op(*args, **kwargs)
        if self._step_depth:
            self._note_stepped(written_by(op, args, kwargs))
            return op(*args, **kwargs)
        if op in rewrites.EXACT_ON_INTEGERS and self._levels[storage_of(args[0])] == NUMBERS:
            args = rewrites.in_integers(*args)
        if rewrite := rewrites.for_operation(op, args, kwargs):
            with self:
                return rewrite(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            return self._read(op, args)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._draw_like_torch(op, args, kwargs)
        if op is aten.lift_fresh.default:  # a tensor made from Python or NumPy values
            node = self.add_input(args[0].clone())
            copy = self.assign(args[0], self.graph.call_function(aten.clone.default, (node,)))
            self.number_nodes += [node, copy]
            return op(*args)
        if torch.Tag.inplace_view in op.tags:  # such as squeeze_
            self.run(rewrites.out_of_place(op), args, kwargs)
            return op(*args, **kwargs)
        if len(self.graph.nodes) > MAX_OPERATIONS:
            refuse_here(
                f"it has more than {MAX_OPERATIONS:,} operations, which take too long to export.",
                "Compile one gradient step and loop outside it, or use shorter sequences.",
            )
        n_nodes = len(self.graph.nodes)
        result = super().run(op, args, kwargs)
        written = written_by(op, args, kwargs)
        levels = (self._levels[storage_of(x)] for x in tensors_in((args, kwargs)))
        level = max(levels, default=CONSTANT)
        if level < DATA:
            new_nodes = itertools.islice(
                reversed(self.graph.nodes), len(self.graph.nodes) - n_nodes
            )
            self.number_nodes += list(new_nodes)[::-1]
        for tensor in tensors_in((result, written)):
            _require_dense_on_cpu(tensor)
            self._levels[storage_of(tensor)] = level
        self._written.update(map(storage_of, written))
        return result

    def node_of(self, tensor: Tensor) -> fx.Node:
        _require_dense_on_cpu(tensor)
        storage = storage_of(tensor)
        if storage in self._outdated:
            self._outdated.remove(storage)
            for source in self._inputs_in[storage]:  # read what the optimizer has left
                new = self.add_input(source)
                self.first_stage[new.name] = self._stepped[storage]
                self.graph.call_function(aten.copy_.default, (super().node_of(source), new))
        if self.knows(tensor):
            return super().node_of(tensor)
        if tensor.grad_fn is not None:
            refuse_here(
                "it uses a tensor that was computed with gradients before the call.",
                "Detach that tensor, or compute it inside the function.",
            )
        if self._levels[storage] and tensor.numel() and not self._inputs_in[storage]:
            refuse_here("torch makes a view here that cannot be recorded.", "Clone the tensor.")
        self._levels[storage] = max(self._levels[storage], DATA)
        return self._add_source(tensor)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:
            refuse_here(
                "an optimizer's step is given a closure.",
                "Call backward first, and then step() without one.",
            )
        if not self._step_depth:  # an optimizer may call its base class's step, or another's
            self._end_stage()
            self.stages[-1].optimizer = optimizer
            self.stages.append(Stage())
            line = users_line(inspect.currentframe())
            self._settings.append((optimizer, _settings_of(optimizer), line))
        with self.paused():
            self._note_stepped([w for group in optimizer.param_groups for w in group["params"]])
        self._step_depth += 1

    def after_step(self, optimizer: Optimizer) -> None:
        self._step_depth -= 1

    def _call(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self._is_paused or self._step_depth:
            return func(*args, **kwargs)
        if func in (Tensor.__float__, Tensor.__int__, Tensor.__index__):
            # `torch.FloatTensor([x])` reads a value so, in a way that `run` would not see.
            self._read(aten._local_scalar_dense.default, args)
            with self.paused():
                return func(*args, **kwargs)
        return rewrites.call(func, args, kwargs)

    def _add_source(self, tensor: Tensor) -> fx.Node:
        node = self.assign(tensor, self.add_input(tensor))
        self.first_stage[node.name] = self._stepped.get(storage_of(tensor), 0)
        self._inputs_in[storage_of(tensor)].append(tensor)
        self._input_names[view_of(tensor)] = node.name
        return node

    def _note_stepped(self, tensors: list[Tensor]) -> None:
        """Note that an optimizer changes `tensors`. It only reads the gradients, in effect."""
        grads = {storage_of(grad) for grad in self._grads.values() if grad is not None}
        for storage in set(map(storage_of, tensors)) - grads:
            self._stepped[storage] = len(self.stages) - 1
            self._levels[storage] = DATA + len(self.stages) - 1
            self._outdated.add(storage)
            self._changing.add(storage)

    def _end_stage(self) -> None:
        """Output all that this stage has changed in tensors that outlive the call."""
        stage = self.stages[-1]
        with self.paused():
            # The order of the outputs is part of the key, so it follows that of the inputs.
            weights = {w: b for w, b in self._rehearsal.weights.items() if self.outlives_call(w)}
            for weight in sorted(weights, key=lambda w: self._input_names.get(view_of(w), "")):
                before = weights[weight]
                grad, last = weight.grad, self._grads.get(weight, before.grad)
                storage = None if grad is None else storage_of(grad)
                is_edited = storage in self._written and not self._inputs_in.get(storage or 0)
                if grad is not last or is_edited:
                    stage.grads[weight] = None if grad is None else self.add_output(grad)
                self._grads[weight] = grad
            for tensor in [x for x in self.inputs.values() if storage_of(x) in self._written]:
                if (name := self._input_names[view_of(tensor)]) not in stage.writes.values():
                    _require_apart(self._inputs_in[storage_of(tensor)])
                    stage.writes[self.add_output(tensor)] = name
        self._changing |= self._written
        self._written = set()

    def _read(self, op: Any, args: Arguments) -> Any:
        """Python reads a tensor's value. Allow that only if a guard can check it in each call."""
        with self:
            tensor = args[0] if op is aten._local_scalar_dense.default else _as_bool(op, *args)
        node, level = self.node_of(tensor), self._levels[storage_of(tensor)]
        with self.paused():
            guard = Guard(tensor.item(), users_line(inspect.currentframe()))
        if level == NUMBERS:
            self.number_nodes.append(self.graph.call_function(aten.clone.default, (node,)))
            self.number_guards[self.number_nodes[-1]] = guard
        elif level >= DATA and tensor.dtype == torch.bool and _is_library_check():
            self.stages[level - DATA].guards[self.add_output(tensor)] = guard
        elif level >= DATA:
            refuse_here(
                "Python reads a tensor's value here, so a graph would keep its first value.",
                "Choose between results with torch.where, or do this after the call. To log a "
                "value, return its tensor.",
            )
        return guard.value

    def _draw_like_torch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Record a random operation as an input, if its distribution depends on no tensor."""
        in_place, tensors = op._schema.is_mutable, list(tensors_in((args, kwargs)))
        takes_shape = in_place or op.overloadpacket.__name__.endswith("_like")
        if kwargs.get("generator") is not None:
            refuse_here("it draws from a generator of its own.", "Leave the generator out.")
        if len(tensors) > takes_shape or "out" in kwargs:
            refuse_here(
                f"a graph cannot repeat the random operation {op.overloadpacket.__name__}.",
                "Draw with torch.rand, torch.randn or batchers.distributions.",
            )
        if not takes_shape:
            return self.draw(functools.partial(op, *args, **kwargs))
        like = torch.empty_like(args[0])
        values = self.draw(lambda: op(torch.empty_like(like), *args[1:], **kwargs))
        return self.run(aten.copy_.default, (args[0], values), {}) if in_place else values


def _as_bool(op: Any, x: Tensor, y: Tensor, *tolerances: Any) -> Tensor:
    """`torch.equal` or `torch.allclose`, with a tensor as the result."""
    if op is aten.equal.default:
        return (x == y).all() if x.shape == y.shape else torch.zeros((), dtype=torch.bool)
    return torch.isclose(x, y, *tolerances).all()


def _is_library_check() -> bool:
    """Whether the code that reads a value is ours or torch's, which checks its arguments so."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torch.distributions.", "torch.nn.", "batchers.")):
            if not module.startswith("batchers.compile."):
                return True
        elif users_line(frame) == (frame.f_code.co_filename, frame.f_lineno):
            return False
        frame = frame.f_back
    return False


def _settings_of(optimizer: Optimizer) -> str:
    groups = optimizer.param_groups
    return repr([[v for v in group.values() if isinstance(v, float | tuple)] for group in groups])


def _require_dense_on_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        refuse_here(
            f"a tensor is on {tensor.device}, but compiled updates run on the CPU.",
            "Move the networks and the data to the CPU.",
        )
    if tensor.layout != torch.strided or tensor.dtype == torch.bfloat16 or tensor.is_complex():
        refuse_here(
            f"a tensor is {tensor.dtype} and {tensor.layout}, which a graph cannot hold.",
            "Use dense tensors of float32, without autocast.",
        )


def _require_apart(tensors: list[Tensor]) -> None:
    """Refuse to write to `tensors` if they overlap, since a graph takes each as a separate copy."""
    spans = sorted(
        (
            x.data_ptr(),
            sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)),
            x.itemsize,
        )
        for x in tensors
        if x.numel()
    )
    for (start, last, size), (following, _, _) in itertools.pairwise(spans):
        if start + last * size >= following:
            raise NotCompilable(
                None, "it writes to a tensor that overlaps with another one that it uses.",
                "Keep only one of the two, and take views of it inside the function.",
            )  # fmt: skip
