"""Overlapping sequences for recurrent replay, as in R2D2 (Kapturowski et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import torch

from batchers import TemporalDictTensor

from .checkpoints import batch_from_state, batch_state


class Overlap:
    """Joins each segment to the previous one, so that burn-in steps are also trained on.

    Every step then appears twice: in the second half of one row, and in the first half of the next.
    In a game, a player's segment waits until that player acts again, however long that takes.
    """

    def __init__(self) -> None:
        self._last: TemporalDictTensor | None = None  # the latest segment of each stream

    def push(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """Rows `[B, 2T, ...]`, with the `info` of their first half. The first batch gives none."""
        if not batch.n_elems():
            return batch
        previous, self._last = self._last, batch
        if previous is None or not previous.n_elems():
            return batch[:0]
        row_of = {stream: row for row, stream in enumerate(_streams(batch))}
        successors = torch.tensor([row_of.get(stream, -1) for stream in _streams(previous)])
        continues = successors >= 0
        if not continues.all():
            self._last = TemporalDictTensor.cat([batch, previous[~continues]])
        previous, batch = previous[continues], batch[successors[continues]]
        lengths, t = previous.lengths + batch.lengths, previous.n_timesteps() + batch.n_timesteps()
        is_valid = torch.cat([previous.mask(), batch.mask()], 1)  # a row may be shorter than T
        is_filled, joined = torch.arange(t) < lengths[:, None], {}
        for key, first in previous.items():
            both = torch.cat([first, batch[key]], 1)
            joined[key] = torch.zeros_like(both).index_put((is_filled,), both[is_valid])
        # An episode can also stop without being terminated or truncated, as when a run resumes with
        # new episodes. Mark that as a truncation.
        seam = torch.arange(len(lengths)), previous.lengths - 1
        joined["_truncated"][seam] |= batch["episode_start"][:, 0] & ~joined["_terminated"][seam]
        return TemporalDictTensor(joined, lengths, previous.info)

    def state_dict(self) -> dict[str, Any]:
        """The segments that are waiting for their successors."""
        return {} if self._last is None else batch_state(self._last)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._last = batch_from_state(state) if state else None


def _streams(batch: TemporalDictTensor) -> list[tuple[int, ...]]:
    """For each row, its environment, and its player in a game."""
    columns = [batch.info[key].tolist() for key in ("env_index", "player") if key in batch.info]
    return list(zip(*columns, strict=True))
