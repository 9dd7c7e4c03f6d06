"""An agent's step as an ONNX model with its weights inside, for use without this library."""

from collections.abc import Mapping

import torch
from onnxscript import ir, optimizer
from torch import Tensor

from ...agent import Agent
from ...data.dict_tensor import unchecked
from ...streams import GivenNoise, torch_noise
from ...worker.graph import Groups
from ...worker.weights import copy_agent
from . import export
from .compiler import ONE_AT_A_TIME
from .refusals import refusal
from .side_effects import refuse_side_effects
from .step import Step, Tensors, with_rows


class _WithoutNoise(Step):
    """Takes and gives tensors by the names of a model that stands alone."""

    def forward(self, inputs: Tensors) -> Tensors:
        return self.with_noise(inputs, [])

    def with_noise(self, inputs: Tensors, noise: list[Tensor]) -> Tensors:
        results = self.call(inputs, GivenNoise(noise)).items()
        return {k: v for k, v in results if k.startswith(("output/", "next_state/"))}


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
    with ONE_AT_A_TIME:
        refuse_side_effects(step.agent, lambda: step(inputs), lambda: step(inputs))
        expected = step(inputs)
        _refuse_noise(step, inputs, expected)
        program = export.trace(step, inputs, max_rows=2**20)
        names = [name.removeprefix("observation/") for name in inputs]
        outputs = [name.removeprefix("output/") for name in expected]
        model = export.translate(step.agent, program, names, outputs)
    optimizer.optimize(model)
    _drop_unread_inputs(model.graph)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # which holds the paths of the exporting machine's files
    return export.as_bytes(model)


def _drop_unread_inputs(graph: ir.Graph) -> None:
    """Torch takes the number of rows from any input, even one whose values are never read."""

    def counts_rows(node: ir.Node) -> bool:
        return node.op_type == "Shape" and node.attributes.get_int("end") == 1

    read = [value for value in graph.inputs if not all(map(counts_rows, value.consumers()))]
    for value in [value for value in graph.inputs if read and value not in read]:
        value.replace_all_uses_with(read[0])
        graph.inputs.remove(value)


def _refuse_noise(step: _WithoutNoise, inputs: Tensors, expected: Tensors) -> None:
    generator, n = torch.Generator().manual_seed(0), len(inputs["observation/reward"])
    for _ in range(8):
        draws = step.draws(inputs)
        noise = [torch_noise(kind, (n, *shape), generator) for _, kind, shape in draws]
        for name, found in step.with_noise(inputs, [*map(torch.from_numpy, noise)]).items():
            if not found.equal(expected[name]):
                raise refusal(
                    step.agent, None, f'"{name.partition("/")[2]}" is random.',
                    "Have it act greedily, such as with the mode of its distribution.",
                )  # fmt: skip
