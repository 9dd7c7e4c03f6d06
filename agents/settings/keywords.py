"""Converts the keyword arguments of environments and wrappers to and from JSON.

JSON has no tuples, and its keys are strings. An argument that is a JSON list of numbers is read as
a tuple, because shapes must be tuples. Any other value that JSON would change is written as an
object with a single tag: `{"$tuple": [...]}`, `{"$list": [...]}`, or
`{"$dict": [[key, value], ...]}`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 32
_TAGS: dict[str, Callable[[Any], Any]] = {"$tuple": tuple, "$list": list, "$dict": dict}


def checked_keywords(setting: str, value: Any) -> dict[str, Any]:
    """A deep copy of `value`. Raises if it could not be stored in `config.json` unchanged."""
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ValueError(f'{setting} is {value!r}. Give keyword arguments: {{"name": value}}.')
    return {key: _copy(part, f'{setting} has "{key}"', 0) for key, part in value.items()}


def to_json(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON form of `keywords`."""

    def argument(value: Any) -> Any:
        if not _is_numbers(value):
            return _encoded(value)
        return list(value) if isinstance(value, tuple) else {"$list": value}

    return {key: argument(value) for key, value in keywords.items()}


def from_json(keywords: Any) -> Any:
    """The inverse of `to_json`. Anything but a dict is left for `checked_keywords` to reject."""
    if not isinstance(keywords, Mapping):
        return keywords
    plain = checked_keywords("The keyword arguments", keywords)
    return {k: tuple(v) if _is_numbers(v) else _decoded(v) for k, v in plain.items()}


def _copy(value: Any, where: str, depth: int) -> Any:
    if depth > 3 * _MAX_DEPTH:  # a tag uses up to three JSON levels per Python level
        raise ValueError(f"{where}, which is nested more than {_MAX_DEPTH} deep. Flatten it.")
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (list, tuple):
        return type(value)(_copy(part, where, depth + 1) for part in value)
    if type(value) is dict:
        return {_copy(k, where, depth + 1): _copy(v, where, depth + 1) for k, v in value.items()}
    if type(value) not in (type(None), bool, int, float, str):
        raise ValueError(
            f"{where}: {value!r}, a {type(value).__name__}, which config.json cannot hold. Give "
            "numbers, text, lists, tuples and dicts, or write a function that passes this value, "
            "and give that function's name instead."
        )
    return value


def _encoded(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"A keyword argument is nested more than {_MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, list | tuple):
        parts = [_encoded(part, depth + 1) for part in value]
        return parts if isinstance(value, list) else {"$tuple": parts}
    if not isinstance(value, dict):
        return value
    pairs = [[_encoded(key, depth + 1), _encoded(part, depth + 1)] for key, part in value.items()]
    is_json = all(isinstance(key, str) and key not in _TAGS for key in value)
    return dict(pairs) if is_json else {"$dict": pairs}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(part) for part in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (tag := next(iter(value))) in _TAGS:
        try:
            return _TAGS[tag](_decoded(value[tag]))
        except (TypeError, ValueError):
            raise ValueError(f'"{tag}" is followed by {value[tag]!r}. Give a list.') from None
    return {key: _decoded(part) for key, part in value.items()}


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value)
