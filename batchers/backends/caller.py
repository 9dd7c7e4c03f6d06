"""`n_workers=0`: a single worker in the caller's thread, which plays when `get` is called."""

import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._utils.interrupts import uninterrupted
from ..worker.global_rng import get_global_rng_states, seed_global_rngs, set_global_rng_states
from ..worker.messages import Command, Message, Setup
from ..worker.worker import Worker
from .local_memory import LocalMemory

T = TypeVar("T")


class CallerBackend:
    """Exceptions reach the caller unwrapped, so that a debugger stops where they were raised."""

    def __init__(self, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)]]
        self._worker: Worker | None = None
        self._requests: deque[Command] = deque()
        self._messages: deque[Message] = deque()
        self._rng_states = get_global_rng_states()

    def start(self, setups: Sequence[Setup]) -> None:
        self._worker = Worker(setups[0], self.weights, self.slots[0])
        self._run_isolated(seed_global_rngs, setups[0].seed)
        self._messages.append(self._run_isolated(self._worker.start))

    def send(self, worker: int, request: Command) -> None:
        self._requests.append(request)

    def cancel(self, worker: int, request_id: int) -> None:
        self._requests = deque(request for request in self._requests if request.id > request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        if not self._messages:
            assert self._worker is not None
            reply = self._run_isolated(self._worker.answer, self._requests[0])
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

    def _run_isolated(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run `call` with the worker's global RNG states and a copy of the context variables.

        This isolates the worker from the caller as a separate process would.
        """
        caller_rng_states = get_global_rng_states()
        try:
            try:
                set_global_rng_states(self._rng_states)
                return contextvars.copy_context().run(call, *arguments)
            finally:
                self._rng_states = get_global_rng_states()
                set_global_rng_states(caller_rng_states)
        except KeyboardInterrupt:  # it may have arrived while the states were being restored
            set_global_rng_states(caller_rng_states)
            raise
