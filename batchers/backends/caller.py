"""`n_workers=0`: one worker in the caller's own thread, which plays when a batch is asked for."""

import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._utils.interrupts import uninterrupted
from ..worker.global_rng import global_generators, seed_global_generators, set_global_generators
from ..worker.messages import Message, Order, Setup
from ..worker.worker import Worker
from .local_memory import LocalMemory

T = TypeVar("T")


class CallerBackend:
    """Exceptions reach the caller as they are, so that a debugger stops where they were raised."""

    def __init__(self, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)]]
        self._worker: Worker | None = None
        self._requests: deque[Order] = deque()
        self._messages: deque[Message] = deque()
        self._generators = global_generators()

    def start(self, setups: Sequence[Setup]) -> None:
        self._worker = Worker(setups[0], self.weights, self.slots[0])
        self._apart(seed_global_generators, setups[0].seed)
        self._messages.append(self._apart(self._worker.start))

    def send(self, worker: int, request: Order) -> None:
        self._requests.append(request)

    def cancel(self, worker: int, request_id: int) -> None:
        self._requests = deque(request for request in self._requests if request.id > request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        if not self._messages:
            assert self._worker is not None
            reply = self._apart(self._worker.answer, self._requests[0])
            with uninterrupted():
                self._messages.append(reply)
                self._requests.popleft()
        return [0]

    def receive(self, worker: int) -> Message:
        return self._messages.popleft()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        self.weights, self.slots = [], []
        if worker is not None:
            worker.close()

    def _apart(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run `call` with global generators and context variables of its own, as in a process."""
        callers = global_generators()
        try:
            try:
                set_global_generators(self._generators)
                return contextvars.copy_context().run(call, *arguments)
            finally:
                self._generators = global_generators()
                set_global_generators(callers)
        except KeyboardInterrupt:  # which may have come halfway through putting them back
            set_global_generators(callers)
            raise
