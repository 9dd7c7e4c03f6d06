"""The agent of DDPG and TD3, and their critics. They work with actions scaled to [-1, 1]."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from batchers import Agent, DictTensor
from batchers.distributions import rand
from batchers.exploration import gaussian_noise, ornstein_uhlenbeck

from .encoders import EncoderMaker, Encoders
from .heads import BoxScale, per_row
from .layers import MLP, layer_widths
from .squashed_agent import SquashedAgent

Noise = Literal["gaussian", "ornstein-uhlenbeck"]


class DeterministicAgent(Agent):
    """Outputs `action`, and `unit_action` `[n, D]`, which is that action scaled to [-1, 1].

    It adds noise with the standard deviation `agent_info["sigma"]` to its policy's action, and
    clips the result. Where `agent_info["uniform"]` is true it takes uniformly random actions.
    Without `sigma`, or where `agent_info["stochastic"]` is false, it adds no noise.

    Args:
        observation_space: any space.
        action_space: a Box of floats with finite bounds.
        hidden_size: the width of its two hidden layers.
        noise: Gaussian noise is independent at each step. Ornstein-Uhlenbeck noise is correlated
            over time: it is kept in the agent's state, and starts each episode at zero.
        encoder: as for `ActorCritic`.
        net_arch: as for `ActorCritic`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        hidden_size: int = 256,
        noise: Noise = "gaussian",
        *,
        encoder: EncoderMaker | None = None,
        net_arch: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.widths = layer_widths(hidden_size, net_arch)
        self.arguments = {"net_arch": self.widths, "noise": noise}
        self.encoders = (encoder or Encoders)(observation_space)
        self.scale = BoxScale(action_space, "td3 or ddpg", self.encoders)
        self.drifts = noise == "ornstein-uhlenbeck"
        self.layers = _layers(self.encoders.size, self.widths, self.scale.size)

    def policy(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The noise-free action μ(s), `[n, D]`, in [-1, 1]."""
        return self.layers(self.encoders(observation)).tanh()

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        return {"noise": self.scale.low.new_zeros(n, self.scale.size)} if self.drifts else {}

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        unit = self.policy(observation)
        sigma = agent_info.get("sigma", 0.0) * agent_info.get("stochastic", True)
        if self.drifts:
            noise = ornstein_uhlenbeck(state["noise"], sigma)
        else:
            noise = gaussian_noise(unit, sigma)
        unit = (unit + noise).clamp(-1, 1)  # the buffer stores the action that was taken
        if "uniform" in agent_info:
            unit = per_row(agent_info["uniform"], 2 * rand(*unit.shape).to(unit) - 1, unit)
        output = {"action": self.scale(unit), "unit_action": unit}
        return output, {"noise": noise} if self.drifts else {}


class Critic(nn.Module):
    """Q(s, a) `[n]` of an observation and a `unit_action` `[n, D]`, with the widths of `agent`."""

    def __init__(
        self,
        observation_space: Space[Any],
        agent: DeterministicAgent | SquashedAgent,
        encoder: EncoderMaker | None = None,
    ) -> None:
        super().__init__()
        self.encoders = (encoder or Encoders)(observation_space)
        self.layers = _layers(self.encoders.size + agent.scale.size, agent.widths, 1)

    def forward(self, observation: Mapping[str, Tensor], unit_action: Tensor) -> Tensor:
        inputs = torch.cat([self.encoders(observation), unit_action], 1)
        return self.layers(inputs).squeeze(-1)


class TwinCritic(nn.Module):
    """Two `Critic`s, for clipped double Q-learning: their minimum reduces overestimation."""

    def __init__(
        self,
        observation_space: Space[Any],
        agent: DeterministicAgent | SquashedAgent,
        encoder: EncoderMaker | None = None,
    ) -> None:
        super().__init__()
        self.first = Critic(observation_space, agent, encoder)
        self.second = Critic(observation_space, agent, encoder)

    def forward(
        self, observation: Mapping[str, Tensor], unit_action: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.first(observation, unit_action), self.second(observation, unit_action)


def _layers(n_in: int, widths: Sequence[int], n_out: int) -> MLP:
    layers = MLP([n_in, *widths, n_out], torch.relu)
    for weights in layers[-1].parameters():  # start near zero, where tanh does not saturate
        nn.init.uniform_(weights, -0.003, 0.003)
    return layers
