"""An agent's step as an ONNX model with its weights inside, for use without this library."""

import contextlib
from collections.abc import Mapping

import torch
from onnxscript import ir, optimizer
from torch import Tensor

from ..core.agent import Agent
from ..core.random_streams import GivenNoise, torch_noise
from ..data.dict_tensor import unchecked
from ..weights.copying import copy_agent
from . import onnx_runtime, translation
from .compiler import PURE_FORWARD
from .graph import Groups, Tensors, eager_step, step_difference
from .refusals import ONE_AT_A_TIME, NotCompilable, explained
from .side_effects import refuse_side_effects
from .step import Step, nudged, with_rows

N_PLAYED = 8  # the steps for which the model is played against the agent


class _WithoutNoise(Step):
    """Takes and gives tensors by the names of a model that stands alone."""

    def forward(self, inputs: Tensors) -> Tensors:
        return self.with_noise(inputs, [])

    def with_noise(self, inputs: Tensors, noise: list[Tensor]) -> Tensors:
        results = eager_step(self.agent, inputs, GivenNoise(noise)).items()
        return {k: v.clone() for k, v in results if k.startswith(("output/", "next_state/"))}


@torch.no_grad()
def standalone(agent: Agent, observation: Mapping[str, Tensor]) -> bytes:
    """See `to_onnx`."""
    step = _WithoutNoise(copy_agent(agent))
    state = step.agent.initial_state(unchecked({}), len(observation["reward"]))
    if any(tensor.any() for tensor in state.values()):
        raise ValueError(
            f"The initial_state of {type(agent).__name__} is not all zeros, which whoever runs the "
            'model would feed. Return zeros, and put your own state where "episode_start" is true.'
        )
    parts = {"state": state, "observation": observation}
    example: Groups = {
        group: {key: tensor.numpy(force=True) for key, tensor in part.items()}
        for group, part in parts.items()
    }
    inputs = with_rows(example, 3)
    with explained(agent, "exported", "In Python, the agent plays as it is."), ONE_AT_A_TIME:
        refuse_side_effects(step.agent, lambda: step(inputs), lambda: step(inputs))
        expected = step(inputs)
        _refuse_noise(step, inputs, expected)
        program = translation.trace(step, inputs, max_rows=2**20)
        names = [name.removeprefix("observation/") for name in inputs]
        outputs = [name.removeprefix("output/") for name in expected]
        model = translation.translate(program, names, outputs)
        translation.simplify(model)
        _drop_unread_inputs(model.graph)
        _play_against(step, model, example, list(expected))
        _drop_unused_state(model)
    return translation.as_bytes(model)


def _play_against(step: _WithoutNoise, model: ir.Model, example: Groups, names: list[str]) -> None:
    """Raise unless `model` acts as the agent does: on one row, and for some steps on all rows."""
    with translation.running(model):
        session = onnx_runtime.open_session(translation.as_bytes(model))
    read = {value.name for value in session.get_inputs()}

    def compare(inputs: Tensors) -> Tensors:
        """The next state."""
        feeds = {name.removeprefix("observation/"): rows.numpy() for name, rows in inputs.items()}
        with translation.running(model):
            found = session.run(None, {name: feeds[name] for name in read})
        results: Groups = {"next_state": {}}
        for name, values in zip(names, found, strict=True):
            group, _, key = name.partition("/")
            results.setdefault(group, {})[key] = values
        if difference := step_difference(step.agent, inputs, results):
            raise NotCompilable(None, difference, PURE_FORWARD)
        return {f"state/{k}": torch.from_numpy(v) for k, v in results["next_state"].items()}

    compare(with_rows(example, 1))
    inputs = with_rows(example, max(len(example["observation"]["reward"]), 2))
    for _ in range(N_PLAYED if example["state"] else 1):  # each row goes on to the next observation
        inputs = {name: rows.roll(-1, 0) for name, rows in inputs.items()} | compare(inputs)
    inputs, is_valid = nudged(inputs, torch.Generator().manual_seed(0)), False
    with contextlib.suppress(Exception):  # an agent need not take made-up inputs
        is_valid = bool(step(inputs))
    if is_valid:
        compare(inputs)


def _drop_unused_state(model: ir.Model) -> None:
    """Remove each part of the state on which no output ever depends, such as a critic's."""
    graph = model.graph
    next_states = {v.name: v for v in graph.outputs if str(v.name).startswith("next_state/")}
    pending, needed = [v for v in graph.outputs if v.name not in next_states], set()
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if (node := value.producer()) is None:  # a state's input needs the step before it
            pending += [part for name, part in next_states.items() if name == f"next_{value.name}"]
        elif not _counts_rows(node):
            inner = (n for part in node.attributes.values() for n in _nodes_in(part))
            pending += [v for each in (node, *inner) for v in each.inputs if v is not None]
    for value in [value for value in next_states.values() if value not in needed]:
        graph.outputs.remove(value)
    optimizer.remove_unused_nodes(model)
    _drop_unread_inputs(graph)


def _nodes_in(attribute: ir.Attr) -> list[ir.Node]:
    """The nodes of a branch or of a loop's body, if `attribute` is one."""
    is_graph = attribute.type == ir.AttributeType.GRAPH
    return list(attribute.as_graph().all_nodes()) if is_graph else []


def _counts_rows(node: ir.Node) -> bool:
    return node.op_type == "Shape" and node.attributes.get_int("end") == 1


def _drop_unread_inputs(graph: ir.Graph) -> None:
    """Torch takes the number of rows from any input, even one whose values are never read."""
    read = [value for value in graph.inputs if not all(map(_counts_rows, value.consumers()))]
    for value in [value for value in graph.inputs if read and value not in read]:
        value.replace_all_uses_with(read[0])
        graph.inputs.remove(value)


def _refuse_noise(step: _WithoutNoise, inputs: Tensors, expected: Tensors) -> None:
    generator, n = torch.Generator().manual_seed(0), len(inputs["observation/reward"])
    for _ in range(8):
        draws = step.draws(inputs)
        noise = [torch_noise(kind, (n, *shape), generator) for _, kind, shape in draws]
        for name, found in step.with_noise(inputs, [*map(torch.from_numpy, noise)]).items():
            if not found.isclose(expected[name], 0, 0, equal_nan=True).all():
                raise NotCompilable(
                    None, f'"{name.partition("/")[2]}" is random.',
                    "Have it act greedily, such as with the mode of its distribution.",
                )  # fmt: skip
