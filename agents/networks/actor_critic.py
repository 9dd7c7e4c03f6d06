"""A policy and a critic for any observation and action space, feed-forward or recurrent."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from batchers import Agent, DictTensor, TemporalDictTensor

from .encoders import EncoderMaker, Encoders, observe
from .heads import Heads
from .layers import Cell, Trunk, layer_widths, linear
from .user_encoder import on_policy


class ActorCritic(Agent):
    """Outputs `action`, `value`, and `logits` (or, for a Box of floats, `mean` and `log_std`).

    It samples its actions, except in rows whose `agent_info["stochastic"]` is false. It respects an
    `action_mask` in the observation or in its frame. By default the policy and the critic share
    nothing, so that the critic's large errors cannot disturb the policy's features.

    Args:
        observation_space: the environment's observation space. `env_spaces` returns both spaces.
        action_space: the environment's action space.
        hidden_size: the width of each network's two hidden layers.
        cell: `"gru"` or `"lstm"` makes the last layer recurrent.
        critic: whether to have a critic, and to output `value`.
        encoder: replaces the ready-made encoder. It is a function that takes the observation space
            and returns a module. That module outputs features `[n, size]`, and has `size` as an
            attribute.
        net_arch: the widths of the layers after the encoder, in place of two of `hidden_size`.
        share_encoder: whether the critic reads the policy's encoder, and trains it too.
        log_std_init: the initial log standard deviation of Box actions, in units of half the Box's
            width.
        critic_encoder: makes the critic's encoder, if that differs from the policy's.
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
        critic_encoder: EncoderMaker | None = None,
    ) -> None:
        super().__init__()
        if cell not in (None, "gru", "lstm"):
            raise ValueError(
                f'cell is {cell!r}. Give "gru", "lstm", or None for a feed-forward network.'
            )
        widths = layer_widths(hidden_size, net_arch)
        self.arguments: dict[str, Any] = {"net_arch": widths, "cell": cell, "critic": critic}
        self.arguments["share_encoder"] = share_encoder
        make_encoder = encoder or Encoders
        self.actor = Trunk(on_policy(make_encoder(observation_space)), widths, cell)
        self.heads = Heads(action_space, self.actor.size, log_std_init)
        self.critic: Trunk | None = None
        self.value: nn.Linear | None = None
        if critic:
            make_encoder = critic_encoder or make_encoder
            encoders = self.actor.encoders if share_encoder else make_encoder(observation_space)
            self.critic = Trunk(on_policy(encoders), widths, cell)
            self.value = linear(self.actor.size, 1, gain=1.0)

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        trunks = {"actor": self.actor, "critic": self.critic}
        return {
            name: next(self.heads.parameters()).new_zeros(n, trunk.state_size)
            for name, trunk in trunks.items()
            if trunk is not None and trunk.state_size
        }

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        output, next_state = self._outputs(observation, state)
        stochastic = agent_info.get("stochastic")
        for head, action_mask in self.heads.with_masks(observation, self.actor.encoders):
            output[head.key] = head.act(output, stochastic, action_mask)
        return output, next_state if state else {}

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        size = observation["episode_start"].shape
        steps = {key: value.flatten(0, 1) for key, value in observation.items()}
        encoded = self.actor.encoders(steps).unflatten(0, size)
        features = self.actor.sequence(encoded, state["actor"]).flatten(0, 1)
        output = {
            k: v.unflatten(0, size)
            for k, v in self._distribution_parameters(features, steps).items()
        }
        if self.critic is not None and self.value is not None:
            if self.critic.encoders is not self.actor.encoders:
                encoded = self.critic.encoders(steps).unflatten(0, size)
            output["value"] = self.value(self.critic.sequence(encoded, state["critic"])).squeeze(-1)
        return output

    def policy(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters `[n, ...]` of the action distribution. The agent must not be recurrent."""
        self._require_feed_forward()
        features, _ = self.actor(self.actor.encoders(observation), None)
        return self._distribution_parameters(features, observation)

    def values(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The state values `[n]`. The agent must not be recurrent."""
        if self.critic is None or self.value is None:
            raise ValueError("This agent has no critic. Make it with critic=True.")
        self._require_feed_forward()
        features, _ = self.critic(self.critic.encoders(observation), None)
        return self.value(features).squeeze(-1)

    def policy_and_values(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The results of `policy` and `values`, with a single pass through a shared encoder."""
        self._require_feed_forward()
        return self._outputs(observation, {})[0]

    def for_acting(self) -> "ActorCritic":
        """A view of this agent for the workers: it shares the policy, and omits the critic.

        A recurrent agent keeps its critic, because `replay` needs the critic's hidden state too.
        """
        # `deepcopy` does not copy the objects in its memo, so the result shares our layers.
        shared = (*self.children(), *self.parameters(), *self.buffers())
        actor = copy.deepcopy(self, {id(part): part for part in shared})
        if not self.actor.state_size:
            actor.critic = actor.value = None
        return actor

    def observe(self, batch: TemporalDictTensor, /) -> None:
        """Update the running mean and standard deviation that normalise the observations.

        Call it after learning from `batch`, so that `replay` sees what the acting agent saw.
        """
        observe(batch, self)

    def log_prob(self, output: Mapping[str, Tensor], actions: Mapping[str, Tensor]) -> Tensor:
        """log π(a|s), one per step, for the joint action.

        Args:
            output: what `replay` or `policy` returned.
            actions: the batch, which holds the actions that were taken.
        """
        return self.heads.log_prob(output, actions)

    def entropy(self, output: Mapping[str, Tensor]) -> Tensor:
        """The entropy of the policy in `output`, one per step, for the joint action."""
        return self.heads.entropy(output)

    def kl(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Tensor:
        """KL(old ‖ new) between the policies in two outputs, one per step, for the joint action."""
        return self.heads.kl(old, new)

    def _outputs(
        self, observation: Mapping[str, Tensor], state: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """All outputs except the action, and the next hidden state."""
        next_state, encoded = {}, self.actor.encoders(observation)
        features, next_state["actor"] = self.actor(encoded, state.get("actor"))
        output = self._distribution_parameters(features, observation)
        if self.critic is not None and self.value is not None:
            if self.critic.encoders is not self.actor.encoders:
                encoded = self.critic.encoders(observation)
            features, next_state["critic"] = self.critic(encoded, state.get("critic"))
            output["value"] = self.value(features).squeeze(-1)
        return output, next_state

    def _distribution_parameters(
        self, features: Tensor, observation: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        heads = self.heads.with_masks(observation, self.actor.encoders)
        return {k: v for head, action_mask in heads for k, v in head(features, action_mask).items()}

    def _require_feed_forward(self) -> None:
        if self.actor.state_size:
            raise ValueError(
                "This agent is recurrent, so it needs whole sequences. Use batchers.replay."
            )
