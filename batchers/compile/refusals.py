"""The error for code that cannot be compiled correctly. It shows the line at fault and a fix."""

import contextlib
import linecache
import traceback
from collections.abc import Iterator

from ..core.agent import Agent
from .captured import is_user_code

Line = tuple[str, int]  # a file name and a line number


class NotCompilable(ValueError):
    """Raised by tracing and translation, which do not know which agent the code belongs to."""

    def __init__(self, line: Line | None, cause: str, remedy: str) -> None:
        super().__init__(line, cause, remedy)
        self.line, self.cause, self.remedy = line, cause, remedy


@contextlib.contextmanager
def explained(agent: Agent, verb: str, alternative: str) -> Iterator[None]:
    """Turn `NotCompilable` into a `ValueError` that says why `agent` cannot be `verb`.

    `verb` is "compiled" or "exported". If the error has no line, the message points to the start of
    the agent's `forward`.
    """
    try:
        yield
    except NotCompilable as error:
        code = type(agent).forward.__code__
        file, number = error.line or (code.co_filename, code.co_firstlineno)
        raise ValueError(
            f"{type(agent).__name__} cannot be {verb}: {error.cause}\n"
            f'  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}\n'
            f"{error.remedy} {alternative}"
        ) from error.__cause__


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the user's own code that `error` passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    user_lines = [(f.filename, f.lineno or 0) for f in frames if is_user_code(f.filename)]
    return user_lines[-1] if user_lines else None


def summary(error: BaseException) -> str:
    """The type of `error`, and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"
