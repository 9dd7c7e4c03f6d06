"""The seeds that a batcher hands to `env.reset`."""

from typing import Any

import numpy as np

_LIMIT = 2**32  # many environments accept only 32-bit seeds


class Seeds:
    """A pseudorandom permutation of the 32-bit integers, so that no seed is used twice.

    `seed` determines the order. With `None`, the order comes from the system's entropy.
    """

    def __init__(self, seed: int | None) -> None:
        self._keys = np.random.SeedSequence(seed).generate_state(3)
        self._n_generated = 0
        self._buffer: list[int] = []

    def for_worker(self, worker: int) -> tuple[int, ...]:
        """Entropy for a worker's global random number generators. It uses up no seeds."""
        return (*self._keys.tolist(), worker)

    def take(self, n: int) -> list[int]:
        """The next n seeds."""
        if n > len(self._buffer):  # generating a thousand is about as fast as generating one
            self._buffer += self._generate(max(n, 1024))
        taken = self._buffer[:n]
        del self._buffer[:n]
        return taken

    def state_dict(self) -> dict[str, Any]:
        """The keys of the permutation, and how many seeds have been taken."""
        return {
            "keys": self._keys.tolist(),
            "taken": (self._n_generated - len(self._buffer)) % _LIMIT,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`."""
        self._keys = np.array(state["keys"], np.uint32)
        self._n_generated, self._buffer = state["taken"], []

    def _generate(self, n: int) -> list[int]:
        x = np.arange(self._n_generated, self._n_generated + n, dtype=np.int64).astype(np.uint32)
        self._n_generated = (self._n_generated + n) % _LIMIT
        for key in self._keys:  # each operation is invertible, so no two seeds collide
            x = (x + key) * np.uint32(0x9E3779B1)
            x ^= x >> np.uint32(16)
        return x.tolist()
