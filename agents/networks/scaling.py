"""Scales observations to a range that suits a network, whatever their units and dtype.

Each module maps `[n, *shape]` to floats of that shape.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from batchers.normalization import ObservationNormalizer

from .collectives import all_gather_cat

_MAX_PIXELS = 2**20  # the most values per batch that go into an image's statistics


class Standardized(ObservationNormalizer):
    """Standardises each element of a vector, or each channel of an image, by running statistics.

    Until it has observed a batch, it uses `low` `[size]` as the mean and `high - low` as the
    standard deviation.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__(len(low))
        self.mean.copy_(low)
        self.std.copy_(high - low)

    def observe(self, x: Tensor, /) -> None:
        """Add vectors `[n, size]`, or images `[n, H, W, size]`, to the statistics of all ranks."""
        if x.ndim > 2:
            x = x[:: 1 + x.numel() // _MAX_PIXELS]
        super().observe(all_gather_cat(x.reshape(-1, len(self.mean))))


class Bounded(nn.Module):
    """Maps `low` to 0 and `high` to 1, each `[size]`. It keeps no statistics."""

    low: Tensor
    span: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("span", high - low)

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() - self.low) / self.span


class FixedScale(nn.Module):
    """Applies one fixed scale to all elements of a space. Bounded integers are mapped to [0, 1]."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.low, self.span = 0.0, 1.0
        if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu" and space.is_bounded():
            low, high = float(space.low.min()), float(space.high.max())
            if 0 < high - low <= 2**16:
                self.low, self.span = low, high - low

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return x if (self.low, self.span) == (0, 1) else (x - self.low) / self.span


def scaling(space: Any, image_axes: tuple[int, int] | None, normalize: bool) -> nn.Module:
    """The module that scales values of `space`. With `image_axes`, it scales per channel."""
    is_image = image_axes is not None
    low = np.full(space.shape, getattr(space, "low", 0), float).min(image_axes or ()).ravel()
    high = np.full(space.shape, getattr(space, "high", 1), float).max(image_axes or ()).ravel()
    floats = np.dtype(space.dtype).kind == "f"
    are_bits = isinstance(space, spaces.MultiBinary) or space.dtype == bool
    if are_bits or (floats and not (normalize or is_image)):
        return FixedScale(space)
    # Float vectors rarely fill their bounds, and a very wide range means that there is no bound.
    known = (low < high) & (high < low + 2**30) & (is_image or not floats)
    ends = (torch.tensor(np.where(known, *end).tolist()) for end in ((low, 0.0), (high, 1.0)))
    return (Standardized if normalize else Bounded)(*ends)
