"""Starts and ends worker processes on each platform.

A worker never descends from a fork of the caller, which may have threads or a CUDA context, and it
never runs the caller's script. On Linux one fresh interpreter imports torch and forks the workers
(`fork_server.py`), so they start together and share its memory. Elsewhere each is an interpreter.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from ..collection.messages import WorkerError
from ..interrupts import uninterrupted

FORK = sys.platform == "linux"
_BLOCKING_LIMIT = 30  # seconds for one message to get through a pipe


class Process:
    """A worker's process. On POSIX it leads a process group, with any simulators it starts."""

    def __init__(self, pid: int, poll: Callable[[], int | None]) -> None:
        self.pid = pid
        self.poll = poll  # the exit code, minus the signal that killed it, or None while it runs

    def end(self, patience: float) -> int | None:
        """Wait `patience` seconds, then kill. Returns the exit code if it ended by itself."""
        code = self._wait(patience)
        if code is None:
            kill(self.pid)
            self._wait(1.0)
        return code

    def _wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (code := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return code


class Launcher:
    """Makes worker processes for one batcher."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None
        self._spawned: list[subprocess.Popen[bytes]] = []

    def launch(self, pipe: Connection, files: list[int], n_threads: int) -> Process:
        """Start a worker that holds `pipe` and `files`."""
        if FORK:
            return self._fork([pipe.fileno(), *files], n_threads)
        with uninterrupted():
            self._spawned = [child for child in self._spawned if child.returncode is None]
            self._spawned.append(_interpreter("serving", pipe, files, n_threads))
        return _watched(self._spawned[-1])

    def close(self) -> None:
        """End whatever is still running."""
        if self._server is not None:
            hang_up(self._control)  # the server then kills its workers and exits
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(0.5)
            self._control.close()
            self._spawned.append(self._server)
            self._server = None
        while self._spawned:
            _watched(self._spawned.pop()).end(patience=0)

    def _fork(self, fds: list[int], n_threads: int) -> Process:
        if self._server is None or self._server.poll() is not None:
            self.close()
            with uninterrupted():
                self._control, theirs = multiprocessing.Pipe()
                with theirs:
                    self._server = _interpreter("fork_server", theirs, [], n_threads)
            self._exits: dict[int, int] = {}
        server, control, exits = self._server, self._control, self._exits
        try:
            control.send(len(fds))
            with as_socket(control) as channel:
                for fd in fds:
                    socket.send_fds(channel, [b"."], [fd])
            while (event := control.recv())[1] is not None:
                exits[event[0]] = event[1]
        except (EOFError, OSError):
            raise WorkerError(
                f"The process that starts the workers ended with code {server.wait()}. See what "
                f'it printed, and check that {sys.executable} can "import batchers".'
            ) from None
        pid = event[0]
        exits.pop(pid, None)  # an earlier worker may have had this number

        def poll() -> int | None:
            try:
                while pid not in exits and control.poll():
                    exits.update([control.recv()])
            except (EOFError, OSError):  # the server was killed, and nobody else would end this
                kill(pid)
                exits[pid] = server.wait()
            return exits.get(pid)

        return Process(pid, poll)


def _watched(child: subprocess.Popen[bytes]) -> Process:
    def poll() -> int | None:
        if child.returncode is None and child.poll() is not None and sys.platform != "win32":
            kill(child.pid)  # the simulators that it leaves behind
        return child.returncode

    return Process(child.pid, poll)


def kill(pid: int) -> None:
    """Kill a worker and, on POSIX, whatever it has started."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def hang_up(pipe: Connection) -> None:
    """Make both ends of `pipe` read end-of-file, even if a forked process holds a copy of one."""
    if sys.platform != "win32":  # Windows has no fork, so closing is enough
        with contextlib.suppress(OSError), as_socket(pipe) as channel:
            channel.shutdown(socket.SHUT_RDWR)


def limit_blocking(pipe: Connection) -> None:
    """Make a message fail, not hang, if the process at the other end is frozen halfway through."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError), as_socket(pipe) as channel:
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _BLOCKING_LIMIT, 0))


@contextlib.contextmanager
def as_socket(pipe: Connection) -> Iterator[socket.socket]:
    """The socket that a pipe is on POSIX."""
    channel = socket.socket(fileno=pipe.fileno())
    try:
        channel.setblocking(True)  # whatever socket.setdefaulttimeout says
        yield channel
    finally:
        channel.detach()


def _interpreter(
    module: str, pipe: Connection, files: list[int], n_threads: int
) -> subprocess.Popen[bytes]:
    """A new Python that calls `main(parent's pid, [pipe, *files])` of a module in this folder."""
    if sys.platform == "win32":
        import msvcrt

        handles = [pipe.fileno(), *map(msvcrt.get_osfhandle, files)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        platform = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        handles = [pipe.fileno(), *files]
        platform = {"pass_fds": handles, "start_new_session": True}  # out of reach of Ctrl-C
    code = (
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from {__package__}.{module} import main; main({os.getpid()}, {handles})"
    )
    # The last entry finds this package if the caller has changed its folder since importing it.
    path = [*map(str, sys.path), os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
    threads = {f"{library}_NUM_THREADS": str(n_threads) for library in ("OMP", "MKL", "OPENBLAS")}
    return subprocess.Popen(  # type: ignore[call-overload,no-any-return,unused-ignore]
        [sys.executable, "-c", code, *path],
        stdin=subprocess.DEVNULL,
        env=os.environ | threads,
        **platform,
    )
