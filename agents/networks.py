"""From an observation of any space to features."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import flatten_space

Cell = Literal["gru", "lstm"]


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights of scale `gain`, and no bias to begin with."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Trunk(nn.Module):
    """An encoder for each part of the frame, then two layers. The second may be recurrent."""

    def __init__(self, observation_space: Space[Any], hidden_size: int, cell: Cell | None) -> None:
        super().__init__()
        parts = flatten_space(observation_space, "frame")
        encoders = [_encoder(space) for space in parts.values()]
        self.keys, self.encoders = list(parts), nn.ModuleList(encoders)
        self.first = linear(sum(encoder.size for encoder in encoders), hidden_size)
        layers: dict[Cell | None, Any] = {None: linear, "gru": nn.GRUCell, "lstm": nn.LSTMCell}
        self.second = layers[cell](hidden_size, hidden_size)
        self.state_size = {None: 0, "gru": hidden_size, "lstm": 2 * hidden_size}[cell]

    def forward(
        self, observation: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Features `[n, hidden_size]` and the next state `[n, state_size]`, if it has one."""
        parts = [encode(observation[k]) for k, encode in zip(self.keys, self.encoders, strict=True)]
        x = self.first(torch.cat(parts, 1) if len(parts) > 1 else parts[0]).tanh()
        if state is None:
            return self.second(x).tanh(), None
        if isinstance(self.second, nn.LSTMCell):
            hidden, memory = self.second(x, state.chunk(2, 1))
            return hidden, torch.cat([hidden, memory], 1)
        hidden = self.second(x, state)
        return hidden, hidden

    def observe(self, steps: Mapping[str, Tensor]) -> None:
        """Add observations `[n, ...]` to the statistics that standardise floats."""
        for key, encoder in zip(self.keys, self.encoders, strict=True):
            if isinstance(encoder, _Standardized):
                encoder.observe(steps[key])


class _Numbers(nn.Module):
    """Numbers, flattened. Integers with bounds, such as bytes, are scaled to [0, 1]."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.low, self.span = _range(space)

    def forward(self, frame: Tensor) -> Tensor:
        x = frame.reshape(len(frame), self.size).float()
        return x if (self.low, self.span) == (0, 1) else (x - self.low) / self.span


class _Standardized(nn.Module):
    """Floats, less the mean and over the deviation of all that `observe` has been shown.

    The statistics are buffers, so they travel with `update` and with checkpoints.
    """

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.ones(self.size))

    def forward(self, frame: Tensor) -> Tensor:
        x = (frame.reshape(len(frame), self.size).float() - self.mean) / (self.std + 1e-4)
        return x.clamp(-10, 10)

    def observe(self, frames: Tensor) -> None:
        x = frames.reshape(len(frames), self.size).float()
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        old = (1 - share) * (self.std**2 + share * shift**2)
        self.std.copy_((old + share * x.var(0, correction=0)).sqrt())
        self.mean += share * shift


class _OneHot(nn.Module):
    """A Discrete or MultiDiscrete value, as one indicator per possibility."""

    offsets: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self.size = int(counts.sum())
        offsets = np.cumsum(counts) - counts - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.as_tensor(offsets), persistent=False)

    def forward(self, frame: Tensor) -> Tensor:
        index = frame.reshape(len(frame), -1).long() + self.offsets
        return torch.zeros(len(frame), self.size, device=frame.device).scatter_(1, index, 1.0)


class _Image(nn.Module):
    """The convolutions of Mnih et al. (2015), or two small ones for a grid under 36 x 36."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        shape = space.shape if len(space.shape) == 3 else (1, *space.shape)
        self.shape, self.channels_last = shape, shape[2] < shape[0]
        channels, *sides = _channels_first(shape)
        large = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        layers: list[nn.Module] = []
        for width, kernel, stride in large if min(sides) >= 36 else [(16, 3, 1), (32, 3, 2)]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.size = 256
        last = linear(channels * math.prod(sides), self.size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())
        self.numbers = _Numbers(space)

    def forward(self, frame: Tensor) -> Tensor:
        x = self.numbers(frame).reshape(len(frame), *self.shape)
        return self.layers(x.permute(0, 3, 1, 2) if self.channels_last else x)  # type: ignore[no-any-return]


def _encoder(space: Space[Any]) -> _Numbers | _Standardized | _OneHot | _Image:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    shape = space.shape or ()
    is_picture = len(shape) == 3 and min(_channels_first(shape)[1:]) >= 5
    is_grey_picture = len(shape) == 2 and min(shape) >= 36 and space.dtype == np.uint8
    if is_picture or is_grey_picture:
        return _Image(space)
    return _Standardized(space) if np.dtype(space.dtype).kind == "f" else _Numbers(space)


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if shape[2] < shape[0] else shape


def _range(space: Any) -> tuple[float, float]:
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu" and space.is_bounded():
        low, high = float(space.low.min()), float(space.high.max())
        if 0 < high - low <= 2**16:  # anything wider stands for "no bound"
            return low, high - low
    return 0, 1
