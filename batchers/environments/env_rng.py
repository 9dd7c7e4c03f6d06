"""A single environment's random generators, and what else its `reset` leaves as it was."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .autoreset import ale_is_recent

# Odd numbers, which spread a seed over the 128 bits of a generator's state.
_SPREAD, _STEP = 0x2360ED051FC65DA44385DF649FCCF645, 0x5851F42D4C957F2D14057B7EF767814F


class Generators:
    """Those of one environment: its `np_random`, those of its spaces, and Atari's or MinAtar's own.

    Attributes:
        has_old_world: whether BipedalWalker's Box2D world has been used by an earlier episode,
            which then affects the running one, so that it cannot be replayed.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        core: Any = env.unwrapped
        self._core = core
        self._is_atari = type(self._core).__module__ == "ale_py.env" and ale_is_recent()
        modules = {kind.__module__ for kind in type(self._core).__mro__}
        self._minatar: Any = core.game if "minatar.gym" in modules else None
        self._keeps_world = type(self._core).__module__ == "gymnasium.envs.box2d.bipedal_walker"
        self._was_reset = self.has_old_world = False
        self._spaces = list({id(space): space for space in _spaces_of(env)}.values())

    def before_reset(self, seed: int | None) -> None:
        """See to it that a `seed` alone decides the episode, whatever was played before."""
        if self._keeps_world:
            self.has_old_world = self._was_reset and (seed is None or not self._renew_world())
            self._was_reset = True
        if seed is not None:
            self._seed_spaces(seed)
            if self._minatar is not None:
                self._minatar.last_action = 0  # which a sticky action repeats

    def _renew_world(self) -> bool:
        self._core._destroy()  # as its own reset does first
        if self._core.world.bodyCount:  # a wrapper has added bodies, which must stay
            return False
        self._core.world = type(self._core.world)(gravity=tuple(self._core.world.gravity))
        return True

    def _seed_spaces(self, seed: int) -> None:
        """An environment may draw with `space.sample()`, which the seed of `reset` never reaches.

        This sets their states directly: `space.seed` takes longer than many a whole reset.
        """
        for i, space in enumerate(self._spaces):
            bits = space.np_random.bit_generator
            if type(bits) is np.random.PCG64:
                state: Any = {
                    "state": (((seed << 16) + i + 1) * _SPREAD) ** 2 >> 64 & 2**128 - 1,
                    "inc": _STEP,
                }
                bits.state = {
                    "bit_generator": "PCG64",
                    "state": state,
                    "has_uint32": 0,
                    "uinteger": 0,
                }

    def state_dict(self) -> dict[str, Any]:
        """The states, as plain values."""
        states: dict[str, Any] = {"spaces": [s.np_random.bit_generator.state for s in self._spaces]}
        if isinstance(generator := self._core.np_random, np.random.Generator):
            states["np_random"] = generator.bit_generator.state
        if self._is_atari:  # whose sticky actions have a generator of their own, in the emulator
            emulator = self._core.ale.cloneState(include_rng=True)
            states["ale"] = np.frombuffer(emulator.serialize(), np.uint8)
        if self._minatar is not None:
            states["minatar"] = self._minatar.random.get_state(), self._minatar.last_action
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Put back what `state_dict` gave."""
        for space, state in zip(self._spaces, states.get("spaces", ()), strict=False):
            space.np_random.bit_generator.state = state
        if "np_random" in states:
            self._core.np_random.bit_generator.state = states["np_random"]
        if "ale" in states:
            kind = type(self._core.ale.cloneState())
            self._core.ale.restoreState(kind(states["ale"].tobytes()))
        if "minatar" in states:
            self._minatar.random.set_state(states["minatar"][0])
            self._minatar.last_action = states["minatar"][1]

    def fingerprint(self) -> str:
        """Tells whether a replayed episode has left `np_random` where the first one did."""
        return str(self.state_dict().get("np_random"))


def is_repeatable(replay: Callable[[], object]) -> bool:
    """Call `replay`, and tell whether it is free of the global generators, such as `np.random`.

    What an episode drew from those cannot be drawn again, and need not have shown in a step yet.
    An environment that seeds them itself leaves them in the same state a second time.
    """

    def states() -> bytes:
        torchs = torch.get_rng_state().numpy().tobytes()
        return pickle.dumps((np.random.get_state(legacy=False), random.getstate(), torchs))

    before = states()
    replay()
    if (after := states()) == before:
        return True
    replay()
    return states() == after


def _spaces_of(env: Any) -> Iterator[gym.Space[Any]]:
    """The spaces that `env` and its wrappers hold, down to their parts.

    One that a class holds is shared, so each environment gets a copy with a generator of its own.
    """
    for name in ("observation_space", "action_space"):
        if isinstance(shared := getattr(type(env), name, None), gym.Space):
            vars(env).setdefault(name, copy.deepcopy(shared))
    waiting = [value for value in vars(env).values() if isinstance(value, gym.Space)]
    while waiting:
        space = waiting.pop()
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            waiting += space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        elif isinstance(space.np_random, np.random.Generator):
            yield space
    if isinstance(env, gym.Wrapper):
        yield from _spaces_of(env.env)
