"""Decides which environment plays which row of a request, and for how long."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..data.arrays import Array
from ..environments.simulator import Simulator
from .messages import Request
from .record import Record


class SeededByEnv(Protocol):
    """The part of the agent's random streams that a schedule uses."""

    def seed(self, envs: list[int], seeds: Array, /) -> None: ...
    def select(self, live: list[int], /) -> None: ...


class Schedule:
    """Starts episodes, and decides what an environment does when its episode ends.

    Each environment in the record plays one row of the request. When its episode ends, it starts
    another in the same row (`autoreset`), or takes the next row that is waiting, or is removed from
    the record. So the agent never acts on an episode's final observation.

    A vector environment can only step all of its sub-environments together. Those that would be
    removed are therefore reset and stay in the record, marked as unused: the agent keeps acting in
    them, but their steps are not stored.

    Attributes:
        lockstep: whether every row of the request has taken every step so far. If so, the batch is
            a plain transpose of the stored steps.
        can_continue: whether the next request can continue the running episodes. It is false before
            the first request and while one is being played.
    """

    def __init__(self, simulator: Simulator, streams: SeededByEnv, episode_limit: int) -> None:
        self._simulator, self._streams, self._episode_limit = simulator, streams, episode_limit
        self._request_id = -1
        self._running_before: list[int] | None = None  # unfinished rows before this request
        self._running_after: list[int] | None = None  # unfinished rows after this request
        self.can_continue = False
        self._waiting: Array = np.empty(0, np.int32)  # rows that no environment has taken yet
        self._unused: Array | None = None  # bool [n]; `None` while every environment is in use

    def begin(self, request: Request, record: Record, cancelled: Callable[[], bool]) -> None:
        """Prepare for `request`: continue the last request's episodes, or start new ones."""
        # Without workers, Ctrl-C can cut a request short, and the next `get` plays it again under
        # the same id. It then starts new episodes, as does any request after an unfinished one.
        repeated = request.id == self._request_id
        continues = self.can_continue and not repeated and not request.reset
        self.can_continue = False
        if not repeated:
            self._request_id, self._running_before = request.id, self._running_after
        self._request, self._cancelled = request, cancelled
        self._simulator.resumable = request.n_timesteps is not None
        if not continues:
            self._reset_all(record)
        record.starting = True
        self.lockstep = len(record.envs) == len(request.seeds)
        self._n_steps = 0
        self._finished = not record.envs

    def wants_steps(self) -> bool:
        """Whether the request needs another step."""
        return not (self._finished or self._cancelled())

    def advance(self, record: Record) -> None:
        """Count the step that was just stored, and start new episodes where some have ended."""
        if record.kept is not None:
            self.lockstep = False
        if record.kept is None or np.count_nonzero(record.kept):
            self._n_steps += 1
        record.carry_over()
        if record.ended is not None:
            self._handle_episode_ends(record, record.ended)
        if self._unused is not None:
            record.skip(self._unused)
        self._finished = self._n_steps == self._request.n_timesteps or not record.envs
        if self._request.n_timesteps is None and self._n_steps % 256 == 0:
            self._check_lengths(record)

    def finish(self, record: Record) -> list[int]:
        """End the request, and return the rows that the next request can continue."""
        rows = record.row if self._unused is None else record.row[~self._unused]
        self._running_after = running = rows.tolist()
        self.can_continue = True
        return running  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        """Which rows the next request would continue."""
        return {"can_go_on": self.can_continue, "running": self._running_after}

    def load_state_dict(self, state: dict[str, Any], restored: bool) -> None:
        """Continue the rows in `state`, with new episodes unless the saved ones were `restored`."""
        self.can_continue, self._running_after = state["can_go_on"] and restored, state["running"]
        self._waiting, self._unused = np.empty(0, np.int32), None

    def _reset_all(self, record: Record) -> None:
        """Start a new episode in every environment for which there is a row."""
        request, simulator = self._request, self._simulator
        to_play = list(range(len(request.seeds)))
        if not request.reset:  # after a restart or an interrupt, finished rows stay finished
            # This worker may know the unfinished rows. A replacement worker is told them.
            known = (self._running_before, request.running, to_play)
            to_play = next(rows for rows in known if rows is not None)
        rows, self._waiting = np.split(np.array(to_play, np.int32), [simulator.n])
        self._seeds, self._unused = np.array(request.seeds, np.uint64), None
        record.clear(rows.tolist() if simulator.can_pause else list(range(simulator.n)))
        simulator.begin(request.seeds[0])  # a vector environment takes one seed for all
        all_indices = np.arange(len(record.envs))
        indices = all_indices if simulator.can_pause else rows
        self._start_episodes(record, indices, rows)
        self._remove_envs(record, np.setdiff1d(all_indices, indices, assume_unique=True))

    def _handle_episode_ends(self, record: Record, ended: Array) -> None:
        if self._request.autoreset:
            self._start_episodes(record, ended)
            return
        self.lockstep = False
        rows, self._waiting = self._waiting[: len(ended)], self._waiting[len(ended) :]
        self._start_episodes(record, ended[: len(rows)], rows)
        self._remove_envs(record, ended[len(rows) :])

    def _start_episodes(self, record: Record, indices: Array, rows: Array | None = None) -> None:
        """Reset some environments, with the seeds of their new `rows` or else without a seed."""
        if not len(indices):
            return
        seeds = None
        if rows is not None:
            record.row[indices], seeds = rows, self._seeds[rows]
            self._streams.seed([record.envs[index] for index in indices.tolist()], seeds)
            self._streams.select(record.envs)
            if self._request.env_seeds is not None:
                seeds = self._request.env_seeds[rows]
        options = {k: values[record.row[indices]] for k, values in self._request.env_info.items()}
        self._simulator.reset(record, indices, seeds, options)

    def _remove_envs(self, record: Record, indices: Array) -> None:
        """Take environments that have no row left to play out of the batch."""
        if not len(indices):
            return
        unneeded = np.zeros(len(record.envs), bool) if self._unused is None else self._unused
        unneeded[indices] = True
        if self._simulator.can_pause or unneeded.all():
            self._unused = None
            record.shrink(np.flatnonzero(~unneeded))
            self._streams.select(record.envs)
        else:
            self._unused = unneeded
            self._start_episodes(record, indices)
            record.skip(unneeded)

    def _check_lengths(self, record: Record) -> None:
        lengths = record.episode_length
        if self._unused is not None:
            lengths = np.where(self._unused, 0, lengths)
        if record.envs and lengths.max() > self._episode_limit:
            self._simulator.busy = record.envs[lengths.argmax()]
            raise RuntimeError(
                f"An episode has not ended after {self._episode_limit:,} steps. Set "
                "max_episode_steps, which may exceed this limit, or use a SegmentBatcher."
            )
