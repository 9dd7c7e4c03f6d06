"""A Gymnasium wrapper that gives sets and graphs the fixed shape that a batch needs."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ._utils.validation import whole_number
from .data.arrays import Array, fits
from .environments.spaces import Leaf, leaves, nest

__all__ = ["PadObservation", "PaddedSpace"]


class PadObservation(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Pads each `Sequence` and `Graph` of an observation, also inside a `Dict` or a `Tuple`.

    Each becomes a `PaddedSpace`. The ready-made networks read it as a set, so neither the padding
    nor the order of its items changes what they do.

    Args:
        env: a Gymnasium environment.
        max_length: the most items in a sequence, and the most nodes and the most edges in a graph.
            An observation with more raises `ValueError`.
    """

    def __init__(self, env: gym.Env[Any, Any], max_length: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_length=max_length)
        super().__init__(env)
        max_length = whole_number("max_length", max_length, 1)
        self.observation_space = _padded(env.observation_space, max_length, "frame")

    def observation(self, observation: Any) -> Any:
        """The padded form of one observation of the wrapped environment."""
        return _pad(self.env.observation_space, self.observation_space, observation, "frame")


class PaddedSpace(spaces.Dict):
    """The `Dict` that `PadObservation` makes of a `Sequence` or a `Graph`. L is `max_length`.

    - A sequence has `items` `[L, ...]`, and a `mask` `[L]` that is true for the real ones.
    - A graph has `nodes` `[L, ...]`, `node_mask` `[L]`, `edge_links` `[L, 2]` and `edge_mask`
      `[L]`. If it has an edge space, it also has `edges` `[L, ...]`.

    The real items come first, in their original order. The padding is zero, or the value nearest to
    zero that the space allows.

    Attributes:
        item_spaces: for `items`, `nodes` and `edges`, the space of one of them.
    """

    def __init__(self, space: spaces.Sequence | spaces.Graph, max_length: int) -> None:
        mask = spaces.Box(0, 1, (max_length,), np.bool_)  # type: ignore[arg-type]
        self.item_spaces: dict[str, spaces.Space[Any]]
        parts: dict[str, spaces.Space[Any]]
        if isinstance(space, spaces.Sequence):
            self.item_spaces, parts = {"items": space.feature_space}, {"mask": mask}
        else:
            self.item_spaces = {"nodes": space.node_space}
            if space.edge_space is not None:
                self.item_spaces["edges"] = space.edge_space
            links = spaces.Box(0, max_length - 1, (max_length, 2), np.int64)
            parts = {"node_mask": mask, "edge_mask": mask, "edge_links": links}
        arrays = {name: batch_space(part, max_length) for name, part in self.item_spaces.items()}
        super().__init__(parts | arrays)
        self._max_length, self._is_stacked = max_length, getattr(space, "stack", True)
        self._leaves = {name: leaves(part, name) for name, part in self.item_spaces.items()}
        padded_leaves = (leaf for name, part in self.items() for leaf in leaves(part, name))
        self._padding = {leaf.key: _padding(leaf.space) for leaf in padded_leaves}

    def pad(self, value: Any, key: str) -> dict[str, Any]:
        """Pad one sequence or graph. Errors call it `key`."""
        if "items" in self.item_spaces:
            items, n = self._pad_items("items", value, key)
            return {"items": items, "mask": self._mask(n)}
        nodes, n_nodes = self._pad_items("nodes", value.nodes, key)
        links = np.zeros((0, 2)) if value.edge_links is None else np.asarray(value.edge_links)
        if links.size and not 0 <= links.min() <= links.max() < n_nodes:
            raise ValueError(
                f'The graph "{key}" has {n_nodes} nodes, but edge_links from {links.min()} to '
                f"{links.max()}. Give each edge as the indices of its two nodes."
            )
        graph = {"nodes": nodes, "node_mask": self._mask(n_nodes)}
        graph["edge_links"] = self._pad_array("edge_links", links, key)
        graph["edge_mask"] = self._mask(len(links))
        if "edges" in self.item_spaces:
            graph["edges"], n_edges = self._pad_items("edges", value.edges, key)
            if n_edges != len(links):
                raise ValueError(
                    f'The graph "{key}" has {n_edges} edges, but {len(links)} edge_links. Give one '
                    "pair of nodes for each edge."
                )
        return graph

    def _mask(self, n: int) -> Array:
        return np.arange(self._max_length) < n

    def _pad_items(self, name: str, items: Any, key: str) -> tuple[Any, int]:
        """The padded arrays of `items`, and the number of real ones."""
        columns = {leaf.key: self._column(items, leaf) for leaf in self._leaves[name]}
        lengths = {part: len(column) for part, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f'The parts of "{key}" have the lengths {lengths}. Give every part of every item.'
            )
        padded = (self._pad_array(part, column, key) for part, column in columns.items())
        return nest(self.item_spaces[name], padded), max(lengths.values())

    def _column(self, items: Any, leaf: Leaf) -> Array:
        """The values `[n, ...]` of one part of all items."""

        def part_of(value: Any) -> Any:
            for index in leaf.path:
                value = value[index]
            return value

        if items is None or not len(items):
            return np.zeros(0)
        is_stacked = self._is_stacked or not leaf.path or isinstance(items, Mapping)
        return np.asarray(part_of(items) if is_stacked else [part_of(item) for item in items])

    def _pad_array(self, part: str, values: Array, key: str) -> Array:
        padded, n = self._padding[part].copy(), len(values)
        if n > self._max_length:
            raise ValueError(
                f'The observation "{key}" has {n} {part.partition("/")[0]}, but max_length is '
                f"{self._max_length}. Give PadObservation a larger max_length."
            )
        sides = [[side for side in array.shape[1:] if side != 1] for array in (values, padded)]
        if n and (sides[0] != sides[1] or not fits(values, padded.dtype)):
            raise ValueError(
                f'The observation "{key}/{part}" has shape {list(values.shape)} and dtype '
                f"{values.dtype}, which does not fit the {['n', *padded.shape[1:]]} and "
                f"{padded.dtype} of observation_space. Make the environment and its space agree."
            )
        padded[:n] = values.reshape(n, *padded.shape[1:])
        return padded


