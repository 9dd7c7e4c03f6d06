"""Rebuilds a run's task and agent from its folder."""

from pathlib import Path
from typing import Any, Literal, cast

from batchers import Agent

from ..networks import ActorCritic, DeterministicAgent, DistillationAgent, QAgent, SquashedAgent
from ..networks.team_agent import TeamAgent
from ..networks.user_agent import UserAgent
from ..runs.attributes import load_module_attributes
from ..runs.building import make_learner
from ..runs.checkpoints import load_checkpoint
from ..runs.folder import Folder, as_python, load_state, read_config
from ..runs.global_rng import exclusive_rng
from ..runs.task import Task
from ..runs.upgrades import upgraded_settings
from ..settings.config import TrainingConfig
from ..settings.names import BUILT_IN, algorithm_module, is_importable, with_parts
from ..settings.trust import require_trusted

Checkpoint = Literal["last", "best"]

_AGENTS: dict[str, Any] = {
    agent.__name__: agent
    for agent in (ActorCritic, QAgent, DeterministicAgent, DistillationAgent, SquashedAgent)
}
_TASK_SETTINGS = (  # the settings that decide the environment, and what the agent reads of it
    *("env", "env_kwargs", "wrappers", "vector", "max_episode_steps", "info_keys", "action_mask"),
    *("agent", "encoder", "image_layout", "critic_keys"),
)


class _AnyAlgorithm(TrainingConfig):
    """Holds the `_TASK_SETTINGS` settings, which the run's own algorithm has already accepted."""

    takes_agent = takes_critic_keys = True


def load_agent(
    folder: Folder, checkpoint: Checkpoint = "last", *, trust: bool = False, **parts: Any
) -> Agent:
    """The agent of a run, with its last weights or with those that scored best.

    Args:
        folder: the run folder.
        checkpoint: `"last"` or `"best"`.
        trust: allow the run's settings to call any code. By default they can only call environment,
            wrapper and module classes, and functions from your own files outside the run folder.
        parts: `env`, `wrappers`, `encoder`, `agent` or `learner`, to use instead of the run's. This
            is for trying another environment, or for passing something that has no importable name,
            such as a lambda. `env_kwargs` update the run's, or replace them if `env` is given too.
    """
    return load_run(folder, checkpoint, trust, parts)[0]


def load_run(
    folder: Folder, checkpoint: Checkpoint, trust: bool, parts: dict[str, Any]
) -> tuple[Agent, Task]:
    """Rebuild a run's agent and its task, without the parts that only training needs."""
    if checkpoint not in ("last", "best"):
        raise ValueError(f'checkpoint is {checkpoint!r}. Give "last" or "best".')
    settings = with_parts(as_python(read_config(folder)), parts)
    file = Path(folder, f"{checkpoint}.pt")
    saved = load_checkpoint(file)
    settings = upgraded_settings(settings, saved) | {"train_wrappers": [], "callbacks": []}
    if isinstance(name := settings.get("learner"), str) and not is_importable(name):
        del settings["learner"]  # it is only needed if it builds a different agent
    if not trust:
        require_trusted(settings, Path(folder))
    with exclusive_rng():
        agent, task = _build(settings, saved, file)
    if parts.get("env") is None and (difference := task.difference(saved)):
        raise ValueError(
            f"{difference} Register it as it was. To use the new one anyway, give its id as --env, "
            "or as env= in Python."
        )
    load_state(agent, saved["agent"], file)
    attributes = saved["network_attributes"].get("agent", {})
    load_module_attributes(agent, attributes, saved.get("spaces") == str(task.spaces))
    return agent, task


def policy_of(agent: Agent, task: Task) -> Agent:
    """A module that shares the weights of `agent` and acts as it does, without our critic."""
    if task.teams:
        pairs = zip(cast(TeamAgent, agent).teams, task.team_tasks, strict=True)
        return task.team_agent([policy_of(*pair) for pair in pairs])
    if task.has_own_agent:
        return UserAgent(agent, list(task.example)).eval()
    if type(agent) is not ActorCritic:
        return agent
    policy = agent.for_acting()
    policy.critic = policy.value = None
    return policy


def _build(settings: dict[str, Any], saved: dict[str, Any], file: Path) -> tuple[Agent, Task]:
    """The agent with its initial weights, and its task."""
    name, settings = settings["algorithm"], {k: v for k, v in settings.items() if k != "algorithm"}
    module = algorithm_module(name) if name in BUILT_IN else _user_algorithm(name)
    # Only the learner knows how to build the agent of a user's algorithm or learner, or of teams.
    if module and (name not in BUILT_IN or settings.get("learner") or settings.get("teams")):
        config = module.Config.from_dict(settings | {"device": "cpu"})
        task = Task(config, saved)
        return make_learner(module.Learner, config, task).agent, task
    task = Task(
        _AnyAlgorithm.from_dict({k: settings[k] for k in _TASK_SETTINGS if k in settings}), saved
    )
    if settings.get("agent"):
        return task.own_agent(), task
    if saved["agent_class"] not in _AGENTS:
        raise ValueError(
            f"{file} holds a {saved['agent_class']}, which is not one of batchers' agents. Run "
            "from the folder that holds the module of its algorithm or learner. Or build the "
            'agent, and pass torch.load(file)["agent"] to its load_state_dict.'
        )
    arguments = saved["agent_arguments"] | {"encoder": task.network_settings()["encoder"]}
    if saved["agent_class"] == "ActorCritic":
        arguments["critic_encoder"] = task.critic_encoder()
    return _AGENTS[saved["agent_class"]](*task.spaces, **arguments), task


def _user_algorithm(name: str) -> Any:
    """The user's module of this name, if there is one. An algorithm from a notebook has none."""
    try:
        return algorithm_module(name)
    except ValueError:
        return None
