"""A worker's environments as one Gymnasium `VectorEnv`, under any of its autoreset modes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ..data.arrays import Array, Arrays
from .autoreset import LifeLossTracker, Mode, autoreset_mode, supports_reset_mask
from .env_state import EnvState
from .final_observations import OverwriteCheck
from .making import EnvMaker
from .simulator import NotRestored, Record, Simulator, call_or_get
from .spaces import write_frame
from .sub_environments import RemoteSubEnvs, SubEnvWrapper


class VectorSimulator(Simulator):
    """Steps all sub-environments at every step. Each starts a new episode when its last one ends.

    `step` obtains each new episode's first observation from the `VectorEnv` and stores it. `reset`
    only copies it into the record. How it is obtained depends on the autoreset mode:

    - `SAME_STEP` returns it at once, with the final observation in the info dict.
    - With `DISABLED`, and with `NEXT_STEP` where that is safe, we reset with a `reset_mask`.
    - Otherwise the reset takes one more step, which is not a transition, so the record skips it. In
      that step the agent sees the first observation of an earlier episode, and the `VectorEnv`
      ignores its action.

    If an Atari game continues after a lost life, the final observation of one episode is also the
    first of the next.
    """

    can_pause = False

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        super().__init__(n, info_keys)
        self._env: Any = None
        # The first frames and info entries of each sub-environment's next episode.
        self._starts: Arrays = {}
        self._resetting: Array | None = None  # the indices whose next step is only a reset
        self._lives: LifeLossTracker | None = None
        self._overwrites: OverwriteCheck | None = None
        self._remote: RemoteSubEnvs | None = None

    def open(self, make: EnvMaker, entropy: Sequence[int]) -> None:
        seed = int(np.random.SeedSequence([*entropy, 1]).generate_state(1)[0])
        self._env = make.vector(self.n, self._within_range(seed))
        # EnvPool takes a seed only when it is made, and warns if `reset` gets one.
        self.core = self._env.unwrapped
        self._has_fixed_seed = type(self.core).__module__.startswith("envpool")
        if self._has_fixed_seed and not make.takes_seed:
            raise ValueError(
                "EnvPool ignores the seed of reset, so every worker would play the same episodes, "
                "whatever the batcher's seed is. Give make a parameter named seed: "
                "VectorEnvs(lambda n, seed: envpool.make_gymnasium(id, num_envs=n, seed=seed))."
            )
        self._set_spaces((self._env.single_observation_space, self._env.single_action_space))
        self._batched = [leaf._replace(shape=(self.n, *leaf.shape)) for leaf in self.frames]
        self._mode, self._has_reset_mask = autoreset_mode(self._env), supports_reset_mask(self._env)
        if isinstance(self.core, SyncVectorEnv):
            self.states = [EnvState(env) for env in self.core.envs]
            self.core.envs[:] = map(SubEnvWrapper, self.core.envs, self.states)
        else:
            self._remote = RemoteSubEnvs(self._env)
            self._overwrites = OverwriteCheck(self._env, self.frames, self.infos.keys)
        self._state = EnvState(self._env)
        self._limit = make.max_episode_steps
        if self._limit is not None and not self._has_reset_mask:
            raise ValueError(
                f"max_episode_steps is {self._limit}, but {self._env} is not known to reset some "
                "of its environments without the others, so it cannot cut one episode short. Set "
                "the limit where it is made: gymnasium.make_vec(id, n, max_episode_steps=...)."
            )

    def begin(self, seed: int) -> None:
        given = None if self._has_fixed_seed else self._within_range(seed)
        frames, info = self._env.reset(seed=given)
        self._starts, self._resetting, self._state.was_reset = self._read(frames, info), None, True
        # Gymnasium's own vector environments reset after every termination, even a lost life.
        always_resets = isinstance(self.core, SyncVectorEnv | AsyncVectorEnv)
        if self._mode is not Mode.DISABLED and not always_resets and LifeLossTracker.is_ale(info):
            self._lives = LifeLossTracker(self._mode, info)

    def reset(self, record: Record, indices: Array, seeds: Array | None, options: Arrays) -> None:
        if self.infos.keys:
            record.make_room(self.infos.fill_columns(self._starts, self.n))
        _copy(self._starts, record.observation, indices)
        self._mark_start(record, record.observation, indices)
        if self._resetting is not None:
            record.skip(self._resetting)

    def step(self, record: Record) -> None:
        actions = self.actions.convert_batch(record.output, record.next_observation)
        frames, rewards, terminated, truncated, info = self._env.step(actions)
        if self._overwrites is not None and self._overwrites.watched:
            self._overwrites.after_step(info)
        if self.infos.keys:
            entries = self.infos.read_batch(info, self.n)
            record.make_room(entries)
            _copy(entries, record.next_observation, slice(None))
        after = record.next_observation
        write_frame(frames, self._batched, after, slice(None))
        after["reward"][...] = self._column("rewards", rewards)
        after["episode_start"][...] = False
        record.terminated[...] = self._column("terminations", terminated)
        record.truncated[...] = self._column("truncations", truncated)
        self._count_step(record)
        if self._resetting is not None:
            self._mark_start(record, after, self._resetting)
        if self._lives is not None and (restarted := self._lives.restarted(info)) is not None:
            record.skip(restarted)
            self._mark_start(record, after, restarted)

        # `env_done` is what the `VectorEnv` reported. `done` also includes our own time limit.
        env_done = done = record.terminated | record.truncated
        if self._limit is not None:
            record.truncated |= record.episode_length >= self._limit
            done = record.terminated | record.truncated
        ended, self._resetting = done.nonzero()[0], None
        record.ended = ended if len(ended) else None
        terminations = record.terminated & ~record.truncated if self._lives else env_done
        continuing = self._lives.continuing(info, terminations) if self._lives else None
        if record.ended is None:
            return
        if continuing is not None:
            self._keep_as_starts(record, continuing.nonzero()[0])
            # ALE gives no final_obs for the games that continue.
            done, env_done = done & ~continuing, env_done & ~continuing
        if self._mode is Mode.SAME_STEP:
            self._swap_in_finals(record, frames, info, env_done.nonzero()[0])
            done = done & ~env_done
        elif not self._has_reset_mask and done.any():
            self._resetting = done.nonzero()[0]
        if self._has_reset_mask and done.any():
            frames, info = self._env.reset(options={"reset_mask": done.copy()})
            fresh = self._read(frames, info)
            _copy(fresh, self.infos.fill_columns(self._starts, self.n), done.nonzero()[0])
            if self._lives is not None:
                self._lives.update(info)

    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        return {}

    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> None:
        raise NotRestored(f"{self._env} cannot replay the episode of one of its environments")

    def save_environments(self) -> dict[str, Any]:
        saved = super().save_environments()
        if self._remote is not None:
            saved["members"] = self._remote.state_dicts(saved["problems"])
        return saved | {"vector": self._state.state_dict(saved["problems"])}

    def load_environments(self, environments: dict[str, Any]) -> None:
        super().load_environments(environments)
        if self._remote is not None:
            self._remote.load_state_dicts(environments["members"])
        if "vector" in environments:
            self._state.load_state_dict(environments["vector"])

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        if self._remote is not None:
            return self._remote.call(name, arguments, keywords)
        found = (sub_env.env.get_wrapper_attr(name) for sub_env in self.core.envs)
        return [call_or_get(attribute, arguments, keywords) for attribute in found]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        if self._remote is not None:
            self._remote.set_attr(name, values)
        for state, value in zip(self.states, values, strict=False):
            state.set_attr(name, value)

    def close(self) -> None:
        # Drop every reference, since an AsyncVectorEnv removes its semaphores only when freed.
        env, self._env, self.core, self.states = self._env, None, None, []
        self._remote = self._overwrites = None
        vars(self).pop("_state", None)
        if env is not None:
            with contextlib.suppress(Exception):
                env.close()

    def _within_range(self, seed: int) -> int:
        """ALE and EnvPool add a sub-environment's index to the seed. The sum must fit 31 bits."""
        return seed % (2**31 - self.n)

    def _read(self, frames: Any, info: Mapping[str, Any]) -> Arrays:
        """A copy of the frames and the info entries that the `VectorEnv` has returned."""
        arrays = self._new_frames()
        write_frame(frames, self._batched, arrays, slice(None))
        return arrays | self.infos.read_batch(info, self.n) if self.infos.keys else arrays

    def _new_frames(self) -> Arrays:
        return {leaf.key: np.empty(leaf.shape, leaf.dtype) for leaf in self._batched}

    def _keep_as_starts(self, record: Record, indices: Array) -> None:
        for key, starts in self.infos.fill_columns(self._starts, self.n).items():
            starts[indices] = record.next_observation[key][indices]

    def _swap_in_finals(
        self, record: Record, frames: Any, info: Mapping[str, Any], indices: Array
    ) -> None:
        """Store the first observations that `SAME_STEP` put at `indices`; write the final ones."""
        if not len(indices):
            return
        for name in ("final_obs", "final_info") if self.infos.keys else ("final_obs",):
            if name not in info:
                raise ValueError(
                    f'An episode of {self._env} ended under SAME_STEP without info["{name}"], so '
                    "what its last step produced is lost. Make it with autoreset_mode=NEXT_STEP."
                )
        self._keep_as_starts(record, indices)
        finals, ends = info["final_obs"], self._new_frames()
        if isinstance(finals, np.ndarray) and finals.dtype == object:  # Gymnasium: one object each
            for index in indices.tolist():
                write_frame(finals[index], self.frames, ends, index)
        else:  # ALE: one batched array
            write_frame(finals, self._batched, ends, slice(None))
        if self.infos.keys:
            ends |= self.infos.read_batch(info["final_info"], self.n)
            record.make_room(ends)
        if self._overwrites is not None:
            self._overwrites.at_end(finals, ends, record, indices, frames)
        _copy(ends, record.next_observation, indices)

    def _column(self, name: str, values: Any) -> Array:
        array = np.asarray(values)
        if array.shape != (self.n,) or array.dtype.kind not in "biuf":
            raise ValueError(
                f"The {name} of {self._env} have shape {list(array.shape)} and dtype "
                f"{array.dtype}. Return one number per environment: shape [{self.n}]."
            )
        return array


def _copy(source: Arrays, target: Arrays, indices: Array | slice) -> None:
    for key, values in source.items():
        target[key][indices] = values[indices]
