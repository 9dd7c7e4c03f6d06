"""Restores a single environment's running episode by replaying its actions from the start."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays import Arrays
from ..data.schema import checksums, received, step_dtype
from .env_rng import Generators, is_repeatable
from .env_state import EnvState, EpisodeStart, State
from .making import Env
from .simulator import TOO_LONG, NotRestored, Simulator, diverged, reset_options, scalar_reward
from .spaces import write_frame


class EpisodeEnd(NamedTuple):
    """The point that a saved episode had reached."""

    observation: Arrays  # of this environment only
    n_steps: int
    state: State


class Episode:
    """Resets one environment, and records what is needed to start the same episode again."""

    start: EpisodeStart

    def __init__(self, env: Env, state: EnvState) -> None:
        self._env, self._state, self._generators = env, state, Generators(env)
        self._seed = 0  # the last seed that the environment was given

    def reset(self, seed: int | None, options: Arrays, resumable: bool) -> Any:
        """Reset the environment, and return its `(observation, info)`."""
        self._generator_states = self._generators.state_dict() if seed is None else None
        self.start, self._options = EpisodeStart(self._state, resumable), options
        if seed is not None:
            self._seed = seed
        self._generators.before_reset(seed)
        return self._env.reset(seed=seed, options=reset_options(options) or None)

    def state_dict(self) -> dict[str, Any]:
        """How the episode started, and the values that verify a replay of it."""
        state = self.start.state_dict() | {
            "seed": self._seed,
            "generators": self._generator_states,
            "options": self._options,
            "fingerprint": self._generators.fingerprint(),
            "has_old_world": self._generators.has_old_world,
        }
        if self._state.has_state_dict and (digest := self._state.digest()) is not None:
            state |= {"digest": digest, "last_generators": self._generators.state_dict()}
        return state

    def restore(
        self, simulator: Simulator, saved: dict[str, Any], end: EpisodeEnd
    ) -> Arrays | None:
        """Bring the environment to the `end` of a `saved` episode. Returns that episode's steps.

        This replays the saved actions. If the replay diverges, it loads the layers' `state_dict`s
        instead, and accepts the result if every attribute then has its saved value.
        """
        if saved.get("has_old_world"):
            raise NotRestored(f"the Box2D world of {self._env.unwrapped} outlives its episodes")
        steps: Arrays = {}

        def replay() -> None:
            first = self._restart(saved)
            if saved["steps"] is None:
                raise NotRestored(TOO_LONG)
            found, last = self._replay(simulator, saved, first, end.n_steps)
            same = _agree(found, saved["steps"]) and _agree(last, end.observation)
            if not same or self._generators.fingerprint() != saved["fingerprint"]:
                raise diverged(self._env.unwrapped)
            steps.update(found)

        with contextlib.suppress(Exception):  # for example, an action that is now illegal
            if is_repeatable(replay) or self._state.has_state_dict:
                return steps
        if "digest" in saved:
            self._state.load_state_dict(end.state)
            self._state.set_elapsed_steps(end.n_steps)
            self._generators.load_state_dict(saved["last_generators"])
            if self._state.digest() == saved["digest"]:
                return saved["steps"]  # type: ignore[no-any-return]
        raise NotRestored(TOO_LONG) if saved["steps"] is None else diverged(self._env.unwrapped)

    def _restart(self, saved: dict[str, Any]) -> Any:
        self._state.load_state_dict(saved["state"])
        result = self.reset(saved["seed"], saved["options"], True)
        if saved["generators"] is not None:  # it was not the first episode after that seed
            self._state.load_state_dict(saved["state"])
            self._generators.load_state_dict(saved["generators"])
            result = self.reset(None, saved["options"], True)
        return result

    def _replay(
        self, simulator: Simulator, saved: dict[str, Any], first: Any, n_steps: int
    ) -> tuple[Arrays, Arrays]:
        """Take the saved actions.

        Returns the steps, in the format that `History` keeps, and the last observation.
        """
        parts, actions, steps = simulator.actions.leaves, [], {}
        if n_steps:
            steps = {received(leaf.key): saved["steps"][received(leaf.key)] for leaf in parts}
            output = {leaf.key: steps[received(leaf.key)] for leaf in parts}
            actions = simulator.actions.convert(output, steps)
        else:  # empty arrays, with the same dtypes as in other episodes
            steps = {received(leaf.key): np.zeros((0, *leaf.shape), leaf.dtype) for leaf in parts}
        observation = np.zeros(1, step_dtype(simulator.schema)["observation"])
        columns = {key: observation[key] for key in observation.dtype.names or ()}
        sums, entries = np.zeros(n_steps + 1, np.uint32), dict[str, Any]()
        frame, info = first
        reward: Any = 0.0
        for t in range(n_steps + 1):
            write_frame(frame, simulator.frames, columns, 0)
            columns["reward"][0] = scalar_reward(reward)
            sums[t] = checksums(observation)[0]
            simulator.infos.write(info, entries, t, n_steps + 1)
            self.start.repeat_changes(saved["changes"], t)
            if t < n_steps:
                frame, reward, terminated, truncated, info = self._env.step(actions[t])
                if terminated or truncated:
                    raise diverged(self._env.unwrapped)
        entries = simulator.infos.fill_columns(entries, n_steps + 1)
        steps["checksum"] = sums[:-1]
        last = {key: columns[key][0] for key in ("reward", *(p.key for p in simulator.frames))}
        for key in simulator.infos.keys:
            steps[f"info/{key}"] = entries[key][:-1]
            if "checksum" in saved["steps"]:  # format version 1 did not compare the info
                last[key] = entries[key][-1]
        return steps, last


def _agree(found: Arrays, saved: Arrays) -> bool:
    """Whether the keys that both dicts have hold equal values, regardless of dtype."""
    return all(
        np.array_equal(found[key], saved[key], equal_nan=True) for key in found if key in saved
    )
