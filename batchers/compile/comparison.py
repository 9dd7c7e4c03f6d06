"""Tells whether a graph's results differ from those of the eager function by more than rounding.

A fixed tolerance cannot tell. Rounding tips an argmax between nearly equal scores, and then all
that follows from it differs, and it is magnified where large terms cancel. So after a difference
the eager function is tried again, with noise of the size of rounding errors on each of its
operations (Monte Carlo arithmetic). That tips the same ties, also those of a greedy choice, which
other sampling noise would not. It does not hide a real difference, however rare that is.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data.arrays import Array

RELATIVE, ABSOLUTE = 1e-3, 1e-4  # differences that count as rounding without a second try
ROUNDING = 1e-5  # the relative size of the noise on each operation
TRIES = 48  # each tips a tie with a probability of about 1/2, or 1/k among k equal scores


def find_difference(
    found: Mapping[str, Array], eager: Callable[[], Mapping[str, Tensor]]
) -> tuple[str, str] | None:
    """The name of a result in which `found` differs from `eager()`, and both values in words.

    `eager` may be called many times, so it must leave its inputs as they are.
    """
    expected = {name: tensor.numpy(force=True) for name, tensor in eager().items()}
    unexplained: dict[str, Array] = {}
    for name, ours in found.items():
        theirs = expected.get(name)
        if theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return name, f"{_kind(ours)} in the graph, and {_kind(theirs)} in PyTorch"
        if (far := ~_close(ours, theirs, 0)).any():
            unexplained[name] = far

    # A function whose results vary from call to call would pass for one that rounds.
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
            for name, far in unexplained.items():
                far &= ~_explains(perturbed[name].numpy(force=True), found[name], expected[name])
        unexplained = {name: far for name, far in unexplained.items() if far.any()}
    for name, far in unexplained.items():
        ours, theirs = found[name][far][0], expected[name][far][0]
        return name, f"{ours!s} in the graph, and {theirs!s} in PyTorch"
    return None


def _kind(values: Array | None) -> str:
    return "missing" if values is None else f"{values.dtype}{list(values.shape)}"


def _close(ours: Array, theirs: Array, slack: Array | float) -> Array:
    if theirs.dtype.kind != "f":
        return np.asarray(ours == theirs)
    with np.errstate(all="ignore"):
        near = np.abs(ours - theirs) <= ABSOLUTE + RELATIVE * np.abs(theirs) + slack
    both_nan = np.isnan(ours) & np.isnan(theirs)
    return np.asarray((near & np.isfinite(theirs)) | (ours == theirs) | both_nan)


def _explains(perturbed: Array, ours: Array, theirs: Array) -> Array:
    """Where rounding noise has moved the eager result to ours, or about as far."""
    if theirs.dtype.kind != "f":
        return np.asarray(ours == perturbed)
    with np.errstate(all="ignore"):
        moved = np.nan_to_num(np.abs(perturbed - theirs), posinf=0.0)
        return np.asarray(_close(ours, perturbed, 0) | _close(ours, theirs, 2 * moved))


class _RoundingNoise(TorchFunctionMode):
    """Multiplies each newly computed float by a random number near 1. Zeros stay zeros."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments = (*args, *(kwargs or {}).values())
        if type(result) is tuple:  # as a recurrent layer returns
            return tuple(self._perturbed(part, arguments) for part in result)
        return self._perturbed(result, arguments)

    def _perturbed(self, result: Any, arguments: tuple[Any, ...]) -> Any:
        memory = _memory(result)
        if not memory or not result.is_floating_point() or memory in map(_memory, arguments):
            return result  # a view, or the target of an in-place operation, must keep its memory
        size = max(ROUNDING, 2 * torch.finfo(result.dtype).eps)
        factor = torch.empty_like(result).uniform_(1 - size, 1 + size, generator=self._random)
        return result * factor


def _memory(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else None
