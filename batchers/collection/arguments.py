"""Validates a batcher's arguments before anything is started or sent."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._utils.validation import whole_number
from ..data.arrays import Array, Arrays, object_array
from ..data.encoding import UnsavableError, decode, encode
from ..data.schema import is_action, is_reserved

Info = Mapping[str, Any]


def parse_device(device: Any) -> torch.device:
    """`device` as a `torch.device`."""
    try:
        return torch.device(device if isinstance(device, torch.device) else str(device))
    except RuntimeError:
        raise ValueError(
            f'device is {device!r}, which torch does not know. Give a device such as "cpu", '
            '"cuda" or "cuda:1".'
        ) from None


def validate_info_keys(keys: Iterable[str]) -> tuple[str, ...]:
    """`info_keys` as a tuple without duplicates. Raises if a name is reserved by the batch."""
    names = tuple(dict.fromkeys([keys] if isinstance(keys, str) else keys))
    for key in names:
        if not isinstance(key, str) or not key:
            raise TypeError(f'info_keys holds {key!r}. Give names, such as ("action_mask",).')
        if is_reserved(name := key.removesuffix("?")) or is_action(name):
            raise ValueError(
                f'info_keys holds "{key}", a name that a batch reserves for itself. Copy that '
                "entry to another name in a gymnasium.Wrapper, and ask for that."
            )
    return names


def validate_seeds(name: str, seeds: Iterable[int], n: int) -> list[int]:
    """One seed for each of n episodes, as Python ints."""
    try:
        given = list(seeds)
    except TypeError:
        raise TypeError(f"{name} is {seeds!r}. Give one per episode, such as range({n}).") from None
    if len(given) != n:
        raise ValueError(
            f"{name} has {len(given)} values, but {n} episodes were requested. "
            "Give one per episode."
        )
    given = [whole_number(f"{name}[{i}]", seed, 0) for i, seed in enumerate(given)]
    if max(given) >= 2**63:
        raise ValueError(
            f"{name} holds {max(given)}, which is too large for an int64. Keep them below 2**63."
        )
    return given


def per_row(name: str, info: Info, n: int, unit: str) -> Arrays:
    """A copy of `agent_info` or `env_info` with n rows under every key. A scalar is repeated.

    Values of `env_info` that cannot be a tensor become an array of Python objects.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f'{name} is {info!r}. Give a dict, such as {{"epsilon": 0.1}}.')
    arrays = {}
    for key, value in info.items():
        try:
            array = value.numpy(force=True) if torch.is_tensor(value) else np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.asarray(None)
        if not isinstance(key, str):
            raise TypeError(f"{name} has the key {key!r}. Give strings as keys.")
        if array.dtype.kind not in "biuf":
            if name == "agent_info":
                raise TypeError(
                    f'agent_info["{key}"] is {reprlib.repr(value)}, which cannot be a tensor. Give '
                    "numbers or booleans of one shape. Only env_info may hold text."
                )
            array = _as_objects(f'{name}["{key}"]', value, n, unit)
        # Networks expect float32, whereas an environment should get exactly what was written.
        if name == "agent_info" and array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype(np.float32)
        if array.ndim and len(array) != n:
            raise ValueError(
                f'{name}["{key}"] has {len(array)} rows, but {n} {unit}s were requested.\n'
                f"Give one value per {unit}, or a single number for all of them. To give all the "
                f"same vector v, use v.expand({n}, -1)."
            )
        arrays[key] = array.copy() if array.ndim else np.full(n, array)
    return arrays


def _as_objects(name: str, value: Any, n: int, unit: str) -> Array:
    """Copies of each row's value, in a form that a checkpoint can hold. One string serves all."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, str | bytes):
        value = [value] * n
    if isinstance(value, Mapping | set) or not isinstance(value, Collection):
        raise TypeError(
            f"{name} is {reprlib.repr(value)}. Give a list with one value per {unit}, or a single "
            f"number or string for all of them. To give all the same value, use [value] * {n}."
        )
    try:
        return object_array(decode(encode(list(value), name)))
    except UnsavableError as error:
        raise TypeError(
            f"{error}, which a checkpoint could not hold. Give numbers, text, arrays, or lists and "
            "dicts of them."
        ) from None
