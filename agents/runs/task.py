"""A run's environment and the user's parts: alike for training, evaluation, video and export."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor, VectorEnvs, env_spaces

from ..networks.encoders import OwnEncoder
from .config import TrainingConfig
from .names import is_id, name_of, resolve

Env = gym.Env[Any, Any]


class Task:
    """Makes what the settings name. Whatever is wrong with them raises here, before a run begins.

    Attributes:
        name: the environment's id or name.
        spaces: its observation space and its action space, under the wrappers.
        info_keys: the entries of its info dict that a batch holds.
        is_vector: whether it is a natively batched simulator.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self._config, self.name = config, name_of(config.env)
        self._source = config.env if is_id(config.env) else resolve("env", config.env)
        self._encoder = None if config.encoder is None else resolve("encoder", config.encoder)
        self.is_vector = config.vector or isinstance(self._source, VectorEnvs)
        self.info_keys = [*dict.fromkeys(config.info_keys + ("action_mask",) * config.action_mask)]
        if config.vector and not isinstance(self._source, str):
            raise ValueError(
                f"vector is on, but {self.name} is no id. Leave it out, and give VectorEnvs as env."
            )
        self.spaces = env_spaces(self.env(training=False))
        if (
            config.train_wrappers
            and (trained := env_spaces(self.env(training=True))) != self.spaces
        ):
            raise ValueError(
                f"train_wrappers change the spaces from {self.spaces} to {trained}, so the agent "
                "could not be evaluated without them. Move those that do to wrappers."
            )
        if config.action_mask:
            self._require_mask()

    def env(self, training: bool) -> Any:
        """What a batcher takes as its `env`. Give it `time_limit` as its `max_episode_steps`."""
        config = self._config
        wrappers = self._wrappers("wrappers") + (
            self._wrappers("train_wrappers") if training else []
        )
        if isinstance(self._source, VectorEnvs):
            make, keywords = self._source.make, config.env_kwargs
            takes_seed = "seed" in list(inspect.signature(make).parameters)[1:]
            return VectorEnvs(
                lambda n, seed: _wrapped(
                    functools.partial(make, n, **{"seed": seed} if takes_seed else {}),
                    keywords, wrappers,
                )
            )  # fmt: skip
        if config.vector:
            make = functools.partial(gym.make_vec, self._source, vectorization_mode=_NATIVE)
            limit = config.max_episode_steps
            keywords = config.env_kwargs | ({"max_episode_steps": limit} if limit else {})
            return VectorEnvs(lambda n: _wrapped(functools.partial(make, n), keywords, wrappers))
        if not (wrappers or config.env_kwargs):
            return self._source
        maker = functools.partial(_wrapped, self._base(), config.env_kwargs, wrappers)
        maker.__name__ = self.name  # type: ignore[attr-defined]  # for a worker's errors
        return maker

    def single_env(self, render: bool = False) -> Env:
        """One environment as evaluation plays it. Give a batcher `time_limit` for it, too."""
        if self.is_vector:
            raise ValueError(
                f"{self.name} was trained as a vector environment, which cannot be filmed. In "
                "Python, give record_video one with the same observations: env=lambda: MyEnv()."
            )
        base, keywords = self._base(), self._config.env_kwargs
        if render and self._takes_render_mode():
            keywords = keywords | {"render_mode": "rgb_array"}
        return _wrapped(base, keywords, self._wrappers("wrappers"))

    def time_limit(self, otherwise: int | None = None) -> int | None:
        """A batcher's `max_episode_steps`: the run's, or `otherwise` if the id has none either."""
        if self._config.vector:
            return None  # it is set where the simulator is made
        if self._config.max_episode_steps or self.is_vector:
            return self._config.max_episode_steps
        has_own = isinstance(self._source, str) and self._spec().max_episode_steps
        return None if has_own else otherwise

    def encoder(self, observation_space: gym.Space[Any]) -> nn.Module:
        """A new copy of the user's encoder, which has been tried on real observations."""
        assert self._encoder is not None
        return OwnEncoder(self._encoder, observation_space, self.example.clone())

    def network_settings(self) -> dict[str, Any]:
        """`encoder` and `net_arch`, as every ready-made network takes them."""
        return {"encoder": self._encoder and self.encoder, "net_arch": self._config.net_arch}

    @functools.cached_property
    def example(self) -> DictTensor:
        """The first observations of two episodes, as an agent gets them."""
        settings: dict[str, Any] = {"n_envs": 2, "n_workers": 0, "info_keys": self.info_keys}
        with EpisodeBatcher(_Looks(), self.env(training=False), seed=0, **settings) as batcher:
            try:
                batcher.collect(2)
            except _Seen as seen:
                return DictTensor({key: rows.clone() for key, rows in seen.args[0].items()})
        raise AssertionError

    def observed(self, batch: TemporalDictTensor, *families: str) -> TemporalDictTensor:
        """Only the keys that the networks may read, and those of `families`, such as "action"."""
        kept = {"frame", "episode_start", *self.info_keys, *families}
        kept |= {f"_{key}" for key in self.info_keys}  # by which `replay` knows an info key
        kept |= {"reward", "last_action"} if self._encoder else set()
        return batch.select(key for key in batch if {key, key.partition("/")[0]} & kept)

    def for_learning(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """`batch` for a learner from replay: with `clip_reward` applied, ready for `successor`."""
        after = {"_reward": self._config.rewards(batch)}
        if self._encoder:
            # `_reward` will be a sum over n steps, whereas an agent sees the last step's alone.
            after["_last_reward"] = batch["_reward"]
            for key in (key for key in batch if key.partition("/")[0] == "action"):
                after[f"_last_{key}"] = batch.get(f"_last_{key}", batch[key])
        return batch | after

    def to_store(self, transitions: DictTensor, action: str) -> DictTensor:
        """Only the keys that learning from replay reads, with the action under the key `action`."""
        seen = {"frame", "action_mask"}
        kept = {action, "_reward", "_discount"}
        if self._encoder:
            seen |= {"last_action", *self.info_keys}
            kept |= {"reward", "_last_reward", "episode_start"}
        kept |= seen | {f"_{key}" for key in seen}
        return transitions.select(k for k in transitions if {k, k.partition("/")[0]} & kept)

    def _base(self) -> Callable[..., Any]:
        if not isinstance(self._source, str):
            return self._source
        # A limit of the run's own replaces the id's. The batcher puts it around the wrappers.
        limit = -1 if self._config.max_episode_steps else None
        return functools.partial(
            gym.make, self._source, max_episode_steps=limit, disable_env_checker=True
        )

    def _wrappers(self, setting: str) -> list[tuple[Any, dict[str, Any]]]:
        entries = getattr(self._config, setting)
        return [(resolve(setting, wrapper), keywords) for wrapper, keywords in entries]

    def _spec(self) -> gym.envs.registration.EnvSpec:
        return gym.spec(self._source.rpartition(":")[2])

    def _takes_render_mode(self) -> bool:
        if isinstance(self._source, str):
            with contextlib.closing(self.single_env()) as env:
                return "rgb_array" in env.metadata.get("render_modes", ())
        parameters = inspect.signature(self._source).parameters.values()
        return any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)

    def _require_mask(self) -> None:
        space, mask = self.spaces[1], self.example["action_mask"]
        if not isinstance(space, gym.spaces.Discrete) or mask.shape[1:] != (space.n,):
            raise ValueError(
                'action_mask needs a Discrete action space and info["action_mask"], with an entry '
                f"for each action from reset on. {self.name} has {space} and no such mask. Leave "
                "--action-mask out."
            )


