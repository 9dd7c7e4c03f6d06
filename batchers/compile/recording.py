"""Records the ATen operations that a function runs, which are the operations beneath torch's API.

The function runs for real, on real tensors, so a recording takes milliseconds and needs no
exporter. It includes the operations of a backward pass. Its text says exactly what was computed,
which makes it the key of a translated graph in the cache.
"""

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from .refusals import users_line

aten = torch.ops.aten
Arguments = Sequence[Any]
Keywords = Mapping[str, Any]


class DispatchMode(TorchDispatchMode):
    """Inside a `with` block, torch passes every ATen operation to `run`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports `torch.compile`, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run one operation, and return its result."""
        raise NotImplementedError


class Recorder(DispatchMode):
    """Builds an FX graph, in which in-place operations stay in place.

    A tensor is identified by the memory that it views. So `x.detach()` and `x.t().t()` are `x`, and
    add no node.

    Attributes:
        inputs: the tensors that the operations read but did not create, by name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: dict[str, Tensor] = {}
        # Each entry keeps its tensor alive, so that no other tensor gets the same memory.
        self._nodes: dict[tuple[Any, ...], tuple[fx.Node, Tensor]] = {}

    def run(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        node_args, node_kwargs = fx.node.map_aggregate((args, dict(kwargs)), self._as_argument)
        result = op(*args, **kwargs)
        if op.is_view and isinstance(result, Tensor) and view_of(result) in self._nodes:
            return result
        node = self.graph.call_function(op, tuple(node_args), dict(node_kwargs))
        if line := users_line(inspect.currentframe()):
            node.stack_trace = 'File "{}", line {}, in <update>\n'.format(*line)
        if isinstance(result, tuple | list):
            for i, part in enumerate(result):
                if isinstance(part, Tensor) and view_of(part) not in self._nodes:
                    self.assign(part, self.graph.call_function(operator.getitem, (node, i)))
        elif isinstance(result, Tensor) and view_of(result) not in self._nodes:
            self.assign(result, node)
        return result

    def add_input(self, tensor: Tensor) -> fx.Node:
        """Add an input of the graph, with `tensor` as its example."""
        node = self.graph.placeholder(f"input{len(self.inputs)}")
        self.inputs[node.name] = tensor
        return node

    def assign(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        """Let `node` stand for `tensor` from now on."""
        self._nodes[view_of(tensor)] = node, tensor.detach()
        return node

    def knows(self, tensor: Tensor) -> bool:
        """Whether `tensor` is an input or the result of a recorded operation."""
        return view_of(tensor) in self._nodes

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node that stands for `tensor`. An unknown tensor becomes an input."""
        if self.knows(tensor):
            return self._nodes[view_of(tensor)][0]
        return self.assign(tensor, self.add_input(tensor))

    def text(self) -> str:
        """The operations with all their constants, and the layout of each input."""
        nodes = [(n.name, str(n.target), n.args, n.kwargs) for n in self.graph.nodes]
        return repr((nodes, [(x.dtype, x.shape, x.stride()) for x in self.inputs.values()]))

    def _as_argument(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, Tensor) else value


def storage_of(tensor: Tensor) -> int:
    """The address of the memory that `tensor` shares with all its views."""
    return tensor.untyped_storage().data_ptr()


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Two tensors for which this is equal always hold the same values."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def written_by(op: Any, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The tensors whose values an operation changes in place."""
    if op is aten.native_batch_norm.default:  # its schema omits the running statistics
        return list(tensors_in(args[3:5])) if args[5] else []
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    formals = op._schema.arguments
    given = {formal.name: arg for formal, arg in zip(formals, args, strict=False)} | dict(kwargs)
    written = [
        formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write
    ]
    return list(tensors_in([given.get(name) for name in written]))
