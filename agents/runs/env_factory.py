"""Makes a run's environments from its settings, for training, evaluation and video."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from batchers import VectorEnvs, env_spaces

from ..settings.config import TrainingConfig
from ..settings.families import family_of
from ..settings.names import is_id, name_of, resolve
from .teams import Teams
from .upgrades import Conventions
from .wrappers import (
    MaskInInfo,
    Wrappers,
    accepts_keyword,
    ends_at_lost_life,
    frame_stack_of,
    may_report_success,
    refuse_misleading_wrappers,
    registration,
    spec_with_code,
    with_success,
    with_whole_games,
    wrapped,
)

Env = gym.Env[Any, Any]


def env_source(env: Any) -> Any:
    """What the `env` setting refers to: an `EnvSpec`, a class, a function or a `VectorEnvs`."""
    if not is_id(env):
        return resolve("env", env)
    try:
        return spec_with_code(env)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv):
        env_spaces(env)  # this imports the id's module, or raises an error that explains the id
    return spec_with_code(env)


class EnvFactory:
    """Applies a run's keyword arguments, wrappers and time limit to its environment.

    The constructor makes the environment once, to read its spaces and to inspect its wrappers.

    Args:
        source: the result of `env_source(config.env)`.
        config: the run's settings.
        conventions: how the release that started the run interpreted those settings.

    Attributes:
        name: the environment's id or name.
        is_vector: whether it is a native vector environment.
        spaces: its observation space and its action space, with the wrappers applied.
        players: the names of the players, if it is a PettingZoo game.
        teams: the game's teams, or `None` without the `teams` setting.
        frame_stack: the number of images in a frame, if the frame is known to be a stack.
        may_report_success: whether its info dict may have `is_success`.
    """

    players: list[str]
    frame_stack: int | None

    def __init__(self, source: Any, config: TrainingConfig, conventions: Conventions) -> None:
        self._source, self._config, self._conventions = source, config, conventions
        self.name = name_of(config.env)
        self.is_vector = config.vector or isinstance(source, VectorEnvs)
        if config.vector and not isinstance(source, EnvSpec):
            raise ValueError(
                f"vector is on, but {self.name} is not a Gymnasium id. Leave vector out, and give "
                "a VectorEnvs as env."
            )
        # `_inspect` sets these three.
        self.may_report_success = self._ends_at_lost_life = self._has_mask_method = False
        self.teams: Teams | None = None
        if teams := getattr(config, "teams", ()):
            self.teams = self._read_teams(teams)
        self.spaces = self._read_spaces(training=False)
        if config.train_wrappers and (trained := self._read_spaces(training=True)) != self.spaces:
            raise ValueError(
                f"train_wrappers change the spaces from {self.spaces} to {trained}, so the agent "
                "could not be evaluated without them. Move those that change a space to wrappers."
            )

    def for_batcher(self, training: bool) -> Any:
        """The `env` argument of a batcher. Only `training` applies the `train_wrappers`."""
        config, wrappers = self._config, self._wrappers(training)
        if isinstance(self._source, VectorEnvs):
            return _wrapped_vector(self._source.make, config.env_kwargs, wrappers)
        if config.vector:
            native = gym.VectorizeMode.VECTOR_ENTRY_POINT
            make = functools.partial(gym.make_vec, self._source, vectorization_mode=native)
            return _wrapped_vector(make, self._vector_keywords(), wrappers)
        if not (wrappers or config.env_kwargs):
            return config.env if isinstance(self._source, EnvSpec) else self._source
        return self._named(self._maker(wrappers, config.env_kwargs))

    def for_batcher_with_success(self, training: bool) -> Any:
        """Like `for_batcher`, and adds `SuccessInInfo` if the environment may report success."""
        if not self.may_report_success:
            return self.for_batcher(training)
        make = self._maker(self._wrappers(training), self._config.env_kwargs)
        return self._named(functools.partial(with_success, make))

    def single_env(self, render: bool = False) -> Env:
        """Make one environment with the wrappers of evaluation, which can `render` RGB arrays."""
        if self.is_vector:
            raise ValueError(
                f"{self.name} was trained as a vector environment, which cannot be recorded. In "
                "Python, give record_video a single environment with the same observations: "
                "env=lambda: MyEnv()."
            )
        keywords = self._config.env_kwargs
        if render and self._accepts_render_mode():
            keywords = keywords | {"render_mode": "rgb_array"}
        env: Env = self._maker(self._wrappers(training=False), keywords)()
        if render and getattr(env, "render_mode", None) != "rgb_array" and _renders_rgb(env):
            env.unwrapped.render_mode = "rgb_array"  # its constructor has no such argument
        return env

    def time_limit(self, otherwise: int | None = None) -> int | None:
        """A batcher's `max_episode_steps`: the run's, or `otherwise` if the id has none either."""
        if self._config.max_episode_steps:
            # A native vector environment gets the limit as a keyword argument instead.
            return None if self._config.vector else self._config.max_episode_steps
        return None if self.has_time_limit else otherwise

    @property
    def has_time_limit(self) -> bool:
        """Whether the run's settings or the environment's id set a time limit."""
        registered = isinstance(self._source, EnvSpec) and self._source.max_episode_steps
        return bool(self._config.max_episode_steps or registered)

    def registration(self) -> dict[str, str]:
        """A description of how the id is registered. It is empty if there is no id."""
        return registration(self._source) if isinstance(self._source, EnvSpec) else {}

    def entry_point(self) -> Any:
        """The class or function that makes the environment itself."""
        return getattr(self._source, "entry_point", getattr(self._source, "make", self._source))

    def wrapper_classes(self) -> list[Any]:
        """The classes and functions that wrap the environment in training."""
        return [wrapper for wrapper, _ in self._wrappers(training=True)]

    def _maker(self, wrappers: Wrappers, keywords: dict[str, Any]) -> Callable[[], Any]:
        """A function that makes one wrapped environment, and that can be sent to a worker."""
        shows_limit = self._conventions.wrappers_see_time_limit
        limit = self._config.max_episode_steps if shows_limit else None
        return functools.partial(wrapped, self._base_maker(), keywords, wrappers, limit)

    def _base_maker(self) -> Callable[..., Any]:
        """A function that makes one environment without the run's wrappers."""
        if not isinstance(self._source, EnvSpec):
            return self._source
        # The run's time limit replaces the id's, which -1 turns off. The batcher applies the run's
        # limit outside the wrappers.
        limit = -1 if self._config.max_episode_steps else None
        return functools.partial(
            gym.make, self._source, max_episode_steps=limit, disable_env_checker=True
        )

    def _named(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """Give `make` the environment's name, which appears in a worker's error messages."""
        make.__name__ = self.name
        return make

    def _vector_keywords(self) -> dict[str, Any]:
        """The keyword arguments of a native vector environment. Atari's match our preset."""
        keywords, limit = self._config.env_kwargs, self._config.max_episode_steps
        if family_of(self.name) != "Atari":
            return keywords | ({"max_episode_steps": limit} if limit else {})
        defaults = {"reward_clipping": False}
        defaults["use_fire_reset"] = self._conventions.atari_vector_presses_fire
        frames = limit and limit * (self._source.kwargs | keywords).get("frameskip", 4)
        return defaults | keywords | ({"max_num_frames_per_episode": frames} if frames else {})

    def _wrappers(self, training: bool) -> Wrappers:
        settings = ["wrappers", "train_wrappers"] if training else ["wrappers"]
        wrappers = [
            (resolve(setting, wrapper), keywords)
            for setting in settings
            for wrapper, keywords in getattr(self._config, setting)
        ]
        if self._ends_at_lost_life and not training:
            wrappers.append((with_whole_games, {}))
        if self._has_mask_method:
            wrappers.append((MaskInInfo, {}))
        if self.teams:
            from .padded_games import padded_game

            wrappers.append((padded_game, {"teams": self.teams}))
        return wrappers

    def _read_teams(self, teams: Sequence[Sequence[str]]) -> Teams:
        if self.is_vector:
            return Teams(teams, None, self.name)  # which raises
        with contextlib.closing(self.single_env()) as game:
            return Teams(teams, game, self.name)

    def _read_spaces(self, training: bool) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """Make one environment, inspect it, and return its spaces."""

        def inspected(env: Any) -> Any:
            self._inspect(env, training)
            return env

        source = self.for_batcher(training)
        if isinstance(source, VectorEnvs):
            return env_spaces(_wrapped_vector(source.make, {}, [(inspected, {})]))
        make = self._base_maker() if isinstance(source, str) else source
        return env_spaces(lambda: inspected(make()))

    def _inspect(self, env: Any, training: bool) -> None:
        """Check the wrappers of `env`, and record what can only be read from an instance."""
        if self._conventions.refuses_misleading_parts:
            refuse_misleading_wrappers(env, self.name, training)
            self._ends_at_lost_life |= ends_at_lost_life(env)
        if not self.is_vector:
            self.may_report_success |= may_report_success(env)
        self.players = [str(player) for player in getattr(env, "possible_agents", ())]
        self.frame_stack = frame_stack_of(env)
        if self._config.action_mask and isinstance(env, gym.Env) and not self.is_vector:
            self._has_mask_method = env.has_wrapper_attr("action_masks")

    def _accepts_render_mode(self) -> bool:
        if not isinstance(self._source, EnvSpec):
            return accepts_keyword(self._source, "render_mode")
        with contextlib.closing(self.single_env()) as env:
            return _renders_rgb(env) and accepts_keyword(self.entry_point(), "render_mode")


def _renders_rgb(env: Env) -> bool:
    return "rgb_array" in env.metadata.get("render_modes", ())


def _wrapped_vector(make: Callable[..., Any], keywords: dict[str, Any], wrappers: Wrappers) -> Any:
    """A `VectorEnvs` that applies `keywords` and `wrappers`. It takes a `seed` if `make` does."""

    @functools.wraps(make, updated=())  # this copies the signature of `make`
    def make_wrapped(n: int, **seed: int) -> Any:
        return wrapped(functools.partial(make, n, **seed), keywords, wrappers)

    return VectorEnvs(make_wrapped)
