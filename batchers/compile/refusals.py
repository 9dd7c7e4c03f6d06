"""The error for code that cannot be compiled faithfully: the line at fault, and the remedy."""

import contextlib
import linecache
import traceback
from collections.abc import Iterator

from ..core.agent import Agent
from .captured import is_users_code

Line = tuple[str, int]  # a file, and a line's number


class NotCompilable(ValueError):
    """Raised by tracing and translation, which do not know what the traced code belongs to."""

    def __init__(self, line: Line | None, cause: str, remedy: str) -> None:
        super().__init__(line, cause, remedy)
        self.line, self.cause, self.remedy = line, cause, remedy


@contextlib.contextmanager
def explained(agent: Agent, verb: str, alternative: str) -> Iterator[None]:
    """Turns `NotCompilable` into the `ValueError` that says why `agent` cannot be `verb`.

    Without a line, the message points to the start of the agent's `forward`.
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
    own = [(f.filename, f.lineno or 0) for f in frames if is_users_code(f.filename)]
    return own[-1] if own else None


def summary(error: BaseException) -> str:
    """The type of `error`, and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"
