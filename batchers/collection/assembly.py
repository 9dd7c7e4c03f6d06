"""From the workers' slots to one padded batch. Images go through this one copy, no more."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..data.temporal import TemporalDictTensor, unchecked_batch
from ..environments.infos import wider
from ..environments.spaces import Array, Arrays
from ..memory import require_memory
from .dispatcher import Job
from .messages import Layout, Memory, WorkerError
from .slot import opaque, read_slot

_UNCHECKED = 2**26  # bytes; below this, asking the system what is free would slow `get` down
_SMALL = 256  # bytes; sorting records up to this size takes less time than it saves
_CACHED = 4096  # so many small records stay in the processor's cache from one column to the next

Columns = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # the shape and dtype of one step


def assemble(job: Job, slots: Sequence[Sequence[Memory]]) -> TemporalDictTensor:
    """The batch of a job that every worker has answered. Rows without a step are left out."""
    tables = {
        worker: read_slot(slots[worker][job.requests[worker].slot], reply.layout, reply.n_steps)
        for worker, reply in sorted(job.replies.items())
        if reply.layout
    }
    lengths = np.zeros(sum(map(len, job.rows.values())), np.int64)
    for worker, table in tables.items():
        lengths[job.rows[worker]] = np.bincount(table["_row"], minlength=len(job.rows[worker]))
    kept = lengths.nonzero()[0]

    dense = all(reply.lockstep for reply in job.replies.values())
    columns = _columns(tuple(job.replies[worker].layout for worker in tables))
    batch = _allocate(columns, len(kept), int(lengths.max()), dense)
    state: Arrays = {}
    for worker, table in tables.items():
        rows = job.rows[worker]
        if dense:  # the table is [T, rows], and those rows are neighbours
            steps, span = table.reshape(-1, len(rows)).T, slice(rows[0], rows[-1] + 1)
            for key, array in batch.items():
                array[span] = steps[key]
        elif len(table):
            _scatter(table, batch, np.searchsorted(kept, rows), lengths[rows])
        for key, values in job.replies[worker].first_state.items():
            if key not in state:
                state[key] = np.zeros((len(lengths), *values.shape[1:]), values.dtype)
            state[key][rows] = values

    if batch:
        batch["_done"] = batch["_terminated"] | batch["_truncated"]
    info = job.info | {f"agent_state/{key}": values for key, values in state.items()}
    return unchecked_batch(
        {key: torch.from_numpy(array) for key, array in batch.items()},
        torch.from_numpy(lengths[kept]),
        {key: torch.from_numpy(values[kept]) for key, values in info.items()},
        int(lengths.max()),
    )


def _scatter(table: Array, batch: Arrays, rows: Array, lengths: Array) -> None:
    """Copy a worker's records, whose i-th row has `lengths[i]` steps, to `rows[i]` of the batch."""
    # Where the records go in a flat [B * T] batch, once they are sorted by row.
    firsts = rows * batch["_reward"].shape[1] - (np.cumsum(lengths) - lengths)
    places = np.repeat(firsts, lengths) + np.arange(len(table))
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(table["_row"].astype(np.min_scalar_type(len(rows))), kind="stable")
    if table.itemsize > _SMALL:
        places[order] = places.copy()
        _place(table, batch, places)
        return
    for start in range(0, len(table), _CACHED):
        part = slice(start, start + _CACHED)
        _place(opaque(table).take(order[part]).view(table.dtype), batch, places[part])


def _place(records: Array, batch: Arrays, places: Array) -> None:
    """Copy `records` `[n]` to these `places` `[n]` of the flat batch, a column at a time."""
    for key, array in batch.items():
        source, target = records[key], array.reshape(len(array) * array.shape[1], *array.shape[2:])
        if source.ndim > 1 and source.size and source.dtype == target.dtype:
            source, target = opaque(source), opaque(target)
        target[places] = source


@functools.lru_cache(maxsize=64)
def _columns(layouts: tuple[Layout, ...]) -> Columns:
    """The columns of a batch, from those of its workers' slots."""
    columns: Columns = {}
    for layout in layouts:
        for key in {entry[0] for entry in layout} ^ {entry[0] for entry in layouts[0]}:
            raise WorkerError(f'Only some workers gave "{key}". Return the same keys in each.')
        for key, name, found in layout:
            shape, dtype = columns.setdefault(key, (found, np.dtype(name)))
            if found != shape:
                raise WorkerError(
                    f'"{key}" has shape {list(shape)} in one worker and {list(found)} '
                    "in another. Give it one shape; if it is an info key, at every reset too."
                )
            columns[key] = shape, wider(dtype, np.dtype(name))
    for key, (shape, dtype) in columns.items():  # an info key may have become a float halfway
        if f"_{key}" in columns and dtype != columns[f"_{key}"][1]:
            columns[key] = columns[f"_{key}"] = shape, wider(dtype, columns[f"_{key}"][1])
    if columns:
        del columns["_row"]
        columns["_episode_return"] = (), np.dtype(np.float32)  # summed in float64
    return columns


def _allocate(columns: Columns, n_rows: int, n_timesteps: int, dense: bool) -> Arrays:
    """An array `[B, T, ...]` for each column: zeros, unless all of it is about to be written."""
    step = sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns.values())
    if n_rows * n_timesteps * step > _UNCHECKED:
        require_memory(
            n_rows * n_timesteps * step,
            f"A batch of {n_rows:,} rows, padded to {n_timesteps:,} steps,",
            "Ask for fewer rows, lower max_episode_steps, or free some memory and try again.",
        )
    new = np.empty if dense else np.zeros
    return {key: new((n_rows, n_timesteps, *s), dtype) for key, (s, dtype) in columns.items()}
