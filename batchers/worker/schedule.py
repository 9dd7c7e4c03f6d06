"""Which environment plays which row of a request, and for how long."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..data.arrays import Array
from ..environments.simulator import Simulator
from .messages import Request
from .record import Record


class SeededByEnv(Protocol):
    """What a schedule needs of the agent's random streams."""

    def seed(self, envs: list[int], seeds: Array, /) -> None: ...
    def select(self, live: list[int], /) -> None: ...


class Schedule:
    """Starts episodes, and finds the next thing to do for an environment whose episode has ended.

    Each live environment plays one row of the request. When its episode ends, it stays on that row
    (`autoreset`), or takes the next row that waits, or leaves the record. So an agent never sees
    an environment that has finished.

    A vector environment steps all its members or none. Those that would leave stay in the record
    as *spares*: the agent plays on in them, and their steps are skipped.

    Attributes:
        lockstep: whether every row of the request has taken every step so far.
        can_go_on: whether there are episodes to go on with: not at first, nor within a request.
    """

    def __init__(self, simulator: Simulator, streams: SeededByEnv, episode_limit: int) -> None:
        self._simulator, self._streams, self._episode_limit = simulator, streams, episode_limit
        self._request_id = -1
        self._running_before: list[int] | None = None  # the unfinished rows before this request
        self._running_after: list[int] | None = None  # and after it
        self.can_go_on = False
        self._waiting: Array = np.empty(0, np.int32)  # rows that no environment has taken yet
        self._spares: Array | None = None  # bool [n], once there are any

    def begin(self, request: Request, record: Record, cancelled: Callable[[], bool]) -> None:
        """Get ready for `request`: go on with the last one's episodes, or start new ones."""
        # A repeated id means that an interrupt lost this request's steps, so its episodes start
        # afresh. So do those of any request that follows an unfinished one.
        repeated = request.id == self._request_id
        go_on = self.can_go_on and not repeated and not request.reset
        self.can_go_on = False
        if not repeated:
            self._request_id, self._running_before = request.id, self._running_after
        self._request, self._cancelled = request, cancelled
        self._simulator.resumable = request.n_timesteps is not None
        if not go_on:
            self._start_afresh(record)
        record.starting = True
        self.lockstep = len(record.envs) == len(request.seeds)
        self._n_steps = 0
        self._over = not record.envs

    def wants_steps(self) -> bool:
        """Whether the request needs another step."""
        return not (self._over or self._cancelled())

    def advance(self, record: Record) -> None:
        """After a step has been stored: count it, and start the episodes that follow."""
        if record.kept is not None:
            self.lockstep = False
        if record.kept is None or np.count_nonzero(record.kept):
            self._n_steps += 1
        record.carry_over()
        if record.ended is not None:
            self._turn_over(record, record.ended)
        if self._spares is not None:
            record.skip(self._spares)
        self._over = self._n_steps == self._request.n_timesteps or not record.envs
        if self._request.n_timesteps is None and self._n_steps % 256 == 0:
            self._check_lengths(record)

    def finish(self, record: Record) -> list[int]:
        """End the request. Returns the rows that the next one can go on with."""
        rows = record.row if self._spares is None else record.row[~self._spares]
        self._running_after = running = rows.tolist()
        self.can_go_on = True
        return running  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        """Which rows the next request would go on with."""
        return {"can_go_on": self.can_go_on, "running": self._running_after}

    def load_state_dict(self, state: dict[str, Any], restored: bool) -> None:
        """Go on with the rows of `state`: in new episodes, unless theirs were `restored`."""
        self.can_go_on, self._running_after = state["can_go_on"] and restored, state["running"]
        self._waiting, self._spares = np.empty(0, np.int32), None

    def _start_afresh(self, record: Record) -> None:
        """Start a new episode in every environment that there is a row for."""
        request, simulator = self._request, self._simulator
        listed = list(range(len(request.seeds)))
        if not request.reset:  # after a restart or an interrupt, finished rows stay finished
            known = (self._running_before, request.running, listed)
            listed = next(rows for rows in known if rows is not None)
        rows, self._waiting = np.split(np.array(listed, np.int32), [simulator.n])
        self._seeds, self._spares = np.array(request.seeds, np.uint64), None
        record.clear(rows.tolist() if simulator.can_pause else list(range(simulator.n)))
        simulator.begin(request.seeds[0])
        everywhere = np.arange(len(record.envs))
        places = everywhere if simulator.can_pause else rows
        self._start_episodes(record, places, rows)
        self._leave(record, np.setdiff1d(everywhere, places, assume_unique=True))

    def _turn_over(self, record: Record, ended: Array) -> None:
        if self._request.autoreset:
            self._start_episodes(record, ended)
            return
        self.lockstep = False
        rows, self._waiting = self._waiting[: len(ended)], self._waiting[len(ended) :]
        self._start_episodes(record, ended[: len(rows)], rows)
        self._leave(record, ended[len(rows) :])

    def _start_episodes(self, record: Record, places: Array, rows: Array | None = None) -> None:
        """Reset some environments: with the seeds of new `rows`, or else without a seed."""
        if not len(places):
            return
        seeds = None
        if rows is not None:
            record.row[places], seeds = rows, self._seeds[rows]
            self._streams.seed([record.envs[place] for place in places.tolist()], seeds)
            self._streams.select(record.envs)
        options = {k: values[record.row[places]] for k, values in self._request.env_info.items()}
        self._simulator.reset(record, places, seeds, options)

    def _leave(self, record: Record, places: Array) -> None:
        """Take some environments out of the batch, since no row needs them."""
        if not len(places):
            return
        unneeded = np.zeros(len(record.envs), bool) if self._spares is None else self._spares
        unneeded[places] = True
        if self._simulator.can_pause or unneeded.all():
            self._spares = None
            record.shrink(np.flatnonzero(~unneeded))
            self._streams.select(record.envs)
        else:
            self._spares = unneeded
            self._start_episodes(record, places)
            record.skip(unneeded)

    def _check_lengths(self, record: Record) -> None:
        lengths = record.episode_length
        if self._spares is not None:
            lengths = np.where(self._spares, 0, lengths)
        if record.envs and lengths.max() > self._episode_limit:
            self._simulator.busy = record.envs[lengths.argmax()]
            raise RuntimeError(
                f"An episode has not ended after {self._episode_limit:,} steps. Set "
                "max_episode_steps, which may also be higher than that, or use a SegmentBatcher."
            )
