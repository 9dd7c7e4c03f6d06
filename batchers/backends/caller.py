"""`n_workers=0`: one worker in the caller's own thread, which plays when a batch is asked for."""

import contextvars
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..interrupts import uninterrupted
from ..worker.messages import Message, Request, Setup
from ..worker.worker import Worker, seed_global_generators
from .local_memory import LocalMemory

T = TypeVar("T")


class CallerBackend:
    """Exceptions reach the caller as they are, so that a debugger stops where they were raised."""

    def __init__(self, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)]]
        self._worker: Worker | None = None
        self._requests: deque[Request] = deque()
        self._messages: deque[Message] = deque()
        self._generators = _global_generators()

    def start(self, setups: Sequence[Setup]) -> None:
        self._worker = Worker(setups[0], self.weights, self.slots[0])
        self._apart(seed_global_generators, setups[0].seed)
        self._messages.append(self._apart(self._worker.start))

    def send(self, worker: int, request: Request) -> None:
        self._requests.append(request)

    def cancel(self, worker: int, request_id: int) -> None:
        self._requests = deque(request for request in self._requests if request.id > request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        if not self._messages:
            assert self._worker is not None
            reply = self._apart(self._worker.play, self._requests[0])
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
        callers = _global_generators()
        try:
            try:
                _set_global_generators(self._generators)
                return contextvars.copy_context().run(call, *arguments)
            finally:
                self._generators = _global_generators()
                _set_global_generators(callers)
        except KeyboardInterrupt:  # which may have come halfway through putting them back
            _set_global_generators(callers)
            raise


def _global_generators() -> tuple[Any, Any, Any]:
    numpys: Any = np.random.get_state(legacy=False)
    if numpys["bit_generator"] == "MT19937":  # which reads a list three times as fast as an array
        numpys["state"]["key"] = numpys["state"]["key"].tolist()
    return torch.get_rng_state(), numpys, random.getstate()


def _set_global_generators(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
