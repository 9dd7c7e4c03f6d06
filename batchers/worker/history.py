"""The actions of the running episodes, with which a new environment can be brought to their step.

Pickling an environment would not do: Box2D, MuJoCo and Atari lose their state without an error.
"""

from collections import deque

import numpy as np

from ..data.arrays import Array, Arrays
from .record import Record

_LIMIT = 2**25  # bytes per worker, so that an episode without an end does not fill the memory


class History:
    """Copies actions from the slot once per request, so that the step loop does nothing for it."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys  # those of the actions as the environments received them
        self._requests: deque[tuple[int, Arrays]] = deque()  # each one's time steps and columns
        self._n_timesteps = self._size = 0

    def add(self, steps: Array, n_timesteps: int, record: Record) -> None:
        """Keep the actions of a request's `steps`, and forget those that no episode needs."""
        columns = {key: steps["next_observation"][key].copy() for key in self._keys}
        self._append(n_timesteps, columns | {"row": steps["row"].copy()})
        longest = max(record.episode_length.tolist(), default=0)
        while self._requests and (
            self._n_timesteps - self._requests[0][0] >= longest or self._size > _LIMIT
        ):
            n_timesteps, columns = self._requests.popleft()
            self._n_timesteps -= n_timesteps
            self._size -= _size_of(columns)

    def episodes(self, record: Record) -> list[Arrays] | None:
        """The actions `[episode_length, ...]` at each place; `None` if some were forgotten."""
        if max(record.episode_length.tolist(), default=0) > self._n_timesteps:
            return None
        if not self._requests:
            return [{} for _ in record.envs]
        parts = [columns for _, columns in self._requests]
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        episodes = []
        for row, length in zip(record.row, record.episode_length, strict=True):
            own = np.flatnonzero(joined["row"] == row)
            episodes.append({key: joined[key][own[len(own) - length :]] for key in self._keys})
        return episodes

    def restore(self, episodes: list[Arrays], record: Record) -> None:
        """Hold these actions, which `episodes` gave, and no others."""
        self._requests.clear()
        self._n_timesteps = self._size = 0
        if record.episode_length.any():
            columns = {key: np.concatenate([part[key] for part in episodes]) for key in self._keys}
            columns["row"] = np.repeat(record.row, record.episode_length)
            self._append(int(record.episode_length.max()), columns)

    def _append(self, n_timesteps: int, columns: Arrays) -> None:
        self._requests.append((n_timesteps, columns))
        self._n_timesteps += n_timesteps
        self._size += _size_of(columns)


def _size_of(columns: Arrays) -> int:
    return sum(array.nbytes + 200 for array in columns.values())  # with Python's own share
