"""An agent's step as a function of plain tensors, its noise among them, which can be exported."""

import numpy as np
import torch
from torch import Tensor, nn

from ...agent import Agent
from ...data.dict_tensor import unchecked
from ...streams import GivenNoise, Kind
from ...worker.graph import Groups

Tensors = dict[str, Tensor]  # by the names that they have in the graph: "group/key"


class Step(nn.Module):
    """Calls the agent as a worker does, but takes its noise from the inputs."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, inputs: Tensors) -> Tensors:
        return self.call(inputs, GivenNoise(list(_group(inputs, "noise").values())))

    def call(self, inputs: Tensors, noise: GivenNoise) -> Tensors:
        """The outputs and the next state, and what `check_choice` needs of each choice."""
        parts = (unchecked(_group(inputs, name)) for name in ("state", "observation", "agent_info"))
        with noise:
            output, state = self.agent(*parts)
        results = {f"output/{key}": tensor for key, tensor in output.items()}
        results |= {f"next_state/{key}": tensor for key, tensor in (state or {}).items()}
        for i, (scores, mask) in enumerate(noise.choices):
            results[f"scores/{i}"] = torch.atleast_2d(scores)
            if mask is not None:
                results[f"mask/{i}"] = torch.atleast_2d(mask)
        return {name: tensor.clone() for name, tensor in results.items()}  # each has its own name

    def draws(self, inputs: Tensors) -> tuple[tuple[str, Kind, tuple[int, ...]], ...]:
        """The key, the kind and one row's shape of each random draw that the step makes."""
        noise = GivenNoise([])
        self.call(inputs, noise)
        return tuple(
            (str(i), kind, tuple(shape[1:])) for i, (kind, shape) in enumerate(noise.asked)
        )


def with_rows(example: Groups, n: int) -> Tensors:
    """The inputs of `example`, with its rows repeated or cut to make n."""
    return {
        f"{group}/{key}": torch.from_numpy(values[np.arange(n) % len(values)])
        for group, part in example.items()
        for key, values in part.items()
    }


def _group(tensors: Tensors, group: str) -> Tensors:
    """Copies of one group's tensors, by key. An agent may edit its inputs."""
    prefix = f"{group}/"
    return {k.removeprefix(prefix): v.clone() for k, v in tensors.items() if k.startswith(prefix)}
