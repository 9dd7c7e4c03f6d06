"""The agent that DQN trains, which outputs a Q-value for each action."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from batchers import Agent, DictTensor
from batchers.exploration import epsilon_greedy

from .encoders import EncoderMaker, ready_made
from .layers import MLP, Cell, Trunk, layer_widths
from .masks import mask_of, require_discrete


class QAgent(Agent):
    """Outputs `action` and `q` `[n, A]`, and respects an `action_mask` in the observation.

    It is epsilon-greedy: it takes a random legal action with the probability
    `agent_info["epsilon"]`, and otherwise the best one. Without that entry, or where
    `agent_info["stochastic"]` is false, it is greedy.

    Args:
        observation_space: any space. Images get the network of Mnih et al. (2015), which has
            convolutions and a layer of 512 units.
        action_space: a Discrete space.
        hidden_size: the width of the two hidden layers, for observations other than images.
        normalize_observation: whether to standardise observations with running statistics.
        encoder: as for `ActorCritic`.
        net_arch: as for `ActorCritic`.
        cell: `"gru"` or `"lstm"` makes the last of those layers recurrent. As in R2D2, the agent
            then also reads its last action, and its network predicts rescaled values (see
            `compressed`).
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        hidden_size: int = 128,
        normalize_observation: bool = True,
        *,
        encoder: EncoderMaker | None = None,
        net_arch: Sequence[int] | None = None,
        cell: Cell | None = None,
    ) -> None:
        super().__init__()
        self.start, self.n_actions = require_discrete(action_space)
        encoder = ready_made(encoder, image_size=512, normalize=normalize_observation)
        self.encoders = encoder(observation_space)
        # The convolutions already end in a hidden layer, so images need only a recurrent one.
        n_layers = int(bool(cell)) if getattr(self.encoders, "only_images", False) else 2
        widths = layer_widths(hidden_size, net_arch, n_layers)
        self.arguments: dict[str, Any] = {"net_arch": widths, "cell": cell}
        self.arguments["normalize_observation"] = normalize_observation
        self.memory = Trunk(self.encoders, widths, cell, self.n_actions) if cell else None
        sizes = [self.memory.size] if self.memory else [self.encoders.size, *widths]
        self.layers = MLP([*sizes, self.n_actions], torch.relu)

    def initial_state(self, agent_info: DictTensor, n: int) -> dict[str, Tensor]:
        weight = next(self.layers.parameters())
        return {"memory": weight.new_zeros(n, self.memory.state_size)} if self.memory else {}

    def q(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The Q-values `[n, A]` of all actions, legal or not. The agent must not be recurrent."""
        if self.memory:
            raise ValueError(
                "This agent is recurrent, so it needs whole sequences. Use batchers.replay."
            )
        return self.layers(self.encoders(observation))

    def action_mask(self, observation: Mapping[str, Tensor]) -> Tensor | None:
        """The mask `[n, A]` of legal actions, or `None` if the observation has no mask."""
        return mask_of(observation, self.n_actions, self.encoders)

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        if self.memory:
            features, hidden = self.memory(self._inputs(observation), state["memory"])
            q, state = _uncompressed(self.layers(features)), DictTensor({"memory": hidden})
        else:
            q = self.q(observation)
        action_mask = self.action_mask(observation)
        epsilon = agent_info.get("epsilon", 0.0) * agent_info.get("stochastic", True)
        return {"action": epsilon_greedy(q, epsilon, action_mask) + self.start, "q": q}, state

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        assert self.memory is not None  # `replay` calls this only for a recurrent agent
        steps = {key: value.flatten(0, 1) for key, value in observation.items()}
        encoded = self._inputs(steps).unflatten(0, observation["episode_start"].shape)
        return {"q": _uncompressed(self.layers(self.memory.sequence(encoded, state["memory"])))}

    def _inputs(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The encoder's features and the one-hot last action, which is zero at a reset."""
        features, last = self.encoders(observation), observation["last_action"] - self.start
        taken = last[:, None] == torch.arange(self.n_actions, device=last.device)
        return torch.cat([features, (taken & ~observation["episode_start"][:, None]).float()], 1)


def compressed(value: Tensor) -> Tensor:
    """Value rescaling, sign(x) (√(|x| + 1) - 1), so that large values do not dominate the loss."""
    return value / ((value.abs() + 1).sqrt() + 1)


def _uncompressed(value: Tensor) -> Tensor:
    """The inverse of `compressed`."""
    return value * (value.abs() + 2)
