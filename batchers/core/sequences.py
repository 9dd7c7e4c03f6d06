"""Cuts the rows of a batch at episode starts, into the pieces that `forward_sequence` takes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_PADDING_RATIO = 2  # a group's size with padding is at most this multiple of its valid steps


class Pieces(NamedTuple):
    """A group of n pieces of up to L steps. A *piece* is the part of a row within one episode.

    Attributes:
        steps: `[n, L]`, indices into the batch's valid steps, flattened row after row. The padding
            repeats a piece's last step, so that it is a valid input.
        lengths: `[n]`.
    """

    steps: Tensor
    lengths: Tensor


def pieces_of(firsts: Tensor) -> Iterator[Pieces]:
    """Group the pieces by similar length. `firsts` (bool `[N]`) marks the first step of each."""
    starts = firsts.nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(firsts)]))
    lengths, order = lengths.sort(descending=True, stable=True)
    starts = starts[order]
    while len(lengths):
        longest = int(lengths[0])
        padded = longest * torch.arange(1, len(lengths) + 1, device=lengths.device)
        n = int((padded <= _MAX_PADDING_RATIO * lengths.cumsum(0)).sum())
        t = torch.arange(longest, device=lengths.device).minimum(lengths[:n, None] - 1)
        yield Pieces(starts[:n, None] + t, lengths[:n])
        starts, lengths = starts[n:], lengths[n:]
