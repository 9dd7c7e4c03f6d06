"""The error for an agent that cannot be compiled faithfully: the line at fault, and the remedy."""

import linecache
import sysconfig
import traceback
from pathlib import Path

import numpy as np
import torch

from ...agent import Agent

Line = tuple[str, int]  # a file, and a line's number

_LIBRARY = Path(__file__).parents[2]
_OTHERS = [Path(torch.__file__).parent, Path(np.__file__).parent, _LIBRARY]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def refusal(agent: Agent, line: Line | None, cause: str, remedy: str) -> ValueError:
    """Without a `line`, it points to the start of the agent's `forward`."""
    code = type(agent).forward.__code__
    file, number = line or (code.co_filename, code.co_firstlineno)
    return ValueError(
        f"{type(agent).__name__} cannot be compiled: {cause}\n"
        f'  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}\n'
        f"{remedy} Or leave compile=True out."
    )


def is_agents_code(file: str) -> bool:
    """Whether `file` may be the agent's own: it is not Python's, torch's, NumPy's or our core's."""
    path = Path(file)
    if path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
        return False
    ready_made = path.is_relative_to(_LIBRARY / "agents")
    generated = file.startswith(("<frozen", "<eval_with_key>"))
    return ready_made or not (generated or any(map(path.is_relative_to, _OTHERS)))


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the agent's own code that `error` passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [(f.filename, f.lineno or 0) for f in frames if is_agents_code(f.filename)]
    return own[-1] if own else None
