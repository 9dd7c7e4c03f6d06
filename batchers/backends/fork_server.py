"""Linux: a fresh process that has imported torch, forks workers on demand, and outlives none.

The caller sends a count and that many file descriptors. The server answers `(pid, None)` when it
has forked a worker, and `(pid, exit code)` when one has ended.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
from multiprocessing.connection import Connection

from . import serving
from .launching import as_socket, kill

assert sys.platform == "linux"


def main(parent: int, handles: list[int]) -> None:
    """Serve until the caller hangs up or dies."""
    control = Connection(handles[0])
    exited, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(notify)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    serving.remove_openmp_marker()
    gc.freeze()  # or each worker's collector would touch, and so copy, all that was imported
    events = select.poll()
    for fd in (handles[0], exited):
        events.register(fd, select.POLLIN)
    server = os.getpid()
    workers: set[int] = set()

    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:  # a fork of a dead caller may be keeping the pipe open
            ready = dict(events.poll(1000))
            if exited in ready:
                os.read(exited, 4096)
            while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                workers.remove(ended[0])
                kill(ended[0])  # the simulators that it leaves behind
                control.send((ended[0], os.waitstatus_to_exitcode(ended[1])))
            if handles[0] in ready:
                count = control.recv()
                with as_socket(control) as channel:
                    fds = [fd for _ in range(count) for fd in socket.recv_fds(channel, 1, 1)[1]]
                pid = os.fork()
                if pid == 0:
                    os.setpgid(0, 0)
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    control.close()
                    serving.main(server, fds)  # never returns
                workers.add(pid)
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)  # as the worker does, since either may run first
                for fd in fds:
                    os.close(fd)
                control.send((pid, None))

    for pid in workers:
        kill(pid)
    for pid in workers:
        os.waitpid(pid, 0)
    os._exit(0)
