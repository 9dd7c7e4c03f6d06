"""Assembles the workers' slots into one padded batch, copying large observations only once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._utils.memory import require_memory
from ..data.arrays import Array, Arrays, Memory, numeric, opaque, wider
from ..data.schema import Schema, batch_dtype
from ..data.temporal import TemporalDictTensor, unchecked_batch
from ..worker.messages import WorkerError
from ..worker.slot import read_slot
from .dispatcher import Job

# In bytes. For a smaller batch, querying free memory would noticeably slow `get` down.
_MEMORY_CHECK_THRESHOLD = 2**26
# In bytes. Records up to this size are sorted by row before they are copied, which saves time.
_MAX_SORTED_SIZE = 256
# This many small records stay in the CPU cache while their columns are copied one by one.
_CHUNK_SIZE = 4096

Columns = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # the shape and dtype of one step


def assemble(job: Job, slots: Sequence[Sequence[Memory]]) -> TemporalDictTensor:
    """Build the batch of a job that every worker has answered. Rows with no steps are left out."""
    tables = {
        worker: read_slot(slots[worker][job.requests[worker].slot], reply.schema, reply.n_steps)
        for worker, reply in sorted(job.replies.items())
        if reply.schema.outputs  # otherwise the worker has never taken a step
    }
    dense = all(reply.lockstep for reply in job.replies.values())
    lengths = np.zeros(sum(map(len, job.rows.values())), np.int64)
    for worker, table in tables.items():
        rows = job.rows[worker]
        lengths[rows] = (
            len(table) // len(rows) if dense else np.bincount(table["row"], minlength=len(rows))
        )
    kept = lengths.nonzero()[0]

    columns, step_size = _columns(tuple(job.replies[worker].schema for worker in tables))
    n_timesteps = int(lengths.max())
    _prepare_allocation(len(kept), n_timesteps, step_size)
    allocate = np.empty if dense else np.zeros  # a dense batch has no padding
    batch = {
        key: allocate((len(kept), n_timesteps, *s), dtype) for key, (s, dtype) in columns.items()
    }
    state: Arrays = {}
    # A large state is left out unless it is random, and only all of its rows together are of use.
    first_states = [job.replies[worker].first_state for worker in tables if len(tables[worker])]
    for worker, table in tables.items():
        rows, named = job.rows[worker], table.view(batch_dtype(job.replies[worker].schema))
        if dense:  # the table is [T, rows], and the rows are contiguous in the batch
            steps, span = named.reshape(-1, len(rows)).T, slice(rows[0], rows[-1] + 1)
            for key, array in batch.items():
                array[span] = steps[key]
        elif len(table):
            _scatter(named, table["row"], batch, np.searchsorted(kept, rows), lengths[rows])
        for key, values in job.replies[worker].first_state.items():
            if not all(key in other for other in first_states):
                continue
            if key not in state:
                state[key] = np.zeros((len(lengths), *values.shape[1:]), values.dtype)
            state[key][rows] = values

    if batch:
        batch["_done"] = batch["_terminated"] | batch["_truncated"]
    info = job.info | {f"agent_state/{key}": values for key, values in state.items()}
    info = {key: values[kept] for key, values in info.items()}
    if batch and next(iter(job.requests.values())).n_timesteps:
        _add_env_info(job, batch, info, kept, lengths[kept])
    return unchecked_batch(
        {key: torch.from_numpy(array) for key, array in batch.items()},
        torch.from_numpy(lengths[kept]),
        {key: torch.from_numpy(values) for key, values in info.items()},
        n_timesteps,
    )


def _add_env_info(job: Job, batch: Arrays, info: Arrays, kept: Array, lengths: Array) -> None:
    """Give each step the `env_info` of its own episode, and each row that of its first step.

    On entry, `info` holds the request's values. A row's first episode may have been reset with
    those of an earlier request instead.
    """
    inherited = {
        int(np.searchsorted(kept, job.rows[worker][row])): prefix
        for worker, reply in job.replies.items()
        for row, prefix in reply.inherited.items()
    }
    names = dict.fromkeys(numeric(next(iter(job.requests.values())).env_info))
    names |= {name: None for prefix in inherited.values() for name in prefix.options}
    for name in names:
        key, mask = f"env_info/{name}", np.arange(batch["_reward"].shape[1]) < lengths[:, None]
        earlier = {
            row: prefix.options[name] for row, prefix in inherited.items() if name in prefix.options
        }
        given_now = [np.zeros(info[key].shape[1:], info[key].dtype)] if key in info else []
        values = [*given_now, *earlier.values()]
        dtype = np.result_type(*{value.dtype for value in values})
        _prepare_allocation(len(mask), mask.shape[1], values[0].size * dtype.itemsize)
        column, given = np.zeros((*mask.shape, *values[0].shape), dtype), mask & (key in info)
        if key in info:
            column[mask] = info[key].repeat(lengths, 0)
        for row, prefix in inherited.items():
            column[row, : prefix.n_steps] = earlier.get(row, 0)
            given[row, : prefix.n_steps] = row in earlier
        batch[key], info[key] = column, column[:, :1].reshape(len(mask), *values[0].shape).copy()
        if not np.array_equal(given, mask):  # some episodes were reset without this key
            batch[f"{key}?"] = given


def _scatter(table: Array, row: Array, batch: Arrays, rows: Array, lengths: Array) -> None:
    """Copy a worker's records, whose i-th row has `lengths[i]` steps, to `rows[i]` of the batch."""
    # Where the records go in a flat [B * T] batch, once they are sorted by row.
    offsets = rows * batch["_reward"].shape[1] - (np.cumsum(lengths) - lengths)
    indices = np.repeat(offsets, lengths) + np.arange(len(table))
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(row.astype(np.min_scalar_type(len(rows))), kind="stable")
    if table.itemsize > _MAX_SORTED_SIZE:
        indices[order] = indices.copy()
        _copy_records(table, batch, indices)
        return
    for start in range(0, len(table), _CHUNK_SIZE):
        part = slice(start, start + _CHUNK_SIZE)
        _copy_records(opaque(table).take(order[part]).view(table.dtype), batch, indices[part])


