"""Advantage actor-critic (Mnih et al., 2016) with generalised advantage estimation.

It takes one gradient step per rollout, on the loss

    L = -mean(A log π(a|s)) + vf_coef mean((V(s) - (A + V(s)))²) - ent_coef mean(H(π))

where the advantage A and the critic's target carry no gradient.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import TemporalDictTensor, replay
from batchers.agents.networks import (
    ActorCritic,
    explained_variance,
    gradient_step,
    standardized,
)
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    build_actor_critic,
    compilable,
    train_on_policy,
)
from batchers.losses import entropy_loss, policy_gradient_loss, value_loss
from batchers.returns import gae

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Advantage actor-critic with GAE, on rollouts of a fixed length."""

    algorithm = "a2c"
    takes_agent = takes_critic_keys = takes_ranks = True
    n_envs: int = 32
    """The number of parallel environments."""
    n_timesteps: int = 16
    """Steps per environment in a rollout. Backpropagation through time is truncated to this."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 1.0
    """GAE's lambda: 0 bootstraps after one step, and 1 only at the end of the rollout."""
    learning_rate: float = 3e-3
    """Adam's learning rate."""
    anneal: Literal["nothing", "learning_rate"] = "learning_rate"
    """Which hyperparameters decay linearly to 0 over the run."""
    reward_scale: float = 0.05
    """Scales the rewards, except in logs. The critic learns best when values stay below 10."""
    ent_coef: float = 0.0
    """The coefficient of the entropy bonus."""
    vf_coef: float = 0.5
    """The coefficient of the value loss."""
    max_grad_norm: float = 0.5
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    normalize_advantage: bool = False
    """Normalise the advantages of each batch to mean 0 and standard deviation 1."""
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
        self.require("at least 1", "n_envs", "n_timesteps", "hidden_size")
        self.require("at least 0", "learning_rate", "ent_coef", "vf_coef")
        self.require("from 0 to 1", "gamma", "gae_lambda")
        self.require("above 0", "max_grad_norm", "reward_scale")
        self.require_with("cell", "recurrent")


def losses(agent: ActorCritic, batch: TemporalDictTensor, config: Config) -> dict[str, Tensor]:
    """The three unweighted terms of the loss, and the critic's explained variance."""
    out, mask = replay(agent, batch, bootstrap=True), batch.mask()
    reward = config.reward_scale * config.rewards(batch)
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"].detach()
    if config.normalize_advantage:
        advantage = standardized(advantage, mask)
    return {
        "policy_loss": policy_gradient_loss(agent.log_prob(out, batch), advantage, mask),
        "value_loss": value_loss(out["value"], target, mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
        "explained_variance": explained_variance(out["value"], target, mask),
    }


class Learner(BaseLearner):
    """The agent and its optimizer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.actor_critic = build_actor_critic(config, task)
        self.actor = self.actor_critic.for_acting()
        # With momentum, the policy overshoots the critic and oscillates. Without amsgrad, the
        # updates stay large after the gradients have become small, and the policy unlearns a task
        # that it had solved.
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), config.learning_rate, (0.0, 0.99), amsgrad=True, fused=True
        )

    @compilable
    def learn(self, batch: TemporalDictTensor) -> dict[str, Tensor]:
        """Take one gradient step on `batch`."""
        config, terms = self.config, losses(self.actor_critic, batch, self.config)
        loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
        if config.ent_coef:
            loss = loss + config.ent_coef * terms["entropy_loss"]
        gradient_step(self.optimizer, loss, config.max_grad_norm)
        return terms

    def update(self, step: int, n_new: int) -> dict[str, Tensor]:
        """Learn from the latest batch, and then update the observation normalisation."""
        config, batch = self.config, self.batch.to(self.config.device)
        if config.anneal == "learning_rate":
            remaining = config.fraction_remaining(step - n_new)
            self.optimizer.param_groups[0]["lr"] = config.learning_rate * remaining
        terms = self.learn(batch)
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
    return train_on_policy(run, Learner, config.n_envs, config.n_timesteps)
