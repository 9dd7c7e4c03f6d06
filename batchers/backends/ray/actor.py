"""A worker as a Ray actor: the workers' side of `backend.py`."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

from ...data.arrays import Array
from ...worker.messages import Call, Message, NeedsGraph, Request
from ...worker.slot import slot_size
from ...worker.worker import Worker
from ..local_memory import LocalMemory
from ..pickling import load_failure, load_setup

Answer = tuple[Message, dict[int, Array]]  # a message, and the contents of the slot that it wrote


class RolloutActor:
    """Ray runs `cancel` concurrently, and the other methods one at a time and in order.

    Each answer includes a copy of its steps, so one slot and one set of weights are enough.
    """

    def __init__(self) -> None:
        self._weights, self._slot = LocalMemory(), LocalMemory()
        self._policy_version = 0
        self._worker: Worker | None = None
        self._failure: Answer | None = None
        self._cancelled = -1

    def start(self, pickles: Sequence[bytes], per_worker: dict[str, Any]) -> Answer:
        """Start the worker from the first of `pickles` whose modules this node can import."""
        try:
            try:
                setup, sources = load_setup(pickles[0], per_worker)
            except ImportError:
                if len(pickles) == 1:
                    raise
                setup, sources = load_setup(pickles[1], per_worker)
            self._worker = Worker(setup, [self._weights], [self._slot])
            self.cancel(self._cancelled)
            return self._worker.start_in_worker_process(sources), {}
        except BaseException as error:
            return self._fail(error)

    def play(self, request: Request, weights: Array | None) -> Answer:
        """Play `request`. `weights` is `None` until the first `update`."""
        if self._failure:
            return self._failure
        assert self._worker is not None
        try:
            if weights is not None and request.policy_version != self._policy_version:
                self._weights.view(len(weights))[:] = weights
                self._policy_version = request.policy_version
            reply = self._worker.play(request._replace(slot=0, weights=0))
            if isinstance(reply, NeedsGraph):
                return reply, {}
            return reply, {request.slot: self._slot.view(slot_size(reply.schema, reply.n_steps))}
        except BaseException as error:
            return self._fail(error)

    def call(self, call: Call) -> Answer:
        """Run a `Call` on the worker."""
        if self._failure:
            return self._failure
        assert self._worker is not None
        try:
            return self._worker.answer(copy.deepcopy(call)), {}  # Ray's arrays are read-only
        except BaseException as error:
            return self._fail(error)

    def cancel(self, request_id: int = sys.maxsize) -> None:
        """Abandon the requests up to this id."""
        self._cancelled = max(self._cancelled, request_id)
        if self._worker is not None:
            self._worker.cancelled = self._cancelled

    def close(self) -> None:
        """Close the environments."""
        if self._worker is not None:
            self._worker.close()

    def _fail(self, error: BaseException) -> Answer:
        self._failure = self._worker.failure(error) if self._worker else load_failure(), {}
        return self._failure
