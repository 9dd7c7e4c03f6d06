"""From an observation of any space to a vector of numbers."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import TemporalDictTensor, flatten_space

from .images import Axes, Image, image_axes
from .own_agent import OwnAgent
from .own_encoder import OwnEncoder
from .scaling import OneScale, Standardized, scaling

# From an observation space to a module that gives features `[n, size]`, and has that `size`.
EncoderMaker = Callable[[Space[Any]], Any]


class Encoders(nn.ModuleList):
    """One encoder for each part of the frame. Called on an observation, it gives `[n, size]`.

    Args:
        observation_space: any.
        image_size: the features that an image gives.
        normalize: standardise numbers by running statistics, or else scale them by their bounds.
        find_axes: tells from a part's space and key which axes are an image's sides, if any.
        pad_images: whether the convolutions pad an image whose last stride does not fit.
        fixed_scale: the positions of the parts that get one fixed scale and no statistics.
        honours_frame_mask: whether the agent masks its actions by the frame's `action_mask`.
        without: the keys of the frame that it does not read, such as `frame/velocity`.
        info_spaces: the info keys that it reads too, with their spaces.
        action_limit: the size from which the agent takes a bound of its actions for infinite.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        image_size: int = 256,
        normalize: bool = True,
        *,
        find_axes: Callable[[Any, str], Axes | None] = image_axes,
        pad_images: bool = True,
        fixed_scale: Container[int] = (),
        honours_frame_mask: bool = True,
        without: Container[str] = (),
        info_spaces: Mapping[str, Space[Any]] = {},
        action_limit: float | None = None,
    ) -> None:
        super().__init__()
        parts = flatten_space(observation_space, "frame") | dict(info_spaces)
        self.spaces: dict[str, Any] = {k: v for k, v in parts.items() if k not in without}
        self.honours_frame_mask, self.action_limit, self.size = honours_frame_mask, action_limit, 0
        for i, (key, space) in enumerate(self.spaces.items()):
            shape: Any = space.shape
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                self.append(_OneHot(space, key))
            else:
                axes = find_axes(space, key)
                scale = OneScale(space) if i in fixed_scale else scaling(space, axes, normalize)
                self.append(Image(shape, axes, image_size, scale, pad_images) if axes else scale)
            self.size += getattr(self[-1], "size", math.prod(shape))
        self.only_images = all(isinstance(encoder, Image) for encoder in self)

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self.spaces, self, strict=True)
        parts = [encode(_input(encode, observation[key])) for key, encode in pairs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def ready_made(encoder: EncoderMaker | None, **settings: Any) -> EncoderMaker:
    """`encoder` if it is the user's own, and otherwise `Encoders` with these further `settings`."""
    encoder = encoder or Encoders
    is_ours = getattr(encoder, "func", encoder) is Encoders
    return functools.partial(encoder, **settings) if is_ours else encoder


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
    """Add the frames of `batch` to the running statistics that `networks` standardise by."""
    mask = batch.mask()
    # A user's agent decides for itself what its layers observe.
    layers = ([net] if isinstance(net, OwnAgent) else net.modules() for net in networks)
    for module in itertools.chain(*layers):
        if isinstance(module, OwnAgent | OwnEncoder):
            module.observe(batch)
        elif isinstance(module, Encoders):
            for key, encoder in zip(module.spaces, module, strict=True):
                scale = encoder.numbers if isinstance(encoder, Image) else encoder
                if isinstance(scale, Standardized):
                    frames = batch[key].flatten(0, 1) if mask.all() else batch[key][mask]
                    frames = _input(encoder, frames)
                    scale.observe(encoder.pixels(frames) if isinstance(encoder, Image) else frames)


def _input(encoder: nn.Module, frame: Tensor) -> Tensor:
    """An image as it is, and anything else as `[n, numbers]`."""
    as_it_is = frame.ndim == 2 or isinstance(encoder, Image)
    return frame if as_it_is else frame.reshape(frame.shape[0], -1)


class _OneHot(nn.Module):
    """A Discrete or MultiDiscrete value, as one indicator per possibility."""

    ranges: Tensor

    def __init__(self, space: Any, key: str) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self.size, self._key, self._space = int(counts.sum()), key, str(space)
        low = np.ravel(space.start).astype(int)
        ranges = np.stack([low, low + counts - 1, np.cumsum(counts) - counts - low])
        self.register_buffer("ranges", torch.as_tensor(ranges), persistent=False)

    def forward(self, frame: Tensor) -> Tensor:
        (low, high, offsets), values = self.ranges.unbind(), frame.long()
        if torch.compiler.is_compiling():
            # A graph cannot branch, but it fails on a bad index. A worker then takes the step here.
            values = values.masked_fill(values.clamp(low, high) != values, 2**31)
        elif not values.clamp(low, high).equal(values):
            outside = values[(values.clamp(low, high) != values).any(1)][0].squeeze().tolist()
            raise ValueError(
                f'The observation "{self._key}" is {outside}, which is not in {self._space}. Make '
                "the environment and its space agree, also at an episode's last step."
            )
        zeros = torch.zeros(frame.shape[0], self.size, device=frame.device)
        return zeros.scatter_(1, values + offsets, 1.0)
