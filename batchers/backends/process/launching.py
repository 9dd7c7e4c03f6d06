"""Starts and stops worker processes on each platform.

A worker is never forked from the caller. A fork copies only the calling thread, so a lock held by
any other thread would stay locked forever, and a CUDA context does not survive a fork. Nor does a
worker import the caller's script, as the "spawn" method of `multiprocessing` would, so scripts need
no `if __name__ == "__main__"` guard.

On Linux, one new interpreter imports torch and forks the workers of all open batchers
(`fork_server.py`), so they start quickly and share its memory. On other platforms each worker is a
new interpreter.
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
_PIPE_TIMEOUT = 30  # seconds for one message to get through a pipe


class Process:
    """A worker's process. On POSIX it leads a process group, which its simulators inherit."""

    def __init__(self, pid: int, poll: Callable[[], int | None]) -> None:
        self.pid = pid
        # Returns the exit code, -N if signal N killed the process, or `None` while it is running.
        self.poll = poll

    def stop(self, timeout: float) -> int | None:
        """Wait `timeout` seconds, then kill. Returns the exit code if it exited by itself."""
        code = self._wait(timeout)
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
    """Starts the worker processes of one batcher.

    Forked workers get the environment variables, working directory and import path that the caller
    had when the batcher was created.
    """

    def __init__(self) -> None:
        self._server: _ForkServer | None = None
        self._spawned: list[subprocess.Popen[bytes]] = []
        self._context = dict(os.environ), _working_directory(), _import_path()

    def launch(self, pipe: Connection, files: list[int], n_threads: int) -> Process:
        """Start a worker that inherits `pipe` and the file descriptors in `files`."""
        if FORK:
            return self._fork([pipe.fileno(), *files], n_threads)
        with uninterrupted():
            self._spawned = [child for child in self._spawned if child.returncode is None]
            self._spawned.append(_spawn_interpreter("serving", pipe, files, n_threads))
        return _as_process(self._spawned[-1])

    def close(self) -> None:
        """Stop the remaining processes. The fork server stays if another batcher uses it."""
        self._server = None
        while self._spawned:
            _as_process(self._spawned.pop()).stop(timeout=0)

    def _fork(self, fds: list[int], n_threads: int) -> Process:
        # No local variable holds the `_ForkServer`, or a traceback would keep it running.
        with uninterrupted():
            self._server = _running_server(n_threads)
        server = self._server.process
        variables, folder, path = self._context
        status, child_end = multiprocessing.Pipe()
        try:
            with child_end:
                _send_fds(self._server.control, [child_end.fileno()])
            status.send((variables | _thread_limits(n_threads), folder, path, len(fds)))
            _send_fds(status, fds)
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
                except (EOFError, OSError):
                    # The server was killed, so no other process is left to stop this worker.
                    kill(pid)
                    code = server.wait()
                status.close()
            return code

        return Process(pid, poll)


class _ForkServer:
    """Runs `fork_server.py` for as long as a launcher refers to it."""

    def __init__(self, n_threads: int) -> None:
        self.control, child_end = multiprocessing.Pipe()
        with child_end:
            self.process = _spawn_interpreter("fork_server", child_end, [], n_threads)
        # Do not stop the server from `atexit`, which could run before the batchers close. Each
        # batcher drops its reference after its workers have closed their environments.
        weakref.finalize(self, self._stop, os.getpid(), self.control, self.process).atexit = False

    @staticmethod
    def _stop(owner_pid: int, control: Connection, process: subprocess.Popen[bytes]) -> None:
        if os.getpid() == owner_pid:
            hang_up(control)  # the server then kills its workers and exits
            control.close()
            _as_process(process).stop(timeout=2.5)


# The running servers. They are keyed by the caller's pid, because the caller may fork, and by
# `n_threads`, because OpenMP and BLAS libraries read their thread limits once, when they are
# loaded.
_servers: MutableMapping[tuple[int, int], _ForkServer] = weakref.WeakValueDictionary()


def _running_server(n_threads: int) -> _ForkServer:
    server = _servers.get((os.getpid(), n_threads))
    if server is None or server.process.poll() is not None:
        server = _servers[os.getpid(), n_threads] = _ForkServer(n_threads)
    return server


@contextlib.contextmanager
def prestart_workers(n_threads: int = 1) -> Iterator[None]:
    """A context manager within which worker processes start sooner. It affects Linux only.

    Workers are forked from a server process that takes seconds to import torch. This starts that
    process in the background, while you build an agent, and keeps it running between batchers.

    Args:
        n_threads: the `n_threads` of the batchers that you will create.
    """
    n_threads = whole_number("n_threads", n_threads, 1)
    with uninterrupted():
        held = [_running_server(n_threads)] if FORK else []
    try:
        yield
    finally:
        held.clear()  # otherwise a traceback could keep the server running


def _as_process(child: subprocess.Popen[bytes]) -> Process:
    def poll() -> int | None:
        if child.returncode is None and child.poll() is not None and sys.platform != "win32":
            kill(child.pid)  # kill any simulator processes that it left behind
        return child.returncode

    return Process(child.pid, poll)


def kill(pid: int) -> None:
    """Kill a worker and, on POSIX, its whole process group."""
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


def set_pipe_timeout(pipe: Connection) -> None:
    """Make a send or receive fail, instead of hanging, if the other process freezes during it."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError), as_socket(pipe) as channel:
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _PIPE_TIMEOUT, 0))


@contextlib.contextmanager
def as_socket(pipe: Connection) -> Iterator[socket.socket]:
    """Access the Unix socket behind a pipe, without taking ownership of it. POSIX only."""
    channel = socket.socket(fileno=pipe.fileno())
    try:
        channel.setblocking(True)  # override any `socket.setdefaulttimeout`
        yield channel
    finally:
        channel.detach()


def _send_fds(pipe: Connection, fds: list[int]) -> None:
    with as_socket(pipe) as channel:
        for fd in fds:
            socket.send_fds(channel, [b"."], [fd])


def _spawn_interpreter(
    module: str, pipe: Connection, files: list[int], n_threads: int
) -> subprocess.Popen[bytes]:
    """Start a Python that calls `main(parent_pid, [pipe, *files])` of a module in this folder."""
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
        # A new session keeps the terminal's Ctrl-C from reaching the process.
        platform = {"pass_fds": handles, "start_new_session": True}
    # The garbage collector is disabled during the import, which it would slow down. `gc.freeze`
    # then hides the imported objects from it. Otherwise each collection in a forked worker would
    # write to those objects, and copy-on-write would duplicate their memory pages in every worker.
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
    # The last entry finds this package even if the caller has changed directory since importing it.
    return [*map(str, sys.path), str(Path(__file__).parents[3])]


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return ""


def _thread_limits(n_threads: int) -> dict[str, str]:
    return {f"{library}_NUM_THREADS": str(n_threads) for library in ("OMP", "MKL", "OPENBLAS")}
