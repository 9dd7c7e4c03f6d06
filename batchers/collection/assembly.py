"""From the workers' slots to one padded batch. This is the only copy that a step goes through."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..data.temporal import TemporalDictTensor
from ..environments.infos import wider
from ..environments.spaces import Array, Arrays
from ..memory import require_memory
from .dispatcher import Job
from .messages import Memory, WorkerError
from .slot import read_slot

_UNCHECKED = 2**26  # bytes; below this, asking the system what is free would slow `get` down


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
    kept = lengths > 0
    place = np.cumsum(kept) - 1  # each row's place among those that are kept

    n_timesteps = int(lengths.max())
    dense = all(reply.lockstep for reply in job.replies.values())
    batch = _allocate(list(tables.values()), int(kept.sum()), n_timesteps, dense)
    state: Arrays = {}
    for worker, table in tables.items():
        rows = place[job.rows[worker]]
        if dense:  # the table is [T, rows, ...]
            for key, array in batch.items():
                steps = table[key].reshape(n_timesteps, len(rows), *array.shape[2:])
                array[rows] = steps.swapaxes(0, 1)
        else:
            index = rows[table["_row"]], _occurrence(table["_row"])
            for key, array in batch.items():
                array[index] = table[key]
        for key, values in job.replies[worker].first_state.items():
            if key not in state:
                state[key] = np.zeros((len(lengths), *values.shape[1:]), values.dtype)
            state[key][job.rows[worker]] = values

    if batch:
        batch["_done"] = batch["_terminated"] | batch["_truncated"]
    info = job.info | {f"agent_state/{key}": values for key, values in state.items()}
    return TemporalDictTensor(
        {key: torch.from_numpy(array) for key, array in batch.items()},
        torch.from_numpy(lengths[kept]),
        {key: torch.from_numpy(values[kept]) for key, values in info.items()},
    )


def _allocate(tables: list[Arrays], n_rows: int, n_timesteps: int, dense: bool) -> Arrays:
    """An array `[B, T, ...]` for each column: zeros, unless all of it is about to be written."""
    columns: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
    for table in tables:
        for key in table.keys() ^ tables[0].keys():
            raise WorkerError(f'Only some workers gave "{key}". Return the same keys in each.')
        for key, column in table.items():
            shape, dtype = columns.setdefault(key, (column.shape[1:], column.dtype))
            if column.shape[1:] != shape:
                raise WorkerError(
                    f'"{key}" has shape {list(shape)} in one worker and {list(column.shape[1:])} '
                    "in another. Give it one shape; if it is an info key, at every reset too."
                )
            if column.dtype != dtype:
                columns[key] = shape, wider(dtype, column.dtype)
    for key, (shape, dtype) in columns.items():  # an info key may have become a float halfway
        if f"_{key}" in columns and dtype != columns[f"_{key}"][1]:
            columns[key] = columns[f"_{key}"] = shape, wider(dtype, columns[f"_{key}"][1])
    if columns:
        del columns["_row"]
        columns["_episode_return"] = (), np.dtype(np.float32)  # summed in float64
    step = sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns.values())
    if n_rows * n_timesteps * step > _UNCHECKED:
        require_memory(
            n_rows * n_timesteps * step,
            f"A batch of {n_rows:,} rows, padded to {n_timesteps:,} steps,",
            "Ask for fewer rows, lower max_episode_steps, or free some memory and try again.",
        )
    new = np.empty if dense else np.zeros
    return {key: new((n_rows, n_timesteps, *s), dtype) for key, (s, dtype) in columns.items()}


def _occurrence(rows: Array) -> Array:
    """For each entry, how many equal ones come before it: a step's time within its row."""
    counts = np.bincount(rows)
    times = np.empty(len(rows), np.int64)
    firsts = np.repeat(np.cumsum(counts) - counts, counts)
    times[np.argsort(rows, kind="stable")] = np.arange(len(rows)) - firsts
    return times
