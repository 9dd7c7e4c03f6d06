"""Applies and inspects an environment's wrappers, and defines those that a run adds itself."""

import copy
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ..settings.names import name_of

SUCCESS = "episode_success"  # the info key to which `SuccessInInfo` copies `is_success`
Wrappers = list[tuple[Any, dict[str, Any]]]


def wrapped(
    make: Callable[..., Any], keywords: dict[str, Any], wrappers: Wrappers, limit: int | None = None
) -> Any:
    """Call `make(**keywords)` and apply `wrappers`, which see `limit` as the time limit."""
    env, inner = _call("The environment", make, keywords), None
    if limit and wrappers and isinstance(env, gym.Env):
        env = inner = InnerTimeLimit(env, limit)
    for wrapper, wrapper_keywords in wrappers:
        wrap = functools.partial(wrapper, env)
        env = _call(f"The wrapper {name_of(wrapper)}", wrap, wrapper_keywords)
    return OuterStepCount(env, inner) if inner else env


def with_success(make: Callable[[], Any]) -> Any:
    """Call `make`, and wrap the environment in `SuccessInInfo`."""
    return SuccessInInfo(make())


def ends_at_lost_life(env: Any) -> bool:
    """Whether `AtariPreprocessing` ends the episodes of `env` when a life is lost."""
    return any(vars(layer).get("terminal_on_life_loss") for layer in _layers(env))


def may_report_success(env: Any) -> bool:
    """Whether `env` may report `is_success`. Those of Gymnasium, ALE and batchers never do."""
    packages = {type(layer).__module__.partition(".")[0] for layer in _layers(env)}
    return isinstance(env, gym.Env) and bool(packages - {"gymnasium", "ale_py", "batchers"})


def with_whole_games(env: Any) -> Any:
    """Turn off `terminal_on_life_loss` in `env`, so that a return is the full game's score."""
    for layer in _layers(env):
        if vars(layer).get("terminal_on_life_loss"):
            layer.terminal_on_life_loss = False
    return env


def spec_with_code(name: str) -> EnvSpec:
    """The spec of a registered id, with its entry point loaded so that it can go to a worker."""
    spec = gym.spec(name.rpartition(":")[2])
    if not isinstance(spec.entry_point, str):
        return spec
    creator: Any = load_env_creator(spec.entry_point)
    return dataclasses.replace(spec, entry_point=creator)


def accepts_keyword(make: Callable[..., Any], name: str) -> bool:
    """Whether `make` can be called with this keyword."""
    parameters = inspect.signature(make).parameters.values()
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in parameters)


def registration(spec: EnvSpec) -> dict[str, str]:
    """Describe an id's registration, in strings that are the same in every process and machine."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else _short_name(value)

    def as_text(value: Any) -> str:
        if isinstance(value, dict):
            return str({str(key): as_text(part) for key, part in value.items()})
        return json.dumps(value, default=plain, skipkeys=True)

    found = {"entry_point": _short_name(spec.entry_point)}
    found["max_episode_steps"] = as_text(spec.max_episode_steps)
    wrappers = [(wrapper.name, as_text(wrapper.kwargs)) for wrapper in spec.additional_wrappers]
    found["wrappers"] = str(wrappers)
    return found | {f"argument {key}": as_text(value) for key, value in spec.kwargs.items()}


def refuse_misleading_wrappers(env: Any, name: str, training: bool) -> None:
    """Raise if a wrapper around `env` would make evaluation report a wrong score."""
    for layer in _layers(env):
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        inside = f"{name} is wrapped in {type(layer).__name__}"
        if "NormalizeObservation" in kinds or "obs_rms" in vars(layer):
            raise ValueError(
                f"{inside}, whose statistics would not reach evaluation or export. Remove it: the "
                "ready-made networks standardise observations themselves, and an encoder of your "
                "own can use nn.BatchNorm1d."
            )
        if kinds & {"ClipReward", "NormalizeReward"} and not training:
            raise ValueError(
                f"{inside}, so scores and the choice of best.pt would not reflect the "
                "environment's true rewards. Give it under train_wrappers, which evaluation leaves "
                "out. To clip rewards to their sign, use clip_reward."
            )


def frame_stack_of(env: Any) -> int | None:
    """How many images a frame of `env` stacks, if it is known to be a stack of images."""
    pass_through: tuple[type, ...] = (
        gym.wrappers.TimeLimit,
        gym.wrappers.OrderEnforcing,
        gym.RewardWrapper,
    )
    pass_through += MaskInInfo, OuterStepCount
    outermost = next(layer for layer in _layers(env) if not isinstance(layer, pass_through))
    stacks = isinstance(outermost, gym.wrappers.FrameStackObservation)
    if stacks or type(outermost).__name__ == "AtariVectorEnv":
        shape: Any = getattr(env, "single_observation_space", env.observation_space).shape or ()
        return int(shape[0]) if len(shape) >= 3 else None
    return None


class InnerTimeLimit(gym.wrappers.TimeLimit[Any, Any]):
    """Exposes the run's time limit to the wrappers around it.

    The limit counts the steps of the outermost wrapper. This wrapper truncates only if that count
    and its own reach the limit together. Under a wrapper that repeats actions they do not, and the
    batcher ends the episode instead.
    """

    def __init__(self, env: gym.Env[Any, Any], limit: int) -> None:
        super().__init__(env, limit)
        self._limit, self._steps, self.outer_steps = limit, 0, 0

    @property
    def spec(self) -> EnvSpec:  # type: ignore[override]
        unregistered = EnvSpec(f"{type(self.unwrapped).__name__}-v0")
        return dataclasses.replace(self.env.spec or unregistered, max_episode_steps=self._limit)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = self.outer_steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        is_last = self._steps == self.outer_steps == self._limit
        return observation, reward, terminated, truncated or is_last, info


class OuterStepCount(gym.Wrapper[Any, Any, Any, Any]):
    """Counts the steps of the outermost wrapper for an `InnerTimeLimit`."""

    def __init__(self, env: gym.Env[Any, Any], inner: InnerTimeLimit) -> None:
        super().__init__(env)
        self._inner = inner

    def step(self, action: Any) -> Any:
        self._inner.outer_steps += 1
        return self.env.step(action)


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Puts the result of an `action_masks()` method, as in sb3-contrib, into the info dict."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._with_mask(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._with_mask(*self.env.step(action))

    def _with_mask(self, *result: Any) -> Any:
        mask = self.env.get_wrapper_attr("action_masks")()
        return *result[:-1], {"action_mask": mask, **result[-1]}


class SuccessInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Copies `is_success` to the info key `SUCCESS` as a plain bool, whatever its type was."""

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        if (success := info.get("is_success")) is not None:
            info = {**info, SUCCESS: bool(np.all(success))}
        return *result, info


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _layers(env.env)
    elif isinstance(env, gym.vector.SyncVectorEnv):
        yield from _layers(env.envs[0])


def _short_name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _call(what: str, make: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return make(**copy.deepcopy(keywords))  # a copy, since `make` may change them
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        raise ValueError(
            f"{what} could not be made with the keywords {keywords}: {error!r}. Check their "
            "names and values."
        ) from error
