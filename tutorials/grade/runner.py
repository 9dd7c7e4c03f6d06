"""Starts a worker process, enforces its limits, and kills it along with its descendants."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.process import BaseProcess

import psutil  # type: ignore[import-untyped]

from ..checks.assignments import TIME_LIMITS
from . import grading_worker
from .dependencies import Attempt
from .errors import InputError
from .private_checks import PrivateChecks
from .resource_usage import POLL_SECONDS, ResourceUsage
from .sandbox import Sandbox, unavailable_error
from .verdict import MAX_BYTES, Verdict, decode

_SEND_SECONDS = 60

if sys.platform == "linux":
    _context = multiprocessing.get_context("forkserver")  # imports torch once for the whole class
    _context.set_forkserver_preload([grading_worker.__name__])
else:
    _context = multiprocessing.get_context("spawn")


class Runner:
    """Manages the worker of one notebook. After an error, the next attempt gets a new worker.

    Requests to the worker are pickled. Its replies are JSON and are never unpickled, because the
    student's code can write them.
    """

    def __init__(
        self, timeout: float, private: PrivateChecks | None, sandbox: Sandbox | None
    ) -> None:
        self._timeout, self._private, self._sandbox = timeout, private, sandbox
        self._cleanup: ExitStack | None = None

    def judge(self, exercise: str, attempt: Attempt) -> Verdict:
        if self._cleanup is None:
            self.start()
        seconds = self._timeout + TIME_LIMITS.get(exercise, 0)
        try:
            self._usage.begin(seconds)
            self._send((exercise, attempt, seconds))
            verdict = self._receive()
        except (EOFError, OSError, psutil.NoSuchProcess):
            verdict = Verdict("error", "Python crashed or was told to exit while the answer ran.")
        if verdict.status == "error":
            self.close()
        return verdict

    def start(self) -> None:
        """Start a worker. No student code has run yet, so a failure raises and costs no points."""
        self._cleanup = cleanup = ExitStack()
        self._socket, worker_socket = socket.socketpair()
        cleanup.enter_context(self._socket)
        with worker_socket:
            self._process = self._launch(worker_socket, cleanup)
        with suppress(ConnectionError):
            self._send(self._private)
        self._socket.settimeout(None)  # starting up does not count towards the student's time
        line = b""
        with suppress(ConnectionError), self._socket.makefile("rb") as replies:
            line = replies.readline(MAX_BYTES)
        if not line and isinstance(self._process, subprocess.Popen):
            errors = self._process.communicate()[1].strip()
            raise unavailable_error(f"the grader does not start in the sandbox.\n{errors[-2000:]}")
        if not line:
            raise InputError("The grader could not start a process. Free some memory.")
        if self._private and (ready := decode(line)).status == "error":
            raise InputError(self._private.explain_failure(ready.message))
        self._usage = ResourceUsage(self._process.pid or 0)

    def close(self) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
            self._cleanup = None

    def _launch(
        self, worker_socket: socket.socket, cleanup: ExitStack
    ) -> subprocess.Popen[str] | BaseProcess:
        if self._sandbox is not None:
            descriptor = worker_socket.fileno()
            code = f"import {grading_worker.__name__} as w; w.serve_in_sandbox({descriptor})"
            shared = (*self._private.modules, *self._private.data) if self._private else ()
            isolated = self._sandbox.start(["-c", code], shared, [descriptor])
            cleanup.callback(_kill_sandbox, cleanup.enter_context(isolated))
            return isolated
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = _context.Process(target=grading_worker.serve, args=(worker_socket, folder))
        process.start()
        cleanup.callback(_kill_process, process)
        return process

    def _send(self, request: object) -> None:
        self._socket.settimeout(_SEND_SECONDS)
        self._socket.sendall(pickle.dumps(request))

    def _receive(self) -> Verdict:
        self._socket.settimeout(POLL_SECONDS)
        reply = b""
        while not reply.endswith(b"\n") and len(reply) <= MAX_BYTES:
            try:
                chunk = self._socket.recv(MAX_BYTES)
            except TimeoutError:
                if not self._is_alive():  # a child of it may be keeping the socket open
                    raise EOFError from None
            else:
                if not chunk:
                    raise EOFError
                reply += chunk
            if not reply.endswith(b"\n") and (problem := self._usage.exceeded_limit()):
                return Verdict("error", f"{problem} Look for an endless loop.")
        return decode(reply)

    def _is_alive(self) -> bool:
        if isinstance(self._process, subprocess.Popen):
            return self._process.poll() is None
        return self._process.is_alive()


def _kill_sandbox(bwrap: subprocess.Popen[str]) -> None:
    """Kill the sandbox's first process. The kernel kills all others before bwrap sees it end."""
    if bwrap.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            for first in psutil.Process(bwrap.pid).children():
                first.kill()
            bwrap.wait(10)
    bwrap.kill()


def _kill_process(process: BaseProcess) -> None:
    pid, children = process.pid, []
    assert pid is not None
    if process.is_alive():
        with suppress(psutil.Error):
            children = psutil.Process(pid).children(recursive=True)
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # also reaches the children of a dead worker
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    process.join()
