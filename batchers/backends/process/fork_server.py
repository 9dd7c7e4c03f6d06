"""The fork server on Linux: a new process that imports torch once, and forks workers on demand.

Forking the caller is unsafe, since it may have threads or a CUDA context. Starting an interpreter
per worker is slow, and gives each its own copy of torch. The server has done nothing but import, so
it is safe to fork, and its workers start at once and share the imported code. The workers are its
children, so the server also collects their exit codes, and kills any that remain when the caller
exits.

To request a worker, the caller sends the server one end of a new pipe. From that pipe, the worker
reads its environment variables, working directory, import path and file descriptors. To that pipe,
the server writes the worker's pid, and later its exit code. Since each worker has its own pipe,
batchers in different threads can share the server without reading each other's messages.
"""

import contextlib
import importlib
import os
import select
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from typing import NoReturn

from . import serving
from .launching import as_socket, kill

assert sys.platform == "linux"


def main(parent: int, handles: list[int]) -> None:
    """Serve until the caller closes the control pipe or dies."""
    control = Connection(handles[0])
    # Python writes to this pipe on every signal that has a handler, even an empty one. So the
    # `poll` below wakes as soon as a worker exits (SIGCHLD).
    wakeup_read, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_write)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    serving.remove_openmp_marker()
    with contextlib.suppress(OSError):
        # Workers inherit this scheduling policy. Under SCHED_BATCH, a process that wakes up does
        # not preempt the running one. Otherwise the first worker to receive its request could take
        # the caller's core before the caller has sent the other requests.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    events = select.poll()
    for fd in (handles[0], wakeup_read):
        events.register(fd, select.POLLIN)
    server = os.getpid()
    workers: dict[int, Connection] = {}

    def notify_job_terminating(*_: object) -> None:
        """Tell the workers to ignore this SIGTERM: the caller may need them for a checkpoint."""
        for pid in list(workers) if os.getpid() == server else ():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGUSR1)

    signal.signal(signal.SIGTERM, notify_job_terminating)
    with contextlib.suppress(EOFError, OSError):
        # End-of-file alone is not enough, since a fork of a dead caller may keep the pipe open.
        while os.getppid() == parent:
            ready = dict(events.poll(1000))
            if wakeup_read in ready:
                os.read(wakeup_read, 4096)
            while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                kill(ended[0])  # kill any simulator processes that the worker left behind
                with contextlib.suppress(OSError), workers.pop(ended[0]) as status:
                    status.send(os.waitstatus_to_exitcode(ended[1]))
            if handles[0] in ready:
                status = Connection(_receive_fd(control))
                try:
                    pid = os.fork()
                except OSError:  # too many processes; keep serving the existing workers
                    sys.excepthook(*sys.exc_info())
                    status.close()
                    continue
                if pid == 0:
                    _become_worker(server, status, [control, *workers.values()])
                workers[pid] = status
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)  # the worker does this too, since either may run first
                with contextlib.suppress(OSError):
                    status.send(pid)

    # Give the workers time to close their environments before killing them. An environment may have
    # started a simulator outside the worker's process group, which only its `close` can stop.
    deadline = time.monotonic() + 2.0
    for pid in workers:
        while not _has_exited(pid) and time.monotonic() < deadline:
            time.sleep(0.002)
        kill(pid)
        os.waitpid(pid, 0)
    os._exit(0)


def _has_exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _become_worker(server: int, status: Connection, others: list[Connection]) -> NoReturn:
    """Run a worker in a new fork, with its batcher's environment variables, directory and path.

    The server's own may be out of date, since it may have been started before the batcher.
    """
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        variables, folder, sys.path[:], count = status.recv()
        fds = [_receive_fd(status) for _ in range(count)]
        for pipe in (status, *others):
            pipe.close()
        os.environ.clear()
        os.environ.update(variables)
        with contextlib.suppress(OSError):
            os.chdir(folder)
        importlib.invalidate_caches()
        serving.main(server, fds)
    finally:
        os._exit(1)


def _receive_fd(pipe: Connection) -> int:
    with as_socket(pipe) as channel:
        fds = socket.recv_fds(channel, 1, 1)[1]
    if not fds:
        raise EOFError
    return fds[0]
