"""The layers that agents are built of."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from .encoders import Encoders, linear

Cell = Literal["gru", "lstm"]
Network = TypeVar("Network", bound=nn.Module)


class Trunk(nn.Module):
    """An encoder for each part of the frame, then two layers. The second may be recurrent."""

    def __init__(self, observation_space: Space[Any], hidden_size: int, cell: Cell | None) -> None:
        super().__init__()
        self.encoders = Encoders(observation_space)
        self.first = linear(self.encoders.size, hidden_size)
        layers: dict[Cell | None, Any] = {None: linear, "gru": nn.GRUCell, "lstm": nn.LSTMCell}
        self.second = layers[cell](hidden_size, hidden_size)
        self.state_size = {None: 0, "gru": hidden_size, "lstm": 2 * hidden_size}[cell]

    def forward(
        self, observation: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Features `[n, hidden_size]` and the next state `[n, state_size]`, if it has one."""
        x = self.first(self.encoders(observation)).tanh()
        if state is None:
            return self.second(x).tanh(), None
        if isinstance(self.second, nn.LSTMCell):
            hidden, memory = self.second(x, state.chunk(2, 1))
            return hidden, torch.cat([hidden, memory], 1)
        hidden = self.second(x, state)
        return hidden, hidden

    def without_memory(self, observation: Mapping[str, Tensor]) -> Tensor:
        """The features alone."""
        if self.state_size:
            raise ValueError("This agent has a memory, so it needs whole rows. Use replay.")
        return self(observation, None)[0]


class MLP(nn.ModuleList):
    """Linear layers of these `sizes`, from the input's to the output's, with `between` between."""

    def __init__(self, sizes: Sequence[int], between: Callable[[Tensor], Tensor]) -> None:
        super().__init__(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        for i, layer in enumerate(self):
            x = layer(self.between(x) if i else x)
        return x


def target_of(network: Network) -> Network:
    """A copy of `network` that no loss can reach."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def polyak_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Polyak averaging: move each weight of `target` the share `tau` of the way to `network`'s."""
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new, tau)
