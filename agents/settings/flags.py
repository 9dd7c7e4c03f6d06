"""Command-line parsing and validation of the settings that hold lists, dicts or code."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from tyro.constructors import PrimitiveConstructorSpec

from .keywords import checked_keywords, from_json


def _flag(metavar: str, nargs: Any, parse: Callable[[list[str]], Any]) -> Any:
    def show(value: Any) -> list[str]:
        values = value if nargs == "*" and value is not None else [value]
        return [
            part if isinstance(part, str) else json.dumps(part, skipkeys=True) for part in values
        ]

    return PrimitiveConstructorSpec(nargs, metavar, parse, lambda _: True, show)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(
            f'{text[:200]} is not valid JSON ({error}). Write it as \'{{"name": false, "size": '
            "3}'."
        ) from None


def _wrappers(arguments: list[str]) -> Any:
    """Parse arguments that are names or JSON pairs, or one argument that is the whole list."""
    entries: list[Any] = [_json(word) if word.startswith("[") else word for word in arguments]
    is_whole_list = len(entries) == 1 and isinstance(entries[0], list) and not _is_pair(entries[0])
    return wrappers_from_json(entries[0] if is_whole_list else entries)


def wrappers_from_json(value: Any) -> Any:
    """Decode the keyword arguments in a list of wrappers from a file or the command line."""
    entries = value if isinstance(value, list) and not _is_pair(value) else [value]
    return [(entry[0], from_json(entry[1])) if _is_pair(entry) else entry for entry in entries]


def _teams(arguments: list[str]) -> Any:
    """Parse one argument per team, with commas between its players, or one JSON list of teams."""
    if len(arguments) == 1 and arguments[0].startswith("[["):
        return _json(arguments[0])
    return [
        _json(a) if a.startswith("[") else list(map(str.strip, a.split(","))) for a in arguments
    ]


Part = Annotated[Any, _flag("NAME", 1, lambda words: words[0])]
Keywords = Annotated[Any, _flag("JSON", 1, lambda words: from_json(_json(words[0])))]
Wrappers = Annotated[Any, _flag("[NAME ...]", "*", _wrappers)]
Widths = Annotated[Any, _flag("[INT ...]", "*", lambda words: [int(word) for word in words])]
Keys = Annotated[Any, _flag("[KEY ...]", "*", list)]
TeamList = Annotated[Any, _flag("[PLAYER,PLAYER ...]", "*", _teams)]


def checked_wrappers(setting: str, value: Any) -> tuple[tuple[Any, dict[str, Any]], ...]:
    """Validate a list of wrappers or callbacks, and pair each with its keyword arguments."""
    entries = value if isinstance(value, list | tuple) and not _is_pair(value) else [value]
    pairs: list[Any] = [entry if _is_pair(entry) else (entry, {}) for entry in entries]
    for wrapper, _ in pairs:
        if not (isinstance(wrapper, str) or callable(wrapper)):
            raise ValueError(
                f"{setting} has {wrapper!r}. Give each as a name, or as [name, keywords]: "
                '["gymnasium.wrappers:FrameStackObservation", {"stack_size": 4}].'
            )
    return tuple((wrapper, checked_keywords(setting, keywords)) for wrapper, keywords in pairs)


def checked_widths(setting: str, value: Any) -> tuple[int, ...] | None:
    """Validate a list of layer widths. `None` selects the algorithm's default."""
    if value is None:
        return None
    if not (isinstance(value, list | tuple) and all(type(n) is int and n > 0 for n in value)):
        raise ValueError(f"{setting} is {value!r}. Give each layer's width, such as [256, 256].")
    return tuple(value)


def checked_keys(setting: str, value: Any) -> tuple[str, ...]:
    """Validate one key or a list of keys, and return them as a tuple."""
    keys = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(f'{setting} is {value!r}. Give names, such as ["is_success"].')
    return tuple(keys)


def checked_teams(value: Any) -> tuple[tuple[str, ...], ...]:
    """Validate a list of teams, each of which is a list of players' names."""
    is_list = isinstance(value, list | tuple)
    if not (is_list and all(isinstance(team, list | tuple) and team for team in value)):
        raise ValueError(
            f"teams is {value!r}. Give a list of players' names for each team, such as "
            '[["adversary_0"], ["agent_0", "agent_1"]].'
        )
    return tuple(tuple(map(str, team)) for team in value)


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], Mapping)
