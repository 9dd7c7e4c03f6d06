"""A policy and a critic for any observation and action space, with or without memory."""

import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from batchers import Agent, DictTensor, TemporalDictTensor, flatten_space

from .encoders import EncoderMaker, Encoders, observe
from .heads import make_head
from .layers import Cell, Trunk, linear
from .masks import mask_of
from .own_encoder import on_policy


class ActorCritic(Agent):
    """Outputs `action`, `value`, and `logits` (or, for a Box of floats, `mean` and `log_std`).

    It samples its actions, except in rows whose `agent_info["stochastic"]` is false. It honours
    an `action_mask` in the observation or in its frame. By default the policy and the critic share
    nothing, so that the critic's large errors cannot disturb the policy's features.

    Args:
        observation_space: of the environment; `env_spaces` gives both.
        action_space: likewise.
        hidden_size: the width of each network's two layers.
        cell: `"gru"` or `"lstm"` makes the last layer recurrent.
        critic: whether to have a critic, and to output `value`.
        encoder: in place of the ready-made one: a function from the observation space to a module
            that gives features `[n, size]`, and has that `size` as an attribute.
        net_arch: the widths of the layers after the encoder, in place of two of `hidden_size`.
        share_encoder: whether the critic reads the policy's encoder, and trains it too.
        log_std_init: for a Box, the logarithm of the first deviation, in half-widths of the Box.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        hidden_size: int = 64,
        cell: Cell | None = None,
        critic: bool = True,
        *,
        encoder: EncoderMaker | None = None,
        net_arch: Sequence[int] | None = None,
        share_encoder: bool = False,
        log_std_init: float = 0.0,
    ) -> None:
        super().__init__()
        if cell not in (None, "gru", "lstm"):
            raise ValueError(f'cell is {cell!r}. Give "gru", "lstm", or None for no memory.')
        self.arguments: dict[str, Any] = {
            "hidden_size": hidden_size,
            "cell": cell,
            "critic": critic,
        }
        self.arguments |= {"net_arch": net_arch, "share_encoder": share_encoder}
        widths = [hidden_size] * 2 if net_arch is None else net_arch
        make_encoder = encoder or Encoders
        self.actor = Trunk(on_policy(make_encoder(observation_space)), widths, cell)
        parts = flatten_space(action_space, "action").items()
        heads = (make_head(space, self.actor.size, key, log_std_init) for key, space in parts)
        self.heads: Any = nn.ModuleList(heads)
        self.critic: Trunk | None = None
        self.value: nn.Linear | None = None
        if critic:
            own = (
                self.actor.encoders if share_encoder else on_policy(make_encoder(observation_space))
            )
            self.critic, self.value = Trunk(own, widths, cell), linear(self.actor.size, 1, gain=1.0)
        self._n_choices: list[Any] = [head.n_choices for head in self.heads]

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        trunks = {"actor": self.actor, "critic": self.critic}
        return {
            name: self.heads[0].layer.weight.new_zeros(n, trunk.state_size)
            for name, trunk in trunks.items()
            if trunk is not None and trunk.state_size
        }

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        output, next_state = self._outputs(observation, state)
        stochastic = agent_info.get("stochastic")
        for head, action_mask in self._masked_heads(observation):
            output[head.key] = head.act(output, stochastic, action_mask)
        return output, next_state if state else {}

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        size = observation["episode_start"].shape
        steps = {key: value.flatten(0, 1) for key, value in observation.items()}
        encoded = self.actor.encoders(steps).unflatten(0, size)
        features = self.actor.sequence(encoded, state["actor"]).flatten(0, 1)
        output = {k: v.unflatten(0, size) for k, v in self._parameters_of(features, steps).items()}
        if self.critic is not None and self.value is not None:
            if self.critic.encoders is not self.actor.encoders:
                encoded = self.critic.encoders(steps).unflatten(0, size)
            output["value"] = self.value(self.critic.sequence(encoded, state["critic"])).squeeze(-1)
        return output

    def policy(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Only the distribution's parameters, `[n, ...]`, for an agent without memory."""
        self._require_no_memory()
        features, _ = self.actor(self.actor.encoders(observation), None)
        return self._parameters_of(features, observation)

    def values(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Only `value`, `[n]`, for an agent without memory."""
        if self.critic is None or self.value is None:
            raise ValueError("This agent has no critic. Make it with critic=True.")
        self._require_no_memory()
        features, _ = self.critic(self.critic.encoders(observation), None)
        return self.value(features).squeeze(-1)

    def policy_and_values(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `policy` and `values` give, with a single pass through a shared encoder."""
        self._require_no_memory()
        return self._outputs(observation, {})[0]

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

    def _outputs(
        self, observation: Mapping[str, Tensor], state: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every output but the action, and the next state."""
        next_state, encoded = {}, self.actor.encoders(observation)
        features, next_state["actor"] = self.actor(encoded, state.get("actor"))
        output = self._parameters_of(features, observation)
        if self.critic is not None and self.value is not None:
            if self.critic.encoders is not self.actor.encoders:
                encoded = self.critic.encoders(observation)
            features, next_state["critic"] = self.critic(encoded, state.get("critic"))
            output["value"] = self.value(features).squeeze(-1)
        return output, next_state

    def _parameters_of(
        self, features: Tensor, observation: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        heads = self._masked_heads(observation)
        return {k: v for head, action_mask in heads for k, v in head(features, action_mask).items()}

    def _require_no_memory(self) -> None:
        if self.actor.state_size:
            raise ValueError("This agent has a memory, so it needs whole rows. Use replay.")

    def _masked_heads(self, observation: Mapping[str, Tensor]) -> Iterable[tuple[Any, Any]]:
        """Each head, with its part of the action mask or with `None`."""
        mask = mask_of(observation, sum(self._n_choices), self.actor.encoders)
        if mask is None:
            return zip(self.heads, itertools.repeat(None))
        ends = itertools.pairwise([0, *itertools.accumulate(self._n_choices)])
        return zip(self.heads, (mask[:, start:stop] for start, stop in ends), strict=True)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)
