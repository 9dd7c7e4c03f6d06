"""Watches the Python values that a traced function reads: its graph's constants.

If one of them changes after tracing, the graph no longer computes what the function does.
"""

import contextlib
import copy
import functools
import itertools
import operator
import pickle
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .reachable import GENERATORS, PLAIN, SAMPLE_SIZE, Member, Reachable, SequenceView

_MUTABLE = (Tensor, np.ndarray, list, set, deque, itertools.count, *GENERATORS)
_CODE = (type, types.ModuleType)
_MAX_COPIED = 2**24  # the bytes of the largest array that a `Snapshot` can restore


class Change(NamedTuple):
    """A value that was replaced, or whose contents were changed if `old is new`."""

    path: str
    old: Any
    new: Any
    holder: Any


class Watch:
    """Notices when one of `members` is replaced or changed.

    A tensor for which `is_input` is true may get new contents, as long as they are in the same
    memory. Of any other tensor or array, about `sample` elements are compared, or all with `None`.

    Attributes:
        values: the watched values, as they were at the start.
    """

    def __init__(
        self,
        members: Iterable[Member],
        is_input: Callable[[Tensor], bool],
        sample: int | None = SAMPLE_SIZE,
    ) -> None:
        members, self._checksum = list(members), functools.partial(checksum, sample=sample)
        dicts = {id(each): (path, each) for path, each, _ in members if isinstance(each, dict)}
        self._dict_paths = [path.rpartition(".")[0] for path, _ in dicts.values()]
        self._dicts: list[Any] = [holder for _, holder in dicts.values()]
        self._sizes = list(map(len, self._dicts))
        # For speed, the classes and Python modules that merely contain values are left out.
        self._members = [
            (path, holder, key)
            for path, holder, key in members
            if key is not None and not isinstance(holder.get(key), _CODE)
        ]
        self.values = [holder.get(key) for _, holder, key in self._members]
        self._tensors: list[Any] = [value for value in self.values if _is_dense(value)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._mutable: list[Any] = [
            value
            for value in self.values
            if isinstance(value, _MUTABLE) and not (isinstance(value, Tensor) and is_input(value))
        ]
        self._checksums = list(map(self._checksum, self._mutable))

        # `unchanged` runs often, so it compares short lists item by item instead of by checksum.
        lists = [x for x in self._mutable if type(x) in (list, deque) and len(x) <= SAMPLE_SIZE]
        read = [(each, key) for _, each, key in self._members if not isinstance(each, SequenceView)]
        self._getters, self._keys = [holder.get for holder, _ in read], [key for _, key in read]
        self._lists, self._containers = lists, [*self._dicts, *lists]
        self._others = [x for x in self._mutable if not any(x is each for each in lists)]
        self._objects, self._summary = list(self._current_objects()), self._current_summary()

    def unchanged(self) -> bool:
        """Quickly check that every value is the same object as before, with the same contents."""
        is_same = all(map(operator.is_, self._current_objects(), self._objects))
        return is_same and self._current_summary() == self._summary

    def changes(self) -> Iterator[Change]:
        """What has changed. A number or string that was replaced by an equal one has not."""
        moved = zip(self._tensors, self._addresses, strict=True)
        edited = zip(self._mutable, self._checksums, strict=True)
        in_place = {id(tensor) for tensor, address in moved if tensor.data_ptr() != address}
        in_place |= {id(value) for value, before in edited if self._checksum(value) != before}
        for (path, holder, key), old in zip(self._members, self.values, strict=True):
            new = holder.get(key)
            is_equal = isinstance(old, PLAIN) and type(old) is type(new) and old == new
            if id(old) in in_place or not (new is old or is_equal):
                yield Change(path, old, new, holder)
        for path, holder, size in zip(self._dict_paths, self._dicts, self._sizes, strict=True):
            if len(holder) != size:
                yield Change(path or "self", holder, holder, None)

    def _current_objects(self) -> Iterator[Any]:
        return itertools.chain(map(operator.call, self._getters, self._keys), *self._lists)

    def _current_summary(self) -> list[int]:
        addresses = map(Tensor.data_ptr, self._tensors)
        return [*map(len, self._containers), *addresses, *map(self._checksum, self._others)]


class Snapshot(Watch):
    """A `Watch` that can also undo the changes to variables, attributes and containers."""

    def __init__(self, members: Iterable[Member]) -> None:
        super().__init__(members, is_input=lambda _: True)
        self._dict_keys = list(map(set, self._dicts))
        self._copies = {
            id(value): copy.copy(value)
            for value in self._mutable
            if isinstance(value, list | set | deque)
            or (isinstance(value, np.ndarray) and value.nbytes <= _MAX_COPIED)
        }

    def restore(self) -> None:
        """Put the values back as they were."""
        for value, before in zip(self._mutable, self._checksums, strict=True):
            is_sequence = isinstance(value, list | deque)
            if id(value) in self._copies and (is_sequence or self._checksum(value) != before):
                _refill(value, self._copies[id(value)])
        for (_, holder, key), old in zip(self._members, self.values, strict=True):
            if holder.get(key) is not old:
                with contextlib.suppress(TypeError):  # the attributes of a class are read-only here
                    holder[key] = old  # type: ignore[index]
        for holder, keys in zip(self._dicts, self._dict_keys, strict=True):
            for key in holder.keys() - keys:
                del holder[key]


class Captured:
    """Runs an agent's step once, and then watches the values that it may have read.

    Args:
        root: the module that the function calls. Its parameters and buffers are a graph's inputs.
        function: the function to run. It takes no arguments.

    Attributes:
        reachable: the watched values, and the code that was executed.
    """

    def __init__(self, root: nn.Module, function: Callable[[], object]) -> None:
        self._root, self.reachable = root, Reachable(root)
        with self.reachable.following():
            function()
        self.remember()

    def values(self) -> dict[str, Any]:
        """Every watched value, by its path. Parameters and buffers are among them."""
        return {path: holder.get(key) for path, holder, key in self.reachable if key is not None}

    def checksums(self) -> dict[str, int]:
        """A checksum of each value except parameters and buffers. It is the same in any process."""
        weights = self._weights()
        return {path: checksum(v) for path, v in self.values().items() if id(v) not in weights}

    def remember(self) -> None:
        """Take the current values as the baseline for `unchanged`."""
        weights = self._weights()
        self.unchanged = Watch(self.reachable, lambda tensor: id(tensor) in weights).unchanged

    def _weights(self) -> set[int]:
        return set(map(id, (*self._root.parameters(), *self._root.buffers())))


def checksum(value: Any, sample: int | None = SAMPLE_SIZE) -> int:
    """A number that changes with the contents of `value`. An opaque object gives 0."""
    if isinstance(value, list | tuple | deque):
        items = [item for item in itertools.islice(value, SAMPLE_SIZE) if isinstance(item, PLAIN)]
        return zlib.crc32(repr((len(value), items)).encode())
    if _is_dense(value):
        flat = value.detach().reshape(-1)
        step = len(flat) // sample + 1 if sample else 1
        return zlib.crc32(flat[::step].cpu().clone().view(torch.uint8).numpy())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.flat[:: value.size // sample + 1 if sample else 1].tobytes())
    if isinstance(value, torch.Generator):
        return checksum(value.get_state(), None)
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return zlib.crc32(pickle.dumps(value))
    if isinstance(value, set):
        return len(value)
    repr_shows_contents = isinstance(value, (*PLAIN, itertools.count))
    return zlib.crc32(repr(value).encode()) if repr_shows_contents else 0


def _is_dense(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_tensor and value.layout == torch.strided


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
    elif len(container) != len(contents) or any(map(operator.is_not, container, contents)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
