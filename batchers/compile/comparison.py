"""Decides whether a graph's results differ from the eager function's by more than rounding.

A fixed tolerance is not enough. Rounding can flip an argmax between nearly equal scores, which
changes everything computed from it, and rounding errors are magnified where large terms cancel. So
when the results differ, the eager function is run again several times, with noise the size of a
rounding error added to each operation (Monte Carlo arithmetic). A difference that this noise can
reproduce counts as rounding. The noise flips the same near-ties, including those of a greedy
choice, which new sampling noise would not. It does not hide a real difference, however rarely that
occurs.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data.arrays import Array

RTOL, ATOL = 1e-3, 1e-4  # differences within these tolerances always count as rounding
NOISE_SCALE = 1e-5  # the relative size of the noise on each operation
TRIES = 48  # each try flips a tie with a probability of about 1/2, or 1/k among k equal scores


def find_difference(
    found: Mapping[str, Array], eager: Callable[[], Mapping[str, Tensor]]
) -> tuple[str, str] | None:
    """The name of a result where `found` differs from `eager()`, and the two values as text.

    Returns `None` if they agree. `eager` may be called many times, so it must not modify its
    inputs.
    """
    expected = {name: tensor.numpy(force=True) for name, tensor in eager().items()}
    unexplained: dict[str, Array] = {}
    for name, actual in found.items():
        reference = expected.get(name)
        if reference is None or (actual.shape, actual.dtype) != (reference.shape, reference.dtype):
            return name, f"{_describe(actual)} in the graph, and {_describe(reference)} in PyTorch"
        if (mismatch := ~_close(actual, reference, 0)).any():
            unexplained[name] = mismatch

    # If the function's results vary from call to call, that variation would be mistaken for
    # rounding.
    again = eager() if unexplained else {}
    is_repeatable = all(
        _close(again[k].numpy(force=True), expected[k], 0).all() for k in unexplained
    )
    for attempt in range(TRIES if is_repeatable else 0):
        if not unexplained:
            return None
        # The noise may push a value out of an operation's domain, and such a try proves nothing.
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            with _RoundingNoise(seed=attempt):
                perturbed = eager()
            for name, mismatch in unexplained.items():
                mismatch &= ~_explains(
                    perturbed[name].numpy(force=True), found[name], expected[name]
                )
        unexplained = {name: mismatch for name, mismatch in unexplained.items() if mismatch.any()}
    for name, mismatch in unexplained.items():
        actual, reference = found[name][mismatch][0], expected[name][mismatch][0]
        return name, f"{actual!s} in the graph, and {reference!s} in PyTorch"
    return None


def _describe(values: Array | None) -> str:
    return "missing" if values is None else f"{values.dtype}{list(values.shape)}"


def _close(actual: Array, reference: Array, slack: Array | float) -> Array:
    if reference.dtype.kind != "f":
        return np.asarray(actual == reference)
    with np.errstate(all="ignore"):
        near = np.abs(actual - reference) <= ATOL + RTOL * np.abs(reference) + slack
    both_nan = np.isnan(actual) & np.isnan(reference)
    return np.asarray((near & np.isfinite(reference)) | (actual == reference) | both_nan)


def _explains(perturbed: Array, actual: Array, reference: Array) -> Array:
    """Where the noise has moved the eager result to the graph's value, or about as far."""
    if reference.dtype.kind != "f":
        return np.asarray(actual == perturbed)
    with np.errstate(all="ignore"):
        moved = np.nan_to_num(np.abs(perturbed - reference), posinf=0.0)
        return np.asarray(_close(actual, perturbed, 0) | _close(actual, reference, 2 * moved))


class _RoundingNoise(TorchFunctionMode):
    """Multiplies each newly computed float by a random number near 1. Zeros stay zeros."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) == "__get__":  # an attribute, such as `grad`
            return result
        arguments = (*args, *(kwargs or {}).values())
        if type(result) is tuple:  # recurrent layers return tuples
            return tuple(self._perturbed(part, arguments) for part in result)
        return self._perturbed(result, arguments)

    def _perturbed(self, result: Any, arguments: tuple[Any, ...]) -> Any:
        address = _storage_address(result)
        if (
            not address
            or not result.is_floating_point()
            or address in map(_storage_address, arguments)
        ):
            return result  # a view, or the target of an in-place operation, must keep its memory
        size = max(NOISE_SCALE, 2 * torch.finfo(result.dtype).eps)
        factor = torch.empty_like(result).uniform_(1 - size, 1 + size, generator=self._random)
        return result * factor


def _storage_address(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else None
