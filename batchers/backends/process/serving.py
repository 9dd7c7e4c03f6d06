"""The life of a worker process: take requests, play them, and end with the caller."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
from multiprocessing import connection
from typing import NoReturn

import cloudpickle

from ...worker.messages import Request
from ...worker.worker import Worker
from ..pickling import load_failure, load_setup
from .launching import kill
from .shared_memory import SharedMemory


def main(parent: int, handles: list[int]) -> NoReturn:
    """Serve over the pipe and the shared files in `handles`."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is up to the caller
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


def _serve(pipe: connection.Connection, memories: list[SharedMemory]) -> None:
    worker = None
    try:
        common, own, n_weights = pickle.loads(pipe.recv_bytes())
        setup = load_setup(common, own)
        del common
        remove_openmp_marker()
        worker = Worker(setup, memories[:n_weights], memories[n_weights:])
        requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(pipe, requests, worker), daemon=True).start()
        pipe.send_bytes(cloudpickle.dumps(worker.start()))
        while (request := requests.get()) is not None:
            pipe.send_bytes(pickle.dumps(worker.play(request), pickle.HIGHEST_PROTOCOL))
    except BaseException as error:
        with contextlib.suppress(OSError):
            pipe.send_bytes(pickle.dumps(worker.failure(error) if worker else load_failure()))
    if worker:
        worker.close()


def _listen(
    pipe: connection.Connection, requests: queue.SimpleQueue[Request | None], worker: Worker
) -> None:
    """Keep the pipe empty, so that `execute` never waits for a worker that is busy."""
    last = -1
    with contextlib.suppress(EOFError, OSError):
        while True:
            message = pickle.loads(pipe.recv_bytes())
            if isinstance(message, Request):
                last = message.id
                requests.put(message)
            else:
                worker.cancelled = message
    worker.cancelled = last
    requests.put(None)
    time.sleep(2.5)  # for the environments to close; one of them must be stuck if this returns
    kill(os.getpid())


def _watch(parent: int) -> None:
    """End when the parent does, even if a fork of it is keeping the pipe open."""
    while os.getppid() == parent:
        time.sleep(1.0)
    kill(os.getpid())
