"""What a batcher and its workers say to each other. Steps and weights travel through `Memory`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..compile.graph import Example, Graph
from ..core.agent import Agent
from ..data.arrays import Arrays
from ..data.schema import Schema
from ..environments.infos import Missing
from ..environments.making import EnvMaker, Spaces
from ..weights.layout import WeightLayout


class WorkerError(RuntimeError):
    """A worker raised or died. The message names it, its environment, and the cause."""

    __module__ = "batchers"


@dataclass
class Setup:
    """All that a worker needs to start."""

    worker: int
    envs: range  # its share of the batcher's environments
    make_env: EnvMaker
    info_keys: tuple[str, ...]
    agent: Agent
    weight_layout: WeightLayout
    seed: tuple[int, ...]  # for the global generators of torch, NumPy and `random`
    n_neighbours: int  # the workers that are known to share its machine's memory, itself included
    n_threads: int
    episode_limit: int
    device: torch.device  # where the agent plays
    compile: bool


class Request(NamedTuple):
    """One worker's share of an `execute`: some rows of the batch. Arrays have one entry per row."""

    seeds: list[int]
    agent_info: Arrays
    env_info: Arrays
    n_timesteps: int | None  # None plays every row to its end
    autoreset: bool  # whether a row goes on with a new episode when one ends
    reset: bool  # whether to start new episodes instead of going on with the last request's
    # The dispatcher fills in the rest.
    id: int = 0
    slot: int = 0  # which slot memory to write
    weights: int = 0  # which weight memory to read
    policy_version: int = 0
    running: list[int] | None = None  # for a replacement worker: the rows that had not finished
    graph: Graph | None = None  # for a worker that has paused for it


class Inherited(NamedTuple):
    """The first steps of a row, whose episode was reset with other options than the request's."""

    n_steps: int
    options: Arrays


class Reply(NamedTuple):
    """A request was played, and its steps are in its slot."""

    id: int
    schema: Schema
    n_steps: int
    lockstep: bool  # whether every row took every step
    first_state: Arrays  # the agent's state before each row's first step
    running: list[int]  # the rows that can go on
    missing_keys: Missing | None  # the required info keys that have never come, if any
    inherited: dict[int, Inherited]  # the rows whose first episode had an earlier `env_info`


class NeedsGraph(NamedTuple):
    """A worker has paused. Until the graph comes, this is its answer to every request."""

    id: int
    example: Example


class Call(NamedTuple):
    """Asks a worker for something other than steps: to call one of its methods."""

    id: int  # from the same count as the requests'
    method: str
    arguments: tuple[Any, ...]


class Result(NamedTuple):
    """What a call returned."""

    id: int
    value: Any


class Ready(NamedTuple):
    """A worker has made its environments."""

    spaces: Spaces
    n_players: int  # in each game, or 0 if its environments are no games
    env_classes: list[tuple[str, str]]  # by module and name, if it has imported them for itself


class Failure(NamedTuple):
    """A worker is gone, for this reason."""

    reason: str


Order = Request | Call  # to a worker
Message = Ready | Reply | NeedsGraph | Result | Failure  # from a worker
