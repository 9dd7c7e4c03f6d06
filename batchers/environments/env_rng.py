"""A single environment's random number generators, and other state that survives `reset`."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .autoreset import ale_is_recent

# Odd constants: a multiplier that spreads a seed over PCG64's 128-bit state, and its increment.
_MULTIPLIER, _INCREMENT = 0x2360ED051FC65DA44385DF649FCCF645, 0x5851F42D4C957F2D14057B7EF767814F


class Generators:
    """One environment's random number generators: `np_random`, its spaces', ALE's and MinAtar's.

    Attributes:
        has_old_world: whether an earlier episode has used BipedalWalker's current Box2D world. That
            affects the running episode, which then cannot be replayed.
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
        """Make sure that `seed` alone determines the episode, whatever was played before."""
        if self._keeps_world:
            self.has_old_world = self._was_reset and (seed is None or not self._renew_world())
            self._was_reset = True
        if seed is not None:
            self._seed_spaces(seed)
            if self._minatar is not None:
                self._minatar.last_action = 0  # a sticky action would repeat it

    def _renew_world(self) -> bool:
        self._core._destroy()  # BipedalWalker's reset starts with the same call
        if self._core.world.bodyCount:  # a wrapper has added bodies, which must stay
            return False
        self._core.world = type(self._core.world)(gravity=tuple(self._core.world.gravity))
        return True

    def _seed_spaces(self, seed: int) -> None:
        """Seed the spaces, which `reset(seed=...)` does not, in case `space.sample()` is used.

        This sets the generators' states directly, because `space.seed` is slower than the whole
        reset of many environments.
        """
        for i, space in enumerate(self._spaces):
            bits = space.np_random.bit_generator
            if type(bits) is np.random.PCG64:
                state: Any = {
                    "state": (((seed << 16) + i + 1) * _MULTIPLIER) ** 2 >> 64 & 2**128 - 1,
                    "inc": _INCREMENT,
                }
                bits.state = {
                    "bit_generator": "PCG64",
                    "state": state,
                    "has_uint32": 0,
                    "uinteger": 0,
                }

    def state_dict(self) -> dict[str, Any]:
        """The states of the generators, as plain values."""
        states: dict[str, Any] = {"spaces": [s.np_random.bit_generator.state for s in self._spaces]}
        if isinstance(generator := self._core.np_random, np.random.Generator):
            states["np_random"] = generator.bit_generator.state
        if self._is_atari:  # the emulator has a separate generator for sticky actions
            emulator = self._core.ale.cloneState(include_rng=True)
            states["ale"] = np.frombuffer(emulator.serialize(), np.uint8)
        if self._minatar is not None:
            states["minatar"] = self._minatar.random.get_state(), self._minatar.last_action
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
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
        """The state of `np_random` as text, to compare a replayed episode with the original."""
        return str(self.state_dict().get("np_random"))


def is_repeatable(replay: Callable[[], object]) -> bool:
    """Call `replay`, and return whether it is independent of global generators like `np.random`.

    Numbers that an episode took from a global generator cannot be reproduced, and may not have
    affected any observation yet, so comparing the steps is not enough. An environment that seeds
    the global generators itself is repeatable: a second replay leaves them in the same state.
    """

    def states() -> bytes:
        torch_state = torch.get_rng_state().numpy().tobytes()
        return pickle.dumps((np.random.get_state(legacy=False), random.getstate(), torch_state))

    before = states()
    replay()
    if (after := states()) == before:
        return True
    replay()
    return states() == after


def _spaces_of(env: Any) -> Iterator[gym.Space[Any]]:
    """Yield the leaf spaces that `env` and its wrappers hold.

    A space that is a class attribute is shared between environments, so each environment gets a
    copy with its own generator.
    """
    for name in ("observation_space", "action_space"):
        if isinstance(shared := getattr(type(env), name, None), gym.Space):
            vars(env).setdefault(name, copy.deepcopy(shared))
    stack = [value for value in vars(env).values() if isinstance(value, gym.Space)]
    while stack:
        space = stack.pop()
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            stack += space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        elif isinstance(space.np_random, np.random.Generator):
            yield space
    if isinstance(env, gym.Wrapper):
        yield from _spaces_of(env.env)
