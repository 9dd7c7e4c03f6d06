"""IMPALA (Espeholt et al., 2018): an actor-critic whose workers never wait for the learner.

Several requests are in flight at once, so each batch comes from a behaviour policy μ that is a few
updates older than the learner's π. V-trace corrects the critic's target v and the advantage A with
the clipped importance ratio π(a|s) / μ(a|s). The learner takes one gradient step per batch, on

    L = -mean(A log π(a|s)) + vf_coef mean((V(s) - v)²) - ent_coef mean(H(π))

The policy lag is fixed and does not depend on timing, so the same seed gives the same weights.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import TemporalDictTensor, replay
from batchers.agents.networks import ActorCritic, explained_variance, gradient_step
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    build_actor_critic,
    train_on_policy,
)
from batchers.losses import entropy_loss, policy_gradient_loss, value_loss
from batchers.returns import vtrace

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """IMPALA, for any action space."""

    algorithm = "impala"
    takes_agent = takes_critic_keys = takes_ranks = True
    steps: int = 500_000
    """The number of environment steps to train for. The last batch may exceed it."""
    n_envs: int = 32
    """The number of parallel environments."""
    n_timesteps: int = 16
    """Steps per environment in a rollout. Backpropagation through time is truncated to this."""
    max_pending: int = 3
    """The number of rollout requests in flight. The policy lag is max_pending - 1 updates."""
    gamma: float = 0.99
    """The discount factor."""
    rho_bar: float = 1.0
    """V-trace's clipping threshold for the importance ratio that weights a step's TD error."""
    c_bar: float = 1.0
    """V-trace's clipping threshold for the trace that carries later TD errors back to a step."""
    learning_rate: float = 2e-3
    """Adam's learning rate, which decays linearly to 0 over the run."""
    reward_scale: float = 0.05
    """Scales the rewards, except in logs. The critic learns best when values stay below 10."""
    ent_coef: float = 0.0
    """The coefficient of the entropy bonus."""
    vf_coef: float = 0.5
    """The coefficient of the value loss."""
    max_grad_norm: float = 0.5
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    hidden_size: int = 64
    """The width of the two hidden layers of the policy and of the critic."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""
    recurrent: bool = False
    """Use a recurrent network, whose hidden state carries information between steps."""
    cell: Literal["gru", "lstm"] = "gru"
    """The type of recurrent layer, with --recurrent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "n_envs", "n_timesteps", "max_pending", "hidden_size")
        self.require("at least 0", "learning_rate", "ent_coef", "vf_coef", "c_bar")
        self.require("from 0 to 1", "gamma")
        self.require("above 0", "max_grad_norm", "reward_scale", "rho_bar")
        self.require_with("cell", "recurrent")


def losses(agent: ActorCritic, batch: TemporalDictTensor, config: Config) -> dict[str, Tensor]:
    """The three unweighted terms of the loss, and the critic's explained variance."""
    out, mask = replay(agent, batch, bootstrap=True), batch.mask()
    log_prob = agent.log_prob(out, batch)
    log_ratio = log_prob - agent.log_prob(
        output=batch, actions=batch
    )  # the batch holds the parameters of μ
    target, advantage = vtrace(
        batch, out["value"], out["_value"], log_ratio, config.gamma, rho_bar=config.rho_bar,
        c_bar=config.c_bar, reward=config.reward_scale * config.rewards(batch),
    )  # fmt: skip
    return {
        "policy_loss": policy_gradient_loss(log_prob, advantage, mask),
        "value_loss": value_loss(out["value"], target, mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
        "explained_variance": explained_variance(out["value"][mask], target[mask]),
    }


class Learner(BaseLearner):
    """The agent and its optimizer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.actor_critic = build_actor_critic(config, task)
        self.actor = self.actor_critic.for_acting()
        self.optimizer = torch.optim.Adam(  # no momentum, which would add to the policy lag
            self.agent.parameters(), config.learning_rate, (0.0, 0.99), amsgrad=True, fused=True
        )

    def update(self, step: int, n_new: int) -> dict[str, Tensor]:
        """Take one gradient step on the latest batch."""
        config, batch = self.config, self.batch.to(self.config.device)
        remaining = config.fraction_remaining(step - n_new)
        terms = losses(self.actor_critic, batch, config)
        loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
        if config.ent_coef:
            loss = loss + config.ent_coef * terms["entropy_loss"]
        self.optimizer.param_groups[0]["lr"] = config.learning_rate * remaining
        gradient_step(self.optimizer, loss, config.max_grad_norm)
        self.actor_critic.observe(batch)
        return terms


def train(
    config: Config,
    progress: Progress | None = None,
    resume: bool = False,
    *,
    on_log: OnLog | None = None,
) -> Path:
    """Train an agent, and return the run folder."""
    run = Run(config, progress, resume, on_log)
    return train_on_policy(
        run, Learner, config.n_envs, config.n_timesteps, max_pending=config.max_pending
    )
