"""Extracts the entries of an environment's info dict that `info_keys` asks for, as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays import Array, Arrays, fits, wider
from ..data.schema import info_columns, info_names


class Missing(NamedTuple):
    """The required `keys` that a worker's info dicts have never held, and the `others` seen."""

    keys: set[str]
    others: set[str]


class Infos:
    """Infers each key's shape and dtype at the first reset, then copies its values.

    Attributes:
        keys: the names in the info dict, without a question mark.
        columns: those names, and a bool column "name?" for each optional key.
    """

    def __init__(self, info_keys: Sequence[str]) -> None:
        self.keys, self.columns = info_names(info_keys), info_columns(info_keys)
        self._flags = {key: f"{key}?" for key in self.keys if f"{key}?" in info_keys}
        self._required = {key for key in info_keys if not key.endswith("?")}
        self._missing = Missing(set(self._required), set())
        self._like: Arrays = {flag: np.zeros((), bool) for flag in self._flags.values()}

    def report(self) -> Missing | None:
        """The required keys not seen so far. The batcher combines the reports of all workers."""
        return self._missing if self._missing.keys else None

    def adopt_layout(self, observation: Arrays) -> None:
        """Take the shapes and dtypes from a saved `observation`, `[n, ...]` per key."""
        self._like = {key: np.zeros_like(observation[key][0, ...]) for key in self.columns}

    def fill_columns(self, arrays: Arrays, n: int) -> Arrays:
        """Make sure that `arrays` has every column `[n, ...]`, in its current dtype.

        A key that has never been seen becomes a float32 scalar.
        """
        for key in self.columns:
            if key not in self._like:
                self._like[key] = np.zeros((), np.float32)
            self._column(key, arrays, n)
        return arrays

    def write(self, info: Mapping[str, Any], arrays: Arrays, row: int, n: int) -> None:
        """Copy one info dict into `row` of `arrays`, which has n rows of zeros."""
        for key in self.keys:
            holder, name = _holder(info, key)
            value = self._read(key, holder.get(name))
            if value is not None:
                self._check_and_widen(key, value, value.shape)
                self._store(key, value, arrays, row, n)
        if self._missing.keys:
            self._missing.others.update(_paths(info))

    def read_batch(self, info: Mapping[str, Any], n: int) -> Arrays:
        """New arrays `[n, ...]` from a vector environment's info dict.

        There, `info[k]` has n entries, and `info["_k"]`, if present, marks the valid ones.
        """
        arrays: Arrays = {}
        for key in self.keys:
            holder, name = _holder(info, key)
            values, given = holder.get(name), holder.get(f"_{name}", slice(None))
            if isinstance(values, np.ndarray) and values.dtype == object:  # lists, text or None
                for row in np.arange(n)[given]:
                    if (value := self._read(key, values[row])) is not None:
                        self._check_and_widen(key, value, value.shape)
                        self._store(key, value, arrays, row, n)
            elif (values := self._read(key, values)) is not None:
                if values.shape[:1] != (n,):
                    raise ValueError(
                        f'info["{key}"] has shape {list(values.shape)}, but the vector environment '
                        f"has {n} environments. Give one value for each."
                    )
                self._check_and_widen(key, values[given], values.shape[1:])
                self._store(key, values[given], arrays, given, n)
        if self._missing.keys:
            self._missing.others.update(_paths(info))
        return self.fill_columns(arrays, n)

    def _check_and_widen(self, key: str, values: Array, shape: tuple[int, ...]) -> None:
        """Check that `key` keeps its `shape`, and widen its dtype if `values` need that."""
        if key not in self._like:
            self._like[key] = np.zeros(shape, values.dtype)
        like = self._like[key]
        if shape != like.shape:
            raise ValueError(
                f'info["{key}"] has shape {list(shape)}, but had {list(like.shape)} at '
                "the first reset (where a missing key counts as a scalar). Return it from "
                "reset too, always with the same shape."
            )
        if not fits(values, like.dtype):  # FrozenLake's "prob" is 1 at reset, and then 0.33
            self._like[key] = like.astype(wider(like.dtype, values.dtype))

    def _store(self, key: str, values: Array, arrays: Arrays, rows: Any, n: int) -> None:
        self._column(key, arrays, n)[rows] = values
        self._missing.keys.discard(key)
        if key in self._flags:
            self._column(self._flags[key], arrays, n)[rows] = True

    def _column(self, key: str, arrays: Arrays, n: int) -> Array:
        like = self._like[key]
        if key not in arrays:
            arrays[key] = np.zeros((n, *like.shape), like.dtype)
        arrays[key] = arrays[key].astype(like.dtype, copy=False)
        return arrays[key]

    def _read(self, key: str, value: Any) -> Array | None:
        """`value` as an array, or `None` if it counts as absent."""
        if value is None:
            return None
        try:
            array = np.asarray(value)
        except ValueError:  # a ragged list
            array = np.asarray(None)
        if array.dtype.kind in "biuf":
            from_python = array.dtype == np.float64 and not hasattr(value, "dtype")
            return array.astype(np.float32) if from_python else array
        if key not in self._required:
            return None
        fix = "Turn it into a number in a gymnasium.Wrapper, or take it out of info_keys."
        if isinstance(value, Mapping) and value:
            fix = f'Ask for its entries with a slash: "{key}/{next(iter(value))}".'
        raise ValueError(
            f'info["{key}"] is {value!r:.80}, but a batch holds only numbers and arrays of '
            f"numbers, not text or other objects. {fix}"
        )


def _holder(info: Mapping[str, Any], key: str) -> tuple[Mapping[str, Any], str]:
    """The dict that holds `key`, and its name there: "episode/r" is info["episode"]["r"]."""
    outer, slash, inner = key.partition("/")
    if slash and key not in info and isinstance(info.get(outer), Mapping):
        return _holder(info[outer], inner)
    return info, key


def _paths(info: Mapping[Any, Any]) -> Iterator[str]:
    """The keys of `info` that have a value, as `info_keys` would spell them."""
    for key, value in info.items():
        if str(key).startswith("_") or key in ("final_obs", "final_info"):  # added by a VectorEnv
            continue
        if isinstance(value, dict):
            yield from (f"{key}/{inner}" for inner in _paths(value))
        elif value is not None:
            yield str(key)
