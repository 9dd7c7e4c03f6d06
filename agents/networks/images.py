"""Detects image observations, and encodes them with convolutions."""

import math
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from .layers import linear

Layout = Literal["auto", "channels_first", "channels_last", "flat"]
Axes = tuple[int, int]

_MIN_SIDE = 5  # the smallest image side that the small convolutions accept
_LARGE_SIDE = 36  # the smallest side that the convolutions of Mnih et al. (2015) accept
_MAX_FLAT_SIZE = 2**16  # up to this size, an ambiguous shape is flattened instead


def image_axes(space: Any, key: str, layout: Layout = "auto") -> Axes | None:
    """The axes of `space` that are an image's height and width, or `None` for a non-image.

    All other axes are channels or stacked frames.
    """
    shape: list[int] = list(space.shape)
    if layout == "flat" or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        is_grayscale = min(shape) >= _LARGE_SIDE and space.dtype == np.uint8
        return (0, 1) if is_grayscale or (layout != "auto" and min(shape) >= _MIN_SIDE) else None
    *_, a, b, c = shape  # a stack of frames has one more axis in front
    if layout != "auto":
        channels_last = layout == "channels_last"
    elif min(a, b, c) < _MIN_SIDE:
        channels_last = c < a
    elif (a == b) != (b == c):  # two equal adjacent axes are the sides of a square image
        channels_last = a == b
    elif min(a, c) < _LARGE_SIDE <= min(b, max(a, c)):
        channels_last = c < a
    elif math.prod(shape) <= _MAX_FLAT_SIZE:
        return None  # linear layers assume nothing about which inputs are adjacent
    else:
        raise ValueError(
            f'"{key}" has shape {shape}, so it is unclear which axes are the image\'s height and '
            "width. Give --image-layout channels_first, channels_last or flat, or your own encoder."
        )
    height = len(shape) - (3 if channels_last else 2)
    return (height, height + 1) if min(shape[height : height + 2]) >= _MIN_SIDE else None


class Image(nn.Module):
    """The convolutions of Mnih et al. (2015), or two small ones for a grid under 36 x 36.

    Args:
        shape: the shape of one observation.
        axes: the axes of its height and its width.
        size: the number of features.
        numbers: the module that normalises the pixels `[n, H, W, channels]`.
        pad: whether to pad where a stride does not fit, so that no row or column goes unread.
    """

    def __init__(
        self, shape: tuple[int, ...], axes: Axes, size: int, numbers: nn.Module, pad: bool
    ) -> None:
        super().__init__()
        others = [axis for axis in range(len(shape)) if axis not in axes]
        self.order = [0, *(1 + axis for axis in (*axes, *others))]
        self.sides = sides = [shape[axis] for axis in axes]
        self.channels = channels = math.prod(shape[axis] for axis in others)
        large, small = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], [(16, 3, 1), (32, 3, 2)]
        layers: list[nn.Module] = []
        for width, kernel, stride in large if min(sides) >= _LARGE_SIDE else small:
            # A convolution pads both ends, so each end needs half of the missing pixels.
            padding: Any = tuple(math.ceil((kernel - side) % stride / 2) * pad for side in sides)
            layers += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU()]
            padded = (side + 2 * extra for side, extra in zip(sides, padding, strict=True))
            channels, sides = width, [(side - kernel) // stride + 1 for side in padded]
        self.size = size
        last = linear(channels * math.prod(sides), self.size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())
        self.numbers = numbers

    def forward(self, frame: Tensor) -> Tensor:
        return self.layers(self.numbers(self.pixels(frame)).permute(0, 3, 1, 2))

    def pixels(self, frame: Tensor) -> Tensor:
        """Rearrange `frame` to `[n, H, W, channels]`."""
        return frame.permute(self.order).reshape(frame.shape[0], *self.sides, self.channels)
