"""Accesses the sub-environments of a vector environment, and saves their state."""

import copy
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv

from ..data.encoding import UnsavableError, decode, encode
from .env_rng import Generators
from .env_state import STATISTICS, EnvState, State, unsavable_message


class SubEnvWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Wraps each sub-environment of a `SyncVectorEnv`.

    It seeds the spaces and copies the values of an episode's last step, neither of which
    `SyncVectorEnv` does.
    """

    def __init__(self, env: gym.Env[Any, Any], state: EnvState) -> None:
        super().__init__(env)
        # Mangled names cannot shadow an attribute of the wrapped environment.
        self.__generators, self.__state = Generators(env), state

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.__generators.before_reset(seed)
        self.__state.was_reset = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        frame, reward, terminated, truncated, info = result = self.env.step(action)
        if not (terminated or truncated):
            return result
        return copy_arrays(frame), reward, terminated, truncated, copy_arrays(info)


class RemoteSubEnvs:
    """The sub-environments of any other vector environment, reached by `call` and `set_attr`."""

    def __init__(self, env: Any) -> None:
        self._env, self._core = env, env.unwrapped
        self._given: dict[str, list[Any]] = {}  # the values passed to `set_attr`
        self._is_async = isinstance(self._core, AsyncVectorEnv)

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """Implements `Simulator.call`."""
        self._require_methods()
        if not all(self._have(name)):  # an exception would shut an AsyncVectorEnv down
            raise AttributeError(f'The environments of {self._env} have no attribute "{name}".')
        return list(self._core.call(name, *arguments, **keywords))

    def set_attr(self, name: str, values: list[Any]) -> None:
        """Implements `Simulator.set_attr`."""
        self._require_methods()
        self._core.set_attr(name, [copy.deepcopy(value) for value in values])
        self._given[name] = values

    def state_dicts(self, problems: list[str]) -> list[State]:
        """One `EnvState.state_dict` per sub-environment, with statistics saved as attributes."""
        attributes = dict(self._given)
        if self._is_async:
            statistics = {name for names in STATISTICS.values() for name in names}
            for name in sorted({*attributes, *statistics}):
                if all(have := self._have(name)):
                    attributes[name] = self._core.call("get_wrapper_attr", name)
                elif any(have):
                    problems.append(self._out_of_reach(f'Only some environments have "{name}"'))
            if any(self._have("state_dict")) and any(self._have("load_state_dict")):
                problems.append(self._out_of_reach("An environment or wrapper has a state_dict"))
        states: list[State] = [{"layers": {}, "attributes": {}} for _ in range(self._core.num_envs)]
        for name, values in attributes.items():
            try:
                encoded = [encode(value, f'the attribute "{name}"') for value in values]
            except UnsavableError as error:
                problems.append(unsavable_message(error))
                continue
            for state, value in zip(states, encoded, strict=True):
                state["attributes"][name] = value
        return states

    def load_state_dicts(self, states: list[State]) -> None:
        """Restore the result of `state_dicts`."""
        for name in states[0]["attributes"]:
            self.set_attr(name, [decode(state["attributes"][name]) for state in states])

    def _have(self, name: str) -> Any:
        return self._core.call("has_wrapper_attr", name)

    def _out_of_reach(self, what: str) -> str:
        return (
            f"{what}, which cannot be saved from the processes of {self._env}. Give the batcher "
            "the function that makes a single environment, or use a SyncVectorEnv."
        )

    def _require_methods(self) -> None:
        if not (hasattr(self._core, "call") and hasattr(self._core, "set_attr")):
            raise TypeError(
                f"{self._env} has no call and set_attr, so its environments cannot be reached one "
                "by one. Give the batcher an id or a function that makes a single environment."
            )


def copy_arrays(value: Any) -> Any:
    """Copy the dicts, lists and arrays in `value`. Other objects may not support copying."""
    if isinstance(value, dict):
        return {key: copy_arrays(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_arrays, value))
    return copy.deepcopy(value) if hasattr(value, "__array__") else value
