"""A policy and a critic for any observation and action space, with or without memory."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import Agent, DictTensor, TemporalDictTensor, flatten_space

from .encoders import linear, observe
from .heads import make_head
from .networks import Cell, Trunk


class ActorCritic(Agent):
    """Outputs `action`, `value`, and `logits` (or, for a Box of floats, `mean` and `log_std`).

    It samples its actions, except in rows whose `agent_info["stochastic"]` is false. With a
    Discrete action space it honours an `action_mask` in the observation. The policy and the critic
    share nothing, so the critic's large errors cannot disturb the policy's features.

    Args:
        observation_space: of the environment; `env_spaces` gives both.
        action_space: likewise.
        hidden_size: the width of each network's two layers.
        cell: `"gru"` or `"lstm"` makes the second layer recurrent.
        critic: whether to have a critic, and to output `value`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        hidden_size: int = 64,
        cell: Cell | None = None,
        critic: bool = True,
    ) -> None:
        super().__init__()
        if cell not in (None, "gru", "lstm"):
            raise ValueError(f'cell is {cell!r}. Give "gru", "lstm", or None for no memory.')
        self.arguments = {"hidden_size": hidden_size, "cell": cell, "critic": critic}
        self.actor = Trunk(observation_space, hidden_size, cell)
        parts = flatten_space(action_space, "action")
        self.heads: Any = nn.ModuleList(make_head(s, hidden_size, key) for key, s in parts.items())
        self.critic = Trunk(observation_space, hidden_size, cell) if critic else None
        self.value = linear(hidden_size, 1, gain=1.0) if critic else None
        self.maskable = isinstance(action_space, spaces.Discrete)

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        trunks = {"actor": self.actor, "critic": self.critic}
        return {
            name: trunk.first.weight.new_zeros(n, trunk.state_size)
            for name, trunk in trunks.items()
            if trunk is not None and trunk.state_size
        }

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        memory, next_state = dict(state.items()), {}
        action_mask = self._action_mask(observation)
        stochastic = agent_info.get("stochastic")

        output: dict[str, Tensor] = {}
        features, next_state["actor"] = self.actor(observation, memory.get("actor"))
        for head in self.heads:
            output |= head(features, action_mask)
            output[head.key] = head.act(output, stochastic, action_mask)
        if self.critic is not None and self.value is not None:
            features, next_state["critic"] = self.critic(observation, memory.get("critic"))
            output["value"] = self.value(features).squeeze(-1)
        return output, next_state if memory else {}

    def policy(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Only the distribution's parameters, `[n, ...]`, for an agent without memory."""
        features = self.actor.without_memory(observation)
        action_mask = self._action_mask(observation)
        return {k: v for head in self.heads for k, v in head(features, action_mask).items()}

    def values(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Only `value`, `[n]`, for an agent without memory."""
        if self.critic is None or self.value is None:
            raise ValueError("This agent has no critic. Make it with critic=True.")
        return self.value(self.critic.without_memory(observation)).squeeze(-1)

    def for_acting(self) -> "ActorCritic":
        """An agent that shares this one's policy, and spares the workers its critic.

        An agent with memory stays whole: `replay` needs the critic's state too.
        """
        # `deepcopy` shares what its second argument lists, so the copy has our layers, not its own.
        shared = (*self.children(), *self.parameters(), *self.buffers())
        actor = copy.deepcopy(self, {id(part): part for part in shared})
        if not self.actor.state_size:
            actor.critic = actor.value = None
        return actor

    def observe(self, batch: TemporalDictTensor, /) -> None:
        """Update the running mean and deviation by which observed floats are standardised.

        Call it after learning from `batch`, so that `replay` sees what the acting agent saw.
        """
        observe(batch, self)

    def log_prob(self, output: Mapping[str, Tensor], actions: Mapping[str, Tensor]) -> Tensor:
        """log π(a|s), one per step, for the whole action.

        Args:
            output: what `replay` or `policy` returned.
            actions: the batch, which holds the actions that were taken.
        """
        return _total(head.log_prob(output, actions[head.key]) for head in self.heads)

    def entropy(self, output: Mapping[str, Tensor]) -> Tensor:
        """The entropy of the policy in `output`, one per step, for the whole action."""
        return _total(head.entropy(output) for head in self.heads)

    def kl(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Tensor:
        """KL(old ‖ new) between the policies in two outputs, one per step, for the whole action."""
        return _total(head.kl(old, new) for head in self.heads)

    def _action_mask(self, observation: Mapping[str, Tensor]) -> Tensor | None:
        masked = self.maskable and "action_mask" in observation
        return observation["action_mask"] if masked else None


def _total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)
