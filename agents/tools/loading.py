"""From a run folder back to its task and its agent."""

from pathlib import Path
from typing import Any, Literal

from batchers import Agent

from ..networks import ActorCritic, DeterministicAgent, DistillationAgent, QAgent, SquashedAgent
from ..runs.attributes import load_module_attributes
from ..runs.checkpoints import load_checkpoint
from ..runs.folder import Folder, as_python, load_part, read_config
from ..runs.global_rng import own_turn
from ..runs.task import Task
from ..settings.config import TrainingConfig
from ..settings.names import BUILT_IN, PARTS, algorithm_module, require_trusted

Checkpoint = Literal["last", "best"]

_AGENTS: dict[str, Any] = {
    agent.__name__: agent
    for agent in (ActorCritic, QAgent, DeterministicAgent, DistillationAgent, SquashedAgent)
}
_TASK = (
    "env",
    "encoder",
    "wrappers",
    "env_kwargs",
    "vector",
    "image_layout",
    "info_keys",
    "action_mask",
    "max_episode_steps",
)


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
    settings = with_parts(as_python(read_config(folder)), parts)
    file = Path(folder, f"{checkpoint}.pt")
    saved = load_checkpoint(file)
    settings["train_wrappers"] = []
    if saved["format_version"] < 3:
        del settings["algorithm"]  # which was a label then, and no module's name
    if not trust:
        require_trusted(settings, Path(folder))
    module = _own_algorithm(settings.pop("algorithm", None))
    with own_turn():
        if module:  # only the user's own algorithm knows how its agent is built
            config = module.Config.from_dict(settings | {"device": "cpu"})
            task = Task(config, saved)
            agent = module.Learner(config, task).agent
        elif saved["agent_class"] in _AGENTS:
            config = TrainingConfig.from_dict({k: settings[k] for k in _TASK if k in settings})
            task = Task(config, saved)
            arguments = saved["agent_arguments"] | {"encoder": task.network_settings()["encoder"]}
            agent = _AGENTS[saved["agent_class"]](*task.spaces, **arguments)
        else:
            raise ValueError(
                f"{file} holds a {saved['agent_class']}, which is no agent of batchers. Run from "
                "the folder that holds its algorithm's module. Or build the agent, and give its "
                'load_state_dict the "agent" entry of torch.load(file).'
            )
    if parts.get("env") is None and (difference := task.difference(saved)):
        raise ValueError(
            f"{difference} Register it as it was. To play the new one all the same, give its id as "
            "--env, or as env= in Python."
        )
    load_part(agent, saved["agent"], file)
    load_module_attributes(agent, saved.get("network_attributes", {}).get("agent", {}))
    return agent, task


def _own_algorithm(name: str | None) -> Any:
    """The user's module of this name, if there is one. An algorithm from a notebook has none."""
    try:
        return None if name is None or name in BUILT_IN else algorithm_module(name)
    except ValueError:
        return None


def with_parts(settings: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """A run's `settings`, with the objects that were given again in place of their names."""
    for name in parts:
        if name not in PARTS:
            raise TypeError(f'There is no argument "{name}". The parts are {", ".join(PARTS)}.')
    given = {name: part for name, part in parts.items() if part is not None}
    return settings | given | ({"vector": False} if callable(given.get("env")) else {})
