"""What lies between a batcher and a learner, and must be saved for a run to resume exactly."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchers import SegmentBatcher, TemporalDictTensor

Check = Callable[[TemporalDictTensor], TemporalDictTensor]


class InFlight:
    """Keeps `n` requests going in a batcher whose `max_pending` is n.

    A request's weights are fixed when it is sent, so timing never decides what a batch holds.
    """

    def __init__(self, batcher: SegmentBatcher, n: int, check: Check) -> None:
        self._batcher, self._n, self._check, self._pending = batcher, n, check, 0
        self._arrived: deque[TemporalDictTensor] = deque()  # early, for a checkpoint

    def next(self) -> TemporalDictTensor:
        """The oldest request's batch. The workers play the others while you learn from it."""
        while self._pending + len(self._arrived) < self._n:
            self._batcher.execute()
            self._pending += 1
        return self._arrived.popleft() if self._arrived else self._get()

    def state_dict(self) -> dict[str, Any]:
        """Waits for every request, and gives the batches that have not been handed over."""
        while self._pending:
            self._arrived.append(self._get())
        batches = [_plain(batch) for batch in self._arrived]
        for batch in batches:  # a new batcher counts its versions from 0
            version = batch["info"]["policy_version"]
            batch["info"]["policy_version"] = version - self._batcher.policy_version
        return {"batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, with each batch as many updates behind as it was."""
        self._arrived = deque(map(_batch, state["batches"]))
        for batch in self._arrived:
            batch.info["policy_version"] += self._batcher.policy_version

    def _get(self) -> TemporalDictTensor:
        self._pending -= 1
        return self._check(self._batcher.get())  # now, or a checkpoint could hold a bad one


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
        return {} if self._last is None else _plain(self._last)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`."""
        self._last = _batch(state) if state else None


def _streams(batch: TemporalDictTensor) -> list[tuple[int, ...]]:
    """For each row, its environment, and its player in a game."""
    columns = [batch.info[key].tolist() for key in ("env_index", "player") if key in batch.info]
    return list(zip(*columns, strict=True))


def _plain(batch: TemporalDictTensor) -> dict[str, Any]:
    return {"steps": dict(batch), "lengths": batch.lengths, "info": dict(batch.info)}


def _batch(state: Mapping[str, Any]) -> TemporalDictTensor:
    return TemporalDictTensor(state["steps"], state["lengths"], state["info"]).clone()
