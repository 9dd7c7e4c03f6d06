"""A run's environment, the user's networks, and the keys of a batch that those networks read."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from batchers import Agent, DictTensor, EpisodeBatcher, TemporalDictTensor, flatten_space

from ..networks.encoders import EncoderMaker, Encoders, shared
from ..networks.heads import n_choices
from ..networks.team_agent import TeamAgent
from ..networks.user_encoder import UserEncoder
from ..settings.config import TrainingConfig
from ..settings.names import name_of, resolve
from .critic_keys import CriticKeys
from .env_factory import Env, EnvFactory, env_source
from .upgrades import CHECKPOINT_VERSION, conventions_of
from .wrappers import SUCCESS


class Task:
    """Builds the environment and the user's networks from a run's settings.

    Training, evaluation, video and export all use a task, so they agree. Invalid settings raise
    here, before a run begins.

    Args:
        config: the run's settings.
        saved: the checkpoint that the run resumes from, if any.

    Attributes:
        name: the environment's id or name.
        spaces: its observation space and its action space, with the wrappers applied.
        info_keys: the entries of its info dict that a batch holds.
        logged_info_keys: the info keys that the run's settings name, which are logged.
        success_keys: the extra info key for the success rate, if the environment may report
            success.
        critic_keys: the parts of an observation that only critics see.
        is_vector: whether it is a native vector environment.
        players: the names of the players, if it is a PettingZoo game.
        n_players: the number of players, or 0 for a single-agent environment.
        teams: the game's teams, or `None` without the `teams` setting.
        frame_stack: the number of images in a frame, if the frame is known to be a stack.
    """

    def __init__(self, config: TrainingConfig, saved: Mapping[str, Any] | None = None) -> None:
        formats = ("first_format", "encoder_format")
        self._formats = {key: (saved or {}).get(key, CHECKPOINT_VERSION) for key in formats}
        self.conventions = conventions_of(saved or {}, config.image_layout)
        self._config, source = config, env_source(config.env)
        self._encoder: Any = None if config.encoder is None else resolve("encoder", config.encoder)
        self._agent: Any = None if config.agent is None else resolve("agent", config.agent)
        self.has_own_agent = self._agent is not None
        # Unlike ours, the user's networks may read any key of an observation.
        self._has_user_network = bool(self._encoder or self._agent)

        self._envs = envs = EnvFactory(source, config, self.conventions)
        self.name, self.spaces, self.is_vector = envs.name, envs.spaces, envs.is_vector
        self.players, self.n_players = envs.players, len(envs.players)
        self.frame_stack, self.teams = envs.frame_stack, envs.teams

        self.info_keys = list(config.info_keys)
        if self.conventions.info_keys_are_optional:
            self.info_keys = [f"{key}?" for key in self.info_keys]
        self.logged_info_keys = list(self.info_keys)
        self.success_keys = [f"{SUCCESS}?"] if envs.may_report_success else []
        self.critic_keys = CriticKeys(config.critic_keys, self.spaces[0])
        if critic_info_keys := self.critic_keys.info_keys:
            optional = [f"{key}?" for key in critic_info_keys]
            self.critic_keys.require_present(self._first_observations(optional))
            self.info_keys += [key for key in critic_info_keys if key not in self.info_columns()]
        if config.action_mask or (self.teams and self.teams.need_mask):
            self._require_mask()

    @functools.cached_property
    def team_tasks(self) -> list["Task"]:
        """For each team, this task with the spaces and the example of that team's networks."""
        assert self.teams is not None
        router, tasks = self.team_agent([]), []
        for i, spaces in enumerate(self.teams.spaces):
            example = router.unpadded(self.example, i)
            tasks.append(task := copy.copy(self))
            task.teams, task.spaces, task.example = None, spaces, example
            task.critic_keys = CriticKeys(self._config.critic_keys, spaces[0])
        return tasks

    def team_agent(self, agents: Sequence[Agent]) -> TeamAgent:
        """An agent that plays the game with one of these `agents` for each team."""
        assert self.teams is not None
        agent = TeamAgent(agents, self.teams.spaces, self.teams.of_player, self.spaces[1])
        return agent.to(self._config.device)

    def env(self, training: bool) -> Any:
        """The `env` argument of a batcher. Also pass `time_limit()` as its `max_episode_steps`."""
        return self._envs.for_batcher(training)

    def env_with_success(self, training: bool) -> Any:
        """Like `env`, but the environment's info dict also has the `success_keys`."""
        return self._envs.for_batcher_with_success(training)

    def single_env(self, render: bool = False) -> Env:
        """Make one environment as evaluation uses it. The caller must apply `time_limit()`."""
        return self._envs.single_env(render)

    def time_limit(self, otherwise: int | None = None) -> int | None:
        """A batcher's `max_episode_steps`: the run's, or `otherwise` if the id has none either."""
        return self._envs.time_limit(otherwise)

    @property
    def has_time_limit(self) -> bool:
        """Whether the run's settings or the environment's id set a time limit."""
        return self._envs.has_time_limit

    def parts(self) -> list[Any]:
        """The classes and functions of the environment, its wrappers and the user's networks."""
        envs = self._envs
        return [envs.entry_point(), self._encoder, self._agent, *envs.wrapper_classes()]

    def description(self) -> dict[str, Any]:
        """What a checkpoint records about the task, in addition to the settings."""
        registered = self._envs.registration()
        return self._formats | {"registration": registered, "spaces": str(self.spaces)}

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """Describe how the id's registration differs from the checkpoint `saved`, if it does."""
        old, new = saved.get("registration"), self.description()["registration"]
        for key in old | new if old and new else ():
            if (before := saved["registration"].get(key, "not given")) != new.get(key, "not given"):
                return (
                    f"{self.name} is a different environment now: its {key} is "
                    f"{new.get(key, 'not given')}, and was {before} in training."
                )
        return None

    def own_agent(self) -> Agent:
        """Make a new instance of the agent that the `agent` setting names."""
        name, fix = name_of(self._agent), "from the observation space and the action space"
        if isinstance(self._agent, nn.Module):
            raise ValueError(
                f"agent is an instance. Give its class, or a function that makes it {fix}."
            )
        try:
            agent = self._agent(*self.spaces)
        except TypeError as error:
            raise ValueError(f"The agent {name} could not be made {fix}: {error}") from error
        if not isinstance(agent, Agent):
            raise ValueError(
                f"The agent {name} returned a {type(agent).__name__}. Subclass batchers.Agent."
            )
        return agent

    def encoder(self, observation_space: gym.Space[Any]) -> nn.Module:
        """Make a new instance of the user's encoder for the policy, and test it on observations."""
        assert self._encoder is not None
        space = self.critic_keys.policy_space if self._config.critic_keys else observation_space
        return UserEncoder(self._encoder, space, self.critic_keys.hide(self.example).clone())

    def network_settings(self) -> dict[str, Any]:
        """The `encoder` and `net_arch` arguments that every ready-made agent takes."""
        options = {**self.conventions.encoder_options, "without": self.critic_keys.frame_keys}
        encoder = self.encoder if self._encoder else functools.partial(Encoders, **options)
        return {"encoder": encoder, "net_arch": self._config.net_arch}

    def critic_encoder(self, policy_encoder: nn.Module | None = None) -> EncoderMaker:
        """A factory for a critic's encoder, which also sees the `critic_keys`.

        With `share_encoder`, the critic reads the features of `policy_encoder` without training it.
        """
        if self._config.share_encoder and policy_encoder is not None:
            return shared(policy_encoder)
        if self._encoder:
            return lambda space: UserEncoder(self._encoder, space, self.example.clone())
        infos = self.critic_keys.info_spaces(self.example) if self.critic_keys.info_keys else {}
        return functools.partial(Encoders, **self.conventions.encoder_options, info_spaces=infos)

    @functools.cached_property
    def example(self) -> DictTensor:
        """The first observations of two episodes, as an agent gets them."""
        return self._first_observations(self.info_keys)

    def observed(self, batch: TemporalDictTensor, *families: str) -> TemporalDictTensor:
        """Select the keys that the networks may read, and the `families` of keys, like "action"."""
        kept = {"frame", "episode_start", "player", "_player", *self.info_columns(), *families}
        # `replay` recognises an info key by its counterpart with an underscore.
        kept |= {f"_{key}" for key in self.info_columns()}
        kept |= {"reward", "last_action"} if self._has_user_network else set()
        return batch.select(key for key in batch if {key, key.partition("/")[0]} & kept)

    def capacity(self, buffer_size: int, n_steps: int) -> int:
        """The capacity of a replay buffer: `buffer_size`.

        A buffer that is given this value first allocates room for the run's steps, if they are
        fewer, and grows as needed. `n_steps` is `n_envs * n_timesteps`, by which the last batch may
        exceed the run's total.
        """
        return _Capacity(buffer_size, self._config.steps + n_steps * max(self.n_players, 1))

    def learned_from(self, batch: TemporalDictTensor) -> list[str]:
        """The keys of `batch` that must be finite. A user's network may accept any frame."""
        frames = [key for key in batch if key.partition("/")[0] in ("frame", "_frame")]
        return ["_reward", *([] if self._has_user_network else frames)]

    def for_learning(self, batch: TemporalDictTensor) -> TemporalDictTensor:
        """Prepare `batch` for replay: apply `clip_reward`, and add the keys `successor` needs."""
        extra = {"_reward": self._config.rewards(batch)}
        if self._has_user_network:
            # `_reward` will become a sum over n steps, but an agent observes only the last reward.
            extra["_last_reward"] = batch["_reward"]
            for key in (key for key in batch if key.partition("/")[0] == "action"):
                extra[f"_last_{key}"] = batch.get(f"_last_{key}", batch[key])
        return batch | extra

    def to_store(self, transitions: DictTensor, action: str) -> DictTensor:
        """Select the keys that off-policy learning reads. `action` is the key of the action."""
        inputs = {"frame", "action_mask", *self.critic_keys.info_keys}
        kept = {action, "_reward", "_discount"}
        if self._has_user_network:
            inputs |= {"last_action", "player", *self.info_columns()}
            kept |= {"reward", "_last_reward", "episode_start"}
        kept |= inputs | {f"_{key}" for key in inputs}
        return transitions.select(k for k in transitions if {k, k.partition("/")[0]} & kept)

    def _first_observations(self, info_keys: list[str]) -> DictTensor:
        settings: dict[str, Any] = {"n_envs": 2, "n_workers": 0, "info_keys": info_keys}
        env = self.env(training=False)
        with EpisodeBatcher(_ObservationProbe(), env, seed=0, **settings) as batcher:
            try:
                batcher.collect(2)
            except _FirstObservation as first:
                return DictTensor({key: rows.clone() for key, rows in first.args[0].items()})
        raise AssertionError

    def info_columns(self) -> set[str]:
        """The keys of a batch that come from the info dict. An optional entry has two."""
        return {*self.info_keys, *(key.removesuffix("?") for key in self.info_keys)}

    def _require_mask(self) -> None:
        frames = flatten_space(self.spaces[0], "frame")
        in_frame = any(f"{key}/".startswith("frame/action_mask/") for key in frames)
        if in_frame and self.conventions.encoder_options.get("honours_frame_mask", True):
            return  # the agents always respect a mask in the frame
        if "action_mask" not in self.info_columns():
            self.info_keys.append("action_mask")
        parts = flatten_space(self.spaces[1], "action")
        needed = sum(n_choices(part, key) for key, part in parts.items())
        mask = self.example["action_mask"][0]
        if mask.ndim == 0 or not needed:
            raise ValueError(
                'action_mask needs Discrete or MultiDiscrete actions, and info["action_mask"] or a '
                "method action_masks(), with an entry for each value, at reset and at every step. "
                f"{self.name} has {self.spaces[1]} and no such mask. Leave --action-mask out."
            )
        if mask.numel() != needed:
            raise ValueError(
                f'"action_mask" has shape {list(mask.shape)}, not [{needed}]. Have {self.name} '
                "give one entry for each value of each choice, or leave --action-mask out."
            )


def successor(transitions: DictTensor) -> DictTensor:
    """The next observation of each transition or step that came from `Task.for_learning`."""
    next_obs = transitions.strip_prefix("_")
    if "last_reward" not in next_obs:
        return next_obs
    starts = torch.zeros_like(transitions["episode_start"])
    return next_obs | {"reward": next_obs["last_reward"], "episode_start": starts}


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
        """The capacity and the expected number, counted in rows of n steps."""
        return _Capacity(int(self) // n, self.expected // n)


class _FirstObservation(Exception):
    """Carries the first observation out of the batcher."""


class _ObservationProbe(Agent):
    """An agent that stops the batcher at its first observation, by raising it."""

    def forward(self, state: Any, observation: Mapping[str, Tensor], agent_info: Any) -> Any:
        raise _FirstObservation(observation)
