"""Determines how a Gymnasium `VectorEnv` resets its sub-environments between episodes."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector import AutoresetMode as Mode

from ..data.arrays import Array

__all__ = ["LifeLossTracker", "Mode", "ale_is_recent", "autoreset_mode", "supports_reset_mask"]


def autoreset_mode(env: Any) -> Mode:
    """The autoreset mode that `env` declares."""
    # Prefer the attribute, because all of ALE's vector environments share one metadata dict.
    core = env.unwrapped
    declared = getattr(core, "autoreset_mode", env.metadata.get("autoreset_mode"))
    try:
        mode = Mode(declared)
    except ValueError:
        raise ValueError(
            f'The metadata["autoreset_mode"] of {env} is {declared!r}, so its resets cannot be '
            "distinguished from its steps. Set it to one of gymnasium.vector.AutoresetMode."
        ) from None
    if mode is Mode.NEXT_STEP and isinstance(core, AsyncVectorEnv) and not core.shared_memory:
        raise ValueError(
            "With shared_memory=False and NEXT_STEP, AsyncVectorEnv may follow a reset with "
            "another, which would be mistaken for a step. Use shared_memory=True, or SAME_STEP."
        )
    return mode


def supports_reset_mask(env: Any) -> bool:
    """Whether `env` is known to respect `reset(options={"reset_mask": ...})`.

    Trying it is not a reliable test: the native vector CartPole resets every sub-environment, and
    wrappers lose their state.
    """
    if autoreset_mode(env) is Mode.DISABLED or type(env) in (SyncVectorEnv, AsyncVectorEnv):
        return True
    return type(env).__module__ == "ale_py.vector_env" and ale_is_recent()


def ale_is_recent() -> bool:
    """Whether the imported ale-py is at least 0.12.1, the oldest version that was tested."""
    return [*map(int, re.findall(r"\d+", sys.modules["ale_py"].__version__))] >= [0, 12, 1]


class LifeLossTracker:
    """Detects where ALE reports a lost life as a termination but continues the same game.

    ALE does that with `life_loss_info=True`, whereas with `episodic_life=True` it starts a new
    game. It exposes neither setting, so under `NEXT_STEP` we infer it from the step after a lost
    life.
    """

    def __init__(self, mode: Mode, info: Mapping[str, Any]) -> None:
        self._mode = mode
        self._continues_after_loss: bool | None = None
        self._expected: Array | None = None  # bool [n]: where the game should continue in this step
        self.update(info)

    @staticmethod
    def is_ale(info: Mapping[str, Any]) -> bool:
        """Whether `info`, which a reset returned, comes from ALE."""
        return "lives" in info and "episode_frame_number" in info

    def update(self, info: Mapping[str, Any]) -> None:
        """Remember the life and frame counters from a reset or a step."""
        self._lives, self._frames = np.array(info["lives"]), np.array(info["episode_frame_number"])

    def restarted(self, info: Mapping[str, Any]) -> Array | None:
        """The indices at which this step was a reset, although the game should have continued."""
        expected, self._expected = self._expected, None
        if expected is None:
            return None
        restarted = expected & (info["episode_frame_number"] <= self._frames)
        self._continues_after_loss = self._continues_after_loss or bool(
            (expected & ~restarted).any()
        )
        return restarted.nonzero()[0] if restarted.any() else None

    def continuing(self, info: Mapping[str, Any], terminated: Array) -> Array | None:
        """Bool `[n]`: the `terminated` games that continue without a reset; `None` if none do."""
        lost = None
        if self._continues_after_loss is not False and terminated.any():
            lost = terminated & (info["lives"] > 0) & (info["lives"] < self._lives)
            lost &= info["episode_frame_number"] > self._frames  # otherwise SAME_STEP has reset it
            lost = lost if lost.any() else None
        self.update(info)
        self._expected = lost if self._mode is Mode.NEXT_STEP else None
        return lost
