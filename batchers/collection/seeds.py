"""The seeds that a batcher hands to `env.reset`."""

import numpy as np

_LIMIT = 2**32  # many environments pass their seed to something that takes no more than 32 bits


class Seeds:
    """All 32-bit numbers, each once, in an order that one seed decides (or chance, without one)."""

    def __init__(self, seed: int | None) -> None:
        self._keys = np.random.SeedSequence(seed).generate_state(3)
        self._taken = 0

    def for_worker(self, worker: int) -> tuple[int, ...]:
        """Entropy for a worker's global generators. It uses up none of the numbers."""
        return (*self._keys.tolist(), worker)

    def take(self, n: int) -> list[int]:
        """The next n."""
        x = np.arange(self._taken, self._taken + n).astype(np.uint32)
        self._taken = (self._taken + n) % _LIMIT
        for key in self._keys:  # each operation can be undone, so no two numbers collide
            x = (x + key) * np.uint32(0x9E3779B1)
            x ^= x >> np.uint32(16)
        return x.tolist()
