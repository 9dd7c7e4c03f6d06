"""The seeds that a batcher hands to `env.reset`."""

from typing import Any

import numpy as np

_LIMIT = 2**32  # many environments pass their seed to something that takes no more than 32 bits


class Seeds:
    """All 32-bit numbers, each once, in an order that one seed decides (or chance, without one)."""

    def __init__(self, seed: int | None) -> None:
        self._keys = np.random.SeedSequence(seed).generate_state(3)
        self._made = 0
        self._ahead: list[int] = []

    def for_worker(self, worker: int) -> tuple[int, ...]:
        """Entropy for a worker's global generators. It uses up none of the numbers."""
        return (*self._keys.tolist(), worker)

    def take(self, n: int) -> list[int]:
        """The next n."""
        if n > len(self._ahead):  # making a thousand takes little longer than making one
            self._ahead += self._make(max(n, 1024))
        taken = self._ahead[:n]
        del self._ahead[:n]
        return taken

    def state_dict(self) -> dict[str, Any]:
        """The order, and how many numbers have been taken."""
        return {"keys": self._keys.tolist(), "taken": (self._made - len(self._ahead)) % _LIMIT}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`."""
        self._keys, self._made, self._ahead = np.array(state["keys"], np.uint32), state["taken"], []

    def _make(self, n: int) -> list[int]:
        x = np.arange(self._made, self._made + n, dtype=np.int64).astype(np.uint32)
        self._made = (self._made + n) % _LIMIT
        for key in self._keys:  # each operation can be undone, so no two numbers collide
            x = (x + key) * np.uint32(0x9E3779B1)
            x ^= x >> np.uint32(16)
        return x.tolist()
