"""Cuts the rows of a batch at episode starts, into the pieces that `forward_sequence` takes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PADDED = 2  # how many times its real steps a group of pieces may hold, padding included


class Pieces(NamedTuple):
    """n pieces of up to L steps. A *step* is an index into the batch's real steps, row after row.

    Attributes:
        steps: `[n, L]`. The padding repeats a piece's last step, so that it is a valid input.
        lengths: `[n]`.
    """

    steps: Tensor
    lengths: Tensor


def pieces_of(firsts: Tensor) -> Iterator[Pieces]:
    """Groups of pieces of similar length. `firsts` is bool `[N]`: whether a step begins a piece."""
    starts = firsts.nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(firsts)]))
    lengths, order = lengths.sort(descending=True, stable=True)
    starts = starts[order]
    while len(lengths):
        longest = int(lengths[0])
        padded = longest * torch.arange(1, len(lengths) + 1, device=lengths.device)
        n = int((padded <= _MOST_PADDED * lengths.cumsum(0)).sum())
        t = torch.arange(longest, device=lengths.device).minimum(lengths[:n, None] - 1)
        yield Pieces(starts[:n, None] + t, lengths[:n])
        starts, lengths = starts[n:], lengths[n:]
