"""Twin critics of an observation and an action from any action space."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from .encoders import EncoderMaker, Encoders
from .layers import MLP


class ActionValues(nn.Module):
    """Two estimates of Q(s, a), each `[n]`, for the `action` that is stored with each step.

    The action is encoded as an observation would be: one-hot if it is discrete, and standardised if
    it is continuous.

    Args:
        observation_space: any space.
        action_space: any space.
        widths: the widths of each critic's hidden layers.
        encoder: makes each critic's encoder of observations.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        widths: Sequence[int],
        encoder: EncoderMaker = Encoders,
    ) -> None:
        super().__init__()
        self.actions = Encoders(action_space, find_axes=lambda *_: None, name="action")
        encoders = [encoder(observation_space) for _ in range(2)]
        sizes = [encoders[0].size + self.actions.size, *widths, 1]
        self.encoders = nn.ModuleList(encoders)
        self.layers = nn.ModuleList(MLP(sizes, torch.relu) for _ in encoders)

    def forward(self, steps: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        action = self.actions(steps)
        return tuple(
            layers(torch.cat([encode(steps), action], 1)).squeeze(-1)
            for encode, layers in zip(self.encoders, self.layers, strict=True)
        )
