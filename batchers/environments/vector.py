"""A worker's environments as one Gymnasium `VectorEnv`, under any of its autoreset modes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ..data.arrays import Array, Arrays
from .autoreset import LostLives, Mode, autoreset_mode, resets_partly
from .env_state import EnvState
from .final_observations import OverwriteCheck
from .making import EnvMaker
from .simulator import NotRestored, Record, Simulator, called
from .spaces import write_frame
from .sub_environments import Member, RemoteMembers


class VectorSimulator(Simulator):
    """Every environment is live at every step, and goes on to a new episode when one ends.

    `step` gets each new episode's beginning from the `VectorEnv`, and `reset` only hands it over:

    - `SAME_STEP` returns it at once, with the final observation in the info dict;
    - `DISABLED`, and `NEXT_STEP` where that is safe, are reset with a `reset_mask`;
    - otherwise it takes one more step, which is no transition, so the record skips it. The agent
      acts on an earlier episode's beginning meanwhile, and the `VectorEnv` ignores that action.

    After a lost life in a game that goes on, the final observation is also the next beginning.
    """

    can_pause = False

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        super().__init__(n, info_keys)
        self._env: Any = None
        self._starts: Arrays = {}  # frames and info entries of each environment's next beginning
        self._resetting: Array | None = None  # the places whose next step is only a reset, if any
        self._lives: LostLives | None = None
        self._overwrites: OverwriteCheck | None = None
        self._remote: RemoteMembers | None = None

    def open(self, make: EnvMaker, entropy: Sequence[int]) -> None:
        seed = int(np.random.SeedSequence([*entropy, 1]).generate_state(1)[0])
        self._env = make.vector(self.n, self._within_range(seed))
        # EnvPool takes a seed only when it is made, and warns of any other.
        self.core = self._env.unwrapped
        self._seeded_for_good = type(self.core).__module__.startswith("envpool")
        if self._seeded_for_good and not make.takes_seed:
            raise ValueError(
                "EnvPool ignores the seed of reset, so every worker would play the same episodes, "
                "whatever the batcher's seed is. Give make a parameter named seed: "
                "VectorEnvs(lambda n, seed: envpool.make_gymnasium(id, num_envs=n, seed=seed))."
            )
        self._describe((self._env.single_observation_space, self._env.single_action_space))
        self._batched = [leaf._replace(shape=(self.n, *leaf.shape)) for leaf in self.frames]
        self._mode, self._resets_partly = autoreset_mode(self._env), resets_partly(self._env)
        if isinstance(self.core, SyncVectorEnv):
            self.states = [EnvState(env) for env in self.core.envs]
            self.core.envs[:] = map(Member, self.core.envs, self.states)
        else:
            self._remote = RemoteMembers(self._env)
            self._overwrites = OverwriteCheck(self._env, self.frames, self.infos.keys)
        self._state = EnvState(self._env)
        self._limit = make.max_episode_steps
        if self._limit is not None and not self._resets_partly:
            raise ValueError(
                f"max_episode_steps is {self._limit}, but {self._env} is not known to reset some "
                "of its environments without the others, so it cannot cut one episode short. Set "
                "the limit where it is made: gymnasium.make_vec(id, n, max_episode_steps=...)."
            )

    def begin(self, seed: int) -> None:
        given = None if self._seeded_for_good else self._within_range(seed)
        frames, info = self._env.reset(seed=given)
        self._starts, self._resetting, self._state.was_reset = self._read(frames, info), None, True
        has_members = isinstance(
            self.core, SyncVectorEnv | AsyncVectorEnv
        )  # which it always resets
        if self._mode is not Mode.DISABLED and not has_members and LostLives.apply_to(info):
            self._lives = LostLives(self._mode, info)

    def reset(self, record: Record, places: Array, seeds: Array | None, options: Arrays) -> None:
        if self.infos.keys:
            record.make_room(self.infos.settle(self._starts, self.n))
        _copy(self._starts, record.observation, places)
        self._mark_start(record, record.observation, places)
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

        over = done = record.terminated | record.truncated  # `over`, as the `VectorEnv` sees it
        if self._limit is not None:
            record.truncated |= record.episode_length >= self._limit
            done = record.terminated | record.truncated
        ended, self._resetting = done.nonzero()[0], None
        record.ended = ended if len(ended) else None
        terminations = record.terminated & ~record.truncated if self._lives else over
        going_on = self._lives.going_on(info, terminations) if self._lives else None
        if record.ended is None:
            return
        if going_on is not None:
            self._keep_as_starts(record, going_on.nonzero()[0])
            done, over = done & ~going_on, over & ~going_on  # ALE writes no final_obs for them
        if self._mode is Mode.SAME_STEP:
            self._swap_in_finals(record, frames, info, over.nonzero()[0])
            done = done & ~over
        elif not self._resets_partly and done.any():
            self._resetting = done.nonzero()[0]
        if self._resets_partly and done.any():
            frames, info = self._env.reset(options={"reset_mask": done.copy()})
            fresh = self._read(frames, info)
            _copy(fresh, self.infos.settle(self._starts, self.n), done.nonzero()[0])
            if self._lives is not None:
                self._lives.note(info)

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
        found = (member.env.get_wrapper_attr(name) for member in self.core.envs)
        return [called(each, arguments, keywords) for each in found]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        if self._remote is not None:
            self._remote.set_attr(name, values)
        for state, value in zip(self.states, values, strict=False):
            state.set_attr(name, value)

    def close(self) -> None:
        env, self._env, self.core = self._env, None, None
        if env is not None:
            with contextlib.suppress(Exception):
                env.close()

    def _within_range(self, seed: int) -> int:
        """ALE and EnvPool add each environment's number to the seed, which must fit 31 bits."""
        return seed % (2**31 - self.n)

    def _read(self, frames: Any, info: Mapping[str, Any]) -> Arrays:
        """A copy of the frames and the info entries that the `VectorEnv` has returned."""
        arrays = self._new_frames()
        write_frame(frames, self._batched, arrays, slice(None))
        return arrays | self.infos.read_batch(info, self.n) if self.infos.keys else arrays

    def _new_frames(self) -> Arrays:
        return {leaf.key: np.empty(leaf.shape, leaf.dtype) for leaf in self._batched}

    def _keep_as_starts(self, record: Record, places: Array) -> None:
        for key, starts in self.infos.settle(self._starts, self.n).items():
            starts[places] = record.next_observation[key][places]

    def _swap_in_finals(
        self, record: Record, frames: Any, info: Mapping[str, Any], places: Array
    ) -> None:
        """`SAME_STEP` has put new beginnings at these places. Save them, and put the ends there."""
        if not len(places):
            return
        for name in ("final_obs", "final_info") if self.infos.keys else ("final_obs",):
            if name not in info:
                raise ValueError(
                    f'An episode of {self._env} ended under SAME_STEP without info["{name}"], so '
                    "what its last step produced is lost. Make it with autoreset_mode=NEXT_STEP."
                )
        self._keep_as_starts(record, places)
        finals, ends = info["final_obs"], self._new_frames()
        if isinstance(finals, np.ndarray) and finals.dtype == object:  # Gymnasium's, one by one
            for place in places.tolist():
                write_frame(finals[place], self.frames, ends, place)
        else:  # ALE's, as a batch
            write_frame(finals, self._batched, ends, slice(None))
        if self.infos.keys:
            ends |= self.infos.read_batch(info["final_info"], self.n)
            record.make_room(ends)
        if self._overwrites is not None:
            self._overwrites.at_end(finals, ends, record, places, frames)
        _copy(ends, record.next_observation, places)

    def _column(self, name: str, values: Any) -> Array:
        array = np.asarray(values)
        if array.shape != (self.n,) or array.dtype.kind not in "biuf":
            raise ValueError(
                f"The {name} of {self._env} have shape {list(array.shape)} and dtype "
                f"{array.dtype}. Return one number per environment: shape [{self.n}]."
            )
        return array


def _copy(source: Arrays, target: Arrays, places: Array | slice) -> None:
    for key, values in source.items():
        target[key][places] = values[places]
