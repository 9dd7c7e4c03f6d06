"""The steps of the running episodes, kept so that a checkpoint can restore them by replay.

Pickling the environments would not work: Box2D, MuJoCo and Atari silently lose their state.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ..data.arrays import Array, Arrays
from ..data.schema import checksums
from .record import Record

_LIMIT = 2**26  # bytes per worker, so that an endless episode does not exhaust memory


class History:
    """Copies steps from the slot once per request, so that it adds no work to the step loop.

    For each step it keeps the action, which a replay repeats, and what the replay is checked
    against: a `checksum` of the frames and the reward observed before the action, and each info
    entry of that observation, as `info/<key>`.
    """

    def __init__(self, action_keys: list[str], info_keys: Sequence[str]) -> None:
        self._action_keys = action_keys  # the keys of the actions as the environments received them
        self._info_keys = info_keys
        self._keys = [*action_keys, "checksum", *(f"info/{key}" for key in info_keys)]
        self._requests: deque[tuple[int, Arrays]] = deque()  # (n_timesteps, columns) per request
        self._n_timesteps = self._size = 0

    def add(self, steps: Array, n_timesteps: int, record: Record) -> None:
        """Add a request's `steps`, and drop old requests that no running episode needs."""
        observation = steps["observation"]
        columns = {key: steps["next_observation"][key].copy() for key in self._action_keys}
        for key in self._info_keys:
            columns[f"info/{key}"] = observation[key].copy()
        columns["checksum"], columns["row"] = checksums(observation), steps["row"].copy()
        self._append(n_timesteps, columns)
        longest = max(record.episode_length.tolist(), default=0)
        while self._requests and (
            self._n_timesteps - self._requests[0][0] >= longest or self._size > _LIMIT
        ):
            n_timesteps, columns = self._requests.popleft()
            self._n_timesteps -= n_timesteps
            self._size -= _size_of(columns)

    def episodes(self, record: Record) -> list[Arrays] | None:
        """Each running episode's steps, `[episode_length, ...]`; `None` if some were dropped."""
        if max(record.episode_length.tolist(), default=0) > self._n_timesteps:
            return None
        if not self._requests:
            return [{} for _ in record.envs]
        parts = [columns for _, columns in self._requests]
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        episodes = []
        for row, length in zip(record.row, record.episode_length, strict=True):
            positions = np.flatnonzero(joined["row"] == row)
            latest = positions[len(positions) - length :]
            episodes.append({key: joined[key][latest] for key in self._keys})
        return episodes

    def restore(self, episodes: list[Arrays] | None, record: Record) -> None:
        """Replace the history with what `episodes` returned earlier."""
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
    return sum(array.nbytes + 200 for array in columns.values())  # 200 for each array's header
