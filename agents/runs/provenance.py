"""A run's `run.json`: whether it finished, which library and code trained it, and how."""

import functools
import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import batchers

from ..settings.names import is_user_code
from .checkpoints import check_version, write_atomically

RECORD_VERSION = 1


def read_record(folder: Path) -> dict[str, Any] | None:
    """The `run.json` in `folder`. A run of batchers 0.1 has none."""
    file = folder / "run.json"
    if not file.exists():
        return None
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        version, _ = int(record["format_version"]), record["finished"]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise ValueError(f"{file} is damaged. Restore it from a copy, or delete it.") from None
    check_version(file, version, RECORD_VERSION)
    return record


def write_record(folder: Path, finished: bool, code: str | None, compiled: dict[str, Any]) -> None:
    """Record whether the run has `finished` and what is `compiled`. Add the version and `code`."""
    record: dict[str, Any] = {"versions": [], "code": [], **(read_record(folder) or {})}
    record |= {"format_version": RECORD_VERSION, "finished": finished, "compiled": compiled}
    for key, value in {"versions": batchers.__version__, "code": code}.items():
        if value and record[key][-1:] != [value]:
            record[key].append(value)
    write_atomically(
        folder / "run.json", lambda file: file.write(json.dumps(record, indent=2).encode())
    )


def code_digest(parts: Iterable[Any]) -> str | None:
    """A hash of the user's code that these classes and functions run, or `None` if there is none.

    The hash is computed from the loaded bytecode, so it ignores comments and works in notebooks.
    """
    seen: set[int] = set()
    tokens = [token for part in parts for token in _tokens(part, seen)]
    return hashlib.sha256(repr(tokens).encode()).hexdigest()[:12] if tokens else None


def _tokens(part: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(part, functools.partial):
        part = part.func
    part = getattr(part, "__func__", None) or getattr(part, "fget", None) or part
    part = inspect.unwrap(part) if inspect.isfunction(part) else part
    if id(part) in seen or not (inspect.isclass(part) or inspect.isfunction(part)):
        return
    seen.add(id(part))
    if not is_user_code(part):
        return
    if inspect.isfunction(part):
        yield [_constant(value) for value in part.__defaults__ or ()]
        yield from _instructions(part.__code__, part, seen)
        return
    settings = getattr(part, "__dataclass_fields__", ())  # config.json has their values
    for name, member in vars(part).items():
        if not name.startswith("__") and name not in settings:
            yield name, _constant(member)
        if not (settings and name == "__init__"):
            yield from _tokens(member, seen)
    for base in part.__bases__:
        yield from _tokens(base, seen)


def _instructions(code: CodeType, function: Any, seen: set[int]) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _instructions(value, function, seen)
        elif value is not function.__doc__:
            yield _constant(value)
    for name in code.co_names:
        value = function.__globals__.get(name)
        if name.isupper() and "SEED" not in name:  # a constant; other globals change at run time
            yield _constant(value)
        yield from _tokens(value, seen)
        for attribute in code.co_names if inspect.ismodule(value) else ():
            yield from _tokens(vars(value).get(attribute), seen)


def _constant(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_constant(part) for part in value]
    return value if isinstance(value, int | float | str) else None
