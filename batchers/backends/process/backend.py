"""Workers in processes of their own: the caller's side. `serving.py` is the workers' side."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing import connection
from multiprocessing.connection import Connection

from ...worker.messages import Failure, Message, Order, Setup
from ..pickling import own_part, pickle_setup
from .launching import Launcher, Process, hang_up, limit_blocking
from .shared_memory import SharedMemory

_LIVENESS = 1.0  # seconds between looks at a silent worker, whose pipe a child may be holding open


class ProcessBackend:
    """A pipe per worker carries requests and replies; steps and weights are in shared memory."""

    def __init__(self, n_workers: int, n_weights: int, n_slots: int) -> None:
        if sys.platform == "win32" and n_workers > 60:
            raise ValueError(
                f"n_workers is {n_workers}, but Windows waits on 60 at most. Use fewer."
            )
        self.weights: list[SharedMemory] = []
        self.slots: list[list[SharedMemory]] = [[] for _ in range(n_workers)]
        self._counts = n_weights, n_slots
        self._pipes: dict[int, Connection] = {}
        self._processes: dict[int, Process] = {}
        self._silent: set[int] = set()  # dead workers whose pipe would never say so
        self._launcher = Launcher()
        self._owner = os.getpid()
        self._pickled = b""

    def start(self, setups: Sequence[Setup]) -> None:
        # Pickled only once: a replacement must not see what the caller's variables hold by then.
        self._pickled = self._pickled or pickle_setup(setups[0])
        for setup in setups:
            self._launch(setup.worker, setup.n_threads)
        for setup in setups:
            self._post(setup.worker, (self._pickled, own_part(setup), len(self.weights)))
            limit_blocking(self._pipes[setup.worker])

    def send(self, worker: int, request: Order) -> None:
        self._post(worker, request)

    def cancel(self, worker: int, request_id: int) -> None:
        self._post(worker, request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pipes = {worker: self._pipes[worker] for worker in workers}
        while True:
            left = max(deadline - time.monotonic(), 0)
            if readable := _readable(pipes, min(left, _LIVENESS)):
                return readable
            dead = [worker for worker in workers if self._processes[worker].poll() is not None]
            if dead or left <= _LIVENESS:
                self._silent.update(set(dead) - set(_readable(pipes, 0)))
                return dead

    def receive(self, worker: int) -> Message:
        try:
            if worker in self._silent:
                raise EOFError
            return pickle.loads(self._pipes[worker].recv_bytes())  # type: ignore[no-any-return]
        except (EOFError, OSError):
            return Failure(_cause_of_death(self._processes[worker].end(patience=1.0)))
        except BaseException:
            self._processes[worker].end(patience=0)  # half a message is left in its pipe
            self._silent.add(worker)
            raise

    def close(self) -> None:
        if os.getpid() != self._owner:
            return  # a fork of the caller is exiting
        for pipe in self._pipes.values():
            hang_up(pipe)  # which tells the worker to close its environments and exit
            pipe.close()
        deadline = time.monotonic() + 2.0
        for process in self._processes.values():
            process.end(patience=deadline - time.monotonic())
        self._launcher.close()
        self._pickled = b""
        for memories in (self.weights, *self.slots):
            while memories:
                memories.pop().close()

    def _launch(self, worker: int, n_threads: int) -> None:
        for memories, count in zip((self.weights, self.slots[worker]), self._counts, strict=True):
            while len(memories) < count:
                memories.append(SharedMemory())
        if worker in self._processes:  # it must be gone before another writes its slots
            self._processes.pop(worker).end(patience=1.0)
            self._pipes[worker].close()
            self._silent.discard(worker)
        self._pipes[worker], theirs = multiprocessing.Pipe()
        with theirs:
            files = [memory.fd for memory in self.weights + self.slots[worker]]
            self._processes[worker] = self._launcher.launch(theirs, files, n_threads)

    def _post(self, worker: int, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            self._pipes[worker].send_bytes(data)
        except BaseException as error:
            self._processes[worker].end(patience=1.0)  # `receive` will report it
            if not isinstance(error, OSError):
                raise


def _readable(pipes: dict[int, Connection], timeout: float) -> list[int]:
    """The workers whose pipe has a message or is closed; none after `timeout` seconds."""
    if sys.platform == "win32":
        ready = connection.wait(pipes.values(), timeout)
        return [worker for worker, pipe in pipes.items() if pipe in ready]
    # `connection.wait` would do here too, but it takes longer than the rest of a reply's way.
    events = select.poll()
    for pipe in pipes.values():
        events.register(pipe, select.POLLIN)
    ready = dict(events.poll(1000 * timeout))
    return [worker for worker, pipe in pipes.items() if pipe.fileno() in ready]


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "stopped answering, and was ended."
    if code >= 0:
        return f"exited with code {code}. Look for a call to exit, and at what it printed."
    name = f"signal {-code}"
    with contextlib.suppress(ValueError):
        name = f"{signal.Signals(-code).name} ({name})"
    cause = "The system may be out of memory." if code == -9 else "Try n_workers=0 to see where."
    return f"was killed by {name}. {cause}"
