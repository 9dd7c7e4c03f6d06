"""The process in which a student's code runs, and meets its check."""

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
from .private import Check, PrivateChecks
from .selecting import Attempt
from .statements import Statement
from .usage import wall_clock_limit
from .verdict import Verdict

_MAX_MESSAGE = 3000
_MAX_THREADS = 4096  # before Linux 5.14, those of the teacher's other programs count too
_NO_MESSAGE = "The result is not the one that the check expects."


def serve(connection: socket.socket, folder: str) -> None:
    """Judge each `(exercise, attempt, seconds)`, in `folder`, with no keyboard or screen.

    The first request is the teacher's checks, and the first reply says whether they loaded.
    """
    if sys.platform != "win32":
        os.setsid()  # a group that can be ended as one, and no terminal to ask for a password on
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    matplotlib.use("Agg")
    torch.set_num_threads(1)
    connection.setblocking(True)
    connection.set_inheritable(False)
    requests = connection.makefile("rb")
    private: PrivateChecks | None = pickle.load(requests)
    try:
        own = private.load() if private else {}
    except (Exception, SystemExit) as error:
        connection.sendall(Verdict("error", f"{type(error).__name__}: {error}").encode())
        return
    os.chdir(folder)
    me = os.getpid()
    connection.sendall(Verdict("right").encode())
    while True:
        exercise, attempt, seconds = pickle.load(requests)
        # If the grader is killed, these end an endless loop all the same, even one in C.
        faulthandler.dump_traceback_later(2 * wall_clock_limit(seconds), file=nowhere, exit=True)
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 2 * seconds + 30)
        # The console's own encoding may not have the tick that `check` prints.
        with open(os.devnull, "w", encoding="utf-8", errors="replace") as sys.stdout:
            sys.stderr = sys.stdout
            verdict = _judge(exercise, attempt, own.get(exercise))
        faulthandler.cancel_dump_traceback_later()
        if os.getpid() != me:  # the answer forked
            os._exit(0)
        connection.sendall(verdict.encode())


def serve_in_sandbox(descriptor: int) -> None:
    if sys.platform == "linux":
        import resource

        # The grader counts the processes too, but a fork bomb is quicker than its next look.
        for limit, value in ((resource.RLIMIT_NPROC, _MAX_THREADS), (resource.RLIMIT_CORE, 0)):
            hard = resource.getrlimit(limit)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(limit, (value, value))
    serve(socket.socket(fileno=descriptor), os.getcwd())


def _judge(exercise: str, attempt: Attempt, own: Check | None) -> Verdict:
    failures: list[BaseException] = []
    try:
        answer = _build(attempt, failures)
        if own is None:
            check(exercise, answer)
        else:
            run_check(exercise, partial(_assert, own), answer)
    except CheckFailed as mistake:
        if isinstance(mistake.__context__, NotImplementedError):
            return Verdict("unanswered", "It reaches a line `raise NotImplementedError`.")
        return Verdict("wrong", str(mistake.__context__ or mistake)[:_MAX_MESSAGE])
    except BaseException as error:
        causes = [f"Before that, code that it needs failed:\n{_trace(e)}" for e in failures[:3]]
        return Verdict("error", "\n\n".join([_trace(error), *causes]))
    return Verdict("right")


def _assert(own: Check, answer: Any) -> None:
    """Run a teacher's check. Of a failed `assert` in it, the student sees only the message."""
    try:
        result = own(answer)
    except AssertionError as error:
        if any(f.filename.startswith("cell ") for f in traceback.extract_tb(error.__traceback__)):
            raise  # the student's own
        raise CheckFailed(str(error) or _NO_MESSAGE) from None
    if result is not None and not result:  # `return a == b` must not pass every answer
        raise CheckFailed(_NO_MESSAGE)


def _build(attempt: Attempt, failures: list[BaseException]) -> Any:
    """The answer. The errors of the statements around it are added to `failures`."""
    # `!pip install` and `%magic` have become calls on `get_ipython()`, which do nothing here.
    namespace = {"__name__": "__main__", "get_ipython": Mock(), "display": Mock()}
    answer, waiting = None, attempt.statements
    while waiting:
        too_early = []
        for statement in waiting:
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
        if len(too_early) == len(waiting):
            failures += [error for s, error in too_early if s is not attempt.definition]
            for statement, missing in too_early:
                if statement is attempt.definition:
                    raise missing
            break
        waiting = [statement for statement, _ in too_early]
    return answer


def _run(statement: Statement, namespace: dict[str, Any]) -> None:
    # Tracebacks find their lines by this name, so each statement has one of its own.
    name = f"cell {statement.cell}#{id(statement)}"
    linecache.cache[name] = (0, None, statement.source.splitlines(keepends=True), name)
    exec(compile(statement.source, name, "exec", __future__.annotations.compiler_flag), namespace)


def _trace(error: BaseException) -> str:
    """The error and the student's lines that led to it, with no path of the teacher's machine."""
    places = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno, error.text))
        text = error.msg
    elif isinstance(error, EOFError):
        text += ". Nobody can type while a notebook is graded: remove input()."
    elif isinstance(error, SystemExit):
        text = "The code exits. Return a result instead."
    lines = [
        f"{name.partition('#')[0]}, line {number}: {(line or '').strip()[:200]}"
        for name, number, line in dict.fromkeys(places)
        if name.startswith("cell ")
    ]
    return "\n".join([*lines[-5:], f"{type(error).__name__}: {text[:_MAX_MESSAGE]}"])
