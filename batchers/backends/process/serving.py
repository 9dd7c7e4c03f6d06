"""The main loop of a worker process: receive requests, play them, and exit with the caller."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from multiprocessing import connection
from typing import Any, NoReturn

import cloudpickle

from ...worker.messages import Command
from ...worker.worker import Worker
from ..pickling import load_failure, load_setup
from .launching import FORK, kill
from .shared_memory import SharedMemory


def main(parent: int, handles: list[int]) -> NoReturn:
    """Serve requests. `handles` holds the pipe, followed by the shared memory files."""
    try:
        _leave_signals_to_the_caller()
        if sys.platform == "win32":
            import msvcrt

            for handle in handles:
                os.set_handle_inheritable(handle, False)
            pipe = connection.PipeConnection(handles[0])
            files = [msvcrt.open_osfhandle(handle, os.O_RDWR) for handle in handles[1:]]
        else:
            pipe, files = connection.Connection(handles[0]), handles[1:]
            for fd in handles:
                os.set_inheritable(fd, False)
            threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
        _serve(pipe, [SharedMemory(fd) for fd in files])
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # exit at once, without waiting for threads that the environments started


def remove_openmp_marker() -> None:
    """Remove the file that LLVM's and Intel's OpenMP (as in conda) create in /dev/shm.

    They remove it only on a normal exit, and workers leave through `os._exit` or are killed.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")


def _leave_signals_to_the_caller() -> None:
    """Let the caller decide how to handle Ctrl-C, and a SIGTERM that is sent to the whole job.

    A scheduler such as Slurm sends SIGTERM to every process of a job. The caller may then want to
    finish its iteration and save a checkpoint, for which it needs its workers. But a SIGTERM sent
    to one worker alone should still end it. To tell the two apart, the fork server sends SIGUSR1 to
    the workers when it gets SIGTERM itself, and a worker that gets SIGTERM waits briefly for that
    signal before it dies. Processes that an environment forks get the default handlers back.
    """
    default_handlers: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    # Use an empty handler, because programs that an environment starts would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "win32":
        return

    def terminate(*_: object) -> None:
        time.sleep(0.5)  # time for the fork server's SIGUSR1 to arrive
        if not job_terminating:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def restore() -> None:
        while default_handlers:
            signal.signal(*default_handlers.popitem())

    job_terminating: list[bool] = []
    if FORK:
        default_handlers |= {signal.SIGTERM: signal.SIG_DFL, signal.SIGUSR1: signal.SIG_DFL}
        signal.signal(signal.SIGUSR1, lambda *_: job_terminating.append(True))
        signal.signal(signal.SIGTERM, terminate)
    os.register_at_fork(after_in_child=restore)


def _serve(pipe: connection.Connection, memories: list[SharedMemory]) -> None:
    worker = None
    try:
        common, per_worker, n_weights = pickle.loads(pipe.recv_bytes())
        setup, sources = load_setup(common, per_worker)
        del common
        remove_openmp_marker()
        worker = Worker(setup, memories[:n_weights], memories[n_weights:])
        requests = _Requests(pipe, worker)
        pipe.send_bytes(cloudpickle.dumps(worker.start_in_worker_process(sources)))
        while (request := requests.take()) is not None:
            pipe.send_bytes(pickle.dumps(worker.answer(request), pickle.HIGHEST_PROTOCOL))
    except BaseException as error:
        with contextlib.suppress(OSError):
            pipe.send_bytes(pickle.dumps(worker.failure(error) if worker else load_failure()))
    if worker:
        worker.close()
        # Named semaphores, such as an AsyncVectorEnv's, are removed only when they are freed.
        gc.collect()


class _Requests:
    """Reads the worker's pipe: requests, the ids of cancelled requests, and end-of-file.

    An idle worker reads the pipe itself, so that a request wakes one thread instead of two. While
    the worker is busy, a listener thread polls the pipe. This lets the worker notice a cancellation
    in the middle of a request, and keeps a full pipe from blocking the caller's `execute`.
    """

    def __init__(self, pipe: connection.Connection, worker: Worker) -> None:
        self._pipe, self._worker = pipe, worker
        self._queue: deque[Command] = deque()
        # An idle worker holds this lock while it waits, so the listener sleeps as well.
        self._reading = threading.Lock()
        self._hung_up = False
        threading.Thread(target=self._listen, daemon=True).start()

    def take(self) -> Command | None:
        """Wait for the next request. Returns `None` once the caller has closed the pipe."""
        with self._reading:
            while not self._queue and not self._hung_up:
                self._read()
            return None if self._hung_up else self._queue.popleft()

    def _listen(self) -> None:
        while not self._hung_up:
            time.sleep(0.02)
            with self._reading:
                while not self._hung_up and self._read(only_if_ready=True):
                    pass
        # The main thread now closes the environments and exits. If the process is still alive after
        # this wait, an environment is stuck.
        time.sleep(2.5)
        kill(os.getpid())

    def _read(self, only_if_ready: bool = False) -> bool:
        """Handle one message, and return whether there was one."""
        try:
            if only_if_ready and not self._pipe.poll():
                return False
            message = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._hung_up, message = True, sys.maxsize  # this id cancels every request
        if isinstance(message, int):
            self._worker.cancelled = message
        else:
            self._queue.append(message)
        return True


def _exit_with_parent(parent: int) -> None:
    """Kill this worker when its parent dies, even if a fork of the parent keeps the pipe open."""
    while os.getppid() == parent:
        time.sleep(1.0)
    kill(os.getpid())
