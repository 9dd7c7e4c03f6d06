"""The layers that agents are built of."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

Cell = Literal["gru", "lstm"]
Network = TypeVar("Network", bound=nn.Module)


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights of scale `gain`, and no bias to begin with."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def layer_widths(hidden_size: int, net_arch: Sequence[int] | None, n_layers: int = 2) -> list[int]:
    """The widths of a network's hidden layers: `net_arch`, or else `n_layers` of `hidden_size`."""
    return [hidden_size] * n_layers if net_arch is None else list(net_arch)


class Trunk(nn.Module):
    """An encoder, then layers of these `widths`. With a `cell`, the last of them is recurrent.

    The first layer takes `extra` numbers beside the encoder's features.

    Attributes:
        size: the number of features that it gives.
        state_size: that of its state; 0 without a cell.
    """

    def __init__(
        self, encoders: Any, widths: Sequence[int], cell: Cell | None, extra: int = 0
    ) -> None:
        super().__init__()
        if cell and not widths:
            raise ValueError("net_arch is empty, but a memory is its last layer. Give a width.")
        self.encoders, sizes = encoders, [encoders.size + extra, *widths]
        # Checkpoints know the first two layers by these names.
        self._names = ["first", "second", *(f"layer{i}" for i in range(3, len(sizes)))]
        del self._names[len(widths) :]
        kinds: dict[Cell | None, Any] = {None: linear, "gru": nn.GRUCell, "lstm": nn.LSTMCell}
        for name, (n_in, n_out) in zip(self._names, itertools.pairwise(sizes), strict=True):
            self.add_module(name, kinds[cell if name == self._names[-1] else None](n_in, n_out))
        self.size = sizes[-1]
        self.state_size = {None: 0, "gru": self.size, "lstm": 2 * self.size}[cell]

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From what the encoder gave to features `[n, size]` and the next state, if it has one."""
        for layer in (getattr(self, name) for name in self._names):
            if isinstance(layer, nn.LSTMCell) and state is not None:
                x, memory = layer(x, state.chunk(2, 1))
                state = torch.cat([x, memory], 1)
            elif isinstance(layer, nn.GRUCell):
                x = state = layer(x, state)
            else:
                x = layer(x).tanh()
        return x, state

    def sequence(self, x: Tensor, state: Tensor) -> Tensor:
        """The features `[n, L, size]` for L steps `[n, L, ...]` from `state`. It needs a cell."""
        *layers, cell = (getattr(self, name) for name in self._names)
        for layer in layers:
            x = layer(x).tanh()
        parts = [part.contiguous() for part in state[None].split(self.size, 2)]
        return _over_time(cell)(x, tuple(parts) if len(parts) > 1 else parts[0])[0]


def _over_time(cell: nn.GRUCell | nn.LSTMCell) -> nn.Module:
    """A layer that takes whole sequences, with the very weights of `cell`."""
    kind = nn.GRU if isinstance(cell, nn.GRUCell) else nn.LSTM
    layer = kind(cell.input_size, cell.hidden_size, batch_first=True, device="meta")
    for name, weight in cell.named_parameters():
        setattr(layer, f"{name}_l0", weight)
    return layer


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
    """A copy of `network` that no loss can reach, and that changes only by `polyak_update`."""
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Polyak averaging: move each weight of `target` the share `tau` of the way to `network`'s.

    Buffers, such as the running statistics of a normaliser or of BatchNorm, are copied.
    """
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        if new.is_floating_point():
            old.lerp_(new, tau)
    for kept, latest in zip(target.buffers(), network.buffers(), strict=True):
        kept.copy_(latest)
