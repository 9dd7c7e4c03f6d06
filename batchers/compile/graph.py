"""An agent's step as an ONNX graph, and a session of ONNX Runtime that runs it."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.agent import Agent
from ..core.random_streams import GivenNoise, Kind
from ..data.arrays import Array, Arrays
from ..data.dict_tensor import unchecked
from ..data.schema import Columns
from . import onnx_runtime
from .captured import checksum
from .comparison import find_difference

# A step's values by group and key. In the graph, each is named "group/key".
# Inputs:  "state", "observation", "agent_info" and "noise".
# Outputs: "output", "next_state", and the "scores" and the "mask" of each categorical choice.
Groups = dict[str, Arrays]
Tensors = dict[str, Tensor]  # by their names in the graph

Signature = tuple[Columns, Columns]  # what a graph was made for: observations and agent_info


class Example(NamedTuple):
    """The inputs of a step that a worker has no graph for."""

    signature: Signature
    inputs: Groups


class Graph(NamedTuple):
    """One exported step. It holds no weights, so it serves for every `update`."""

    signature: Signature
    model: bytes
    inputs: tuple[str, ...]  # those that the step uses
    outputs: tuple[str, ...]
    draws: tuple[tuple[str, Kind, tuple[int, ...]], ...]  # the key, kind and shape of a row's noise
    weights: tuple[str, ...]  # the agent's tensors that are inputs too
    constants: tuple[str, ...]  # and those that a session is made with
    n_rows: int | None  # `None` if it takes any number; otherwise fewer rows are padded
    captured: dict[str, int]  # the checksums of the Python values that are built into it


def eager_step(agent: Agent, inputs: Tensors, noise: GivenNoise | None = None) -> Tensors:
    """What a graph computes, in PyTorch. By default the noise is that among the `inputs`."""
    noise = noise or GivenNoise(list(_group(inputs, "noise").values()))
    parts = [unchecked(_group(inputs, name)) for name in ("state", "observation", "agent_info")]
    with noise:
        output, state = agent(*parts)
    results = {f"output/{key}": tensor for key, tensor in output.items()}
    results |= {f"next_state/{key}": tensor for key, tensor in (state or {}).items()}
    for i, (scores, mask) in enumerate(noise.choices):  # what `check_choice` needs
        results[f"scores/{i}"] = torch.atleast_2d(scores)
        if mask is not None:
            results[f"mask/{i}"] = torch.atleast_2d(mask)
    return results


def step_difference(agent: Agent, inputs: Tensors, results: Groups) -> str | None:
    """How a graph's `results` for these `inputs` differ from the agent's own, if they do."""
    found = {
        f"{group}/{key}": values
        for group in ("output", "next_state")
        for key, values in results.get(group, {}).items()
    }
    if difference := find_difference(found, lambda: eager_step(agent, inputs)):
        key, values = difference[0].partition("/")[2], difference[1]
        return f'the graph and the agent give different values for "{key}": {values}.'
    return None


def as_tensors(groups: Groups) -> Tensors:
    """Copies of the arrays of `groups`, by their names in a graph."""
    return {
        f"{group}/{key}": torch.from_numpy(values.copy())
        for group, part in groups.items()
        for key, values in part.items()
    }


def _group(tensors: Tensors, group: str) -> Tensors:
    """Copies of one group's tensors, by key. An agent may edit its inputs."""
    prefix = f"{group}/"
    return {k.removeprefix(prefix): v.clone() for k, v in tensors.items() if k.startswith(prefix)}


class Session:
    """Runs a graph on buffers that stay in place, which halves the time of a small step."""

    def __init__(self, graph: Graph, n_threads: int) -> None:
        self.graph = graph
        self._ort, self._n_threads = onnx_runtime.load(), n_threads
        self._session: Any = None
        self._weights: Arrays = {}
        self._bound: int | None = None  # the number of rows that the buffers are made for

    def load(self, agent: Agent, moved: bool = True) -> None:
        """Act with the weights that `agent` has now. The session reads them where they lie.

        `moved` is false if they are known to lie where they did at the last call.
        """
        if moved or self._session is None:
            self._weights = {name: _memory_of(agent, name) for name in self.graph.weights}
            self._bound = None
        # Convolutions are fast only with weights that ONNX Runtime has rearranged, which it does
        # when a session is made. For other layers, a new session would cost more than it gains.
        if self._session is None or self.graph.constants:
            self._bound = self._binding = self._session = None
            self._constants = [_memory_of(agent, name) for name in self.graph.constants]
            self._checksums = list(map(checksum, self._constants))
            self._session = self._open()

    def is_stale(self) -> bool:
        """Whether the weights that ONNX Runtime has copied have changed since `load`."""
        return bool(self._constants) and list(map(checksum, self._constants)) != self._checksums

    def run(self, inputs: Groups, n: int) -> Groups:
        """One step for n rows. The next call overwrites the arrays that this one returns."""
        if n != self._bound:
            return self._bind(inputs, n)
        for group, key, buffer in self._inputs:
            buffer[...] = inputs[group][key]
        self._session.run_with_iobinding(self._binding)
        return self._outputs

    def _open(self) -> Any:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = self._n_threads, 1
        options.log_severity_level = 4  # errors are raised, so it need not print them as well
        options.add_external_initializers(
            list(self.graph.constants), [self._value(array) for array in self._constants]
        )
        return self._ort.InferenceSession(self.graph.model, options, ["CPUExecutionProvider"])

    def _bind(self, inputs: Groups, n: int) -> Groups:
        """Make buffers for n rows. One plain run, which takes this step, gives the outputs'."""
        self._bound = None
        self._inputs: list[tuple[str, str, Array]] = []
        self._outputs: Groups = {}  # views, which also keep the whole buffers alive
        self._binding = self._session.io_binding()
        feeds = self._feeds = dict(self._weights)
        for name in self.graph.inputs:
            group, _, key = name.partition("/")
            # Padding repeats a real row, since zeros may be no input that the agent can take.
            rows = np.minimum(np.arange(self.graph.n_rows or n), n - 1)
            feeds[name] = np.ascontiguousarray(inputs[group][key][rows])
            self._inputs.append((group, key, feeds[name][:n]))
        for name, buffer in feeds.items():
            self._binding.bind_ortvalue_input(name, self._value(buffer))

        results = self._session.run(self.graph.outputs, feeds)
        for name, result in zip(self.graph.outputs, results, strict=True):
            group, _, key = name.partition("/")
            buffer = result.copy()
            self._binding.bind_ortvalue_output(name, self._value(buffer))
            self._outputs.setdefault(group, {})[key] = buffer[:n]
        self._bound = n
        return self._outputs

    def _value(self, array: Array) -> Any:
        """`array` as ONNX Runtime takes it: the same memory, which must outlive the value."""
        return self._ort.OrtValue.ortvalue_from_numpy(array)


def _memory_of(agent: Agent, name: str) -> Array:
    """The parameter or buffer of this name, as an array that shares its memory."""
    tensor = operator.attrgetter(name.removeprefix("agent."))(agent)
    if not tensor.is_contiguous():
        tensor.data = tensor.data.contiguous()
    return tensor.detach().numpy()  # type: ignore[no-any-return]
