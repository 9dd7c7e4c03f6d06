"""Builds the learner and the agent that the settings name: the ready-made ones, or the user's."""

import inspect
from typing import Any, TypeVar

from batchers import Agent, DictTensor

from ..networks import ActorCritic, QAgent
from ..networks.agent_contract import check_actor_critic, check_q_agent
from ..networks.user_agent import UserActorCritic, UserQAgent
from ..settings.config import TrainingConfig
from ..settings.names import name_of, resolve
from .learner import BaseLearner
from .task import Task
from .team_learner import TeamLearner

AnyLearner = TypeVar("AnyLearner", bound=BaseLearner)


def make_learner(learner_class: type[AnyLearner], config: TrainingConfig, task: Task) -> AnyLearner:
    """An instance of `learner_class`, or of the subclass that the `learner` setting names.

    With teams, it is a `TeamLearner` that holds one such instance for each team.
    """
    chosen = user_learner_class(config) or learner_class
    if not (inspect.isclass(chosen) and issubclass(chosen, learner_class)):
        raise ValueError(
            f"learner is {name_of(chosen)}, which is not a subclass of this algorithm's Learner. "
            f"Derive it from {learner_class.__module__}.{learner_class.__name__}."
        )
    make: Any = chosen
    learner: Any = TeamLearner(make, config, task) if task.teams else make(config, task)
    return learner


def user_learner_class(config: TrainingConfig) -> Any:
    """The class that the `learner` setting names, or `None`. In `dpo` it may name an algorithm."""
    names_algorithm = type(config).learner is not None and config.learner in ("ppo", "a2c", "trpo")
    return None if config.learner is None or names_algorithm else resolve("learner", config.learner)


def build_actor_critic(config: Any, task: Task, needs_value: bool = True) -> tuple[Any, Any]:
    """Returns the agent to save, and a view of it with `ActorCritic`'s methods for the loss.

    Both are the same `ActorCritic`, unless the `agent` setting names the user's agent.
    """
    if config.agent is None:
        has_critic = getattr(config, "baseline", needs_value)
        agent = ActorCritic(
            *task.spaces, config.hidden_size, _cell(config), has_critic,
            **task.network_settings(), critic_encoder=task.critic_encoder(),
            share_encoder=config.share_encoder, log_std_init=config.log_std_init,
        ).to(config.device)  # fmt: skip
        return agent, agent
    model = UserActorCritic(task.own_agent(), list(task.example), task.spaces[1]).to(config.device)
    check_actor_critic(model, task.example.to(config.device), needs_value)
    _require_state_if_recurrent(config, model)
    return model.agent, model


def build_q_agent(config: Any, task: Task) -> tuple[Any, Any]:
    """Returns the agent to save, and a view of it with `QAgent`'s methods for the loss."""
    if config.agent is None:
        agent = QAgent(
            *task.spaces, config.hidden_size, config.normalize_observation,
            **task.network_settings(), cell=_cell(config),
        ).to(config.device)  # fmt: skip
        return agent, agent
    model = UserQAgent(task.own_agent(), list(task.example), task.spaces[1]).to(config.device)
    check_q_agent(model, task.example.to(config.device))
    _require_state_if_recurrent(config, model)
    return model.agent, model


def is_recurrent(agent: Agent) -> bool:
    """Whether `agent` has a hidden state, so that it must learn from whole sequences."""
    return bool(agent.initial_state(DictTensor({}), 1))


def _cell(config: Any) -> Any:
    return config.cell if getattr(config, "recurrent", False) else None


def _require_state_if_recurrent(config: Any, model: Agent) -> None:
    if getattr(config, "recurrent", False) and not is_recurrent(model):
        raise ValueError(
            "recurrent is on, but the agent has no initial_state. Leave recurrent out: an agent "
            "of your own is recurrent exactly when it has a state."
        )
