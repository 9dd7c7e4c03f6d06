"""The messages between a batcher and its workers. Steps and weights go through `Memory` instead."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..compile.graph import Example, Graph
from ..core.agent import Agent
from ..data.arrays import Array, Arrays
from ..data.schema import Schema
from ..environments.infos import Missing
from ..environments.making import EnvMaker, Spaces
from ..weights.layout import WeightLayout


class WorkerError(RuntimeError):
    """A worker raised an exception or died. The message names it, its environment and the cause."""

    __module__ = "batchers"


@dataclass
class Setup:
    """Everything that a worker needs in order to start."""

    worker: int
    envs: range  # the indices of its environments among all of the batcher's
    make_env: EnvMaker
    info_keys: tuple[str, ...]
    agent: Agent
    weight_layout: WeightLayout
    seed: tuple[int, ...]  # for the global random number generators of torch, NumPy and `random`
    n_local_workers: int  # how many workers are known to share its machine, itself included
    n_threads: int
    episode_limit: int
    device: torch.device  # where the agent runs
    compile: bool


class Request(NamedTuple):
    """One worker's part of an `execute`: some rows of the batch. Arrays have one entry per row."""

    seeds: list[int]
    agent_info: Arrays
    env_info: Arrays
    n_timesteps: int | None  # None plays every row to its end
    autoreset: bool  # whether a row continues with a new episode when one ends
    reset: bool  # whether to start new episodes instead of continuing the last request's
    env_seeds: Array | None = None  # for `env.reset`, if it is not to get `seeds`
    # The dispatcher fills in the rest.
    id: int = 0
    slot: int = 0  # which slot memory to write
    weights: int = 0  # which weight memory to read
    policy_version: int = 0
    running: list[int] | None = None  # for a replacement worker: the rows that had not finished
    graph: Graph | None = None  # for a worker that has paused because it needs this graph


class Inherited(NamedTuple):
    """A row's first `n_steps`, whose episode was reset with the `options` of an earlier request."""

    n_steps: int
    options: Arrays


class Reply(NamedTuple):
    """The answer to a request that has been played. The steps themselves are in its slot."""

    id: int
    schema: Schema
    n_steps: int
    lockstep: bool  # whether every row took every step
    first_state: Arrays  # the agent's state before each row's first step
    running: list[int]  # the rows that the next request can continue
    missing_keys: Missing | None  # the required info keys that have never appeared, if any
    inherited: dict[int, Inherited]  # the rows whose first episode had an earlier `env_info`


class NeedsGraph(NamedTuple):
    """The worker has paused. It answers every request with this until it receives the graph."""

    id: int
    example: Example


class Call(NamedTuple):
    """Asks a worker to call one of its methods, instead of playing steps."""

    id: int  # from the same counter as the ids of requests
    method: str
    arguments: tuple[Any, ...]


class Result(NamedTuple):
    """What a `Call` returned."""

    id: int
    value: Any


class Ready(NamedTuple):
    """A worker has created its environments."""

    spaces: Spaces
    n_players: int  # per environment; 0 if the environments are not multi-agent games
    # The module and name of each environment and wrapper class, if the worker has imported them in
    # its own process.
    env_classes: list[tuple[str, str]]


class Failure(NamedTuple):
    """A worker has raised an exception or died, for this reason."""

    reason: str


Command = Request | Call  # to a worker
Message = Ready | Reply | NeedsGraph | Result | Failure  # from a worker
