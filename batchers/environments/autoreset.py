"""How a Gymnasium `VectorEnv` goes from one episode to the next."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector import AutoresetMode as Mode

from ..data.arrays import Array

__all__ = ["LostLives", "Mode", "ale_is_recent", "autoreset_mode", "resets_partly"]


def autoreset_mode(env: Any) -> Mode:
    """The mode that `env` declares."""
    # The attribute comes first: all of ALE's vector environments share one metadata dict.
    core = env.unwrapped
    declared = getattr(core, "autoreset_mode", env.metadata.get("autoreset_mode"))
    try:
        mode = Mode(declared)
    except ValueError:
        raise ValueError(
            f'The metadata["autoreset_mode"] of {env} is {declared!r}, so its resets cannot be '
            "told from its steps. Set it to one of gymnasium.vector.AutoresetMode."
        ) from None
    if mode is Mode.NEXT_STEP and isinstance(core, AsyncVectorEnv) and not core.shared_memory:
        raise ValueError(
            "With shared_memory=False and NEXT_STEP, AsyncVectorEnv may follow a reset with "
            "another, which would pass for a step. Use shared_memory=True, or SAME_STEP."
        )
    return mode


def resets_partly(env: Any) -> bool:
    """Whether `env` is known to honour `reset(options={"reset_mask": ...})`.

    Trying would not tell: the native CartPole resets everything, and wrappers lose their state.
    """
    if autoreset_mode(env) is Mode.DISABLED or type(env) in (SyncVectorEnv, AsyncVectorEnv):
        return True
    return type(env).__module__ == "ale_py.vector_env" and ale_is_recent()


def ale_is_recent() -> bool:
    """Whether the ale-py that is imported is at least 0.12.1, the oldest that was tried."""
    return [*map(int, re.findall(r"\d+", sys.modules["ale_py"].__version__))] >= [0, 12, 1]


class LostLives:
    """Tells where ALE reports a lost life as a termination and plays on.

    It does so with `life_loss_info=True`, whereas with `episodic_life=True` it starts a new game.
    It keeps neither setting, so under `NEXT_STEP` the step after a lost life shows which it is.
    """

    def __init__(self, mode: Mode, info: Mapping[str, Any]) -> None:
        self._mode = mode
        self._plays_on: bool | None = None
        self._expected: Array | None = None  # bool [n]: where the game should go on in this step
        self.note(info)

    @staticmethod
    def apply_to(info: Mapping[str, Any]) -> bool:
        """Whether this info dict of a reset is that of ALE."""
        return "lives" in info and "episode_frame_number" in info

    def note(self, info: Mapping[str, Any]) -> None:
        """Remember the counters of a reset or a step."""
        self._lives, self._frames = np.array(info["lives"]), np.array(info["episode_frame_number"])

    def restarted(self, info: Mapping[str, Any]) -> Array | None:
        """The places at which this step was a reset, although the game was expected to go on."""
        expected, self._expected = self._expected, None
        if expected is None:
            return None
        restarted = expected & (info["episode_frame_number"] <= self._frames)
        self._plays_on = self._plays_on or bool((expected & ~restarted).any())
        return restarted.nonzero()[0] if restarted.any() else None

    def going_on(self, info: Mapping[str, Any], terminated: Array) -> Array | None:
        """Bool `[n]`: the `terminated` environments that are not to be reset, if there are any."""
        lost = None
        if self._plays_on is not False and terminated.any():
            lost = terminated & (info["lives"] > 0) & (info["lives"] < self._lives)
            lost &= info["episode_frame_number"] > self._frames  # or SAME_STEP has reset it
            lost = lost if lost.any() else None
        self.note(info)
        self._expected = lost if self._mode is Mode.NEXT_STEP else None
        return lost
