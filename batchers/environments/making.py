"""Makes and checks environments from an id, a function or `VectorEnvs`, in any process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Container, MutableMapping
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from .pettingzoo_adapters import as_game
from .reset_without_options import accept_options
from .spaces import leaves

Env = gym.Env[Any, Any]
T = TypeVar("T")
Spaces = tuple[gym.Space[Any], gym.Space[Any]]

OLD_GYM = (
    "Gymnasium's reset(seed=, options=) returns (observation, info), and its step returns "
    "(observation, reward, terminated, truncated, info). Update the environment, or wrap one with "
    "the old Gym interface in shimmy.GymV21CompatibilityV0(env=...) (GymV26... from Gym 0.26)."
)


@dataclasses.dataclass(frozen=True)
class VectorEnvs:
    """Pass this as a batcher's `env` to use a natively batched simulator.

    `VectorEnvs(lambda n: gymnasium.make_vec("CartPole-v1", n))`

    Args:
        make: returns a `gymnasium.vector.VectorEnv` of n environments, in any autoreset mode. Each
            worker calls it once, with its share of `n_envs`. If it has a parameter named `seed`, it
            receives the worker's seed, which is derived from the batcher's.
    """

    __module__ = "batchers"

    make: Callable[..., gym.vector.VectorEnv[Any, Any, Any]]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise TypeError(
                f"VectorEnvs got {self.make!r}. Give a function of the number of environments, "
                'such as lambda n: gymnasium.make_vec("CartPole-v1", n).'
            )


EnvSource = str | Callable[[], Env] | VectorEnvs


def env_spaces(env: EnvSource) -> Spaces:
    """The observation and action spaces of one environment (or one player), to build an agent."""
    make = EnvMaker(env, None)
    if make.is_vector:
        with contextlib.closing(make.vector(1, seed=0)) as vector:
            return vector.single_observation_space, vector.single_action_space
    with contextlib.closing(make()) as made:
        return made.observation_space, made.action_space


class EnvMaker:
    """Makes one environment per call. When pickled, it includes Gymnasium's registry of ids."""

    def __init__(self, env: EnvSource, max_episode_steps: int | None) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv) or not (
            isinstance(env, str | VectorEnvs) or callable(env)
        ):
            raise TypeError(
                f"env is {env!r}, but a batcher makes its own environments. Give an id such as "
                '"CartPole-v1", a function that makes one (lambda: MyEnv()), or '
                "VectorEnvs(lambda n: MyVectorEnv(n))."
            )
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        self._module = env.rpartition(":")[0] if isinstance(env, str) else ""
        self.source: Any = _find_spec(env) if isinstance(env, str) else env
        self.is_vector = isinstance(env, VectorEnvs)
        self.takes_seed = isinstance(env, VectorEnvs) and _has_seed_parameter(env.make)
        self.max_episode_steps = max_episode_steps
        self._registry: dict[str, bytes] = {}
        self._made: MutableMapping[int, object] = weakref.WeakValueDictionary()  # keyed by `id`

    def __call__(self) -> Env:
        env = self._with_registry(self._make)
        self._require_new(env.unwrapped)
        return env

    def vector(self, n: int, seed: int) -> gym.vector.VectorEnv[Any, Any, Any]:
        """Make the vector environment of `VectorEnvs`, of size n and without the time limit."""
        keywords = {"seed": seed} if self.takes_seed else {}
        env = _checked_vector(self._with_registry(lambda: self.source.make(n, **keywords)), n)
        self._require_new(env.unwrapped)
        return env

    def _require_new(self, env: object) -> None:
        """Raise if `env` was returned before, even to another thread that shares this maker."""
        if id(env) in self._made:
            raise ValueError(
                f"The env function returned the same object, {env}, more than once. "
                "Make a new environment in every call: lambda: MyEnv()."
            )
        self._made[id(env)] = env

    def _with_registry(self, make: Callable[[], T]) -> T:
        if self._module:  # importing it may have effects beyond registering the id
            with contextlib.suppress(ModuleNotFoundError):  # a remote worker was sent the code
                importlib.import_module(self._module)
        try:
            return make()
        except gym.error.UnregisteredEnv:
            if not self._registry:
                raise
        # The env function uses an id that was registered only in the caller's process.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            while self._registry:
                name, spec = self._registry.popitem()
                with contextlib.suppress(Exception):  # an unrelated id must not get in the way
                    gym.registry.setdefault(name, pickle.loads(spec))
            return make()

    def __getstate__(self) -> dict[str, Any]:
        registry = {}
        for name, spec in gym.registry.items():
            with contextlib.suppress(Exception):
                registry[name] = cloudpickle.dumps(_portable(spec))
        source = self.source
        if isinstance(source, EnvSpec):
            source = _portable(source, modules=sys.modules)
        return self.__dict__ | {"source": source, "_registry": registry, "_made": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _made=weakref.WeakValueDictionary())

    def _make(self) -> Env:
        limit = self.max_episode_steps
        if not callable(self.source):
            # Gymnasium's checker checks only the first steps but slows all. We check every step.
            spec = dataclasses.replace(self.source, order_enforce=False)  # we always reset first
            return _checked(gym.make(spec, limit, disable_env_checker=True))
        env = self.source()
        if (game := as_game(env, limit)) is not None:
            _check_spaces(game, "")
            return game  # type: ignore[return-value]
        env = _checked(env)
        return env if limit is None else gym.wrappers.TimeLimit(env, limit)


