"""The settings that all algorithms have, and how settings are checked."""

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

# Settings that leave a run's learning as it is, up to chance.
INCIDENTAL = frozenset(
    {"n_workers", "backend", "device", "worker_device", "n_threads", "compile"}
    | {"eval_every", "eval_episodes", "video_every", "preset"}
)
# The largest values that a new run takes. Beyond them, it would fill the memory or never start.
LIMITS = {
    8_192: ("hidden_size",),
    1_024: ("n_workers", "n_threads", "max_pending"),
    10_000: ("n_steps", "n_epochs", "n_particles", "n_actions", "cg_max_steps", "updates_per_step"),
    100_000: ("n_envs", "n_episodes", "eval_episodes"),
    10_000_000: ("n_timesteps", "batch_size", "critic_batch_size"),
}
_MOST_LAYERS = 100


@dataclass
class TrainingConfig:
    """The settings that all algorithms have."""

    algorithm: ClassVar[str] = "custom"
    takes_ranks: ClassVar[bool] = False  # whether it can have a learner per rank of torchrun
    takes_agent: ClassVar[bool] = False  # whether its learner honours the `agent` setting
    takes_critic_keys: ClassVar[bool] = False  # and the `critic_keys` setting

    env: Annotated[tyro.conf.Positional[flags.Part], tyro.conf.arg(metavar="ENV")]
    """An id, such as CartPole-v1 or ale_py:ALE/Pong-v5, or a class or function: my_module:MyEnv."""
    _: KW_ONLY
    env_kwargs: flags.Keywords = dataclasses.field(default_factory=dict)
    """The environment's keyword arguments, such as '{"is_slippery": false}'."""
    wrappers: flags.Wrappers = ()
    """Wrappers, innermost first. Each is a name, or '["name", {"keyword": value}]'."""
    train_wrappers: flags.Wrappers = ()
    """Further wrappers, which evaluation and video leave out."""
    vector: bool = False
    """Use the id's natively batched simulator."""
    encoder: flags.Part = None
    """A class or function: from the observation space to a module that gives features [n, F]."""
    image_layout: Layout = "auto"
    """Where an image has its channels or stacked frames. With flat, it gets no convolutions."""
    net_arch: flags.Widths = None
    """The widths of the layers after the encoder, in place of two of --hidden-size."""
    share_encoder: bool = False
    """Have the critic read the policy's encoder, in place of one of its own."""
    info_keys: flags.Keys = ()
    """Info entries for your encoder, logged at episodes' ends. Write a rare one as "name?"."""
    critic_keys: flags.Keys = ()
    """Parts of a Dict observation, or info entries, that critics see and the policy does not."""
    agent: flags.Part = None
    """A class or function: from the two spaces to an Agent, in place of the ready-made network."""
    learner: flags.Part = None
    """A subclass of the algorithm's Learner."""
    callbacks: flags.Wrappers = ()
    """Classes or functions that are called with (step, batch, batcher, learner) per iteration."""
    init_from: Path | None = None
    """A run folder, a checkpoint, or a file with an agent's state_dict, to take weights from."""
    clip_reward: bool = False
    """Learn from each reward's sign. Logs keep the true score."""
    steps: int = 300_000
    """Environment steps to train for. The last batch may go over."""
    seed: int = 0
    """With the same settings and hardware, the same seed gives the same weights."""
    logdir: Path | None = None
    """A new folder for the run. By default, an unused name under runs/."""
    n_workers: int = 2
    """Workers that collect; one more evaluates. 0 does all in this process, for a debugger."""
    backend: Literal["process", "thread", "ray"] = "process"
    """Where the workers run."""
    device: str = "cpu"
    """Where the learner runs, such as cuda."""
    worker_device: str = "cpu"
    """Where the workers run the agent. A GPU pays only for large networks."""
    compile: bool = False
    """Have the workers run the agent with ONNX Runtime: faster steps, for a slower start."""
    n_threads: int = 1
    """Torch's threads for learning. More than 1 pays only for large networks."""
    max_episode_steps: int | None = None
    """A time limit, in place of the environment's own."""
    action_mask: bool = False
    """Choose only among the actions that the environment's info["action_mask"] allows."""
    eval_every: int = 20_000
    """Steps between evaluations and checkpoints, or more if an evaluation is still running."""
    eval_episodes: int = 16
    """Greedy episodes per evaluation. 0 turns evaluation off."""
    video_every: int | None = None
    """Steps between clips of a greedy episode, for TensorBoard. By default there are none."""
    preset: tyro.conf.Suppress[str | None] = None
    """Records the environment whose tuned settings `tuned` started from."""

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for name in (field.name for field in dataclasses.fields(self)):
            if kinds[name] is not Any:
                setattr(self, name, _as(kinds[name], name, getattr(self, name)))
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
        self.require("at least 1", "steps", "n_threads", "eval_every", "max_episode_steps")
        self.require("at least 1", "video_every")
        self.require("at least 0", "seed", "n_workers", "eval_episodes")
        self._check_own_parts()

    @classmethod
    def tuned(cls, env: Any, **settings: Any) -> Self:
        """Starts from the preset for `env`, if there is one, as the command line does."""
        preset = preset_for(cls.algorithm, name_of(env), settings)
        return cls.from_dict({"env": env, "preset": env if preset else None} | settings | preset)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """These settings, and the default for any that is missing. An unknown one is refused."""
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
        """What `config.json` holds: the algorithm, and every setting but `logdir`."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del settings["logdir"]
        for key in ("env", "encoder", "agent", "learner"):
            settings[key] = None if settings[key] is None else name_of(settings[key])
        settings["init_from"] = self.init_from and str(self.init_from)
        settings["env_kwargs"] = to_json(self.env_kwargs)
        for key in LISTS_OF_PARTS:
            settings[key] = [[name_of(wrapper), to_json(own)] for wrapper, own in settings[key]]
        name = algorithm_name(self.algorithm, type(self).__module__)
        return json.loads(json.dumps({"algorithm": name, **settings}))

    def rewards(self, batch: TemporalDictTensor) -> torch.Tensor:
        """The rewards `[B, T]` to learn from: with `clip_reward`, their signs."""
        return batch["_reward"].sign() if self.clip_reward else batch["_reward"]

    def fraction_remaining(self, step: int) -> float:
        """The share of the run that is still to come at `step`: from 1 down to 0."""
        return max(0.0, 1 - step / self.steps)

    def require(self, rule: str, *names: str) -> None:
        """Refuse settings that are not "at least 0", "at least 1", "above 0" or "from 0 to 1"."""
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
        """Refuse a change to the setting `name` while `other`, which it needs, is off."""
        value, needed = getattr(self, name), getattr(self, other)
        if value != getattr(type(self), name) and (needed is None or needed is False):
            flag = "--" + other.replace("_", "-")
            raise ValueError(
                f"{name} is {value!r}, which does nothing without {other}. Add {flag}."
            )

    _require, _require_with = require, require_with  # the names in users' copies of our algorithms

    def _check_own_parts(self) -> None:
        """Refuse `agent` and `critic_keys` where they, or a setting beside them, do nothing."""
        if self.agent is not None and not self.takes_agent:
            raise ValueError(
                f"{self.algorithm} builds its own networks, and takes no agent. Give it an encoder "
                "instead, or use reinforce, a2c, ppo, impala or dqn."
            )
        for name in NETWORK_SETTINGS if self.agent is not None else ():
            if (value := getattr(self, name, None)) != getattr(type(self), name, None):
                raise ValueError(
                    f"{name} is {value!r}, but it shapes the ready-made network, which agent "
                    f"replaces. Leave {name} out, and build that into your agent."
                )
        if self.critic_keys and not (self.takes_critic_keys and getattr(self, "baseline", True)):
            raise ValueError(
                f"critic_keys is {list(self.critic_keys)}, but {self.algorithm} has no separate "
                "critic here to show them to. Leave it out, or use an actor-critic such as ppo."
            )
        if self.critic_keys and self.share_encoder:
            raise ValueError(
                "With share_encoder the critic reads the policy's features, so it could not see "
                "critic_keys. Leave one of the two out."
            )


def require_within_limits(config: TrainingConfig) -> None:
    """Refuse a size that is beyond `LIMITS`."""
    widths = config.net_arch or ()
    sizes = [(name, getattr(config, name, 0), limit) for limit in LIMITS for name in LIMITS[limit]]
    sizes += [("A width of net_arch", max(widths, default=0), 8_192)]
    sizes += [("The length of net_arch", len(widths), _MOST_LAYERS)]
    for name, value, limit in sizes:
        if isinstance(value, int | float) and value > limit:
            raise ValueError(f"{name} is {value:,}, and the limit is {limit:,}. Give less.")


def seed_for(config: TrainingConfig, purpose: str) -> int:
    """A seed derived from the run's, so that training and evaluation share no episode."""
    return int(np.random.SeedSequence([config.seed, *purpose.encode()]).generate_state(1)[0])


def _as(kind: Any, name: str, value: Any) -> Any:
    """`value` as a plain value of the type `kind`, which JSON and checkpoints can hold."""
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if union else (kind,)
    kind, value = options[0], value.item() if isinstance(value, np.generic) else value
    if typing.get_origin(kind) is Literal:
        if value in typing.get_args(kind):
            return value
        raise ValueError(f"{name} is {value!r}. Give one of {list(typing.get_args(kind))}.")
    whole = type(value) is float and value.is_integer()  # such as 1e6
    if (kind, type(value)) in ((float, int), (Path, str)) or (kind is int and whole):
        return kind(value)
    if isinstance(value, options) and (kind is bool or not isinstance(value, bool)):
        return value
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    quotes = ", without quotes" * (isinstance(value, str) and kind in words)
    raise ValueError(f"{name} is {value!r}. Give {words.get(kind, kind.__name__)}{quotes}.")
