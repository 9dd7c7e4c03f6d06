"""Finds items in proportion to their mass, in a time that is logarithmic in their number."""

import numpy as np

from ..data.arrays import Array

_WIDTH = 32  # children per node: NumPy pays per call, so a few wide levels beat many narrow ones


class SumTree:
    """Each node holds the sum, and the least, of the masses below it. A leaf starts empty."""

    def __init__(self, n_leaves: int) -> None:
        sizes = [n_leaves]
        while len(sizes) == 1 or sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _WIDTH))
        # From the leaves to the root. Row i of a level holds the children of node i of the next.
        self._sums = [np.zeros((size, _WIDTH)) for size in [*sizes[1:], 1]]
        self._minima = [np.full_like(level, np.inf) for level in self._sums]
        self.masses = self._sums[0].reshape(-1)  # for reading

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._sums[-1][0, 0])

    @property
    def least(self) -> float:
        """The smallest mass that has been set."""
        return float(self._minima[-1][0, 0])

    def set(self, leaves: Array, masses: Array) -> None:
        """Give `leaves` `[n]` the positive `masses` `[n]`."""
        nodes, sums, minima = leaves, masses, masses
        for level_sums, level_minima in zip(self._sums, self._minima, strict=True):
            level_sums.put(nodes, sums)
            level_minima.put(nodes, minima)
            # Parents are computed anew, not adjusted, so that rounding errors never add up.
            nodes = np.unique(nodes // _WIDTH)
            sums, minima = level_sums[nodes].sum(1), level_minima[nodes].min(1)

    def find(self, points: Array) -> Array:
        """With the masses laid end to end, the leaf in which each of `points` `[n]` lies."""
        nodes, rows = np.zeros(len(points), np.int64), np.arange(len(points))
        for level in reversed(self._sums[:-1]):
            masses = level[nodes]
            ends = masses.cumsum(1)
            # Rounding could put a point outside its node, and so into a leaf that is empty.
            points = np.clip(points, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > points[:, None]).argmax(1)
            points = points - (ends[rows, child] - masses[rows, child])
            nodes = nodes * _WIDTH + child
        return nodes