def _copy_records(records: Array, batch: Arrays, indices: Array) -> None:
    """Copy `records` `[n]` to these `indices` `[n]` of the flat batch, one column at a time."""
    for key, array in batch.items():
        source, target = records[key], array.reshape(len(array) * array.shape[1], *array.shape[2:])
        if source.ndim > 1 and source.size and source.dtype == target.dtype:
            source, target = opaque(source), opaque(target)
        target[indices] = source


@functools.lru_cache(maxsize=64)
def _columns(schemas: tuple[Schema, ...]) -> tuple[Columns, int]:
    """The columns of a batch and the size of one step in bytes, from its workers' schemas."""
    columns: Columns = {}
    for schema in schemas:
        fields: Any = batch_dtype(schema).fields
        for key in sorted(columns.keys() ^ fields.keys(), key=len) if columns else ():
            raise WorkerError(f'Only some workers gave "{key}". Return the same keys in each.')
        for key, (field, _) in fields.items():
            shape, dtype = columns.setdefault(key, (field.shape, field.base))
            if field.shape != shape:
                raise WorkerError(
                    f'"{key}" has shape {list(shape)} in one worker and {list(field.shape)} '
                    "in another. Give it one shape; if it is an info key, at every reset too."
                )
            columns[key] = shape, wider(dtype, field.base)
    if columns:
        columns["_episode_return"] = (), np.dtype(np.float32)
    return columns, sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns.values())


def _prepare_allocation(n_rows: int, n_timesteps: int, step_size: int) -> None:
    """Raise if the batch cannot fit in memory; for a small one, warm up the allocator instead."""
    size = n_rows * n_timesteps * step_size
    if size > _MEMORY_CHECK_THRESHOLD:
        require_memory(
            size,
            f"A batch of {n_rows:,} rows, padded to {n_timesteps:,} steps,",
            "Ask for fewer rows, lower max_episode_steps, or free some memory and try again.",
        )
    else:
        # This unused allocation is deliberate. glibc keeps freed memory for reuse only up to twice
        # the largest block that it has freed. Unless it has seen a block as large as the whole
        # batch, every batch is built on fresh pages, and the page faults take as long as the
        # copying.
        np.empty(size, np.uint8)
