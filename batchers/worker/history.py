"""The steps of the running episodes, with which a new environment can replay and check them.

Pickling an environment would not do: Box2D, MuJoCo and Atari lose their state without an error.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ..data.arrays import Array, Arrays
from ..data.schema import checksums
from .record import Record

_LIMIT = 2**26  # bytes per worker, so that an episode without an end does not fill the memory


class History:
    """Copies from the slot once per request, so that the step loop does nothing for it.

    Of each step it keeps the action, and of the observation before it the `checksum` of the frames
    and the reward, and each info key as `info/<key>`.
    """

    def __init__(self, action_keys: list[str], info_keys: Sequence[str]) -> None:
        self._action_keys = action_keys  # those of the actions as the environments received them
        self._info_keys = info_keys
        self._keys = [*action_keys, "checksum", *(f"info/{key}" for key in info_keys)]
        self._requests: deque[tuple[int, Arrays]] = deque()  # each one's time steps and columns
        self._n_timesteps = self._size = 0

    def add(self, steps: Array, n_timesteps: int, record: Record) -> None:
        """Keep a request's `steps`, and forget those that no episode needs."""
        seen = steps["observation"]
        columns = {key: steps["next_observation"][key].copy() for key in self._action_keys}
        for key in self._info_keys:
            columns[f"info/{key}"] = seen[key].copy()
        columns["checksum"], columns["row"] = checksums(seen), steps["row"].copy()
        self._append(n_timesteps, columns)
        longest = max(record.episode_length.tolist(), default=0)
        while self._requests and (
            self._n_timesteps - self._requests[0][0] >= longest or self._size > _LIMIT
        ):
            n_timesteps, columns = self._requests.popleft()
            self._n_timesteps -= n_timesteps
            self._size -= _size_of(columns)

    def episodes(self, record: Record) -> list[Arrays] | None:
        """The steps `[episode_length, ...]` at each place; `None` if some were forgotten."""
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

    def restore(self, episodes: list[Arrays] | None, record: Record) -> None:
        """Hold these steps, which `episodes` gave, and no others."""
        self._requests.clear()
        self._n_timesteps = self._size = 0
        if episodes is not None and record.episode_length.any():
            columns = {key: np.concatenate([part[key] for part in episodes]) for key in self._keys}
            columns["row"] = np.repeat(record.row, record.episode_length)
            self._append(int(record.episode_length.max()), columns)

    def _append(self, n_timesteps: int, columns: Arrays) -> None:
        self._requests.append((n_timesteps, columns))
        self._n_timesteps += n_timesteps
        self._size += _size_of(columns)


def _size_of(columns: Arrays) -> int:
    return sum(array.nbytes + 200 for array in columns.values())  # with Python's own share
