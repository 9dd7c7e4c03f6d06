"""A sum tree, which samples items in proportion to their mass in logarithmic time."""

import numpy as np

from ..data.arrays import Array

_WIDTH = 32  # children per node; NumPy's overhead is per call, so a wide, shallow tree is fastest


class SumTree:
    """Each node holds the sum and the minimum of the masses below it. Leaves start empty."""

    def __init__(self, n_leaves: int) -> None:
        sizes = [n_leaves]
        while len(sizes) == 1 or sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _WIDTH))
        # The levels run from the leaves to the root. Row i of a level holds the children of node i
        # of the next level.
        self._sums = [np.zeros((size, _WIDTH)) for size in [*sizes[1:], 1]]
        self._minima = [np.full_like(level, np.inf) for level in self._sums]
        self.masses = self._sums[0].reshape(-1)  # read only: write with `set`

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._sums[-1][0, 0])

    @property
    def minimum(self) -> float:
        """The smallest mass that has been set."""
        return float(self._minima[-1][0, 0])

    def set(self, leaves: Array, masses: Array) -> None:
        """Set the masses of `leaves` `[n]` to `masses` `[n]`, which must be positive."""
        nodes, sums, minima = leaves, masses, masses
        for level_sums, level_minima in zip(self._sums, self._minima, strict=True):
            level_sums.put(nodes, sums)
            level_minima.put(nodes, minima)
            # Parents are recomputed, not incremented, so that rounding errors never accumulate.
            nodes = np.unique(nodes // _WIDTH)
            sums, minima = level_sums[nodes].sum(1), level_minima[nodes].min(1)

    def find(self, points: Array) -> Array:
        """The leaf whose interval of the cumulative mass contains each of `points` `[n]`."""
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
