"""Where a worker stores steps: a table in `Memory`, one step after another as they were played."""

import numpy as np

from .._utils.memory import require_memory
from ..data.arrays import Array, Memory, opaque
from ..data.schema import Schema, copy_steps, step_dtype
from .record import Record

_UNCHECKED = 2**24  # bytes; asking the system what is free takes longer than filling a small slot


class Slot:
    """A table that grows as it is filled, and that follows the record's schema if that changes."""

    def __init__(self, memory: Memory, n_workers: int) -> None:
        self.n_steps = 0
        self.schema = Schema((), (), ())
        self._memory, self._n_workers = memory, n_workers
        self._size = 0  # the bytes that the memory is known to have

    def clear(self, schema: Schema, capacity: int) -> None:
        """Start again from the top, with room for at least `capacity` steps."""
        self.n_steps = 0
        if schema is not self.schema or capacity > len(self._bytes):
            self._map(schema, max(capacity, self._size // step_dtype(schema).itemsize))

    def append(self, record: Record) -> None:
        """Store the record's steps, but for those that it skips."""
        if record.schema is not self.schema:
            self._convert(record.schema)
        steps = record.bytes if record.kept is None else record.bytes.compress(record.kept)
        end = self.n_steps + len(steps)
        if end > len(self._bytes):
            self._map(self.schema, end * 3 // 2)
        self._bytes[self.n_steps : end] = steps
        self.n_steps = end

    def steps(self) -> Array:
        """A view of the steps so far, `[n_steps]`."""
        return self._bytes[: self.n_steps].view(step_dtype(self.schema))

    def _convert(self, schema: Schema) -> None:
        earlier = self.steps().copy()
        self._map(schema, len(self._bytes))
        if self.n_steps:
            self._bytes[: self.n_steps].view(np.uint8)[...] = 0  # checksums read the padding too
            copy_steps(earlier, self.steps())

    def _map(self, schema: Schema, capacity: int) -> None:
        size = slot_size(schema, capacity)
        if size > max(self._size, _UNCHECKED):
            # Every worker grows at once, and `get` needs room for the batch as well.
            require_memory(
                (2 * size - self._size) * self._n_workers,
                f"A batch of {capacity:,} steps per worker, with the agent's outputs,",
                "Ask for fewer steps or episodes at a time, set max_episode_steps if episodes "
                "may never end, or have the agent output less.",
            )
        self._bytes = opaque(read_slot(self._memory, schema, capacity))
        self.schema, self._size = schema, max(size, self._size)


def read_slot(memory: Memory, schema: Schema, n_steps: int) -> Array:
    """A view of a slot's steps, `[n_steps]`."""
    dtype = step_dtype(schema)
    return memory.view(n_steps * dtype.itemsize).view(dtype)


def slot_size(schema: Schema, n_steps: int) -> int:
    """How many of a slot's bytes hold its steps."""
    return n_steps * step_dtype(schema).itemsize
