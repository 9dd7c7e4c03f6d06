"""Refuses a vector environment whose reset, under `SAME_STEP`, overwrites the last step's values.

Final values that equal the next episode's first are a hint of that, but no proof: an episode may
end where the next one starts. So a hint is followed up, and only a proof raises.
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
    """Watches the episodes' ends of one vector environment."""

    def __init__(self, env: Any, frames: list[Leaf], info_keys: tuple[str, ...]) -> None:
        self._env, self._frames, self._info_keys = env, frames, info_keys
        self._doubted = {*(leaf.key for leaf in frames), *info_keys}  # not yet seen to differ
        self.watched: list[tuple[Array, bytes]] = []  # final arrays, with what they held
        self._changed = False  # whether one of those was written to in the step after

    def at_end(self, finals: Any, ends: Arrays, record: Record, places: Array, frames: Any) -> None:
        """`finals` and `frames` are as `step` gave them, and `ends` has copies of the final values.

        The `next_observation` of `record` still holds the new episodes' first values.
        """

        def same(key: str, other: Arrays) -> bool:
            return np.array_equal(ends[key][places], other[key][places], equal_nan=True)

        self._doubted = {key for key in self._doubted if same(key, record.next_observation)}
        if self._doubted and isinstance(self._env.unwrapped, AsyncVectorEnv):
            self._doubted = set()  # its arrays are copies from other processes, so try one here
            with contextlib.closing(self._env.unwrapped.env_fns[places[0]]()) as single:
                self._try(single)
        one_by_one = isinstance(finals, np.ndarray) and finals.dtype == object
        for leaf in self._frames:
            if leaf.key in self._doubted and not same(leaf.key, record.observation):
                final = _part(finals[places[0]] if one_by_one else finals, leaf)
                if self._changed or np.shares_memory(final, _part(frames, leaf)):
                    self._refuse("observation")
                self.watched.append((final, final.tobytes()))

    def after_step(self, info: Mapping[str, Any]) -> None:
        """A final array that changes in a step that ends no episode is the environment's own."""
        watched, self.watched = self.watched, []
        self._changed = any(array.tobytes() != held for array, held in watched)
        if self._changed and "final_obs" not in info:
            self._refuse("observation")

    def _try(self, env: Any) -> None:
        """Play a few steps in a single environment, and see whether a reset changes them."""
        infos = Infos([f"{key}?" for key in self._info_keys])

        def read(frame: Any, info: Mapping[str, Any]) -> Arrays:
            arrays = {leaf.key: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in self._frames}
            write_frame(frame, self._frames, arrays, 0)
            infos.write(info, arrays, 0, 1)
            return infos.settle(arrays, 1)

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
                    self._refuse(f'info["{name}"]' if name in self._info_keys else "observation")

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"The environments of {self._env} reuse the memory of their {what}, so under SAME_STEP "
            "the reset overwrites each episode's final value. Have them return copies, or use "
            "NEXT_STEP."
        )


def _part(frame: Any, leaf: Leaf) -> Array:
    for index in leaf.path:
        frame = frame[index]
    return np.asarray(frame)
