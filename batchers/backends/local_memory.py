"""Memory that stays within one process."""

import numpy as np

from ..data.arrays import Array


class LocalMemory:
    """A `Memory` backed by an ordinary array, optionally initialised with `contents`."""

    def __init__(self, contents: Array | None = None) -> None:
        self._bytes = np.empty(0, np.uint8) if contents is None else contents

    def view(self, size: int) -> Array:
        if size > len(self._bytes):
            grown = np.empty(size, np.uint8)
            grown[: len(self._bytes)] = self._bytes
            self._bytes = grown
        return self._bytes[:size]
