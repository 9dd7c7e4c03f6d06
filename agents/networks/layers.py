"""The building blocks of the agents' networks, and target networks."""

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
    """A layer with orthogonal weights of scale `gain`, and a bias that starts at zero."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def layer_widths(hidden_size: int, net_arch: Sequence[int] | None, n_layers: int = 2) -> list[int]:
    """The widths of a network's hidden layers: `net_arch`, or else `n_layers` of `hidden_size`."""
    return [hidden_size] * n_layers if net_arch is None else list(net_arch)


class Trunk(nn.Module):
    """An encoder, then layers of these `widths`. With a `cell`, the last of them is recurrent.

    The first layer takes `extra` inputs in addition to the encoder's features.

    Attributes:
        size: the number of output features.
        state_size: the size of the hidden state, or 0 without a cell.
    """

    def __init__(
        self, encoders: Any, widths: Sequence[int], cell: Cell | None, extra: int = 0
    ) -> None:
        super().__init__()
        if cell and not widths:
            raise ValueError(
                "net_arch is empty, but a recurrent network needs at least one layer. Give a width."
            )
        self.encoders, sizes = encoders, [encoders.size + extra, *widths]
        # The names of the first two layers are keys in stored checkpoints.
        self._names = ["first", "second", *(f"layer{i}" for i in range(3, len(sizes)))]
        del self._names[len(widths) :]
        kinds: dict[Cell | None, Any] = {None: linear, "gru": nn.GRUCell, "lstm": nn.LSTMCell}
        for name, (n_in, n_out) in zip(self._names, itertools.pairwise(sizes), strict=True):
            self.add_module(name, kinds[cell if name == self._names[-1] else None](n_in, n_out))
        self.size = sizes[-1]
        self.state_size = {None: 0, "gru": self.size, "lstm": 2 * self.size}[cell]

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Map the encoder's output to features `[n, size]` and the next hidden state, if any."""
        for layer in (getattr(self, name) for name in self._names):
            if isinstance(layer, nn.LSTMCell) and state is not None:
                x, cell_state = layer(x, state.chunk(2, 1))
                state = torch.cat([x, cell_state], 1)
            elif isinstance(layer, nn.GRUCell):
                x = state = layer(x, state)
            else:
                x = layer(x).tanh()
        return x, state

    def sequence(self, x: Tensor, state: Tensor) -> Tensor:
        """Unroll the cell from `state` over `x` `[n, L, ...]`. Returns features `[n, L, size]`."""
        *layers, cell = (getattr(self, name) for name in self._names)
        for layer in layers:
            x = layer(x).tanh()
        parts = [part.contiguous() for part in state[None].split(self.size, 2)]
        return _sequence_layer(cell)(x, tuple(parts) if len(parts) > 1 else parts[0])[0]


def _sequence_layer(cell: nn.GRUCell | nn.LSTMCell) -> nn.Module:
    """An `nn.GRU` or `nn.LSTM` that shares the weights of `cell`, for whole sequences."""
    kind = nn.GRU if isinstance(cell, nn.GRUCell) else nn.LSTM
    layer = kind(cell.input_size, cell.hidden_size, batch_first=True, device="meta")
    for name, weight in cell.named_parameters():
        setattr(layer, f"{name}_l0", weight)
    return layer


class MLP(nn.ModuleList):
    """Linear layers of these `sizes`, from input to output, with the activation `between`."""

    def __init__(self, sizes: Sequence[int], between: Callable[[Tensor], Tensor]) -> None:
        super().__init__(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        for i, layer in enumerate(self):
            x = layer(self.between(x) if i else x)
        return x


def target_of(network: Network) -> Network:
    """A target network: a frozen copy of `network`, which only `polyak_update` changes."""
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Polyak averaging: set each weight of `target` to (1 - tau) * target + tau * network.

    Buffers, such as the running statistics of a normaliser or of BatchNorm, are copied.
    """
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        if new.is_floating_point():
            old.lerp_(new, tau)
    for old_buffer, new_buffer in zip(target.buffers(), network.buffers(), strict=True):
        old_buffer.copy_(new_buffer)
