"""How a Gymnasium `VectorEnv` goes from one episode to the next."""

import re
import sys
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector import AutoresetMode as Mode

__all__ = ["Mode", "ale_is_recent", "autoreset_mode", "resets_partly"]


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
