"""Workers in separate processes: the caller's side. `serving.py` is the workers' side."""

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

from ...worker.messages import Command, Failure, Message, Setup
from ..pickling import per_worker_fields, pickle_setup
from .launching import Launcher, Process, hang_up, set_pipe_timeout
from .shared_memory import SharedMemory

# The seconds between checks that a worker is still alive. A dead worker's pipe normally reads
# end-of-file, but not if a child process of the worker has inherited the pipe and keeps it open.
_LIVENESS_INTERVAL = 1.0


class ProcessBackend:
    """A pipe per worker carries requests and replies; steps and weights are in shared memory."""

    def __init__(self, n_workers: int, n_weights: int, n_slots: int) -> None:
        if sys.platform == "win32" and n_workers > 60:
            raise ValueError(
                f"n_workers is {n_workers}, but Windows supports at most 60. Use fewer workers."
            )
        self.weights: list[SharedMemory] = []
        self.slots: list[list[SharedMemory]] = [[] for _ in range(n_workers)]
        self._counts = n_weights, n_slots
        self._pipes: dict[int, Connection] = {}
        self._processes: dict[int, Process] = {}
        self._dead_without_eof: set[int] = set()  # dead workers whose pipe must not be read
        self._launcher = Launcher()
        self._owner_pid = os.getpid()
        self._pickled = b""

    def start(self, setups: Sequence[Setup]) -> None:
        # Pickle only once, so that a replacement worker starts as the original did, even if the
        # caller's variables have changed since.
        self._pickled = self._pickled or pickle_setup(setups[0])
        for setup in setups:
            self._launch(setup.worker, setup.n_threads)
        for setup in setups:
            self._post(setup.worker, (self._pickled, per_worker_fields(setup), len(self.weights)))
            set_pipe_timeout(self._pipes[setup.worker])

    def send(self, worker: int, request: Command) -> None:
        self._post(worker, request)

    def cancel(self, worker: int, request_id: int) -> None:
        self._post(worker, request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pipes = {worker: self._pipes[worker] for worker in workers}
        while True:
            remaining = max(deadline - time.monotonic(), 0)
            if readable := _readable(pipes, min(remaining, _LIVENESS_INTERVAL)):
                return readable
            dead = [worker for worker in workers if self._processes[worker].poll() is not None]
            if dead or remaining <= _LIVENESS_INTERVAL:
                self._dead_without_eof.update(set(dead) - set(_readable(pipes, 0)))
                return dead

    def receive(self, worker: int) -> Message:
        try:
            if worker in self._dead_without_eof:
                raise EOFError
            return pickle.loads(self._pipes[worker].recv_bytes())  # type: ignore[no-any-return]
        except (EOFError, OSError):
            return Failure(_cause_of_death(self._processes[worker].stop(timeout=1.0)))
        except BaseException:
            # An interrupted read leaves part of a message in the pipe, which makes the pipe
            # unusable.
            self._processes[worker].stop(timeout=0)
            self._dead_without_eof.add(worker)
            raise

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return  # a fork of the caller is exiting
        for pipe in self._pipes.values():
            hang_up(pipe)  # this tells the worker to close its environments and exit
            pipe.close()
        deadline = time.monotonic() + 2.0
        for process in self._processes.values():
            process.stop(timeout=deadline - time.monotonic())
        self._launcher.close()
        self._pickled = b""
        for memories in (self.weights, *self.slots):
            while memories:
                memories.pop().close()

    def _launch(self, worker: int, n_threads: int) -> None:
        for memories, count in zip((self.weights, self.slots[worker]), self._counts, strict=True):
            while len(memories) < count:
                memories.append(SharedMemory())
        # The old worker must be gone before its replacement writes the same slots.
        if worker in self._processes:
            self._processes.pop(worker).stop(timeout=1.0)
            self._pipes[worker].close()
            self._dead_without_eof.discard(worker)
        self._pipes[worker], worker_end = multiprocessing.Pipe()
        with worker_end:
            files = [memory.fd for memory in self.weights + self.slots[worker]]
            self._processes[worker] = self._launcher.launch(worker_end, files, n_threads)

    def _post(self, worker: int, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            self._pipes[worker].send_bytes(data)
        except BaseException as error:
            self._processes[worker].stop(timeout=1.0)  # `receive` will report it
            if not isinstance(error, OSError):
                raise


def _readable(pipes: dict[int, Connection], timeout: float) -> list[int]:
    """The workers whose pipe has a message or is closed, or `[]` after `timeout` seconds."""
    if sys.platform == "win32":
        ready = connection.wait(pipes.values(), timeout)
        return [worker for worker, pipe in pipes.items() if pipe in ready]
    # `connection.wait` would work here too, but it is slower than all the rest of handling a reply.
    events = select.poll()
    for pipe in pipes.values():
        events.register(pipe, select.POLLIN)
    ready = dict(events.poll(1000 * timeout))
    return [worker for worker, pipe in pipes.items() if pipe.fileno() in ready]


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "stopped responding, and was killed."
    if code >= 0:
        return f"exited with code {code}. Look for a call to exit, and check what it printed."
    name = f"signal {-code}"
    with contextlib.suppress(ValueError):
        name = f"{signal.Signals(-code).name} ({name})"
    cause = "The system may be out of memory." if code == -9 else "Debug with n_workers=0."
    return f"was killed by {name}. {cause}"
