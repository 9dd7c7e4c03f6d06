"""The worker process, which runs a student's code and checks the answer."""

import __future__

import faulthandler
import linecache
import os
import pickle
import signal
import socket
import sys
import traceback
from functools import partial
from typing import Any
from unittest.mock import Mock

import matplotlib
import torch

from ..checks import CheckFailed, check, run_check
from .dependencies import Attempt
from .private_checks import Check, PrivateChecks
from .resource_usage import wall_clock_limit
from .statements import Statement
from .verdict import Verdict

_MAX_MESSAGE = 3000
_MAX_THREADS = 4096  # before Linux 5.14, the teacher's other threads count too
_NO_MESSAGE = "The result is not the one that the check expects."


def serve(connection: socket.socket, folder: str) -> None:
    """Grade each `(exercise, attempt, seconds)` request, in `folder`, with no input or display.

    The first request holds the teacher's checks, and the first reply says whether they loaded.
    """
    if sys.platform != "win32":
        os.setsid()  # a process group to kill as a whole, with no terminal for password prompts
    devnull = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(devnull, stream)
    matplotlib.use("Agg")
    torch.set_num_threads(1)
    connection.setblocking(True)
    connection.set_inheritable(False)
    requests = connection.makefile("rb")
    private: PrivateChecks | None = pickle.load(requests)
    try:
        private_checks = private.load() if private else {}
    except (Exception, SystemExit) as error:
        connection.sendall(Verdict("error", f"{type(error).__name__}: {error}").encode())
        return
    os.chdir(folder)
    worker_pid = os.getpid()
    connection.sendall(Verdict("right").encode())
    while True:
        exercise, attempt, seconds = pickle.load(requests)
        # If the grader is killed, these timers still stop an endless loop, even one in C.
        faulthandler.dump_traceback_later(2 * wall_clock_limit(seconds), file=devnull, exit=True)
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 2 * seconds + 30)
        # The console's own encoding may not have the tick that `check` prints.
        with open(os.devnull, "w", encoding="utf-8", errors="replace") as sys.stdout:
            sys.stderr = sys.stdout
            verdict = _judge(exercise, attempt, private_checks.get(exercise))
        faulthandler.cancel_dump_traceback_later()
        if os.getpid() != worker_pid:  # the answer forked
            os._exit(0)
        connection.sendall(verdict.encode())


def serve_in_sandbox(descriptor: int) -> None:
    if sys.platform == "linux":
        import resource

        # The grader counts the processes too, but a fork bomb is faster than its polling.
        for limit, value in ((resource.RLIMIT_NPROC, _MAX_THREADS), (resource.RLIMIT_CORE, 0)):
            hard = resource.getrlimit(limit)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(limit, (value, value))
    serve(socket.socket(fileno=descriptor), os.getcwd())


def _judge(exercise: str, attempt: Attempt, private_check: Check | None) -> Verdict:
    failures: list[BaseException] = []
    try:
        answer = _build_answer(attempt, failures)
        if private_check is None:
            check(exercise, answer)
        else:
            run_check(exercise, partial(_run_private_check, private_check), answer)
    except CheckFailed as mistake:
        if isinstance(mistake.__context__, NotImplementedError):
            return Verdict("unanswered", "It reaches a line `raise NotImplementedError`.")
        return Verdict("wrong", str(mistake.__context__ or mistake)[:_MAX_MESSAGE])
    except BaseException as error:
        causes = [
            f"Before that, code that it needs failed:\n{_format_traceback(e)}" for e in failures[:3]
        ]
        return Verdict("error", "\n\n".join([_format_traceback(error), *causes]))
    return Verdict("right")


def _run_private_check(private_check: Check, answer: Any) -> None:
    """Run a teacher's check. If an `assert` in it fails, the student sees only the message."""
    try:
        result = private_check(answer)
    except AssertionError as error:
        if any(f.filename.startswith("cell ") for f in traceback.extract_tb(error.__traceback__)):
            raise  # an assert in the student's code
        raise CheckFailed(str(error) or _NO_MESSAGE) from None
    if result is not None and not result:  # `return a == b` must not pass every answer
        raise CheckFailed(_NO_MESSAGE)


def _build_answer(attempt: Attempt, failures: list[BaseException]) -> Any:
    """Run the attempt and return the answer. Errors in other statements go into `failures`."""
    # `!pip install` and `%magic` have become calls on `get_ipython()`, which do nothing here.
    namespace = {"__name__": "__main__", "get_ipython": Mock(), "display": Mock()}
    answer, pending = None, attempt.statements
    while pending:
        too_early = []
        for statement in pending:
            try:
                _run(statement, namespace)
            except NameError as error:  # the name may come from a cell further down
                too_early.append((statement, error))
            except BaseException as error:
                if statement is attempt.definition:
                    raise
                failures.append(error)
            else:
                if statement is attempt.definition:
                    answer = namespace.get(attempt.name)
        if len(too_early) == len(pending):
            failures += [error for s, error in too_early if s is not attempt.definition]
            for statement, missing in too_early:
                if statement is attempt.definition:
                    raise missing
            break
        pending = [statement for statement, _ in too_early]
    return answer


def _run(statement: Statement, namespace: dict[str, Any]) -> None:
    # Tracebacks find their lines by this name, so each statement gets a unique one.
    name = f"cell {statement.cell}#{id(statement)}"
    linecache.cache[name] = (0, None, statement.source.splitlines(keepends=True), name)
    exec(compile(statement.source, name, "exec", __future__.annotations.compiler_flag), namespace)


def _format_traceback(error: BaseException) -> str:
    """The error and the student's lines that led to it, with no path of the teacher's machine."""
    frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno, error.text))
        text = error.msg
    elif isinstance(error, EOFError):
        text += ". Nobody can type while a notebook is graded: remove input()."
    elif isinstance(error, SystemExit):
        text = "The code exits. Return a result instead."
    lines = [
        f"{name.partition('#')[0]}, line {number}: {(line or '').strip()[:200]}"
        for name, number, line in dict.fromkeys(frames)
        if name.startswith("cell ")
    ]
    return "\n".join([*lines[-5:], f"{type(error).__name__}: {text[:_MAX_MESSAGE]}"])
