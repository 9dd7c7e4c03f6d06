"""Converts an agent's actions to what each environment receives."""

from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from ..data.arrays import Array, Arrays
from ..data.schema import received
from .spaces import Leaf, leaves, nest


class Actions:
    """Checks and converts the actions of one action space."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.leaves = leaves(space, "action")
        self._parts = [(leaf, received(leaf.key), *_bounds(leaf.space)) for leaf in self.leaves]
        boxes = (leaf for leaf in self.leaves if isinstance(leaf.space, spaces.Box))
        self.clipped = tuple(received(leaf.key) for leaf in boxes)

    def convert(self, output: Arrays, after: Arrays) -> list[Any]:
        """Return a copy of each environment's action, and write it to `last_action` in `after`.

        `after` is the next observation. `AgentChecks` has already checked the shapes and dtypes.
        """
        columns: list[list[Any]] = []
        for leaf, name, low, high in self._parts:
            action = output[leaf.key]
            if type(low) is int:  # Discrete: environments expect Python ints
                values = action.tolist() if action.dtype != bool else action.astype(int).tolist()
                if min(values) < low or max(values) > high:
                    _raise_invalid(leaf, action, (action < low) | (action > high))
                after[name][...] = action
            else:
                after[name][...] = clipped = _clipped(leaf, action, low, high)
                values = [clipped[i, ...].copy() for i in range(len(clipped))]
            columns.append(values)
        if self.leaves[0].path:
            return [nest(self.space, iter(row)) for row in zip(*columns, strict=True)]
        return columns[0]

    def convert_batch(self, output: Arrays, after: Arrays) -> Any:
        """Like `convert`, for a vector environment: returns one action of the batched space."""
        parts = []
        for leaf, name, low, high in self._parts:
            action = output[leaf.key]
            if type(low) is int:  # Discrete, with a bounds check that is fast for many rows
                values = action.astype(leaf.dtype)
                if action.item(action.argmin()) < low or action.item(action.argmax()) > high:
                    _raise_invalid(leaf, action, (action < low) | (action > high))
            else:
                values = _clipped(leaf, action, low, high)
            after[name][...] = values
            parts.append(values)
        return nest(self.space, iter(parts)) if self.leaves[0].path else parts[0]


def _clipped(leaf: Leaf, action: Array, low: Array, high: Array) -> Array:
    """A copy of `action`, clipped for a Box. For other spaces, a value out of bounds raises."""
    clipped: Array = np.minimum(np.maximum(action, low), high).astype(leaf.dtype, copy=False)
    legal = np.isfinite(clipped) if isinstance(leaf.space, spaces.Box) else clipped == action
    if np.count_nonzero(legal) < legal.size:
        _raise_invalid(leaf, action, ~legal)
    return clipped


def _bounds(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value: Python ints for a Discrete space, else arrays."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)


def _raise_invalid(leaf: Leaf, action: Array, wrong: Array) -> NoReturn:
    value = action[wrong.reshape(len(action), -1).any(1).argmax()].tolist()
    if isinstance(leaf.space, spaces.Box):
        raise ValueError(
            f'"{leaf.key}" is {value}, but {leaf.space} takes finite numbers, not NaN or infinity. '
            "Look for them in the observations, or in the weights after a loss that diverged."
        )
    low, high = (np.asarray(bound).tolist() for bound in _bounds(leaf.space))
    raise ValueError(
        f'"{leaf.key}" is {value}, but {leaf.space} takes values from {low} to {high}. Give the '
        "network one output per action, and add the space's start to the chosen index."
    )
