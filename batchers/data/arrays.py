"""Helpers for NumPy arrays, which hold the steps until they become a batch of tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


def fits(value: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `value` can be stored as `dtype`, losing at most the last digits of a float."""
    if value.dtype.kind not in "biuf":
        return False
    if value.dtype == dtype or dtype.kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        return bool((value.astype(dtype) == value).all())


def wider(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    """The common dtype of `a` and `b`. As in torch, a float wins over an integer of any size."""
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    return np.promote_types(a, b)


def opaque(array: Array) -> Array:
    """View an array `[n, ...]` as `[n]` items of raw bytes, which NumPy copies fastest."""
    if array.ndim == 1:
        return array.view(f"V{array.itemsize}")
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat.shape[1] * flat.itemsize}")[:, 0]


def numeric(arrays: Arrays) -> Arrays:
    """Those of `arrays` that can be tensors. The rest hold Python objects, such as text."""
    return {key: array for key, array in arrays.items() if array.dtype != object}


def object_array(values: Sequence[Any]) -> Array:
    """An array `[n]` that holds n `values` as they are, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


class Memory(Protocol):
    """A block of memory that both a batcher and a worker can access."""

    def view(self, size: int) -> Array:
        """The first `size` bytes as uint8. The memory grows if needed, and keeps its contents."""
