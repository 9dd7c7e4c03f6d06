"""The agent that DQN trains: a value for each action."""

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
    """Outputs `action` and `q` `[n, A]`, and honours an `action_mask` in the observation.

    It takes any legal action with the probability `agent_info["epsilon"]`, else the best one.
    Without that entry, or where `agent_info["stochastic"]` is false, it is greedy.

    Args:
        observation_space: images get the network of Mnih et al. (2015): convolutions, 512 units.
        action_space: a Discrete one.
        hidden_size: the width of the two layers that anything else gets.
        normalize_observation: whether to standardise numbers by running statistics.
        encoder: as for `ActorCritic`.
        net_arch: likewise.
        cell: `"gru"` or `"lstm"` makes the last of those layers recurrent. As in R2D2, the agent
            then also reads its last action, and its network gives values on a `compressed` scale.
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
        """The value of each action, `[n, A]`, legal or not, for an agent without memory."""
        if self.memory:
            raise ValueError("This agent has a memory, so it needs whole rows. Use replay.")
        return self.layers(self.encoders(observation))

    def action_mask(self, observation: Mapping[str, Tensor]) -> Tensor | None:
        """Which actions are legal, `[n, A]`; `None` if the observation does not say."""
        return mask_of(observation, self.n_actions, self.encoders)

    def forward(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> tuple[dict[str, Tensor], DictTensor]:
        if self.memory:
            features, memory = self.memory(self._inputs(observation), state["memory"])
            q, state = _expanded(self.layers(features)), DictTensor({"memory": memory})
        else:
            q = self.q(observation)
        action_mask = self.action_mask(observation)
        epsilon = agent_info.get("epsilon", 0.0) * agent_info.get("stochastic", True)
        return {"action": epsilon_greedy(q, epsilon, action_mask) + self.start, "q": q}, state

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        assert self.memory is not None  # without one, `replay` takes all steps in one pass
        steps = {key: value.flatten(0, 1) for key, value in observation.items()}
        encoded = self._inputs(steps).unflatten(0, observation["episode_start"].shape)
        return {"q": _expanded(self.layers(self.memory.sequence(encoded, state["memory"])))}

    def _inputs(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The encoder's features and the last action, one-hot. An episode's start has none."""
        features, last = self.encoders(observation), observation["last_action"] - self.start
        taken = last[:, None] == torch.arange(self.n_actions, device=last.device)
        return torch.cat([features, (taken & ~observation["episode_start"][:, None]).float()], 1)


def compressed(value: Tensor) -> Tensor:
    """sign(x) (√(|x| + 1) - 1), on which errors of large and small values count more alike."""
    return value / ((value.abs() + 1).sqrt() + 1)


def _expanded(value: Tensor) -> Tensor:
    """The inverse of `compressed`."""
    return value * (value.abs() + 2)
