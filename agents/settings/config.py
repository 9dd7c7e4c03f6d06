"""The settings that all algorithms share, and their validation."""

import dataclasses
import difflib
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
import tyro

from batchers import TemporalDictTensor, VectorEnvs

from ..networks.images import Layout
from . import flags
from .keywords import checked_keywords, to_json
from .names import LISTS_OF_PARTS, algorithm_name, name_of
from .presets import NETWORK_SETTINGS, preset_for

# Settings that do not affect what a run learns, apart from its random numbers.
INCIDENTAL = frozenset(
    {"n_workers", "backend", "device", "worker_device", "n_threads", "compile"}
    | {"eval_every", "eval_episodes", "video_every", "preset"}
)
# The largest values that a new run accepts. Larger ones would exhaust memory, or never start.
LIMITS = {
    8_192: ("hidden_size",),
    1_024: ("n_workers", "n_threads", "max_pending", "hindsight"),
    10_000: ("n_steps", "n_epochs", "n_particles", "n_actions", "cg_max_steps", "updates_per_step"),
    100_000: ("n_envs", "n_episodes", "eval_episodes"),
    10_000_000: ("n_timesteps", "batch_size", "critic_batch_size"),
}
_MAX_LAYERS = 100


@dataclass
class TrainingConfig:
    """The settings that all algorithms share."""

    algorithm: ClassVar[str] = "custom"
    takes_ranks: ClassVar[bool] = False  # whether it supports distributed training with torchrun
    takes_agent: ClassVar[bool] = False  # whether its learner respects the `agent` setting
    takes_critic_keys: ClassVar[bool] = False  # whether it respects the `critic_keys` setting

    env: Annotated[tyro.conf.Positional[flags.Part], tyro.conf.arg(metavar="ENV")]
    """An id, such as CartPole-v1 or ale_py:ALE/Pong-v5, or a class or function: my_module:MyEnv."""
    _: KW_ONLY
    env_kwargs: flags.Keywords = dataclasses.field(default_factory=dict)
    """The environment's keyword arguments, such as '{"is_slippery": false}'."""
    wrappers: flags.Wrappers = ()
    """Wrappers, innermost first. Each is a name, or '["name", {"keyword": value}]'."""
    train_wrappers: flags.Wrappers = ()
    """Additional wrappers for training only. Evaluation and videos do not use them."""
    vector: bool = False
    """Use the native vector environment that is registered for the id."""
    encoder: flags.Part = None
    """A class or function that takes the observation space and makes a feature extractor [n, F]."""
    image_layout: Layout = "auto"
    """Which axis of an image holds its channels or stacked frames. flat disables convolutions."""
    net_arch: flags.Widths = None
    """The widths of the hidden layers after the encoder. By default, two of --hidden-size."""
    share_encoder: bool = False
    """Share one encoder between the policy and the critic."""
    info_keys: flags.Keys = ()
    """Info entries for your encoder, also logged at episode ends. "name?" marks an optional one."""
    critic_keys: flags.Keys = ()
    """Asymmetric actor-critic: Dict observation keys or info entries that only critics see."""
    agent: flags.Part = None
    """A class or function that takes the two spaces and makes an Agent, to replace ours."""
    learner: flags.Part = None
    """A subclass of the algorithm's Learner, to train with instead."""
    callbacks: flags.Wrappers = ()
    """Callbacks that are called with (step, batch, batcher, learner) after each iteration."""
    init_from: Path | None = None
    """Take the initial weights from a run folder, a checkpoint, or a saved agent state_dict."""
    clip_reward: bool = False
    """Replace each reward by its sign for learning. Logs keep the true score."""
    steps: int = 300_000
    """The number of environment steps to train for. The last batch may exceed it."""
    seed: int = 0
    """With the same settings and hardware, the same seed gives the same weights."""
    logdir: Path | None = None
    """A new folder for the run. By default, an unused name under runs/."""
    n_workers: int = 2
    """Rollout workers. One more evaluates. 0 runs everything in this process, for debugging."""
    backend: Literal["process", "thread", "ray"] = "process"
    """Whether the workers are processes, threads or Ray actors."""
    device: str = "cpu"
    """The learner's device, such as cuda."""
    worker_device: str = "cpu"
    """The device on which the workers run the agent. A GPU helps only with large networks."""
    compile: tyro.conf.DisallowNone[bool | None] = None
    """Run the agent and the update in ONNX Runtime. By default, ready-made ones in a long run."""
    n_threads: int = 1
    """The learner's number of torch threads. More than 1 helps only with large networks."""
    max_episode_steps: int | None = None
    """A time limit for episodes, which replaces the environment's own."""
    action_mask: bool = False
    """Choose only among the actions that the environment's info["action_mask"] allows."""
    eval_every: int = 20_000
    """Steps between evaluations and checkpoints. An evaluation is skipped if one is running."""
    eval_episodes: int = 16
    """Greedy episodes per evaluation. 0 turns evaluation off."""
    video_every: int | None = None
    """Steps between videos of a greedy episode, for TensorBoard. By default, none is recorded."""
    preset: tyro.conf.Suppress[str | None] = None
    """The environment whose preset was applied. `tuned` sets it."""

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for name in (field.name for field in dataclasses.fields(self)):
            if hints[name] is not Any:
                setattr(self, name, _coerce(hints[name], name, getattr(self, name)))
        for name in ("env", "encoder", "agent", "learner"):
            part = getattr(self, name)
            is_code = isinstance(part, str | VectorEnvs) or callable(part)
            if not is_code and (part is not None or name == "env"):
                raise ValueError(f"{name} is {part!r}. Give a name, or a class or function.")
        self.callbacks = flags.checked_wrappers("callbacks", self.callbacks)
        self.critic_keys = flags.checked_keys("critic_keys", self.critic_keys)
        self.env_kwargs = checked_keywords("env_kwargs", self.env_kwargs)
        self.wrappers = flags.checked_wrappers("wrappers", self.wrappers)
        self.train_wrappers = flags.checked_wrappers("train_wrappers", self.train_wrappers)
        self.net_arch = flags.checked_widths("net_arch", self.net_arch)
        self.info_keys = flags.checked_keys("info_keys", self.info_keys)
        if hasattr(self, "teams"):
            self.teams: Any = flags.checked_teams(self.teams)
        self.require("at least 1", "steps", "n_threads", "eval_every", "max_episode_steps")
        self.require("at least 1", "video_every")
        self.require("at least 0", "seed", "n_workers", "eval_episodes")
        self._check_user_parts()

    @classmethod
    def tuned(cls, env: Any, **settings: Any) -> Self:
        """A config that starts from the preset for `env`, if any, as the command line does."""
        preset = preset_for(cls.algorithm, name_of(env), settings)
        return cls.from_dict({"env": env, "preset": env if preset else None} | settings | preset)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """A config with these settings, and defaults for the rest. Raises for an unknown key."""
        names = [field.name for field in dataclasses.fields(cls)]
        for key in settings:
            if key not in names:
                nearest = difflib.get_close_matches(key.lower(), names, 1, cutoff=0)[0]
                raise ValueError(
                    f'{cls.algorithm} has no setting "{key}"; the nearest is "{nearest}". '
                    f"`batchers train {cls.algorithm} --help` lists them all."
                )
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `config.json`: the algorithm, and every setting but `logdir`."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del settings["logdir"]
        for key in ("env", "encoder", "agent", "learner"):
            settings[key] = None if settings[key] is None else name_of(settings[key])
        settings["init_from"] = self.init_from and str(self.init_from)
        settings["env_kwargs"] = to_json(self.env_kwargs)
        for key in LISTS_OF_PARTS:
            settings[key] = [
                [name_of(wrapper), to_json(keywords)] for wrapper, keywords in settings[key]
            ]
        name = algorithm_name(self.algorithm, type(self).__module__)
        return json.loads(json.dumps({"algorithm": name, **settings}))

    def rewards(self, batch: TemporalDictTensor) -> torch.Tensor:
        """The rewards `[B, T]` to learn from: with `clip_reward`, their signs."""
        return batch["_reward"].sign() if self.clip_reward else batch["_reward"]

    def fraction_remaining(self, step: int) -> float:
        """The fraction of the run that remains at `step`, from 1 down to 0."""
        return max(0.0, 1 - step / self.steps)

    def require(self, rule: str, *names: str) -> None:
        """Raise `ValueError` unless each of the settings `names` satisfies `rule` or is `None`.

        The rule is "at least 0", "at least 1", "above 0" or "from 0 to 1".
        """
        holds: Callable[[float], bool] = {
            "at least 0": lambda x: 0 <= x < math.inf,
            "at least 1": lambda x: x >= 1,
            "above 0": lambda x: x > 0,
            "from 0 to 1": lambda x: 0 <= x <= 1,
        }[rule]
        for name in names:
            if (value := getattr(self, name)) is not None and not holds(value):
                raise ValueError(f"{name} is {value!r}. Give a number that is {rule}.")

    def require_with(self, name: str, other: str) -> None:
        """Raise if the setting `name` differs from its default while `other` is off."""
        value, needed = getattr(self, name), getattr(self, other)
        if value != getattr(type(self), name) and (needed is None or needed is False):
            flag = "--" + other.replace("_", "-")
            raise ValueError(
                f"{name} is {value!r}, which does nothing without {other}. Add {flag}."
            )

    def checked_n_steps(self, n_steps: int | None, hindsight: int, default: int) -> int:
        """The n of an off-policy algorithm's n-step returns. `hindsight` allows only 1."""
        if hindsight and n_steps not in (None, 1):
            raise ValueError(
                f"n_steps is {n_steps}, but hindsight needs one-step targets: the later actions "
                "were chosen for another goal. Leave n_steps out."
            )
        return (1 if hindsight else default) if n_steps is None else n_steps

    # Users' copies of released algorithms call these methods by their old names.
    _require, _require_with = require, require_with

    def _check_user_parts(self) -> None:
        """Raise if `agent` or `critic_keys` would be ignored, or conflicts with another setting."""
        if self.agent is not None and not self.takes_agent:
            raise ValueError(
                f"{self.algorithm} builds its own networks, and takes no agent. Give it an encoder "
                "instead, or use reinforce, a2c, ppo, impala or dqn."
            )
        for name in NETWORK_SETTINGS if self.agent is not None else ():
            if (value := getattr(self, name, None)) != getattr(type(self), name, None):
                raise ValueError(
                    f"{name} is {value!r}, but it configures the ready-made network, which agent "
                    f"replaces. Leave {name} out, and build that into your agent."
                )
        if self.critic_keys and not (self.takes_critic_keys and getattr(self, "baseline", True)):
            raise ValueError(
                f"critic_keys is {list(self.critic_keys)}, but {self.algorithm} has no separate "
                "critic that could read them. Leave it out, or use an actor-critic such as ppo."
            )
        if self.critic_keys and self.share_encoder:
            raise ValueError(
                "With share_encoder the critic reads the policy's features, so it could not see "
                "critic_keys. Leave one of the two out."
            )


