"""Detects a vector environment whose `SAME_STEP` reset overwrites an episode's final values.

Final values that equal the next episode's first values suggest that, but do not prove it, because
an episode may end where the next one starts. So a suspicious case is investigated further, and only
proof raises an error.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from ..data.arrays import Array, Arrays
from .infos import Infos
from .simulator import Record
from .spaces import Leaf, write_frame


class OverwriteCheck:
    """Checks the episode ends of one vector environment for overwritten final values."""

    def __init__(self, env: Any, frames: list[Leaf], info_keys: tuple[str, ...]) -> None:
        self._env, self._frames, self._info_keys = env, frames, info_keys
        # Keys whose final values have so far always equalled the next episode's first values.
        self._suspects = {*(leaf.key for leaf in frames), *info_keys}
        self.watched: list[tuple[Array, bytes]] = []  # final arrays, with their bytes at the time
        self._changed = False  # whether one of them changed during the following step

    def at_end(
        self, finals: Any, ends: Arrays, record: Record, indices: Array, frames: Any
    ) -> None:
        """Check the episodes that ended at `indices`.

        `finals` and `frames` are the objects that `step` returned, and `ends` holds copies of the
        final values. `record.next_observation` still holds the new episodes' first values.
        """

        def same(key: str, other: Arrays) -> bool:
            return np.array_equal(ends[key][indices], other[key][indices], equal_nan=True)

        self._suspects = {key for key in self._suspects if same(key, record.next_observation)}
        if self._suspects and isinstance(self._env.unwrapped, AsyncVectorEnv):
            self._suspects = set()  # its arrays are copies from subprocesses, so probe a local one
            with contextlib.closing(self._env.unwrapped.env_fns[indices[0]]()) as single:
                self._probe(single)
        is_object_array = isinstance(finals, np.ndarray) and finals.dtype == object
        for leaf in self._frames:
            if leaf.key in self._suspects and not same(leaf.key, record.observation):
                final = _leaf_value(finals[indices[0]] if is_object_array else finals, leaf)
                if self._changed or np.shares_memory(final, _leaf_value(frames, leaf)):
                    self._raise_reused("observation")
                self.watched.append((final, final.tobytes()))

    def after_step(self, info: Mapping[str, Any]) -> None:
        """Raise if a final array changed in a step that ended no episode: it is being reused."""
        watched, self.watched = self.watched, []
        self._changed = any(array.tobytes() != held for array, held in watched)
        if self._changed and "final_obs" not in info:
            self._raise_reused("observation")

    def _probe(self, env: Any) -> None:
        """Take a few steps in a single environment, and raise if a reset changes their values."""
        infos = Infos([f"{key}?" for key in self._info_keys])

        def read(frame: Any, info: Mapping[str, Any]) -> Arrays:
            arrays = {leaf.key: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in self._frames}
            write_frame(frame, self._frames, arrays, 0)
            infos.write(info, arrays, 0, 1)
            return infos.fill_columns(arrays, 1)

        env.action_space.seed(0)
        read(*env.reset(seed=0))
        for n_steps in (1, 10, 100):
            for _ in range(n_steps):
                frame, _, terminated, truncated, info = env.step(env.action_space.sample())
                if terminated or truncated:
                    break
            before = read(frame, info)
            env.reset()
            for key, values in read(frame, info).items():
                if not np.array_equal(values, before[key], equal_nan=True):
                    name = key.removesuffix("?")
                    self._raise_reused(
                        f'info["{name}"]' if name in self._info_keys else "observation"
                    )

    def _raise_reused(self, what: str) -> NoReturn:
        raise ValueError(
            f"The environments of {self._env} reuse the memory of their {what}, so under SAME_STEP "
            "the reset overwrites each episode's final value. Have them return copies, or use "
            "NEXT_STEP."
        )


def _leaf_value(frame: Any, leaf: Leaf) -> Array:
    for index in leaf.path:
        frame = frame[index]
    return np.asarray(frame)
