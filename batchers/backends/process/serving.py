"""The life of a worker process: take requests, play them, and end with the caller."""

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

from ...worker.messages import Order
from ...worker.worker import Worker
from ..pickling import load_failure, load_setup
from .launching import FORK, kill
from .shared_memory import SharedMemory


def main(parent: int, handles: list[int]) -> NoReturn:
    """Serve over the pipe and the shared files in `handles`."""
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
            threading.Thread(target=_watch, args=(parent,), daemon=True).start()
        _serve(pipe, [SharedMemory(fd) for fd in files])
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # at once, whatever threads the environments have started


def remove_openmp_marker() -> None:
    """LLVM's and Intel's OpenMP, as in conda, put a file in /dev/shm that only `exit` removes."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")


def _leave_signals_to_the_caller() -> None:
    """What Ctrl-C means is up to the caller, and so is a SIGTERM that the whole job gets."""
    usual: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to an environment's children
    if sys.platform == "win32":
        return

    def terminate(*_: object) -> None:
        time.sleep(0.5)  # Slurm signals every process, and the fork server then says so
        if not whole_job:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def restore() -> None:
        while usual:
            signal.signal(*usual.popitem())

    whole_job: list[bool] = []
    if FORK:
        usual |= {signal.SIGTERM: signal.SIG_DFL, signal.SIGUSR1: signal.SIG_DFL}
        signal.signal(signal.SIGUSR1, lambda *_: whole_job.append(True))
        signal.signal(signal.SIGTERM, terminate)
    os.register_at_fork(after_in_child=restore)


def _serve(pipe: connection.Connection, memories: list[SharedMemory]) -> None:
    worker = None
    try:
        common, own, n_weights = pickle.loads(pipe.recv_bytes())
        setup, sources = load_setup(common, own)
        del common
        remove_openmp_marker()
        worker = Worker(setup, memories[:n_weights], memories[n_weights:])
        requests = _Requests(pipe, worker)
        pipe.send_bytes(cloudpickle.dumps(worker.start_apart(sources)))
        while (request := requests.take()) is not None:
            pipe.send_bytes(pickle.dumps(worker.answer(request), pickle.HIGHEST_PROTOCOL))
    except BaseException as error:
        with contextlib.suppress(OSError):
            pipe.send_bytes(pickle.dumps(worker.failure(error) if worker else load_failure()))
    if worker:
        worker.close()
        gc.collect()  # named semaphores, such as an AsyncVectorEnv's, are removed only when freed


class _Requests:
    """What comes through the pipe: requests, the ids of cancelled ones, and the caller's hang-up.

    An idle worker reads the pipe itself, so that a request wakes one thread and not two. While it
    is busy, a listener looks at the pipe now and then. That way a cancellation is noticed, and a
    full pipe does not keep `execute` waiting.
    """

    def __init__(self, pipe: connection.Connection, worker: Worker) -> None:
        self._pipe, self._worker = pipe, worker
        self._queue: deque[Order] = deque()
        self._reading = threading.Lock()  # an idle worker holds it, so the listener sleeps as well
        self._hung_up = False
        threading.Thread(target=self._listen, daemon=True).start()

    def take(self) -> Order | None:
        """Wait for the next request. `None` means that the caller has hung up."""
        with self._reading:
            while not self._queue and not self._hung_up:
                self._read()
            return None if self._hung_up else self._queue.popleft()

    def _listen(self) -> None:
        while not self._hung_up:
            time.sleep(0.02)
            with self._reading:
                while not self._hung_up and self._read(only_if_there=True):
                    pass
        time.sleep(2.5)  # for the environments to close; one of them must be stuck if this returns
        kill(os.getpid())

    def _read(self, only_if_there: bool = False) -> bool:
        """Deal with one message. Returns whether there was one."""
        try:
            if only_if_there and not self._pipe.poll():
                return False
            message = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._hung_up, message = True, sys.maxsize  # which cancels every request
        if isinstance(message, int):
            self._worker.cancelled = message
        else:
            self._queue.append(message)
        return True


def _watch(parent: int) -> None:
    """End when the parent does, even if a fork of it is keeping the pipe open."""
    while os.getppid() == parent:
        time.sleep(1.0)
    kill(os.getpid())
