"""A run's environment and the user's parts: alike for training, evaluation, video and export."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor, nn

from batchers import (
    Agent,
    DictTensor,
    EpisodeBatcher,
    TemporalDictTensor,
    VectorEnvs,
    env_spaces,
    flatten_space,
)

from ..networks.encoders import Encoders, OwnEncoder
from ..networks.heads import n_choices
from .config import TrainingConfig
from .environments import (
    MaskInInfo,
    Wrappers,
    frame_stack_of,
    registration,
    spec_with_code,
    takes,
    warn_of_wrappers,
    wrapped,
)
from .families import family_of
from .names import is_id, name_of, resolve

Env = gym.Env[Any, Any]


class Task:
    """Makes what the settings name. Whatever is wrong with them raises here, before a run begins.

    Args:
        config: the run's settings.
        saved: the checkpoint that the run goes on from, if any.

    Attributes:
        name: the environment's id or name.
        spaces: its observation space and its action space, under the wrappers.
        info_keys: the entries of its info dict that a batch holds.
        is_vector: whether it is a natively batched simulator.
        n_players: those of a game of PettingZoo's, or else 0.
        frame_stack: the images in a frame, if it is known to be a stack of them.
    """

    frame_stack: int | None
    n_players: int

    def __init__(self, config: TrainingConfig, saved: Mapping[str, Any] | None = None) -> None:
        # A stored run goes on with the ready-made encoders that it was trained with.
        self._first_release = bool(saved) and (saved or {}).get("first_encoders", True)
        self._config, self.name = config, name_of(config.env)
        self._source = self._spec() if is_id(config.env) else resolve("env", config.env)
        self._encoder = None if config.encoder is None else resolve("encoder", config.encoder)
        self.is_vector = config.vector or isinstance(self._source, VectorEnvs)
        self.info_keys, self._masks_by_method = list(config.info_keys), False
        if config.vector and not isinstance(self._source, EnvSpec):
            raise ValueError(
                f"vector is on, but {self.name} is no id. Leave it out, and give VectorEnvs as env."
            )
        self.spaces = self._spaces(training=False)
        if config.train_wrappers and (trained := self._spaces(training=True)) != self.spaces:
            raise ValueError(
                f"train_wrappers change the spaces from {self.spaces} to {trained}, so the agent "
                "could not be evaluated without them. Move those that do to wrappers."
            )
        if config.action_mask:
            self._require_mask()

    def env(self, training: bool) -> Any:
        """What a batcher takes as its `env`. Give it `time_limit` as its `max_episode_steps`."""
        config, wrappers = self._config, self._wrappers(training)
        if isinstance(self._source, VectorEnvs):
            return _vector_of(self._source.make, config.env_kwargs, wrappers)
        if config.vector:
            native = gym.VectorizeMode.VECTOR_ENTRY_POINT
            make = functools.partial(gym.make_vec, self._source, vectorization_mode=native)
            keywords = {"reward_clipping": False} if family_of(self.name) == "Atari" else {}
            keywords |= config.env_kwargs
            if config.max_episode_steps:
                keywords |= {"max_episode_steps": config.max_episode_steps}  # type: ignore[dict-item]
            return _vector_of(make, keywords, wrappers)
        if not (wrappers or config.env_kwargs):
            return config.env if isinstance(self._source, EnvSpec) else self._source
        maker = functools.partial(wrapped, self._base(), config.env_kwargs, wrappers)
        maker.__name__ = self.name  # type: ignore[attr-defined]  # for a worker's errors
        return maker

    def single_env(self, render: bool = False) -> Env:
        """One environment as evaluation plays it. Give a batcher `time_limit` for it, too."""
        if self.is_vector:
            raise ValueError(
                f"{self.name} was trained as a vector environment, which cannot be filmed. In "
                "Python, give record_video one with the same observations: env=lambda: MyEnv()."
            )
        keywords = self._config.env_kwargs
        if render and self._takes_render_mode():
            keywords = keywords | {"render_mode": "rgb_array"}
        env: Env = wrapped(self._base(), keywords, self._wrappers(training=False))
        if (
            render
            and getattr(env, "render_mode", None) != "rgb_array"
            and "rgb_array" in _render_modes(env)
        ):
            env.unwrapped.render_mode = "rgb_array"  # its maker takes no such argument
        return env

    def description(self) -> dict[str, Any]:
        """What a checkpoint holds of the task, beyond the settings."""
        registered = registration(self._source) if isinstance(self._source, EnvSpec) else {}
        return {"first_encoders": self._first_release, "registration": registered}

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """How the id has been registered anew since the checkpoint `saved`, in words, if it has."""
        then, now = saved.get("registration"), self.description()["registration"]
        for key in then | now if then and now else ():
            if (before := saved["registration"].get(key, "not given")) != now.get(key, "not given"):
                return (
                    f"{self.name} is another environment now: its {key} is "
                    f"{now.get(key, 'not given')}, and was {before} in training."
                )
        return None

    def time_limit(self, otherwise: int | None = None) -> int | None:
        """A batcher's `max_episode_steps`: the run's, or `otherwise` if the id has none either."""
        if self._config.vector:
            return None  # it is set where the simulator is made
        if self._config.max_episode_steps or self.is_vector:
            return self._config.max_episode_steps
        has_own = isinstance(self._source, EnvSpec) and self._source.max_episode_steps
        return None if has_own else otherwise

    def encoder(self, observation_space: gym.Space[Any]) -> nn.Module:
        """A new copy of the user's encoder, which has been tried on real observations."""
        assert self._encoder is not None
        return OwnEncoder(self._encoder, observation_space, self.example.clone())

    def network_settings(self) -> dict[str, Any]:
        """`encoder` and `net_arch`, as every ready-made network takes them."""
        ready_made = functools.partial(
            Encoders, layout=self._config.image_layout, first_release=self._first_release
        )
        encoder = self.encoder if self._encoder else ready_made
        return {"encoder": encoder, "net_arch": self._config.net_arch}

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
        kept = {"frame", "episode_start", "player", "_player", *self.info_keys, *families}
        kept |= {f"_{key}" for key in self.info_keys}  # by which `replay` knows an info key
        kept |= {"reward", "last_action"} if self._encoder else set()
        return batch.select(key for key in batch if {key, key.partition("/")[0]} & kept)

    def capacity(self, buffer_size: int, n_steps: int) -> int:
        """The capacity of a replay buffer: `buffer_size`.

        A buffer that is given this number starts with room for the run's steps, if they are fewer,
        and grows from there. `n_steps` is `n_envs * n_timesteps`, the last batch's excess.
        """
        return _Capacity(buffer_size, self._config.steps + n_steps * max(self.n_players, 1))

    def learned_from(self, batch: TemporalDictTensor) -> list[str]:
        """The keys of `batch` that must be finite. A user's own encoder may take any frame."""
        frames = [key for key in batch if key.partition("/")[0] in ("frame", "_frame")]
        return ["_reward", *([] if self._encoder else frames)]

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
            seen |= {"last_action", "player", *self.info_keys}
            kept |= {"reward", "_last_reward", "episode_start"}
        kept |= seen | {f"_{key}" for key in seen}
        return transitions.select(k for k in transitions if {k, k.partition("/")[0]} & kept)

    def _base(self) -> Callable[..., Any]:
        if not isinstance(self._source, EnvSpec):
            return self._source
        # A limit of the run's own replaces the id's. The batcher puts it around the wrappers.
        limit = -1 if self._config.max_episode_steps else None
        return functools.partial(
            gym.make, self._source, max_episode_steps=limit, disable_env_checker=True
        )

    def _wrappers(self, training: bool) -> Wrappers:
        settings = ["wrappers", "train_wrappers"] if training else ["wrappers"]
        named = [(resolve(s, w), own) for s in settings for w, own in getattr(self._config, s)]
        return named + [(MaskInInfo, {})] * self._masks_by_method

    def _spec(self) -> EnvSpec:
        try:
            return spec_with_code(self.name)
        except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv):
            env_spaces(self.name)  # which says what is wrong with the id, or imports its module
        return spec_with_code(self.name)

    def _spaces(self, training: bool) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """The spaces, from one environment, whose wrappers and methods are looked at too."""

        def looked_at(env: Any) -> Any:
            warn_of_wrappers(env, self.name, training)
            self.n_players = len(getattr(env, "possible_agents", ()))
            self.frame_stack = frame_stack_of(env)
            if self._config.action_mask and isinstance(env, gym.Env) and not self.is_vector:
                self._masks_by_method = env.has_wrapper_attr("action_masks")
            return env

        source = self.env(training)
        if isinstance(source, VectorEnvs):
            return env_spaces(_vector_of(source.make, {}, [(looked_at, {})]))
        make = self._base() if isinstance(source, str) else source
        return env_spaces(lambda: looked_at(make()))

    def _takes_render_mode(self) -> bool:
        if not isinstance(self._source, EnvSpec):
            return takes(self._source, "render_mode")
        creator: Any = self._source.entry_point
        with contextlib.closing(self.single_env()) as env:
            return "rgb_array" in _render_modes(env) and takes(creator, "render_mode")

    def _require_mask(self) -> None:
        frames = flatten_space(self.spaces[0], "frame")
        in_frame = any(f"{key}/".startswith("frame/action_mask/") for key in frames)
        if in_frame and not self._first_release:
            return  # the agents honour that one unasked
        self.info_keys += {"action_mask"} - set(self.info_keys)
        parts = flatten_space(self.spaces[1], "action")
        needed = sum(n_choices(part, key) for key, part in parts.items())
        mask = self.example["action_mask"][0]
        if mask.ndim == 0 or not needed:
            raise ValueError(
                'action_mask needs Discrete or MultiDiscrete actions, and info["action_mask"] or '
                "a method action_masks(), with an entry for each value from reset on. "
                f"{self.name} has {self.spaces[1]} and no such mask. Leave --action-mask out."
            )
        if mask.numel() != needed:
            raise ValueError(
                f'"action_mask" has shape {list(mask.shape)}, not [{needed}]. Have {self.name} '
                "give one entry for each value of each choice, or leave --action-mask out."
            )


