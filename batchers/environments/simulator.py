"""The interface between the rollout loop and a worker's environments."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..data.arrays import Array, Arrays, numeric
from ..data.schema import Schema, received
from .actions import Actions
from .env_state import EnvState
from .infos import Infos
from .making import EnvMaker, Spaces
from .spaces import leaves

TOO_LONG = "an episode was too long for all its actions to be kept"
_ONE = np.array(1)  # NumPy adds an array faster than a Python int


class Record(Protocol):
    """The current step, with one entry per running environment (see `worker/record.py`).

    An *index* is a position in the record's arrays, and `envs[index]` is that environment's number.
    """

    envs: list[int]
    observation: Arrays
    output: Arrays
    next_observation: Arrays
    terminated: Array
    truncated: Array
    episode_return: Array
    episode_length: Array
    ended: Array | None
    kept: Array | None
    row: Array
    starting: bool

    def make_room(self, observed: Arrays) -> None: ...
    def skip(self, indices: Array) -> None: ...


class NotRestored(Exception):
    """Raised when saved episodes cannot be restored. The message gives the reason."""


def diverged(env: Any) -> NotRestored:
    """The error for a replay that did not reproduce the saved episode."""
    return NotRestored(
        f"the same random numbers and actions took {env} somewhere else. Either it has changed, or "
        "it depends on more than its np_random and the episode's actions. Give the environment or "
        "wrapper that keeps such state the methods state_dict and load_state_dict"
    )


class Simulator(ABC):
    """n environments behind a batched interface. An episode starts only when `reset` is called.

    Values are copied as soon as an environment returns them, since many reuse their arrays.

    Once `open` has been called, `spaces` holds the observation and action spaces, `frames` the
    leaves of the observation space, `actions` the action converter, and `schema` the columns of a
    step.
    """

    can_pause = True  # whether some environments can be left out while the others step
    n_players = 0  # players per multi-agent game; 0 for single-agent environments

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        self.n = n
        self.infos = Infos(info_keys)
        self.busy: int | None = None  # the environment being called, for error messages
        self.states: list[EnvState] = []  # once open, one per directly accessible environment
        self.options: dict[int, Arrays] = {}  # by environment: its last reset's numeric options
        # Whether to record how each episode started, so that it can be replayed.
        self.resumable = False
        self.core: Any = None  # once open, one of the environments without its wrappers

    @abstractmethod
    def open(self, make: EnvMaker, entropy: Sequence[int]) -> None:
        """Make the n environments. `entropy` seeds those that take a seed when they are made."""

    @abstractmethod
    def begin(self, seed: int) -> None:
        """Abandon all running episodes. `seed` is used only by a vector environment."""

    @abstractmethod
    def reset(self, record: Record, indices: Array, seeds: Array | None, options: Arrays) -> None:
        """Start episodes at these `indices` of `record`, and write their first observations.

        `seeds` and `options` have one entry for each of `indices`.
        """

    @abstractmethod
    def step(self, record: Record) -> None:
        """Take the actions in `record.output`, and write what they produced."""

    @abstractmethod
    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        """Everything needed to bring new environments to the current step of `record`.

        `steps` holds the steps so far of the episode at each index, as `worker/history.py` keeps
        them. It is `None` if some of them have been discarded.
        """

    @abstractmethod
    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> list[Arrays] | None:
        """Bring the environments to the observations of `record`, or raise `NotRestored`.

        `environments` is the result of `save_environments`. Returns the `steps` that `state_dict`
        was given.
        """

    def save_environments(self) -> dict[str, Any]:
        """The state that lasts across episodes (see `env_state.py`), and `problems` saving it."""
        problems: list[str] = []
        members = [env_state.state_dict(problems) for env_state in self.states]
        return {"members": members, "problems": problems}

    def load_environments(self, environments: dict[str, Any]) -> None:
        """Restore the result of `save_environments`."""
        for env, env_state in enumerate(self.states):
            self.busy = env
            env_state.load_state_dict(environments["members"][env])
        self.busy = None

    @abstractmethod
    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """Get each environment's attribute `name` through any wrappers, and call it if callable."""

    @abstractmethod
    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        """Set each environment's attribute `name` to the corresponding entry of `values`."""

    @abstractmethod
    def close(self) -> None:
        """Close every environment, even if some of them raise."""

    def _note_options(self, env: int, options: Arrays) -> None:
        if options:
            self.options[env] = numeric(options)
        else:
            self.options.pop(env, None)

    def _set_spaces(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.frames = leaves(spaces[0], "frame")
        self.actions = Actions(spaces[1])
        frames = [(leaf.key, leaf.dtype.str, leaf.shape) for leaf in self.frames]
        actions = [(received(leaf.key), leaf.dtype.str, leaf.shape) for leaf in self.actions.leaves]
        observed = (*frames, ("reward", "f4", ()), ("episode_start", "?", ()), *actions)
        self.schema = Schema(observed, outputs=(), clipped=self.actions.clipped)
        self._zero_at_start = ["reward", *(key for key, _, _ in actions)]

    def _mark_start(self, record: Record, observation: Arrays, indices: int | Array) -> None:
        """Mark these entries of `observation` (the current or the next) as episode starts."""
        for key in self._zero_at_start:
            observation[key][indices] = 0
        observation["episode_start"][indices] = record.starting = True
        record.episode_return[indices] = record.episode_length[indices] = 0

    def _count_step(self, record: Record) -> None:
        record.episode_return += record.next_observation["reward"]
        record.episode_length += _ONE


def scalar_reward(reward: Any) -> float:
    """Convert a reward to a float. Raises unless it is a single number."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"The reward is {reward!r}, not one number. Return a float, and put anything else "
            "in the info dict, where info_keys can ask for it."
        )
    return float(array.item())


def reset_options(options: Arrays) -> dict[str, Any]:
    """One row of `env_info` as `reset` gets it: copies, with single values as Python objects."""
    return {
        k: array.copy() if array.ndim else copy.deepcopy(array.item())
        for k, array in options.items()
    }


def call_or_get(attribute: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call `attribute` with a deep copy of the arguments, or return it if it is not callable."""
    if not callable(attribute):
        return attribute
    arguments, keywords = copy.deepcopy((arguments, keywords))
    return attribute(*arguments, **keywords)
