"""What the step loop needs of a worker's environments, however they are stepped."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..data.arrays import Array, Arrays
from ..data.schema import Schema, received
from .actions import Actions
from .env_state import EnvState
from .infos import Infos
from .making import EnvMaker, Spaces
from .spaces import leaves

TOO_LONG = "an episode was too long for all its actions to be kept"
_ONE = np.array(1)  # NumPy adds an array faster than it does a Python int


class Record(Protocol):
    """What a simulator reads and writes of the current step. `worker/record.py` explains each."""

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
    def skip(self, places: Array) -> None: ...


class NotRestored(Exception):
    """Raised when saved episodes cannot be restored. The message gives the reason."""


def diverged(env: Any) -> NotRestored:
    """The error for a replay that did not repeat the saved episode."""
    return NotRestored(
        f"the same random numbers and actions took {env} somewhere else. It has changed, or it "
        "depends on more than its np_random and the episode's actions: have the environment or "
        "wrapper that keeps such state save it with the methods state_dict and load_state_dict"
    )


class Simulator(ABC):
    """n environments behind a batched interface. An episode starts when `reset` says so.

    Values are copied the moment an environment returns them, since many reuse their arrays.
    """

    can_pause = True  # whether some environments can stand still while the others step
    n_players = 0  # in each environment, if they are games of several

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        self.n = n
        self.infos = Infos(info_keys)
        self.busy: int | None = None  # the environment being called, for error messages
        self.states: list[EnvState] = []  # once open, one per environment that can be reached
        self.options: dict[int, Arrays] = {}  # by environment: those of its last reset, if any
        self.resumable = False  # whether to note how each episode began, so that it can be replayed
        self.core: Any = None  # once open, one of the environments without its wrappers

    @abstractmethod
    def open(self, make: EnvMaker, entropy: Sequence[int]) -> None:
        """Make the n environments. `entropy` is for a simulator that is seeded when it is made."""

    @abstractmethod
    def begin(self, seed: int) -> None:
        """Give up every running episode. `seed` is for a simulator that takes one for them all."""

    @abstractmethod
    def reset(self, record: Record, places: Array, seeds: Array | None, options: Arrays) -> None:
        """Start episodes at these `places` of `record`, and write their first observations.

        `seeds` and `options` have one entry for each of `places`.
        """

    @abstractmethod
    def step(self, record: Record) -> None:
        """Take the actions in `record.output`, and write what they produced."""

    @abstractmethod
    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        """How to bring new environments to where the episodes of `record` are.

        `steps` are those of each place's episode so far, as `worker/history.py` keeps them, or
        `None` if some were forgotten.
        """

    @abstractmethod
    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> list[Arrays] | None:
        """Bring the environments to the observations of `record`, or raise `NotRestored`.

        `environments` is what `save_environments` gave. Returns the `steps` of `state_dict`.
        """

    def save_environments(self) -> dict[str, Any]:
        """What outlasts an episode (see `env_state.py`), and the `problems` in saving it."""
        problems: list[str] = []
        members = [own.state_dict(problems) for own in self.states]
        return {"members": members, "problems": problems}

    def load_environments(self, environments: dict[str, Any]) -> None:
        """Go back to what `save_environments` gave."""
        for env, own in enumerate(self.states):
            self.busy = env
            own.load_state_dict(environments["members"][env])
        self.busy = None

    @abstractmethod
    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """Each environment's attribute `name`, called if it can be, through any wrappers."""

    @abstractmethod
    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        """Give each environment's attribute `name` its own of `values`."""

    @abstractmethod
    def close(self) -> None:
        """Close every environment, even if some fail to."""

    def _note_options(self, env: int, options: Arrays) -> None:
        if options:
            self.options[env] = options
        else:
            self.options.pop(env, None)

    def _describe(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.frames = leaves(spaces[0], "frame")
        self.actions = Actions(spaces[1])
        frames = [(leaf.key, leaf.dtype.str, leaf.shape) for leaf in self.frames]
        actions = [(received(leaf.key), leaf.dtype.str, leaf.shape) for leaf in self.actions.leaves]
        observed = (*frames, ("reward", "f4", ()), ("episode_start", "?", ()), *actions)
        self.schema = Schema(observed, outputs=(), clipped=self.actions.clipped)
        self._zero_at_start = ["reward", *(key for key, _, _ in actions)]

    def _mark_start(self, record: Record, observation: Arrays, places: int | Array) -> None:
        """Make `observation`, one of the record's two, an episode's first at these places."""
        for key in self._zero_at_start:
            observation[key][places] = 0
        observation["episode_start"][places] = record.starting = True
        record.episode_return[places] = record.episode_length[places] = 0

    def _count_step(self, record: Record) -> None:
        record.episode_return += record.next_observation["reward"]
        record.episode_length += _ONE


def one_number(reward: Any) -> float:
    """A reward as a float."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"The reward is {reward!r}, not one number. Return a float, and put anything else "
            "in the info dict, where info_keys can ask for it."
        )
    return float(array.item())


def called(attribute: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`attribute`, or what it returns for its own copy of the arguments, if it is callable."""
    if not callable(attribute):
        return attribute
    arguments, keywords = copy.deepcopy((arguments, keywords))
    return attribute(*arguments, **keywords)
