"""A worker's ordinary (not vectorised) environments, stepped one after another."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ..data.arrays import Array, Arrays
from .env_state import EnvState
from .episode_replay import Episode, EpisodeEnd
from .making import OLD_GYM, Env, EnvMaker, check_same_spaces
from .simulator import TOO_LONG, NotRestored, Record, Simulator, call_or_get, scalar_reward
from .spaces import write_frame


class SingleSimulator(Simulator):
    """A list of `gymnasium.Env`s, each of which takes its own seeds and options."""

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        super().__init__(n, info_keys)
        self._envs: list[Env] = []
        self._episodes: list[Episode] = []

    def open(self, make: EnvMaker, entropy: Sequence[int]) -> None:
        for env in range(self.n):
            self.busy = env
            self._envs.append(make())
        self.busy = None
        spaces, *others = [(env.observation_space, env.action_space) for env in self._envs]
        for other in others:
            check_same_spaces(spaces, other)
        self._set_spaces(spaces)
        self.core, self.states = self._envs[0].unwrapped, [EnvState(env) for env in self._envs]
        self._episodes = [*map(Episode, self._envs, self.states)]

    def begin(self, seed: int) -> None:
        """Nothing to do: each environment gets its own seed in `reset`."""

    def reset(self, record: Record, indices: Array, seeds: Array | None, options: Arrays) -> None:
        entries: Arrays = {}
        for i, index in enumerate(indices.tolist()):
            self.busy = env = record.envs[index]
            seed = None if seeds is None else seeds.item(i)
            env_options = {key: values[i, ...] for key, values in options.items()}
            self._note_options(env, env_options)
            result = self._episodes[env].reset(seed, env_options, self.resumable)
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise TypeError(f"reset returned {result!r}. {OLD_GYM}")
            write_frame(result[0], self.frames, record.observation, index)
            self._mark_start(record, record.observation, index)
            if self.infos.keys:
                self.infos.write(result[1], entries, i, len(indices))
        self.busy = None
        if self.infos.keys:
            record.make_room(self.infos.fill_columns(entries, len(indices)))
            for key, values in entries.items():
                record.observation[key][indices] = values

    def step(self, record: Record) -> None:
        after = record.next_observation
        actions = self.actions.convert(record.output, after)
        # The loop below runs for every step of every environment, so it uses local variables.
        envs, rewards, wants_info = self._envs, after["reward"], bool(self.infos.keys)
        frames, (_, _, _, shape, dtype) = after.get("frame"), self.frames[0]
        entries: Arrays = {}
        ended = []
        for index, env in enumerate(record.envs):
            self.busy = env
            result = envs[env].step(actions[index])
            try:
                frame, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise TypeError(f"step returned {result!r}. {OLD_GYM}") from None
            as_declared = type(frame) is ndarray and frame.shape == shape and frame.dtype is dtype
            if as_declared and frames is not None:
                frames[index] = frame  # fast path for the usual case
            else:
                write_frame(frame, self.frames, after, index)
            rewards[index] = reward if isinstance(reward, float) else scalar_reward(reward)
            if terminated or truncated:
                record.terminated[index] = bool(terminated)
                record.truncated[index] = bool(truncated)
                ended.append(index)
            if wants_info:
                self.infos.write(info, entries, index, len(actions))
        self.busy = None
        if wants_info:
            record.make_room(self.infos.fill_columns(entries, len(actions)))
            for key, values in entries.items():
                record.next_observation[key][...] = values
        self._count_step(record)
        record.ended = np.array(ended) if ended else None

    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        return {
            "episodes": [
                self._episodes[env].state_dict() | {"steps": steps and steps[index]}
                for index, env in enumerate(record.envs)
            ]
        }

    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> list[Arrays] | None:
        if state["episodes"] is None:  # in format version 1
            raise NotRestored(TOO_LONG)
        self.infos.adopt_layout(record.observation)
        steps = []
        for index, (env, saved) in enumerate(zip(record.envs, state["episodes"], strict=True)):
            self.busy = env
            try:
                now = {key: rows[index, ...] for key, rows in record.observation.items()}
                end = EpisodeEnd(
                    now, int(record.episode_length[index]), environments["members"][env]
                )
                steps.append(self._episodes[env].restore(self, saved, end))
            finally:
                self.busy = None
            self._note_options(env, saved["options"])
        kept = [episode for episode in steps if episode is not None]
        return kept if len(kept) == len(steps) else None

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        return [call_or_get(env.get_wrapper_attr(name), arguments, keywords) for env in self._envs]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        steps = dict(zip(record.envs, record.episode_length.tolist(), strict=True))
        for env, value in enumerate(values):
            self.states[env].set_attr(name, value)
            if env in steps:
                self._episodes[env].start.note_set_attr(steps[env], name)

    def close(self) -> None:
        self.core, self._episodes, self.states = None, [], []
        while self._envs:
            with contextlib.suppress(Exception):
                self._envs.pop().close()