def successor(transitions: DictTensor) -> DictTensor:
    """The observation after each of some transitions or steps, from `Task.for_learning`."""
    after = transitions.strip_prefix("_")
    if "last_reward" not in after:
        return after
    starts = torch.zeros_like(transitions["episode_start"])
    return after | {"reward": after["last_reward"], "episode_start": starts}


def _render_modes(env: Env) -> Any:
    return env.metadata.get("render_modes", ())


def _vector_of(make: Callable[..., Any], keywords: dict[str, Any], wrappers: Wrappers) -> Any:
    """`make` with `keywords` and `wrappers`. It takes a `seed` only if `make` does."""

    @functools.wraps(make, updated=())  # which passes its signature on
    def make_wrapped(n: int, **seed: int) -> Any:
        return wrapped(functools.partial(make, n, **seed), keywords, wrappers)

    return VectorEnvs(make_wrapped)


class _Capacity(int):
    """A capacity, with the `expected` number of items, which must fit in memory from the start."""

    expected: int

    def __new__(cls, capacity: int, expected: int) -> "_Capacity":
        self = super().__new__(cls, capacity)
        self.expected = expected
        return self

    def __getnewargs__(self) -> tuple[int, int]:  # type: ignore[override]
        return int(self), self.expected

    def __floordiv__(self, n: int) -> "_Capacity":
        """The same in rows of n steps."""
        return _Capacity(int(self) // n, self.expected // n)


class _Seen(Exception):
    pass


class _Looks(Agent):
    """Stops the batcher at its first observation."""

    def forward(self, state: Any, observation: Mapping[str, Tensor], agent_info: Any) -> Any:
        raise _Seen(observation)
