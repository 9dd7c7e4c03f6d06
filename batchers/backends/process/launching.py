"""Starts and ends worker processes on each platform.

A worker never descends from a fork of the caller, which may have threads or a CUDA context, and it
never runs the caller's script. On Linux one fresh interpreter imports torch and forks the workers
of all open batchers (`fork_server.py`), so they start together and share its memory. Elsewhere each
is an interpreter.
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
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from multiprocessing.connection import Connection
from pathlib import Path

from ..._utils.interrupts import uninterrupted
from ..._utils.validation import whole_number
from ...worker.messages import WorkerError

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
    """Makes worker processes for one batcher, in the surroundings that it was made in."""

    def __init__(self) -> None:
        self._server: _ForkServer | None = None
        self._spawned: list[subprocess.Popen[bytes]] = []
        self._surroundings = dict(os.environ), _folder(), _import_path()

    def launch(self, pipe: Connection, files: list[int], n_threads: int) -> Process:
        """Start a worker that holds `pipe` and `files`."""
        if FORK:
            return self._fork([pipe.fileno(), *files], n_threads)
        with uninterrupted():
            self._spawned = [child for child in self._spawned if child.returncode is None]
            self._spawned.append(_interpreter("serving", pipe, files, n_threads))
        return _watched(self._spawned[-1])

    def close(self) -> None:
        """End whatever is still running, unless another batcher uses it."""
        self._server = None
        while self._spawned:
            _watched(self._spawned.pop()).end(patience=0)

    def _fork(self, fds: list[int], n_threads: int) -> Process:
        # No local variable holds the `_ForkServer`, or a traceback would keep it running.
        with uninterrupted():
            self._server = _running_server(n_threads)
        server = self._server.process
        variables, folder, path = self._surroundings
        status, theirs = multiprocessing.Pipe()
        try:
            with theirs:
                _send_files(self._server.control, [theirs.fileno()])
            status.send((variables | _thread_limits(n_threads), folder, path, len(fds)))
            _send_files(status, fds)
            pid = status.recv()
        except BaseException as error:
            status.close()
            if not isinstance(error, EOFError | OSError):
                raise
            raise WorkerError(
                "The process that starts the workers could not start one. See what it printed, "
                f'and check that {sys.executable} can "import batchers".'
            ) from None
        code: int | None = None

        def poll() -> int | None:
            nonlocal code
            if code is None and status.poll():
                try:
                    code = status.recv()
                except (EOFError, OSError):  # the server was killed, and nobody else would end this
                    kill(pid)
                    code = server.wait()
                status.close()
            return code

        return Process(pid, poll)


class _ForkServer:
    """Runs `fork_server.py` for as long as a launcher refers to it."""

    def __init__(self, n_threads: int) -> None:
        self.control, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = _interpreter("fork_server", theirs, [], n_threads)
        # At exit, the batchers let go of it once their workers have closed their environments.
        weakref.finalize(self, self._end, os.getpid(), self.control, self.process).atexit = False

    @staticmethod
    def _end(owner: int, control: Connection, process: subprocess.Popen[bytes]) -> None:
        if os.getpid() == owner:
            hang_up(control)  # the server then kills its workers and exits
            control.close()
            _watched(process).end(patience=2.5)


# By the caller's pid, since it may fork, and by `n_threads`, which libraries read as they load.
_servers: MutableMapping[tuple[int, int], _ForkServer] = weakref.WeakValueDictionary()


def _running_server(n_threads: int) -> _ForkServer:
    server = _servers.get((os.getpid(), n_threads))
    if server is None or server.process.poll() is not None:
        server = _servers[os.getpid(), n_threads] = _ForkServer(n_threads)
    return server


@contextlib.contextmanager
def prestart_workers(n_threads: int = 1) -> Iterator[None]:
    """A block in which worker processes start sooner. It has an effect on Linux only.

    Workers come from a process that takes seconds to import torch. This starts it in the
    background, while you build an agent, and keeps it between one batcher and the next.

    Args:
        n_threads: that of the batchers to come.
    """
    n_threads = whole_number("n_threads", n_threads, 1)
    with uninterrupted():
        held = [_running_server(n_threads)] if FORK else []
    try:
        yield
    finally:
        held.clear()  # or a traceback would keep it running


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


def _send_files(pipe: Connection, fds: list[int]) -> None:
    with as_socket(pipe) as channel:
        for fd in fds:
            socket.send_fds(channel, [b"."], [fd])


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
    # The garbage collector would slow the import down. Later it would touch all that was imported,
    # and so copy it into each forked worker, unless that is frozen.
    code = (
        "import gc, sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; gc.disable(); "
        f"from {__package__}.{module} import main; gc.freeze(); gc.enable(); "
        f"main({os.getpid()}, {handles})"
    )
    return subprocess.Popen(  # type: ignore[call-overload,no-any-return,unused-ignore]
        [sys.executable, "-c", code, *_import_path()],
        stdin=subprocess.DEVNULL,
        env=os.environ | _thread_limits(n_threads),
        **platform,
    )


def _import_path() -> list[str]:
    # The last entry finds this package if the caller has changed its folder since importing it.
    return [*map(str, sys.path), str(Path(__file__).parents[3])]


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return ""


def _thread_limits(n_threads: int) -> dict[str, str]:
    return {f"{library}_NUM_THREADS": str(n_threads) for library in ("OMP", "MKL", "OPENBLAS")}
