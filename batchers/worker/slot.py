"""A slot is the buffer in `Memory` where a worker stores one request's steps, in time order."""

import numpy as np

from .._utils.memory import require_memory
from ..data.arrays import Array, Memory, opaque
from ..data.schema import Schema, copy_steps, step_dtype
from .record import Record

# In bytes. For a smaller slot, querying free memory would take longer than filling the slot.
_MEMORY_CHECK_THRESHOLD = 2**24


class Slot:
    """A table of steps that grows as it fills, and is converted if the record's schema changes."""

    def __init__(self, memory: Memory, n_workers: int) -> None:
        self.n_steps = 0
        self.schema = Schema((), (), ())
        self._memory, self._n_workers = memory, n_workers
        self._size = 0  # the number of bytes that the memory is known to have

    def clear(self, schema: Schema, capacity: int) -> None:
        """Empty the slot, and reserve room for at least `capacity` steps."""
        self.n_steps = 0
        if schema is not self.schema or capacity > len(self._bytes):
            self._map(schema, max(capacity, self._size // step_dtype(schema).itemsize))

    def append(self, record: Record) -> None:
        """Store the record's steps, except those that it marks as skipped."""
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
        if size > max(self._size, _MEMORY_CHECK_THRESHOLD):
            # All workers' slots grow together, and `get` needs room for the batch as well.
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
    """The number of bytes that `n_steps` take in a slot."""
    return n_steps * step_dtype(schema).itemsize
