"""From an observation of any space to a vector of numbers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import DictTensor, TemporalDictTensor, flatten_space
from batchers.normalization import ObservationNormalizer

# From an observation space to a module that gives features `[n, size]`, and has that `size`.
EncoderMaker = Callable[[Space[Any]], Any]


class Encoders(nn.ModuleList):
    """One encoder for each part of the frame. Called on an observation, it gives `[n, size]`."""

    def __init__(
        self, observation_space: Space[Any], image_size: int = 256, normalize: bool = True
    ) -> None:
        parts = flatten_space(observation_space, "frame")
        encoders = [_encoder(space, image_size, normalize) for space in parts.values()]
        super().__init__(encoders)
        self.names = list(parts)
        self.size = sum(encoder.size for encoder in encoders)
        self.only_images = all(isinstance(encoder, _Image) for encoder in encoders)

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        parts = [encode(observation[name]) for name, encode in zip(self.names, self, strict=True)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class OwnEncoder(nn.Module):
    """A user's encoder, which is tried on an `example` of observations to find its `size`."""

    def __init__(self, make: Callable[..., Any], space: Space[Any], example: DictTensor) -> None:
        super().__init__()
        name = getattr(make, "__name__", type(make).__name__)
        shapes = {key: ["n", *rows.shape[1:]] for key, rows in example.items()}
        self._keys = list(example)
        try:
            if isinstance(make, nn.Module):
                raise TypeError("it is an instance, but every network needs one of its own")
            self.module = make(space)
            with torch.no_grad():
                features = self.module.eval()(example)
        except Exception as error:
            raise ValueError(
                f"The encoder {name} failed: {error!r}. Give a class or function that takes the "
                f"observation space and returns a module. That is called with {shapes}."
            ) from error
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        if not isinstance(features, Tensor) or features.ndim != 2 or found[0] != example.n_elems():
            raise ValueError(
                f"The encoder {name} returned {found} for {example.n_elems()} observations. Return "
                "one row of features for each, [n, F]; flatten(1) may be missing."
            )
        self.size = features.shape[1]
        self.module.train()

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        # A learner's rows hold more than the acting agent saw, such as what came next. They are
        # copies, since the other networks read the same rows after an encoder has edited them.
        seen = DictTensor({key: observation[key].clone() for key in self._keys})
        return self.module(seen).float()


def shared(encoder: nn.Module) -> EncoderMaker:
    """What gives a critic the features of the policy's `encoder`, which only the policy trains."""
    return lambda _: _Borrowed(encoder)


class _Borrowed(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self._lent, self.size = (encoder,), encoder.size  # in a tuple, its weights are not ours

    def __deepcopy__(self, _: object) -> "_Borrowed":
        return self  # a target critic reads the same features

    @torch.no_grad()
    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self._lent[0](observation)


def observe(batch: TemporalDictTensor, *networks: nn.Module) -> None:
    """Add the frames of `batch` to the statistics by which `networks` standardise floats."""
    mask = batch.mask()
    for module in (module for network in networks for module in network.modules()):
        if isinstance(module, Encoders):
            for name, encoder in zip(module.names, module, strict=True):
                if isinstance(encoder, _Standardized):
                    encoder.observe(batch[name][mask].reshape(-1, encoder.size))


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights of scale `gain`, and no bias to begin with."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class _Numbers(nn.Module):
    """Numbers, flattened. Integers with bounds, such as bytes, are scaled to [0, 1]."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.low, self.span = _range(space)

    def forward(self, frame: Tensor) -> Tensor:
        x = frame.reshape(frame.shape[0], self.size).float()
        return x if (self.low, self.span) == (0, 1) else (x - self.low) / self.span


class _Standardized(ObservationNormalizer):
    """Floats, flattened and standardised."""

    def __init__(self, space: Any) -> None:
        super().__init__(math.prod(space.shape))
        self.size = len(self.mean)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if x.ndim == 2 else x.reshape(x.shape[0], self.size))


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
        index = frame.reshape(frame.shape[0], -1).long() + self.offsets
        return torch.zeros(frame.shape[0], self.size, device=frame.device).scatter_(1, index, 1.0)


class _Image(nn.Module):
    """The convolutions of Mnih et al. (2015), or two small ones for a grid under 36 x 36."""

    def __init__(self, space: Any, size: int) -> None:
        super().__init__()
        shape = space.shape if len(space.shape) == 3 else (1, *space.shape)
        self.shape, self.channels_last = shape, shape[2] < shape[0]
        channels, *sides = _channels_first(shape)
        large = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        layers: list[nn.Module] = []
        for width, kernel, stride in large if min(sides) >= 36 else [(16, 3, 1), (32, 3, 2)]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.size = size
        last = linear(channels * math.prod(sides), self.size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())
        self.numbers = _Numbers(space)

    def forward(self, frame: Tensor) -> Tensor:
        x = self.numbers(frame).reshape(frame.shape[0], *self.shape)
        return self.layers(x.permute(0, 3, 1, 2) if self.channels_last else x)


def _encoder(
    space: Space[Any], image_size: int, normalize: bool
) -> _Numbers | _Standardized | _OneHot | _Image:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    shape = space.shape or ()
    is_picture = len(shape) == 3 and min(_channels_first(shape)[1:]) >= 5
    is_grey_picture = len(shape) == 2 and min(shape) >= 36 and space.dtype == np.uint8
    if is_picture or is_grey_picture:
        return _Image(space, image_size)
    return (
        _Standardized(space) if normalize and np.dtype(space.dtype).kind == "f" else _Numbers(space)
    )


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if shape[2] < shape[0] else shape


def _range(space: Any) -> tuple[float, float]:
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu" and space.is_bounded():
        low, high = float(space.low.min()), float(space.high.max())
        if 0 < high - low <= 2**16:  # anything wider stands for "no bound"
            return low, high - low
    return 0, 1
