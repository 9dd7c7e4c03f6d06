"""A worker's environments, stepped one after another."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ..data.arrays import Array, Arrays
from .env_state import EnvState
from .episode_replay import End, Episode
from .making import OLD_GYM, Env, EnvMaker, check_same_spaces
from .simulator import TOO_LONG, NotRestored, Record, Simulator, called, one_number
from .spaces import write_frame


class SingleSimulator(Simulator):
    """Single environments, each of which takes its own seeds and options."""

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
        self._describe(spaces)
        self.core, self.states = self._envs[0].unwrapped, [EnvState(env) for env in self._envs]
        self._episodes = [*map(Episode, self._envs, self.states)]

    def begin(self, seed: int) -> None:
        """Nothing to do: each environment gets a seed of its own in `reset`."""

    def reset(self, record: Record, places: Array, seeds: Array | None, options: Arrays) -> None:
        entries: Arrays = {}
        for i, place in enumerate(places.tolist()):
            self.busy = env = record.envs[place]
            seed = None if seeds is None else seeds.item(i)
            own = {key: values[i, ...] for key, values in options.items()}
            self._note_options(env, own)
            result = self._episodes[env].reset(seed, own, self.resumable)
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise TypeError(f"reset returned {result!r}. {OLD_GYM}")
            write_frame(result[0], self.frames, record.observation, place)
            self._mark_start(record, record.observation, place)
            if self.infos.keys:
                self.infos.write(result[1], entries, i, len(places))
        self.busy = None
        if self.infos.keys:
            record.make_room(self.infos.settle(entries, len(places)))
            for key, values in entries.items():
                record.observation[key][places] = values

    def step(self, record: Record) -> None:
        after = record.next_observation
        actions = self.actions.convert(record.output, after)
        # The loop below runs for every step of every environment, so it works on local names.
        envs, rewards, wants_info = self._envs, after["reward"], bool(self.infos.keys)
        frames, (_, _, _, shape, dtype) = after.get("frame"), self.frames[0]
        entries: Arrays = {}
        ended = []
        for place, env in enumerate(record.envs):
            self.busy = env
            result = envs[env].step(actions[place])
            try:
                frame, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise TypeError(f"step returned {result!r}. {OLD_GYM}") from None
            as_declared = type(frame) is ndarray and frame.shape == shape and frame.dtype is dtype
            if as_declared and frames is not None:
                frames[place] = frame  # the usual case, without a call
            else:
                write_frame(frame, self.frames, after, place)
            rewards[place] = reward if isinstance(reward, float) else one_number(reward)
            if terminated or truncated:
                record.terminated[place] = bool(terminated)
                record.truncated[place] = bool(truncated)
                ended.append(place)
            if wants_info:
                self.infos.write(info, entries, place, len(actions))
        self.busy = None
        if wants_info:
            record.make_room(self.infos.settle(entries, len(actions)))
            for key, values in entries.items():
                record.next_observation[key][...] = values
        self._count_step(record)
        record.ended = np.array(ended) if ended else None

    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        return {
            "episodes": [
                self._episodes[env].state_dict() | {"steps": steps and steps[place]}
                for place, env in enumerate(record.envs)
            ]
        }

    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> list[Arrays] | None:
        if state["episodes"] is None:  # in format version 1
            raise NotRestored(TOO_LONG)
        self.infos.adopt(record.observation)
        steps = []
        for place, (env, saved) in enumerate(zip(record.envs, state["episodes"], strict=True)):
            self.busy = env
            try:
                now = {key: rows[place, ...] for key, rows in record.observation.items()}
                end = End(now, int(record.episode_length[place]), environments["members"][env])
                steps.append(self._episodes[env].restore(self, saved, end))
            finally:
                self.busy = None
            self._note_options(env, saved["options"])
        kept = [own for own in steps if own is not None]
        return kept if len(kept) == len(steps) else None

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        return [called(env.get_wrapper_attr(name), arguments, keywords) for env in self._envs]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        steps = dict(zip(record.envs, record.episode_length.tolist(), strict=True))
        for env, value in enumerate(values):
            self.states[env].set_attr(name, value)
            if env in steps:
                self._episodes[env].beginning.note_set_attr(steps[env], name)

    def close(self) -> None:
        self.core, self._episodes, self.states = None, [], []
        while self._envs:
            with contextlib.suppress(Exception):
                self._envs.pop().close()
