"""Workers in threads of the caller's process. Nothing is pickled."""

import dataclasses
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence

from ..weights.copying import copy_agent
from ..worker.messages import Command, Message, Setup
from ..worker.worker import Worker
from .inbox import Inbox
from .local_memory import LocalMemory

Deliver = Callable[[Message], None]


class ThreadBackend:
    """Leaves the global RNGs and torch's thread count alone, because the caller shares them."""

    def __init__(self, n_workers: int, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)] for _ in range(n_workers)]
        self._threads: dict[int, _WorkerThread] = {}
        self._inbox: Inbox[Message] = Inbox()

    def start(self, setups: Sequence[Setup]) -> None:
        if setups[0].n_threads != 1:
            raise ValueError(
                f'n_threads is {setups[0].n_threads}, but with backend="thread" the workers have '
                "the caller's thread count. Leave n_threads out, and call torch.set_num_threads."
            )
        for setup in setups:
            if failed := self._threads.get(setup.worker):
                failed.join(1.0)  # give it time to close its environments
                self._inbox.forget(setup.worker)
            copied = dataclasses.replace(setup, agent=copy_agent(setup.agent))
            worker = Worker(copied, self.weights, self.slots[setup.worker], owns_global_rngs=False)
            thread = _WorkerThread(setup.worker, worker, self._inbox.expect(setup.worker))
            self._threads[setup.worker] = thread
            thread.start()

    def send(self, worker: int, request: Command) -> None:
        self._threads[worker].requests.put((request, self._inbox.expect(worker)))

    def cancel(self, worker: int, request_id: int) -> None:
        self._threads[worker].worker.cancelled = request_id

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        return self._inbox.wait(workers, timeout)

    def receive(self, worker: int) -> Message:
        return self._inbox.take(worker)

    def close(self) -> None:
        threads, self._threads = self._threads, {}
        self.weights, self.slots = [], []
        for thread in threads.values():
            thread.worker.cancelled = sys.maxsize
            thread.requests.put(None)
        deadline, stuck = time.monotonic() + 2.0, []
        for worker, thread in threads.items():
            # The garbage collector may close a batcher from any thread.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())
                stuck += [worker] if thread.is_alive() else []
        if stuck:
            warnings.warn(
                f"The workers {stuck} are stuck, and a thread cannot be killed. Each closes its "
                'environments if its call ever returns. With backend="process", close ends them.',
                RuntimeWarning,
                stacklevel=1,
            )


class _WorkerThread(threading.Thread):
    """A daemon thread, so that a stuck environment does not keep the interpreter from exiting."""

    def __init__(self, number: int, worker: Worker, deliver: Deliver) -> None:
        super().__init__(name=f"batchers worker {number}", daemon=True)
        self.worker = worker
        self.requests: queue.SimpleQueue[tuple[Command, Deliver] | None] = queue.SimpleQueue()
        self._deliver = deliver

    def run(self) -> None:
        deliver = self._deliver
        try:
            deliver(self.worker.start())
            for request, deliver in iter(self.requests.get, None):
                deliver(self.worker.answer(request))
        except BaseException as error:
            deliver(self.worker.failure(error))
        self.worker.close()
