"""Supports environments whose `reset` takes a seed but no options."""

import inspect
from typing import Any

import gymnasium as gym


def accept_options(env: gym.Env[Any, Any]) -> gym.Env[Any, Any] | None:
    """Make every layer of `env` accept `options=None`, which Gymnasium's wrappers always pass.

    Returns the layer whose `reset` takes no seed either, if there is one.
    """
    gets_seed = True
    while True:
        if not type(env).__module__.startswith("gymnasium.") and not _takes(env, options=None):
            if not _takes(env):
                return env if gets_seed else None
            env.reset = _WithoutOptions(env)  # type: ignore[method-assign]
        if not isinstance(env, gym.Wrapper) or not isinstance(env.env, gym.Env):
            return None
        # A user's wrapper may not pass the seed on, and then inner layers need not accept one.
        gets_seed = gets_seed and type(env).__module__.startswith("gymnasium.")
        env = env.env


def _takes(env: gym.Env[Any, Any], **more: None) -> bool:
    try:
        inspect.signature(env.reset).bind(seed=None, **more)
    except TypeError:
        return False
    return True


class _WithoutOptions:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._reset, self._name = env.reset, type(env).__name__

    def __call__(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options:
            raise TypeError(
                f"env_info gives {list(options)}, but the reset of {self._name} takes no options. "
                "Write it as reset(self, *, seed=None, options=None), and read them there."
            )
        return self._reset(seed=seed)
