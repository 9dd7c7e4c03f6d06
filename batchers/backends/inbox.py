"""A mailbox through which other threads pass the workers' answers to the caller."""

import contextlib
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    """Returns each worker's answers in request order, even if they arrive out of order.

    It uses no lock, because Ctrl-C could leave one held. Instead, each expected answer has a box (a
    list) that only one thread appends to, and a `SimpleQueue` wakes the waiting caller.
    """

    def __init__(self) -> None:
        self._boxes: defaultdict[int, deque[list[T]]] = defaultdict(deque)
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()

    def expect(self, worker: int) -> Callable[[T], None]:
        """Return the callback that delivers this worker's next answer. Any thread may call it."""
        box: list[T] = []
        self._boxes[worker].append(box)
        wakeup = self._wakeup

        def deliver(answer: T) -> None:
            box.append(answer)
            wakeup.put(None)

        return deliver

    def forget(self, worker: int) -> None:
        """Discard this worker's outstanding answers."""
        self._boxes[worker].clear()

    def wait(
        self,
        workers: Sequence[int],
        timeout: float | None,
        check: Callable[[], None] | None = None,
    ) -> list[int]:
        """Like `Backend.wait`. While waiting, it calls `check` at least once a second."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            while not self._wakeup.empty():
                self._wakeup.get()
            if ready := [w for w in workers if self._boxes[w] and self._boxes[w][0]]:
                return ready
            if check:
                check()
            if (remaining := deadline - time.monotonic()) <= 0:
                return []
            with contextlib.suppress(queue.Empty):
                # The timeout is short because, on Windows, Ctrl-C cannot interrupt this wait.
                self._wakeup.get(timeout=min(remaining, 1.0))

    def take(self, worker: int) -> T:
        """Return the answer of a worker that `wait` has reported."""
        return self._boxes[worker].popleft().pop()
