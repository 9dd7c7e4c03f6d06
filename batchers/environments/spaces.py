"""Gymnasium spaces as flat keys: a `Dict` or `Tuple` becomes `frame/goal` or `frame/0`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..data.arrays import Arrays, fits

_FIXED_SHAPE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """A part of a space that is a single array: anything but a `Dict` or a `Tuple`."""

    key: str
    path: tuple[Any, ...]  # the indices that lead to it in a value of the whole space
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def flatten_space(space: spaces.Space[Any], name: str) -> dict[str, spaces.Space[Any]]:
    """The keys that `space` has in a batch, each with its own space, for building networks.

    `flatten_space(Tuple([Discrete(3), Box(0, 1)]), "frame")` has the keys `frame/0` and `frame/1`.
    `name` is `"frame"` or `"action"`. A space that cannot be a tensor raises `ValueError`.
    """
    return {leaf.key: leaf.space for leaf in leaves(space, name)}


def leaves(space: spaces.Space[Any], name: str) -> list[Leaf]:
    """The leaves of `space`, with keys that start with `name`."""
    found = list(_walk(space, name, ()))
    keys = [leaf.key for leaf in found]
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(
            f'The space {space} gives "{name}" the keys {keys}. It needs one part or more, with '
            'names that stay distinct when joined by "/". Rename or add parts in a wrapper.'
        )
    return found


def nest(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """Build a value of `space` from the values of its leaves, in order."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space.spaces)
    return next(values)


def write_frame(frame: Any, parts: list[Leaf], arrays: Arrays, row: int | slice) -> None:
    """Copy one observation into `row` of `arrays`. Raises if it does not match its space."""
    for key, path, _, shape, dtype in parts:
        value = frame
        try:
            for index in path:
                value = value[index]
        except (LookupError, TypeError):
            got = list(frame) if isinstance(frame, Mapping) else f"a {type(frame).__name__}"
            raise ValueError(
                f'The observation has no "{key}", which observation_space declares; it is {got}. '
                "Return every part from every reset and step."
            ) from None
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            value = np.asarray(value)
            if value.squeeze().shape == tuple(size for size in shape if size != 1):
                value = value.reshape(shape)  # such as a scalar for Box(shape=(1,))
            if value.shape != shape or not fits(value, dtype):
                raise ValueError(
                    f'The observation "{key}" has shape {list(value.shape)} and dtype '
                    f"{value.dtype}, which does not fit the {list(shape)} and {dtype} of "
                    "observation_space. Make the environment and its space agree."
                )
        arrays[key][row] = value


def _walk(space: spaces.Space[Any], key: str, path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for index, part in parts:
            yield from _walk(part, f"{key}/{index}", (*path, index))
    elif isinstance(space, _FIXED_SHAPE):
        # Looking the dtype up by name gives NumPy's singleton, even after unpickling. `single.py`
        # compares dtypes with `is`.
        dtype = np.dtype(np.dtype(space.dtype).name)
        yield Leaf(key, path, space, tuple(map(int, space.shape or ())), dtype)
    else:
        wrapper = "TransformAction" if key.startswith("action") else "TransformObservation"
        fix = f"Turn it into one of those with gymnasium.wrappers.{wrapper}"
        if isinstance(space, spaces.Sequence | spaces.Graph) and not key.startswith("action"):
            fix = "Give it a fixed size and a mask with batchers.wrappers.PadObservation"
        if path and not key.startswith("action"):
            fix += ", or leave it out with gymnasium.wrappers.FilterObservation"
        raise ValueError(
            f'"{key}" is a {type(space).__name__} space, which cannot be a tensor. Box, Discrete, '
            f"MultiDiscrete and MultiBinary can, also inside Dict and Tuple. {fix}."
        )
