"""Keeps several requests in flight between a batcher and a learner, and checkpoints them."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from batchers import SegmentBatcher, TemporalDictTensor

from .checkpoints import batch_from_state, batch_state

Check = Callable[[TemporalDictTensor], TemporalDictTensor]


class InFlight:
    """Keeps `n` requests pending in a batcher whose `max_pending` is n.

    A request's weights are fixed when it is sent, so timing never decides what a batch holds.
    """

    def __init__(self, batcher: SegmentBatcher, n: int, check: Check) -> None:
        self._batcher, self._n, self._check, self._pending = batcher, n, check, 0
        self._arrived: deque[TemporalDictTensor] = deque()  # batches that `wait` fetched early

    def next(self, agent_info: Mapping[str, Any] | None = None) -> TemporalDictTensor:
        """The oldest request's batch. The workers collect the others in the meantime."""
        while self._pending + len(self._arrived) < self._n:
            self._batcher.execute(agent_info)
            self._pending += 1
        return self._arrived.popleft() if self._arrived else self._get()

    def wait(self) -> None:
        """Wait for every request, and keep the batches for `next`. The batcher is then idle."""
        while self._pending:
            self._arrived.append(self._get())

    def state_dict(self) -> dict[str, Any]:
        """Wait for every request, and return the batches that `next` has not returned yet."""
        self.wait()
        batches = [batch_state(batch) for batch in self._arrived]
        for batch in batches:  # a new batcher counts its versions from 0
            version = batch["info"]["policy_version"]
            batch["info"]["policy_version"] = version - self._batcher.policy_version
        return {"batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the batches in `state`, each with the policy lag that it had."""
        self._arrived = deque(map(batch_from_state, state["batches"]))
        for batch in self._arrived:
            batch.info["policy_version"] += self._batcher.policy_version

    def _get(self) -> TemporalDictTensor:
        self._pending -= 1
        return self._check(self._batcher.get())  # check now, so that no bad batch is saved
