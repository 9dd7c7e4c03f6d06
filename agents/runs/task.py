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

from ..networks.encoders import EncoderMaker, Encoders, shared
from ..networks.heads import n_choices
from ..networks.own_encoder import OwnEncoder
from ..settings.config import TrainingConfig
from ..settings.families import family_of
from ..settings.names import is_id, name_of, resolve
from .critic_keys import CriticKeys
from .upgrades import CHECKPOINT_VERSION, conventions_of
from .wrappers import (
    SUCCESS,
    MaskInInfo,
    Wrappers,
    ends_at_lost_life,
    frame_stack_of,
    may_report_success,
    refuse_misleading_wrappers,
    registration,
    spec_with_code,
    takes,
    with_success,
    with_whole_games,
    wrapped,
)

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
        logged_info_keys: those of them that the run's settings name.
        success_keys: the further info key from which a success rate is taken, if there may be one.
        critic_keys: what only critics see.
        is_vector: whether it is a natively batched simulator.
        players: the names of the players of a game of PettingZoo's.
        n_players: how many they are; 0 for any other environment.
        frame_stack: the images in a frame, if it is known to be a stack of them.
    """

    frame_stack: int | None
    players: list[str]
    n_players: int

    def __init__(self, config: TrainingConfig, saved: Mapping[str, Any] | None = None) -> None:
        formats = ("first_format", "encoder_format")
        self._formats = {key: (saved or {}).get(key, CHECKPOINT_VERSION) for key in formats}
        self.conventions = conventions_of(saved or {}, config.image_layout)
        self._config, self.name = config, name_of(config.env)
        self._source = self._spec() if is_id(config.env) else resolve("env", config.env)
        self._encoder = None if config.encoder is None else resolve("encoder", config.encoder)
        self._agent = None if config.agent is None else resolve("agent", config.agent)
        self.has_own_agent = self._agent is not None
        self._reads_everything = bool(self._encoder or self._agent)  # as the user's networks may
        self.is_vector = config.vector or isinstance(self._source, VectorEnvs)
        self.info_keys, self._masks_by_method = list(config.info_keys), False
        self._ends_at_lost_life = self._may_report_success = False
        if self.conventions.info_keys_are_optional:
            self.info_keys = [f"{key}?" for key in self.info_keys]
        self.logged_info_keys = list(self.info_keys)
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
        self.success_keys = [f"{SUCCESS}?"] if self._may_report_success else []
        self.critic_keys = CriticKeys(config.critic_keys, self.spaces[0])
        if further := self.critic_keys.info_keys:
            self.critic_keys.require_present(self._first_observations([f"{k}?" for k in further]))
            self.info_keys += [key for key in further if key not in self._info_columns()]
        if config.action_mask:
            self._require_mask()

    def env_with_success(self, training: bool) -> Any:
        """`env`, whose info also has the `success_keys`."""
        if not self.success_keys:
            return self.env(training)
        maker = functools.partial(with_success, self._maker(self._wrappers(training)))
        maker.__name__ = self.name  # type: ignore[attr-defined]  # for a worker's errors
        return maker

    def env(self, training: bool) -> Any:
        """What a batcher takes as its `env`. Give it `time_limit` as its `max_episode_steps`."""
        config, wrappers = self._config, self._wrappers(training)
        if isinstance(self._source, VectorEnvs):
            return _vector_of(self._source.make, config.env_kwargs, wrappers)
        if config.vector:
            native = gym.VectorizeMode.VECTOR_ENTRY_POINT
            make = functools.partial(gym.make_vec, self._source, vectorization_mode=native)
            return _vector_of(make, self._vector_keywords(), wrappers)
        if not (wrappers or config.env_kwargs):
            return config.env if isinstance(self._source, EnvSpec) else self._source
        maker = self._maker(wrappers)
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
        env: Env = wrapped(self._base(), keywords, self._wrappers(training=False), self._limit())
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
        return self._formats | {"registration": registered, "spaces": str(self.spaces)}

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
        if self._config.max_episode_steps:  # an id's batched simulator gets it where it is made
            return None if self._config.vector else self._config.max_episode_steps
        return None if self.has_time_limit else otherwise

    @property
    def has_time_limit(self) -> bool:
        """Whether the run or the environment's id sets one."""
        of_id = isinstance(self._source, EnvSpec) and self._source.max_episode_steps
        return bool(self._config.max_episode_steps or of_id)

    def own_agent(self) -> Agent:
        """A new copy of the agent that the `agent` setting names."""
        name, fix = name_of(self._agent), "from the observation space and the action space"
        if isinstance(self._agent, nn.Module):
            raise ValueError(f"agent is an instance. Give its class, or a function {fix} to it.")
        try:
            agent = self._agent(*self.spaces)
        except TypeError as error:
            raise ValueError(f"The agent {name} could not be made {fix}: {error}") from error
        if not isinstance(agent, Agent):
            raise ValueError(
                f"The agent {name} gave a {type(agent).__name__}. Subclass batchers.Agent."
            )
        return agent

    def encoder(self, observation_space: gym.Space[Any]) -> nn.Module:
        """A new copy of the user's encoder for the policy, tried on real observations."""
        assert self._encoder is not None
        space = self.critic_keys.policy_space if self._config.critic_keys else observation_space
        return OwnEncoder(self._encoder, space, self.critic_keys.hide(self.example).clone())

    def network_settings(self) -> dict[str, Any]:
        """`encoder` and `net_arch`, as every ready-made agent takes them."""
        options = {**self.conventions.encoder_options, "without": self.critic_keys.frame_keys}
        encoder = self.encoder if self._encoder else functools.partial(Encoders, **options)
        return {"encoder": encoder, "net_arch": self._config.net_arch}

    def critic_encoder(self, policy_encoder: nn.Module | None = None) -> EncoderMaker:
        """What makes a critic's encoder, which also sees the `critic_keys`.

        With `share_encoder`, it gives the features of `policy_encoder`, which it does not train.
        """
        if self._config.share_encoder and policy_encoder is not None:
            return shared(policy_encoder)
        if self._encoder:
            return lambda space: OwnEncoder(self._encoder, space, self.example.clone())
        infos = self.critic_keys.info_spaces(self.example) if self.critic_keys.info_keys else {}
        return functools.partial(Encoders, **self.conventions.encoder_options, info_spaces=infos)

    @functools.cached_property
    def example(self) -> DictTensor:
        """The first observations of two episodes, as an agent gets them."""
        return self._first_observations(self.info_keys)

    def observed(self, batch: TemporalDictTensor, *families: str) -> TemporalDictTensor:
        """Only the keys that the networks may read, and those of `families`, such as "action"."""
        kept = {"frame", "episode_start", "player", "_player", *self._info_columns(), *families}
        kept |= {f"_{key}" for key in self._info_columns()}  # by which `replay` knows an info key
        kept |= {"reward", "last_action"} if self._reads_everything else set()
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
        return ["_reward", *([] if self._reads_everything else frames)]

    def for_learning(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """`batch` for a learner from replay: with `clip_reward` applied, ready for `successor`."""
        after = {"_reward": self._config.rewards(batch)}
        if self._reads_everything:
            # `_reward` will be a sum over n steps, whereas an agent sees the last step's alone.
            after["_last_reward"] = batch["_reward"]
            for key in (key for key in batch if key.partition("/")[0] == "action"):
                after[f"_last_{key}"] = batch.get(f"_last_{key}", batch[key])
        return batch | after

    def to_store(self, transitions: DictTensor, action: str) -> DictTensor:
        """Only the keys that learning from replay reads, with the action under the key `action`."""
        seen = {"frame", "action_mask", *self.critic_keys.info_keys}
        kept = {action, "_reward", "_discount"}
        if self._reads_everything:
            seen |= {"last_action", "player", *self._info_columns()}
            kept |= {"reward", "_last_reward", "episode_start"}
        kept |= seen | {f"_{key}" for key in seen}
        return transitions.select(k for k in transitions if {k, k.partition("/")[0]} & kept)

    def _first_observations(self, info_keys: list[str]) -> DictTensor:
        settings: dict[str, Any] = {"n_envs": 2, "n_workers": 0, "info_keys": info_keys}
        with EpisodeBatcher(_Looks(), self.env(training=False), seed=0, **settings) as batcher:
            try:
                batcher.collect(2)
            except _Seen as seen:
                return DictTensor({key: rows.clone() for key, rows in seen.args[0].items()})
        raise AssertionError

    def _info_columns(self) -> set[str]:
        """The keys of a batch that come from the info dict. A rare entry has two."""
        return {*self.info_keys, *(key.removesuffix("?") for key in self.info_keys)}

    def parts(self) -> list[Any]:
        """The classes and functions of the environment, its wrappers and the user's networks."""
        source = getattr(self._source, "entry_point", getattr(self._source, "make", self._source))
        wrappers = [wrapper for wrapper, _ in self._wrappers(training=True)]
        return [source, self._encoder, self._agent, *wrappers]

    def _maker(self, wrappers: Wrappers) -> Callable[[], Any]:
        keywords = self._config.env_kwargs
        return functools.partial(wrapped, self._base(), keywords, wrappers, self._limit())

    def _base(self) -> Callable[..., Any]:
        if not isinstance(self._source, EnvSpec):
            return self._source
        # A limit of the run's own replaces the id's. The batcher puts it around the wrappers.
        limit = -1 if self._config.max_episode_steps else None
        return functools.partial(
            gym.make, self._source, max_episode_steps=limit, disable_env_checker=True
        )

    def _limit(self) -> int | None:
        """The time limit that the wrappers see in place of the environment's own."""
        return self._config.max_episode_steps if self.conventions.wrappers_see_time_limit else None

    def _vector_keywords(self) -> dict[str, Any]:
        """Those of the id's batched simulator. Atari's then plays by the rules of the preset."""
        own, limit = self._config.env_kwargs, self._config.max_episode_steps
        if family_of(self.name) != "Atari":
            return own | ({"max_episode_steps": limit} if limit else {})
        rules = {"reward_clipping": False}
        rules["use_fire_reset"] = self.conventions.atari_vector_presses_fire
        frames = limit and limit * (self._source.kwargs | own).get("frameskip", 4)
        return rules | own | ({"max_num_frames_per_episode": frames} if frames else {})

    def _wrappers(self, training: bool) -> Wrappers:
        settings = ["wrappers", "train_wrappers"] if training else ["wrappers"]
        named = [(resolve(s, w), own) for s in settings for w, own in getattr(self._config, s)]
        if self._ends_at_lost_life and not training:
            named.append((with_whole_games, {}))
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
            if self.conventions.refuses_misleading_parts:
                refuse_misleading_wrappers(env, self.name, training)
                self._ends_at_lost_life |= ends_at_lost_life(env)
            if not self.is_vector:
                self._may_report_success |= may_report_success(env)
            self.players = [str(player) for player in getattr(env, "possible_agents", ())]
            self.n_players = len(self.players)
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
        if in_frame and self.conventions.encoder_options.get("honours_frame_mask", True):
            return  # the agents honour that one unasked
        if "action_mask" not in self._info_columns():
            self.info_keys.append("action_mask")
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
