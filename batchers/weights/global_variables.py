"""Finds a global variable that has changed since the workers got its value."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..data.arrays import Array
from .bytecode import Usage, is_users
from .snapshot import NAMESPACES, Live, Snapshot, bytes_of, dotted, members

_SAMPLE = 2**16  # of a larger array, about so many bytes are compared at each update
_LONGEST = 10_000  # a longer list or dict is not looked into


class GlobalVariables:
    """Those that the code of `usage` reads. `remedy` says where to put what varies instead."""

    def __init__(self, usage: Usage, reader: str, remedy: str) -> None:
        self._usage, self._reader, self._remedy = usage, reader, remedy
        self._snapshot = _Variables(usage)

    def require_unchanged(self) -> None:
        """Raise `ValueError` if one of them has changed."""
        if self._snapshot.is_current():
            return
        now = _Variables(self._usage)
        for path in now.changes_since(self._snapshot):
            name = dotted(path).removeprefix("__main__.")
            raise ValueError(
                f'{self._reader} reads "{name}", which has changed since the workers started. They '
                "do not follow a global variable, a class attribute or a variable of an enclosing "
                f"function. {self._remedy}, or make a new batcher."
            )
        self._snapshot = now


class _Variables(Snapshot):
    """Looks only at the attributes and keys that the code names, where it names any."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        super().__init__(usage, {})

    def _members(self, value: Any) -> dict[Any, Any] | None:
        if value is self._usage:
            return {name: look() for name, look in self._usage.variables.items()}
        if isinstance(value, list | tuple | dict):
            if len(value) > _LONGEST:
                return None
        elif not isinstance(value, (nn.Module, *NAMESPACES)) and not is_users(
            type(value).__module__
        ):
            return None
        held = members(value)
        if held is None:
            return None
        if not isinstance(value, nn.Module):
            held = {key: part for key, part in held.items() if key in self._usage.read} or held
        return {key: part for key, part in held.items() if key not in self._usage.shared}

    def _live_views(self, value: Any) -> list[Iterable[Any]]:
        if value is self._usage:
            getters = list(self._usage.variables.values())
            return [Live(lambda: [look() for look in getters])]
        return super()._live_views(value)

    def _content(self, array: Array | Tensor) -> Any:
        values = bytes_of(array)
        return array.shape, values[:: len(values) // _SAMPLE | 1].tobytes()