def require_within_limits(config: TrainingConfig) -> None:
    """Raise if a setting exceeds its entry in `LIMITS`."""
    widths = config.net_arch or ()
    sizes = [(name, getattr(config, name, 0), limit) for limit in LIMITS for name in LIMITS[limit]]
    sizes += [("A width of net_arch", max(widths, default=0), 8_192)]
    sizes += [("The length of net_arch", len(widths), _MAX_LAYERS)]
    for name, value, limit in sizes:
        if isinstance(value, int | float) and value > limit:
            raise ValueError(
                f"{name} is {value:,}, and the limit is {limit:,}. Give a smaller value."
            )


def seed_for(config: TrainingConfig, purpose: str) -> int:
    """Derive a seed for `purpose` from the run's, so that training and evaluation differ."""
    return int(np.random.SeedSequence([config.seed, *purpose.encode()]).generate_state(1)[0])


def _coerce(kind: Any, name: str, value: Any) -> Any:
    """Convert `value` to a plain value of the type `kind`, which JSON and checkpoints can hold."""
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if union else (kind,)
    kind, value = options[0], value.item() if isinstance(value, np.generic) else value
    if typing.get_origin(kind) is Literal:
        if value in typing.get_args(kind):
            return value
        raise ValueError(f"{name} is {value!r}. Give one of {list(typing.get_args(kind))}.")
    is_whole = type(value) is float and value.is_integer()  # such as 1e6
    if (kind, type(value)) in ((float, int), (Path, str)) or (kind is int and is_whole):
        return kind(value)
    if isinstance(value, options) and (kind is bool or not isinstance(value, bool)):
        return value
    descriptions = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    quotes = ", without quotes" * (isinstance(value, str) and kind in descriptions)
    raise ValueError(f"{name} is {value!r}. Give {descriptions.get(kind, kind.__name__)}{quotes}.")
