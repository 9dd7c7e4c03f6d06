"""From an id or a function to checked environments, in this process or in another."""

import contextlib
import dataclasses
import importlib
import inspect
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from .spaces import leaves

Env = gym.Env[Any, Any]
EnvSource = str | Callable[[], Env]
Spaces = tuple[gym.Space[Any], gym.Space[Any]]

OLD_GYM = (
    "Gymnasium's reset(seed=, options=) returns (observation, info), and its step returns "
    "(observation, reward, terminated, truncated, info). Update the environment, or wrap one with "
    "the old Gym interface in shimmy.GymV21CompatibilityV0(env=...) (GymV26... from Gym 0.26)."
)


def env_spaces(env: EnvSource) -> Spaces:
    """The observation space and the action space of an id or a function, for building an agent."""
    with contextlib.closing(EnvMaker(env, None)()) as made:
        return made.observation_space, made.action_space


class EnvMaker:
    """Makes one environment per call. Pickled, it brings the registry of ids along."""

    def __init__(self, env: EnvSource, max_episode_steps: int | None) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv) or not (
            isinstance(env, str) or callable(env)
        ):
            raise TypeError(
                f"env is {env!r}, but a batcher makes its own environments. Give an id such as "
                '"CartPole-v1", or a function that makes one: lambda: MyEnv().'
            )
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        self._module = env.rpartition(":")[0] if isinstance(env, str) else ""
        self.source = _find_spec(env) if isinstance(env, str) else env
        self._max_episode_steps = max_episode_steps
        self._registry: dict[str, bytes] = {}

    def __call__(self) -> Env:
        if self._module:
            importlib.import_module(self._module)
        try:
            return self._make()
        except gym.error.UnregisteredEnv:
            if not self._registry:
                raise
        # The function asks for an id that only the process that sent it had registered.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            while self._registry:
                name, spec = self._registry.popitem()
                with contextlib.suppress(Exception):  # an unrelated id must not get in the way
                    gym.registry.setdefault(name, pickle.loads(spec))
            return self._make()

    def __getstate__(self) -> dict[str, Any]:
        registry = {}
        for name, spec in gym.registry.items():
            with contextlib.suppress(Exception):
                registry[name] = cloudpickle.dumps(_portable(spec))
        return self.__dict__ | {"_registry": registry}

    def _make(self) -> Env:
        limit = self._max_episode_steps
        if not callable(self.source):
            # Gymnasium's checker looks at the first steps only, yet slows all. We check them all.
            return _checked(gym.make(self.source, limit, disable_env_checker=True))
        env = _checked(self.source())
        return env if limit is None else gym.wrappers.TimeLimit(env, limit)


def check_same_spaces(first: Spaces, other: Spaces) -> None:
    """Refuse environments whose steps would not fit in one batch."""

    def layout(space: gym.Space[Any]) -> dict[str, Any]:
        return {leaf.key: (leaf.shape, leaf.dtype) for leaf in leaves(space, "frame")}

    if layout(first[0]) != layout(other[0]) or first[1] != other[1]:
        raise ValueError(
            f"One environment has the spaces {first}, and another has {other}. Give all the same "
            "action space, and observations of the same shape and dtype."
        )


def _find_spec(name: str) -> EnvSpec:
    module, _, bare = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        return _portable(gym.spec(bare))
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(
            f'Unknown environment id "{name}": {error}\nGive a registered id with its version, '
            'and put the module of an installed package in front: "ale_py:ALE/Pong-v5".'
        ) from None


def _portable(spec: EnvSpec) -> EnvSpec:
    """A worker has another `__main__`, so it needs the class itself in place of its name there."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _checked(env: Any) -> Env:
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"The env function returned the vector environment {env}. Return a single "
            "environment: the batcher makes n_envs of them."
        )
    if not isinstance(env, gym.Env):
        advice = OLD_GYM if hasattr(env, "step") else "Have it return a gymnasium.Env."
        raise TypeError(f"The env function returned {env!r}, which is no gymnasium.Env. {advice}")
    layer = env  # look under Gymnasium's own wrappers, which only pass the arguments on
    while isinstance(layer, gym.Wrapper) and type(layer).__module__.startswith("gymnasium."):
        layer = layer.env
    try:
        inspect.signature(layer.reset).bind(seed=None, options=None)
    except TypeError:
        raise TypeError(f"The reset of {layer} takes no seed or options. {OLD_GYM}") from None
    for attribute, name in (("observation_space", "frame"), ("action_space", "action")):
        if not isinstance(getattr(env, attribute, None), gym.Space):
            raise TypeError(f"{env} has no {attribute}. Set it to one of gymnasium.spaces.")
        leaves(getattr(env, attribute), name)
    return env
