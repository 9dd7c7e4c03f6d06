"""The agent that soft actor-critic trains: a tanh-squashed Gaussian policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from batchers import Agent, DictTensor
from batchers.distributions import SquashedGaussian, rand

from .encoders import EncoderMaker, Encoders
from .heads import BoxScale, per_row
from .layers import MLP, layer_widths


class SquashedAgent(Agent):
    """Outputs `action`, and `unit_action` `[n, D]`, which is that action scaled to [-1, 1].

    It samples from its policy. Where `agent_info["stochastic"]` is false it plays the policy's
    mode, and where `agent_info["uniform"]` is true it takes uniformly random actions.

    Args:
        observation_space: any space.
        action_space: a Box of floats with finite bounds.
        hidden_size: the width of its two hidden layers.
        encoder: as for `ActorCritic`.
        net_arch: as for `ActorCritic`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        hidden_size: int = 256,
        *,
        encoder: EncoderMaker | None = None,
        net_arch: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.widths = layer_widths(hidden_size, net_arch)
        self.arguments = {"net_arch": self.widths}
        self.encoders = (encoder or Encoders)(observation_space)
        self.scale = BoxScale(action_space, "sac", self.encoders)
        self.layers = MLP([self.encoders.size, *self.widths, 2 * self.scale.size], torch.relu)

    def policy(self, observation: Mapping[str, Tensor]) -> SquashedGaussian:
        """π(·|s) over `unit_action`."""
        mean, log_std = self.layers(self.encoders(observation)).chunk(2, -1)
        return SquashedGaussian(mean=mean, std=log_std.clamp(-20, 2).exp())

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        policy = self.policy(observation)
        unit = policy.sample()
        if "stochastic" in agent_info:
            unit = per_row(agent_info["stochastic"], unit, policy.mode)
        if "uniform" in agent_info:
            unit = per_row(agent_info["uniform"], 2 * rand(*unit.shape).to(unit) - 1, unit)
        return {"action": self.scale(unit), "unit_action": unit}, state
