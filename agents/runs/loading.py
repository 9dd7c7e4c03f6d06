"""From a run folder back to its task and its agent."""

from pathlib import Path
from typing import Any, Literal

import torch

from batchers import Agent

from ..networks import ActorCritic, DeterministicAgent, DistillationAgent, QAgent
from .checkpoints import load_checkpoint
from .config import TrainingConfig
from .folder import Folder, load_part, read_config
from .names import BUILT_IN, algorithm_module, require_trusted
from .task import Task

Checkpoint = Literal["last", "best"]

_AGENTS = {
    agent.__name__: agent for agent in (ActorCritic, QAgent, DeterministicAgent, DistillationAgent)
}
_PARTS = ("env", "encoder", "wrappers", "train_wrappers")
_TASK = ("env", "encoder", "wrappers", "env_kwargs", "vector", "info_keys", "action_mask")


def load_agent(
    folder: Folder, checkpoint: Checkpoint = "last", *, trust: bool = False, **parts: Any
) -> Agent:
    """The agent of a run, with its last weights or with those that scored best.

    Args:
        folder: the run's.
        checkpoint: which weights.
        trust: call whatever its settings name. Otherwise only environment, wrapper and module
            classes are called, and functions from your own files outside that folder.
        parts: `env`, `encoder` or `wrappers`, in place of the run's: for one that had no name.
    """
    return load_run(folder, checkpoint, trust, parts)[0]


def load_run(
    folder: Folder, checkpoint: Checkpoint, trust: bool, parts: dict[str, Any]
) -> tuple[Agent, Task]:
    """The agent of a run, and its task without the wrappers that are for training alone."""
    if checkpoint not in ("last", "best"):
        raise ValueError(f'checkpoint is {checkpoint!r}. Give "last" or "best".')
    settings = with_parts(read_config(folder), parts) | {"train_wrappers": []}
    if not trust:
        require_trusted(settings, Path(folder))
    algorithm, file = settings.pop("algorithm"), Path(folder, f"{checkpoint}.pt")
    saved = load_checkpoint(file)
    with torch.random.fork_rng(devices=[]):
        if algorithm in BUILT_IN:
            used = {key: settings[key] for key in (*_TASK, "max_episode_steps") if key in settings}
            task = Task(TrainingConfig.from_dict(used))
            own = {"encoder": task.network_settings()["encoder"]}
            agent = _AGENTS[saved["agent_class"]](*task.spaces, **saved["agent_arguments"], **own)
        else:  # only the user's own algorithm knows how its agent is built
            module = algorithm_module(algorithm)
            config = module.Config.from_dict(settings | {"device": "cpu"})
            task = Task(config)
            agent = module.Learner(config, task).agent
    load_part(agent, saved["agent"], file)
    return agent, task


def with_parts(settings: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A run's `settings`, with the objects that were given again in place of their names."""
    for name in parts:
        if name not in _PARTS:
            raise TypeError(f'There is no argument "{name}". The parts are {", ".join(_PARTS)}.')
    given = {name: part for name, part in parts.items() if part is not None}
    return settings | given | ({"vector": False} if callable(given.get("env")) else {})
