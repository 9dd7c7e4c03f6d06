"""A worker's environments, stepped one after another into fresh arrays."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from .actions import Actions
from .infos import Infos
from .making import OLD_GYM, Env, EnvMaker, check_same_spaces
from .spaces import Array, Arrays, leaves, write_frame


class EnvList:
    """Single environments behind a batched interface. Nothing resets unless it is told to.

    An *observation* is what an agent sees, as arrays `[n, ...]`: `frame`, `reward`, `last_action`,
    `episode_start` and the `info_keys`. Values are copied the moment an environment returns them,
    since many environments reuse their arrays.
    """

    def __init__(self, info_keys: Sequence[str]) -> None:
        self.envs: list[Env] = []
        self.infos = Infos(info_keys)
        self.busy: int | None = None  # the environment being called, for error messages

    def open(self, make: EnvMaker, n: int) -> None:
        """Make the n environments."""
        for self.busy in range(n):
            self.envs.append(make())
        self.busy = None
        if len({id(env.unwrapped) for env in self.envs}) < n:
            raise ValueError(
                f"The env function returned the same object, {self.envs[0]}, more than once. "
                "Make a new environment in every call: lambda: MyEnv()."
            )
        self.spaces, *others = [(env.observation_space, env.action_space) for env in self.envs]
        for other in others:
            check_same_spaces(self.spaces, other)
        self.frames = leaves(self.spaces[0], "frame")
        self.actions = Actions(self.spaces[1])
        self._cleared = ["reward", *self.actions.none(0)]

    def blank(self, n: int) -> Arrays:
        """An observation of n rows for `reset` to fill."""
        return self._empty(n) | self.actions.none(n)

    def reset(
        self, env: int, seed: int | None, options: Any, observation: Arrays, row: int
    ) -> None:
        """Start an episode in `env`, and put what it begins with in `row` of `observation`."""
        self.busy = env
        result = self.envs[env].reset(seed=seed, options=options)
        if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
            raise TypeError(f"reset returned {result!r}. {OLD_GYM}")
        write_frame(result[0], self.frames, observation, row)
        if self.infos.keys:
            self.infos.write(result[1], observation, row, len(observation["reward"]))
        for key in self._cleared:
            observation[key][row] = 0
        observation["episode_start"][row] = True
        self.busy = None

    def step(self, live: list[int], output: Arrays) -> tuple[Arrays, Array, Array, list[int]]:
        """Step the `live` environments with the actions in `output`, one row each.

        Returns:
            The next observation, `terminated` `[n]`, `truncated` `[n]`, and the rows that ended.
        """
        n = len(live)
        observation = self._empty(n)
        actions = self.actions.convert(output, observation)
        rewards, terminated, truncated = observation["reward"], np.zeros(n, bool), np.zeros(n, bool)
        ended = []
        envs, wants_info = self.envs, bool(self.infos.keys)
        frames, (_, _, _, shape, dtype) = observation.get("frame"), self.frames[0]
        for row, env in enumerate(live):
            self.busy = env
            result = envs[env].step(actions[row])
            try:
                frame, reward, died, timed_out, info = result
            except (TypeError, ValueError):
                raise TypeError(f"step returned {result!r}. {OLD_GYM}") from None
            as_declared = type(frame) is ndarray and frame.shape == shape and frame.dtype is dtype
            if as_declared and frames is not None:
                frames[row] = frame  # the usual case, without a call
            else:
                write_frame(frame, self.frames, observation, row)
            rewards[row] = reward if isinstance(reward, float) else _number(reward)
            if died or timed_out:
                terminated[row], truncated[row] = bool(died), bool(timed_out)
                ended.append(row)
            if wants_info:
                self.infos.write(info, observation, row, n)
        self.busy = None
        if wants_info:
            self.infos.settle(observation, n)
        return observation, terminated, truncated, ended

    def close(self) -> None:
        """Close every environment, even if some fail to."""
        while self.envs:
            with contextlib.suppress(Exception):
                self.envs.pop().close()

    def _empty(self, n: int) -> Arrays:
        arrays = {}
        for key, _, _, shape, dtype in self.frames:
            arrays[key] = np.empty((n, *shape), dtype)
        arrays["reward"] = np.empty(n, np.float32)
        arrays["episode_start"] = np.zeros(n, bool)
        return arrays


def _number(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"The reward is {reward!r}, not one number. Return a float, and put anything else "
            "in the info dict, where info_keys can ask for it."
        )
    return float(array.item())
