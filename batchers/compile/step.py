"""Wraps an agent's step as a function of plain tensors, noise included, so it can be exported."""

import numpy as np
import torch
from torch import nn

from ..core.agent import Agent
from ..core.random_streams import GivenNoise, Kind
from .graph import Groups, Tensors, eager_step


class Step(nn.Module):
    """Calls the agent as a worker does, but takes its noise from the inputs."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, inputs: Tensors) -> Tensors:
        results = eager_step(self.agent, inputs)
        # Clone them, so that one tensor returned under two keys becomes two outputs of the graph.
        return {name: tensor.clone() for name, tensor in results.items()}

    def draws(self, inputs: Tensors) -> tuple[tuple[str, Kind, tuple[int, ...]], ...]:
        """The key, the kind and one row's shape of each random draw that the step makes."""
        noise = GivenNoise([])
        eager_step(self.agent, inputs, noise)
        return tuple(
            (str(i), kind, tuple(shape[1:])) for i, (kind, shape) in enumerate(noise.asked)
        )


def with_rows(example: Groups, n: int) -> Tensors:
    """The inputs of `example`, with its rows repeated or truncated to make n."""
    return {
        f"{group}/{key}": torch.from_numpy(values[np.arange(n) % len(values)])
        for group, part in example.items()
        for key, values in part.items()
    }


def nudged(tensors: Tensors, generator: torch.Generator) -> Tensors:
    """Increase each float a little at random, so that variances stay positive and indices valid."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            size = min(float(tensor.abs().nan_to_num().mean()), 1.0) or 0.1
            step = 0.1 * size * torch.rand(tensor.shape, generator=generator, device="cpu")
            result[name] = tensor + step.to(tensor.dtype)
    return result