def check_same_spaces(first: Spaces, other: Spaces) -> None:
    """Raise if the steps of two environments would not fit in one batch."""

    def layout(space: gym.Space[Any]) -> dict[str, Any]:
        return {leaf.key: (leaf.shape, leaf.dtype) for leaf in leaves(space, "frame")}

    if layout(first[0]) != layout(other[0]) or first[1] != other[1]:
        raise ValueError(
            f"One environment has the spaces {first}, and another has {other}. Give all the same "
            "action space, and observations of the same shape and dtype."
        )


def _has_seed_parameter(make: Callable[..., Any]) -> bool:
    try:
        return "seed" in list(inspect.signature(make).parameters)[1:]
    except ValueError:  # a class from C++ may have no signature
        return False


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


def _portable(spec: EnvSpec, modules: Container[str] = ("__main__",)) -> EnvSpec:
    """Replace the entry point's name with the class itself, if its module is one of `modules`.

    A worker has a different `__main__`, and on another machine it may lack any of the user's files.
    """
    if isinstance(spec.entry_point, str) and spec.entry_point.partition(":")[0] in modules:
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _checked(env: Any) -> Env:
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"The env function returned the vector environment {env}. Return a single "
            "environment, of which the batcher makes n_envs, or give VectorEnvs(lambda n: ...)."
        )
    if not isinstance(env, gym.Env):
        advice = OLD_GYM if hasattr(env, "step") else "Have it return a gymnasium.Env."
        raise TypeError(f"The env function returned {env!r}, not a gymnasium.Env. {advice}")
    if (layer := accept_options(env)) is not None:
        raise TypeError(f"The reset of {layer} takes no seed or options. {OLD_GYM}")
    _check_spaces(env, "")
    return env


def _checked_vector(env: Any, n: int) -> gym.vector.VectorEnv[Any, Any, Any]:
    if not isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"The function of VectorEnvs returned {env!r}, not a gymnasium.vector.VectorEnv. "
            "Return one, or give the batcher a function that makes a single environment."
        )
    try:
        if env.num_envs != n:
            raise ValueError(
                f"The function of VectorEnvs was asked for {n} environments, but {env} has "
                f"{env.num_envs}. Pass its argument on as num_envs."
            )
        _check_spaces(env, "single_")
    except Exception:
        env.close()  # it may have started processes
        raise
    return env


def _check_spaces(env: Any, prefix: str) -> None:
    for kind, name in (("observation", "frame"), ("action", "action")):
        attribute = f"{prefix}{kind}_space"
        if not isinstance(getattr(env, attribute, None), gym.Space):
            raise TypeError(f"{env} has no {attribute}. Set it to one of gymnasium.spaces.")
        leaves(getattr(env, attribute), name)