def successor(transitions: DictTensor) -> DictTensor:
    """The observation after each of some transitions or steps, from `Task.for_learning`."""
    after = transitions.strip_prefix("_")
    if "last_reward" not in after:
        return after
    starts = torch.zeros_like(transitions["episode_start"])
    return after | {"reward": after["last_reward"], "episode_start": starts}


_NATIVE = gym.VectorizeMode.VECTOR_ENTRY_POINT


def _wrapped(
    make: Callable[..., Any], keywords: dict[str, Any], wrappers: list[tuple[Any, dict[str, Any]]]
) -> Any:
    env = _call("The environment", make, keywords)
    for wrapper, own in wrappers:
        env = _call(f"The wrapper {name_of(wrapper)}", functools.partial(wrapper, env), own)
    return env


def _call(what: str, make: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    def as_written(value: Any) -> Any:  # JSON has no tuples, but a shape must be one
        numbers = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
        return tuple(value) if numbers else value

    try:
        return make(**{key: as_written(value) for key, value in keywords.items()})
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        raise ValueError(
            f"{what} could not be made with the keywords {keywords}: {error!r}. Check their "
            "names and values."
        ) from error


class _Seen(Exception):
    pass


class _Looks(Agent):
    """Stops the batcher at its first observation."""

    def forward(self, state: Any, observation: Mapping[str, Tensor], agent_info: Any) -> Any:
        raise _Seen(observation)
