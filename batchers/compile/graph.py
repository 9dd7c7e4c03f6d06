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

Signature = tuple[Columns, Columns]  # the observations and agent_info that a graph takes


class Example(NamedTuple):
    """The inputs of a step that a worker has no graph for."""

    signature: Signature
    inputs: Groups


class Graph(NamedTuple):
    """One exported step. It holds no weights, so it stays valid after every `update`."""

    signature: Signature
    model: bytes
    inputs: tuple[str, ...]  # only the inputs that the step uses
    outputs: tuple[str, ...]
    # The key, the distribution and the shape per row of each noise input.
    draws: tuple[tuple[str, Kind, tuple[int, ...]], ...]
    weights: tuple[str, ...]  # the parameters and buffers that are bound as inputs
    constants: tuple[str, ...]  # those that are given when a session is created
    n_rows: int | None  # the fixed batch size, to which inputs are padded; `None` if it is dynamic
    captured: dict[str, int]  # the checksums of the Python values that it holds as constants


def eager_step(agent: Agent, inputs: Tensors, noise: GivenNoise | None = None) -> Tensors:
    """Compute in PyTorch what a graph computes. By default the noise comes from `inputs`."""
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
    """Describe how a graph's `results` on these `inputs` differ from the agent's, if they do."""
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
    """Runs a graph on preallocated buffers (I/O binding), which halves the time of a small step."""

    def __init__(self, graph: Graph, n_threads: int) -> None:
        self.graph = graph
        self._ort, self._n_threads = onnx_runtime.load(), n_threads
        self._session: Any = None
        self._weights: Arrays = {}
        self._bound_rows: int | None = None  # the number of rows that the buffers have

    def load(self, agent: Agent, moved: bool = True) -> None:
        """Use the current weights of `agent`. The session reads them in place, without a copy.

        Pass `moved=False` if they are known to be in the same memory as at the last call.
        """
        if moved or self._session is None:
            self._weights = {name: _weight_array(agent, name) for name in self.graph.weights}
            self._bound_rows = None
        # Convolutions are fast only with weights that ONNX Runtime has repacked, which it does when
        # a session is created. So a graph with convolutions gets a new session for each set of
        # weights. For other layers, a new session would cost more time than it saves.
        if self._session is None or self.graph.constants:
            self._bound_rows = self._binding = self._session = None
            self._constants = [_weight_array(agent, name) for name in self.graph.constants]
            self._checksums = list(map(checksum, self._constants))
            self._session = self._create_session()

    def is_stale(self) -> bool:
        """Whether the weights that ONNX Runtime has copied have changed since `load`."""
        return bool(self._constants) and list(map(checksum, self._constants)) != self._checksums

    def run(self, inputs: Groups, n: int) -> Groups:
        """One step for n rows. The next call overwrites the arrays that this one returns."""
        if n != self._bound_rows:
            return self._bind(inputs, n)
        for group, key, buffer in self._inputs:
            buffer[...] = inputs[group][key]
        self._session.run_with_iobinding(self._binding)
        return self._outputs

    def _create_session(self) -> Any:
        constants = dict(
            zip(self.graph.constants, map(self._ort_value, self._constants), strict=True)
        )
        return onnx_runtime.open_session(self.graph.model, self._n_threads, constants)

    def _bind(self, inputs: Groups, n: int) -> Groups:
        """Allocate buffers for n rows, and take this step. Its results give the output shapes."""
        self._bound_rows = None
        self._inputs: list[tuple[str, str, Array]] = []
        self._outputs: Groups = {}  # views, which also keep the whole buffers alive
        self._binding = self._session.io_binding()
        feeds = self._feeds = dict(self._weights)  # `_feeds` keeps the bound buffers alive
        for name in self.graph.inputs:
            group, _, key = name.partition("/")
            # Padding repeats a real row, since zeros may not be a valid input for the agent.
            rows = np.minimum(np.arange(self.graph.n_rows or n), n - 1)
            feeds[name] = np.ascontiguousarray(inputs[group][key][rows])
            self._inputs.append((group, key, feeds[name][:n]))
        for name, buffer in feeds.items():
            self._binding.bind_ortvalue_input(name, self._ort_value(buffer))

        results = self._session.run(self.graph.outputs, feeds)
        for name, result in zip(self.graph.outputs, results, strict=True):
            group, _, key = name.partition("/")
            buffer = result.copy()
            self._binding.bind_ortvalue_output(name, self._ort_value(buffer))
            self._outputs.setdefault(group, {})[key] = buffer[:n]
        self._bound_rows = n
        return self._outputs

    def _ort_value(self, array: Array) -> Any:
        """Wrap `array` for ONNX Runtime without copying. The array must outlive the result."""
        return self._ort.OrtValue.ortvalue_from_numpy(array)


def _weight_array(agent: Agent, name: str) -> Array:
    """The parameter or buffer of this name, as an array that shares its memory."""
    tensor = operator.attrgetter(name.removeprefix("agent."))(agent)
    if not tensor.is_contiguous():
        tensor.data = tensor.data.contiguous()
    return tensor.detach().numpy()  # type: ignore[no-any-return]
