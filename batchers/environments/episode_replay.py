"""A single environment's running episode: how it began, and how it is restored by a replay."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays import Arrays
from ..data.schema import checksums, received, step_dtype
from .env_rng import Generators, is_repeatable
from .env_state import Beginning, EnvState, State
from .making import Env
from .simulator import TOO_LONG, NotRestored, Simulator, diverged, one_number
from .spaces import write_frame


class End(NamedTuple):
    """Where a saved episode had got to."""

    observation: Arrays  # that of this environment alone
    n_steps: int
    state: State


class Episode:
    """Resets one environment, and notes how the same episode could be started again."""

    beginning: Beginning

    def __init__(self, env: Env, state: EnvState) -> None:
        self._env, self._state, self._generators = env, state, Generators(env)
        self._seed = 0  # the latest that the environment was given

    def reset(self, seed: int | None, options: Arrays, resumable: bool) -> Any:
        """What the environment's `reset` returns."""
        self._generator_states = self._generators.state_dict() if seed is None else None
        self.beginning, self._options = Beginning(self._state, resumable), options
        if seed is not None:
            self._seed = seed
        self._generators.before_reset(seed)
        own = {key: array.copy() if array.ndim else array.item() for key, array in options.items()}
        return self._env.reset(seed=seed, options=own or None)

    def state_dict(self) -> dict[str, Any]:
        """How the episode began, and what tells whether a replay has repeated it."""
        state = self.beginning.state_dict() | {
            "seed": self._seed,
            "generators": self._generator_states,
            "options": self._options,
            "fingerprint": self._generators.fingerprint(),
            "has_old_world": self._generators.has_old_world,
        }
        if self._state.has_own and (digest := self._state.digest()) is not None:
            state |= {"digest": digest, "last_generators": self._generators.state_dict()}
        return state

    def restore(self, simulator: Simulator, saved: dict[str, Any], end: End) -> Arrays | None:
        """Bring the environment to the `end` of a `saved` episode. Returns that episode's steps.

        A replay does that. If it goes elsewhere, the layers' own `state_dict` may still hold all
        that matters, which is so if every attribute then has the value that it had.
        """
        if saved.get("has_old_world"):
            raise NotRestored(f"the Box2D world of {self._env.unwrapped} outlives its episodes")
        steps: Arrays = {}

        def replay() -> None:
            first = self._begin_again(saved)
            if saved["steps"] is None:
                raise NotRestored(TOO_LONG)
            found, last = self._replay(simulator, saved, first, end.n_steps)
            same = _agree(found, saved["steps"]) and _agree(last, end.observation)
            if not same or self._generators.fingerprint() != saved["fingerprint"]:
                raise diverged(self._env.unwrapped)
            steps.update(found)

        with contextlib.suppress(Exception):  # such as for an action that is illegal this time
            if is_repeatable(replay) or self._state.has_own:
                return steps
        if "digest" in saved:
            self._state.load_state_dict(end.state)
            self._state.set_elapsed_steps(end.n_steps)
            self._generators.load_state_dict(saved["last_generators"])
            if self._state.digest() == saved["digest"]:
                return saved["steps"]  # type: ignore[no-any-return]
        raise NotRestored(TOO_LONG) if saved["steps"] is None else diverged(self._env.unwrapped)

    def _begin_again(self, saved: dict[str, Any]) -> Any:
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
        """Take the saved actions. Returns the steps as `History` keeps them, and the last one."""
        parts, actions, steps = simulator.actions.leaves, [], {}
        if n_steps:
            steps = {received(leaf.key): saved["steps"][received(leaf.key)] for leaf in parts}
            output = {leaf.key: steps[received(leaf.key)] for leaf in parts}
            actions = simulator.actions.convert(output, steps)
        else:  # no step, but with the dtypes that other episodes have
            steps = {received(leaf.key): np.zeros((0, *leaf.shape), leaf.dtype) for leaf in parts}
        observation = np.zeros(1, step_dtype(simulator.schema)["observation"])
        columns = {key: observation[key] for key in observation.dtype.names or ()}
        sums, entries = np.zeros(n_steps + 1, np.uint32), dict[str, Any]()
        frame, info = first
        reward: Any = 0.0
        for t in range(n_steps + 1):
            write_frame(frame, simulator.frames, columns, 0)
            columns["reward"][0] = one_number(reward)
            sums[t] = checksums(observation)[0]
            simulator.infos.write(info, entries, t, n_steps + 1)
            self.beginning.repeat_changes(saved["changes"], t)
            if t < n_steps:
                frame, reward, terminated, truncated, info = self._env.step(actions[t])
                if terminated or truncated:
                    raise diverged(self._env.unwrapped)
        entries = simulator.infos.settle(entries, n_steps + 1)
        steps["checksum"] = sums[:-1]
        last = {key: columns[key][0] for key in ("reward", *(p.key for p in simulator.frames))}
        for key in simulator.infos.keys:
            steps[f"info/{key}"] = entries[key][:-1]
            if "checksum" in saved["steps"]:  # format version 1 was not compared by its info
                last[key] = entries[key][-1]
        return steps, last


def _agree(found: Arrays, saved: Arrays) -> bool:
    """Whether the keys that both have hold the same values, in whatever dtype."""
    return all(
        np.array_equal(found[key], saved[key], equal_nan=True) for key in found if key in saved
    )
