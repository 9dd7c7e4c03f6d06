"""Encoders, which map an observation from any space to a feature vector."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import TemporalDictTensor, flatten_space
from batchers.wrappers import PaddedSpace

from .images import Axes, Image, image_axes
from .scaling import FixedScale, Standardized, scaling
from .sets import SetEncoder
from .user_agent import UserAgent
from .user_encoder import UserEncoder

# Takes an observation space, and returns a module with features `[n, size]` and a `size` attribute.
EncoderMaker = Callable[[Space[Any]], Any]


class Encoders(nn.ModuleList):
    """One encoder for each part of the frame. Their features are concatenated to `[n, size]`.

    Args:
        observation_space: any space.
        image_size: the number of features per image.
        normalize: whether to standardise inputs with running statistics. Otherwise they are scaled
            by their bounds.
        find_axes: takes a part's space and key, and returns the axes of the image's height and
            width, or `None` if the part is not an image.
        pad_images: whether the convolutions pad an image whose last stride does not fit.
        fixed_scale: the indices of the parts that get one fixed scale instead of running
            statistics.
        respects_frame_mask: whether the agent masks its actions by the frame's `action_mask`.
        without: the keys of the frame that it does not read, such as `frame/velocity`.
        info_spaces: the info keys that it also reads, with their spaces.
        action_limit: the agent treats an action bound of this magnitude or more as infinite.
        name: the key that the space has in a batch.

    Attributes:
        keys: the keys of a batch that it reads.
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
        name: str = "frame",
    ) -> None:
        super().__init__()
        self.keys = [key for key in flatten_space(observation_space, name) if key not in without]
        parts = dict(_parts(observation_space, name, self.keys)) | dict(info_spaces)
        self.spaces: dict[str, Any] = parts
        self.honours_frame_mask, self.action_limit, self.size = honours_frame_mask, action_limit, 0

        def item_encoder(space: Space[Any], key: str) -> Encoders:
            return Encoders(
                space, image_size, normalize, find_axes=find_axes, without=without, name=key
            )

        for i, (key, space) in enumerate(self.spaces.items()):
            shape: Any = space.shape or ()
            if isinstance(space, PaddedSpace):
                self.append(SetEncoder(space, key, item_encoder))
            elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                self.append(_OneHot(space, key))
            else:
                axes = find_axes(space, key)
                scale = FixedScale(space) if i in fixed_scale else scaling(space, axes, normalize)
                self.append(Image(shape, axes, image_size, scale, pad_images) if axes else scale)
            self.size += getattr(self[-1], "size", math.prod(shape))
        self.only_images = all(isinstance(encoder, Image) for encoder in self)

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self.spaces, self, strict=True)
        parts = [
            encode(
                observation if isinstance(encode, SetEncoder) else _input(encode, observation[k])
            )
            for k, encode in pairs
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def observe(self, steps: Callable[[str], Tensor]) -> None:
        """Update the running statistics. `steps` returns the values `[n, ...]` of a key."""
        for key, encoder in zip(self.spaces, self, strict=True):
            scale = encoder.numbers if isinstance(encoder, Image) else encoder
            if isinstance(encoder, SetEncoder):
                for _, item_encoder, mask_key in encoder.parts():
                    item_encoder.observe(functools.partial(_real_items, steps, mask_key))
            elif isinstance(scale, Standardized):
                frames = _input(encoder, steps(key))
                scale.observe(encoder.pixels(frames) if isinstance(encoder, Image) else frames)


def ready_made(encoder: EncoderMaker | None, **settings: Any) -> EncoderMaker:
    """The user's `encoder` unchanged, or else `Encoders` with these additional `settings`."""
    encoder = encoder or Encoders
    is_ours = getattr(encoder, "func", encoder) is Encoders
    return functools.partial(encoder, **settings) if is_ours else encoder


def shared(encoder: nn.Module) -> EncoderMaker:
    """An encoder factory for a critic that reads the policy's `encoder` without training it."""
    return lambda _: _SharedEncoder(encoder)


class _SharedEncoder(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        # The tuple keeps the encoder's weights from being registered as this module's parameters.
        self._lent, self.size = (encoder,), encoder.size

    def __deepcopy__(self, _: object) -> "_SharedEncoder":
        return self  # a target critic reads the same features

    @torch.no_grad()
    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self._lent[0](observation)


def observe(batch: TemporalDictTensor, *networks: nn.Module) -> None:
    """Update the observation normalisation of `networks` with the frames of `batch`."""
    mask = None if set(batch.lengths.tolist()) <= {batch.n_timesteps()} else batch.mask()

    def steps(key: str) -> Tensor:
        return batch[key].flatten(0, 1) if mask is None else batch[key][mask]

    # A user's agent updates the statistics of its own layers, and a set those of its items.
    layers = ([net] if isinstance(net, UserAgent) else net.modules() for net in networks)
    modules = list(itertools.chain(*layers))
    of_items = {part for m in modules if isinstance(m, SetEncoder) for part in m.item_encoders}
    for module in modules:
        if isinstance(module, UserAgent | UserEncoder):
            module.observe(batch)
        elif isinstance(module, Encoders) and module not in of_items:
            module.observe(steps)


def _parts(space: Space[Any], key: str, wanted: list[str]) -> Iterator[tuple[str, Space[Any]]]:
    """The arrays and the padded sets of `space` that have a `wanted` key, each with its key."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and not isinstance(space, PaddedSpace):
        for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(part, f"{key}/{name}", wanted)
    elif flatten_space(space, key).keys() & wanted:
        yield key, space


def _real_items(steps: Callable[[str], Tensor], mask_key: str, key: str) -> Tensor:
    return steps(key)[steps(mask_key)]


def _input(encoder: nn.Module, frame: Tensor) -> Tensor:
    """Flatten `frame` to `[n, size]`, unless it is an image."""
    if frame.ndim == 2 or isinstance(encoder, Image):
        return frame
    return frame.reshape(frame.shape[0], math.prod(frame.shape[1:]))


class _OneHot(nn.Module):
    """One-hot encodes a Discrete or MultiDiscrete value."""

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
            # A compiled graph cannot raise conditionally, but it does fail on an index that is out
            # of range. The worker then repeats the step in eager mode, which raises the error
            # below.
            values = values.masked_fill(values.clamp(low, high) != values, 2**31)
        elif not values.clamp(low, high).equal(values):
            outside = values[(values.clamp(low, high) != values).any(1)][0].squeeze().tolist()
            raise ValueError(
                f'The observation "{self._key}" is {outside}, which is not in {self._space}. The '
                "environment's observations must lie in its observation space, even at an "
                "episode's last step."
            )
        zeros = torch.zeros(frame.shape[0], self.size, device=frame.device)
        return zeros.scatter_(1, values + offsets, 1.0)
