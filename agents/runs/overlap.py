"""Overlapping rows for recurrent replay, as in R2D2 (Kapturowski et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import torch

from batchers import TemporalDictTensor

from .checkpoints import batch_from_state, batch_state


class Overlap:
    """Joins each segment to the one before it, so that the steps of a burn-in are learned from too.

    Every step is then once in the second half of a row, and once in the first half of the next.
    In a game, a player's segment waits until that player has moved again, however late that is.
    """

    def __init__(self) -> None:
        self._last: TemporalDictTensor | None = None  # each stream's latest segment

    def push(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """Rows `[B, 2T, ...]`, with the `info` of their first half. The first batch gives none."""
        if not batch.n_elems():
            return batch
        before, self._last = self._last, batch
        if before is None or not before.n_elems():
            return batch[:0]
        row_of = {stream: row for row, stream in enumerate(_streams(batch))}
        successors = torch.tensor([row_of.get(stream, -1) for stream in _streams(before)])
        goes_on = successors >= 0
        if not goes_on.all():
            self._last = TemporalDictTensor.cat([batch, before[~goes_on]])
        before, batch = before[goes_on], batch[successors[goes_on]]
        lengths, t = before.lengths + batch.lengths, before.n_timesteps() + batch.n_timesteps()
        is_real = torch.cat([before.mask(), batch.mask()], 1)  # a row may be shorter than T
        is_filled, joined = torch.arange(t) < lengths[:, None], {}
        for key, first in before.items():
            both = torch.cat([first, batch[key]], 1)
            joined[key] = torch.zeros_like(both).index_put((is_filled,), both[is_real])
        # An episode may also break off without an end, as when a run resumes with new ones.
        seam = torch.arange(len(lengths)), before.lengths - 1
        joined["_truncated"][seam] |= batch["episode_start"][:, 0] & ~joined["_terminated"][seam]
        return TemporalDictTensor(joined, lengths, before.info)

    def state_dict(self) -> dict[str, Any]:
        """The segments that wait for the next."""
        return {} if self._last is None else batch_state(self._last)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`."""
        self._last = batch_from_state(state) if state else None


def _streams(batch: TemporalDictTensor) -> list[tuple[int, ...]]:
    """For each row, its environment, and its player in a game."""
    columns = [batch.info[key].tolist() for key in ("env_index", "player") if key in batch.info]
    return list(zip(*columns, strict=True))
