"""The error for code that cannot be compiled correctly. It shows the line at fault and a fix."""

import contextlib
import inspect
import linecache
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from torch import nn

from .reachable import is_user_code

ONE_AT_A_TIME = threading.RLock()  # held while compiling, since torch's exporter has global state

Line = tuple[str, int]  # a file name and a line number


class NotCompilable(ValueError):
    """Raised by tracing and translation, which do not know which agent or update they work on."""

    def __init__(self, line: Line | None, cause: str, remedy: str) -> None:
        super().__init__(line, cause, remedy)
        self.line, self.cause, self.remedy = line, cause, remedy


@contextlib.contextmanager
def explained(subject: Callable[..., Any], verb: str, alternative: str) -> Iterator[None]:
    """Turn `NotCompilable` into a `ValueError` that says why `subject` cannot be `verb`.

    `subject` is an agent or a function, and `verb` is "compiled" or "exported".
    """
    try:
        yield
    except NotCompilable as error:
        raise explanation(error, subject, verb, alternative) from error.__cause__


def explanation(
    error: NotCompilable, subject: Callable[..., Any], verb: str, alternative: str
) -> ValueError:
    """The error for the user. If `error` has no line, it points to the start of `subject`."""
    subject = getattr(subject, "func", subject)  # that of a `functools.partial`
    name, function = getattr(subject, "__name__", type(subject).__name__), subject
    if not inspect.isroutine(subject):
        function = subject.forward if isinstance(subject, nn.Module) else type(subject).__call__
    code = getattr(inspect.unwrap(function), "__code__", None)
    place = ""
    if line := error.line or (code and (code.co_filename, code.co_firstlineno)):
        place = f'  File "{line[0]}", line {line[1]}\n    {linecache.getline(*line).strip()}\n'
    return ValueError(
        f"{name} cannot be {verb}: {error.cause}\n{place}{error.remedy} {alternative}"
    )


def refuse_here(cause: str, remedy: str) -> NoReturn:
    """Refuse the line of the user's code that is running now."""
    raise NotCompilable(users_line(inspect.currentframe()), cause, remedy)


def users_line(frame: FrameType | None) -> Line | None:
    """The innermost line of the user's code on the stack that ends with `frame`."""
    while frame and not is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the user's own code that `error` passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    user_lines = [(f.filename, f.lineno or 0) for f in frames if is_user_code(f.filename)]
    return user_lines[-1] if user_lines else None


def summary(error: BaseException) -> str:
    """The type of `error`, and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"
