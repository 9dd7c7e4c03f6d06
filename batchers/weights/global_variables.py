"""Detects a global variable that has changed since the workers received its value."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..data.arrays import Array
from .bytecode import Usage, is_user_module
from .snapshot import NAMESPACES, LazyIterable, Snapshot, bytes_of, dotted, members

_SAMPLE_BYTES = 2**16  # only about this many bytes of an array are compared at each update
_MAX_LENGTH = 10_000  # the contents of a longer list or dict are not compared


class GlobalVariables:
    """Watches the global variables, class attributes and closure variables in a `Usage`.

    Args:
        usage: says which variables some code reads.
        reader: the subject of the error message, such as "The agent".
        remedy: the advice in the error message, on where to put a value that varies.
    """

    def __init__(self, usage: Usage, reader: str, remedy: str) -> None:
        self._usage, self._reader, self._remedy = usage, reader, remedy
        self._snapshot = _VariablesSnapshot(usage)

    def require_unchanged(self) -> None:
        """Raise `ValueError` if one of the variables has changed."""
        if self._snapshot.is_current():
            return
        now = _VariablesSnapshot(self._usage)
        for path in now.changes_since(self._snapshot):
            name = dotted(path).removeprefix("__main__.")
            raise ValueError(
                f'{self._reader} reads "{name}", which has changed since the workers started. They '
                "do not see changes to a global variable, a class attribute or a variable of an "
                f"enclosing function. {self._remedy}, or make a new batcher."
            )
        self._snapshot = now


class _VariablesSnapshot(Snapshot):
    """Covers only the attributes and keys that the code names, or all if it names none."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        super().__init__(usage, {})

    def _members(self, value: Any) -> dict[Any, Any] | None:
        if value is self._usage:
            return {name: getter() for name, getter in self._usage.variables.items()}
        if isinstance(value, list | tuple | dict):
            if len(value) > _MAX_LENGTH:
                return None
        elif not isinstance(value, (nn.Module, *NAMESPACES)) and not is_user_module(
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
            return [LazyIterable(lambda: [getter() for getter in getters])]
        return super()._live_views(value)

    def _content(self, array: Array | Tensor) -> Any:
        values = bytes_of(array)
        return array.shape, values[:: len(values) // _SAMPLE_BYTES | 1].tobytes()
