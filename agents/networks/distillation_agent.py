"""The networks that Distillation Policy Optimization trains.

They represent an action as a *choice*: an index from 0 for a Discrete space, or D numbers in [0, 1]
for a Box. The critic thus sees stored and newly sampled actions on the same scale.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn.functional import softplus

from batchers import Agent, DictTensor
from batchers.distributions import Beta, Categorical

from .encoders import EncoderMaker, Encoders
from .heads import BoxScale, per_row
from .layers import MLP, layer_widths
from .masks import mask_of
from .user_encoder import on_policy

_MIN_STD = 1e-3  # the critic's losses divide by its square


class DistillationAgent(Agent):
    """Outputs `action` and its `choice`. The policy is a Beta, or a categorical if Discrete.

    Where `agent_info["stochastic"]` is false it plays the Beta's mean, or the most likely action.
    It respects an `action_mask` in the observation.

    Args:
        observation_space: any space.
        action_space: Discrete, or a Box of floats with finite bounds.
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
        self.encoders = on_policy((encoder or Encoders)(observation_space))
        if isinstance(action_space, spaces.Discrete):
            self.discrete, self.size, self.start = True, int(action_space.n), action_space.start
        else:
            self.scale = BoxScale(action_space, "dpo", self.encoders)
            self.discrete, self.size = False, self.scale.size
        n_out = self.size if self.discrete else 2 * self.size
        self.layers = MLP([self.encoders.size, *self.widths, n_out], torch.tanh)

    def policy(self, observation: Mapping[str, Tensor]) -> Any:
        """π(·|s) over choices: a `Categorical` or a `Beta`."""
        x = self.layers(self.encoders(observation))
        if self.discrete:
            return Categorical(logits=x, action_mask=mask_of(observation, self.size, self.encoders))
        alpha, beta = (1 + softplus(x)).chunk(2, -1)
        return Beta(alpha=alpha, beta=beta)

    def candidates(
        self, observation: Mapping[str, Tensor], n_draws: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Choices `[n, M, ...]` for an expectation over π, with weights and log π, each `[n, M]`.

        They are `n_draws` samples of equal weight, or every discrete action with its probability.
        """
        policy = self.policy(observation)
        if self.discrete:
            log_prob = policy.logits.log_softmax(-1)
            choices = torch.arange(self.size, device=log_prob.device).expand_as(log_prob)
            return choices, log_prob.detach().exp(), log_prob
        policy = Beta(alpha=policy.alpha[:, None], beta=policy.beta[:, None])
        shape = (-1, n_draws, -1)
        choices = Beta(alpha=policy.alpha.expand(shape), beta=policy.beta.expand(shape)).sample()
        log_prob = policy.log_prob(choices)
        return choices, torch.full_like(log_prob, 1 / n_draws), log_prob

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        policy = self.policy(observation)
        choice = policy.sample()
        if "stochastic" in agent_info:
            best = policy.mode if self.discrete else policy.mean
            choice = per_row(agent_info["stochastic"], choice, best)
        action = choice + int(self.start) if self.discrete else self.scale(2 * choice - 1)
        return {"action": action, "choice": choice}, state


class ChoiceNetwork(nn.Module):
    """Maps an observation and M choices `[n, M, ...]` to outputs `[n, M, n_out]`.

    A continuous choice is an input of the network. Each discrete choice has its own outputs.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        agent: DistillationAgent,
        n_out: int,
        encoder: EncoderMaker | None = None,
    ) -> None:
        super().__init__()
        self.discrete, self.n_out = agent.discrete, n_out
        self.encoders = (encoder or Encoders)(observation_space)
        n_in = self.encoders.size + (0 if agent.discrete else agent.size)
        n_out *= agent.size if agent.discrete else 1
        self.layers = MLP([n_in, *agent.widths, n_out], torch.tanh)

    def forward(self, observation: Mapping[str, Tensor], choices: Tensor) -> Tensor:
        x = self.encoders(observation)
        if self.discrete:
            outputs: Tensor = self.layers(x).unflatten(1, (-1, self.n_out))
            return outputs.take_along_dim(choices[..., None], 1)
        x = x[:, None].expand(-1, choices.shape[1], -1)
        return self.layers(torch.cat([x, 2 * choices - 1], -1))


class GaussianCritic(nn.Module):
    """Predicts the mean Q and the standard deviation of the return, each `[n]`, for a choice."""

    def __init__(
        self,
        observation_space: Space[Any],
        agent: DistillationAgent,
        encoder: EncoderMaker | None = None,
    ) -> None:
        super().__init__()
        self.network = ChoiceNetwork(observation_space, agent, 2, encoder)

    def forward(self, observation: Mapping[str, Tensor], choice: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self.network(observation, choice[:, None])[:, 0].unbind(-1)
        return mean, softplus(std) + _MIN_STD

    def q(self, observation: Mapping[str, Tensor], choices: Tensor) -> Tensor:
        """The mean alone, `[n, M]`, for choices `[n, M, ...]`."""
        return self.network(observation, choices)[..., 0]