def _padding(space: Any) -> Array:
    """The value of a batched `space` that is nearest to zero."""
    low = space.low if isinstance(space, spaces.Box) else space.start
    high = space.high if isinstance(space, spaces.Box) else space.start + space.nvec - 1
    return np.clip(np.zeros_like(low), low, high)


def _padded(space: spaces.Space[Any], max_length: int, key: str) -> spaces.Space[Any]:
    """`space`, with a `PaddedSpace` in place of each `Sequence` and `Graph`."""
    if isinstance(space, spaces.Sequence | spaces.Graph):
        try:
            return PaddedSpace(space, max_length)
        except ValueError as error:
            raise ValueError(
                f'The items of "{key}" must have a fixed shape, but it is {space}. Use '
                "gymnasium.wrappers.TransformObservation to give them one, before PadObservation."
            ) from error
    if isinstance(space, spaces.Dict) and not isinstance(space, PaddedSpace):
        return spaces.Dict([(k, _padded(v, max_length, f"{key}/{k}")) for k, v in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_padded(v, max_length, f"{key}/{i}") for i, v in enumerate(space))
    return space


def _pad(space: spaces.Space[Any], padded: Any, value: Any, key: str) -> Any:
    """Convert a `value` of `space` to one of the `padded` space."""
    if isinstance(space, spaces.Sequence | spaces.Graph):
        return padded.pad(value, key)
    if isinstance(space, spaces.Dict):
        return {k: _pad(part, padded[k], value[k], f"{key}/{k}") for k, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_pad(part, padded[i], value[i], f"{key}/{i}") for i, part in enumerate(space))
    return value
