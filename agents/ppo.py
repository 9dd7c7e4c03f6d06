"""Proximal policy optimization (Schulman et al., 2017).

It takes several epochs of minibatch gradient steps on each rollout. With r = π(a|s) / π_old(a|s),

    L = -mean(min(r A, clip(r, 1 - ε, 1 + ε) A)) + vf_coef mean((V(s) - y)²) - ent_coef mean(H(π))

The advantage A and the critic's target y come from GAE, once per batch, before its first epoch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import DictTensor, TemporalDictTensor, replay
from batchers.agents.networks import (
    ActorCritic,
    adam,
    explained_variance,
    gradient_step,
    minibatches,
    observe_rewards,
    standardized,
)
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Progress,
    Run,
    Task,
    TeamList,
    TrainingConfig,
    build_actor_critic,
    compilable,
    is_recurrent,
    train_on_policy,
)
from batchers.losses import (
    clipped_policy_loss,
    entropy_loss,
    masked_mean,
    value_loss,
)
from batchers.normalization import RewardNormalizer
from batchers.returns import gae

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Proximal policy optimization, for any action space."""

    algorithm = "ppo"
    takes_agent = takes_critic_keys = takes_ranks = True
    n_envs: int = 16
    """The number of parallel environments."""
    n_timesteps: int = 128
    """Steps per environment in a rollout. Backpropagation through time is truncated to this."""
    n_epochs: int = 10
    """The number of passes over each rollout."""
    batch_size: int = 256
    """The maximum steps per minibatch. With --recurrent, a minibatch holds whole sequences."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 0.95
    """GAE's lambda: 0 bootstraps after one step, and 1 only at the end of the rollout."""
    learning_rate: float = 1e-3
    """Adam's learning rate."""
    clip_range: float = 0.2
    """The clipping parameter epsilon: how far the probability ratio may move away from 1."""
    anneal: Literal["nothing", "learning_rate", "clip_range", "both"] = "learning_rate"
    """Which hyperparameters decay linearly to 0 over the run."""
    ent_coef: float = 0.0
    """The coefficient of the entropy bonus."""
    vf_coef: float = 0.5
    """The coefficient of the value loss."""
    max_grad_norm: float = 0.5
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    normalize_advantage: bool = True
    """Normalise advantages to mean 0 and standard deviation 1, over the whole rollout."""
    normalize_reward: bool = True
    """Divide rewards by the running standard deviation of the return. Logs keep raw rewards."""
    hidden_size: int = 64
    """The width of the two hidden layers of the policy and of the critic."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""
    recurrent: bool = False
    """Use a recurrent network, whose hidden state carries information between steps."""
    cell: Literal["gru", "lstm"] = "gru"
    """The type of recurrent layer, with --recurrent."""
    teams: TeamList = ()
    """The teams of a game, each with its own networks: --teams adversary_0 agent_0,agent_1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "n_envs", "n_timesteps", "n_epochs", "batch_size", "hidden_size")
        self.require("at least 0", "learning_rate", "ent_coef", "vf_coef")
        self.require("from 0 to 1", "gamma", "gae_lambda")
        self.require("above 0", "clip_range", "max_grad_norm")
        self.require_with("cell", "recurrent")


@torch.no_grad()
def with_targets(
    agent: ActorCritic,
    batch: TemporalDictTensor,
    reward: Tensor,
    config: Config,
    task: Task | None = None,
) -> DictTensor:
    """`batch`, plus the values that stay fixed over the epochs: `advantage`, `target`, `old_*`.

    For a recurrent agent, each row remains a sequence with its stored hidden state. Otherwise the
    batch is flattened to one step per row.
    """
    # `replay` runs the agent over the batch again. "_value" is V(s'), at each step's successor.
    out = replay(agent, batch, bootstrap=True)
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"]
    if config.normalize_advantage:
        advantage = standardized(advantage, batch.mask())
    # π_old is the behaviour policy, whose distribution parameters are stored in the batch. If
    # collection overlaps with learning, the agent's current policy is already newer than that.
    old_log_prob = agent.log_prob(output=batch, actions=batch)
    if task is not None:  # each minibatch copies its rows, so drop the keys that nothing reads
        batch = task.observed(batch, "action")
    batch |= {"old_value": out["value"]}
    batch |= {"advantage": advantage, "target": target, "old_log_prob": old_log_prob}
    return batch if is_recurrent(agent) else batch.valid_steps()


def outputs(
    agent: ActorCritic, minibatch: DictTensor
) -> tuple[Mapping[str, Tensor], Tensor | None]:
    """The agent's outputs for a minibatch from `with_targets`, and the minibatch's padding mask."""
    if isinstance(minibatch, TemporalDictTensor):
        return replay(agent, minibatch), minibatch.mask()
    return agent.policy_and_values(minibatch), None


def losses(agent: ActorCritic, minibatch: DictTensor, clip_range: float) -> dict[str, Tensor]:
    """The three unweighted terms of the loss."""
    out, mask = outputs(agent, minibatch)
    log_prob = agent.log_prob(out, minibatch)
    return {
        "policy_loss": clipped_policy_loss(
            log_prob, minibatch["old_log_prob"], minibatch["advantage"], mask, clip_range=clip_range
        ),
        "value_loss": value_loss(out["value"], minibatch["target"], mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
    }


@torch.no_grad()
def diagnostics(agent: ActorCritic, data: DictTensor, clip_range: float) -> dict[str, Tensor]:
    """Metrics to log: the losses, how far the policy has moved, and the old critic's fit."""
    out, mask = outputs(agent, data)
    log_ratio = agent.log_prob(out, data) - data["old_log_prob"]
    steps = data.valid_steps() if isinstance(data, TemporalDictTensor) else data
    return losses(agent, data, clip_range) | {
        "approx_kl": masked_mean(log_ratio**2, mask) / 2,
        "clip_fraction": masked_mean(((log_ratio.exp() - 1).abs() > clip_range).float(), mask),
        "explained_variance": explained_variance(steps["old_value"], steps["target"]),
    }


class Learner(BaseLearner):
    """The agent, its optimizer, and the reward normaliser."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        # `agent` is saved, the losses call `actor_critic`, and the workers play `actor`. All three
        # share their weights.
        self.agent, self.actor_critic = build_actor_critic(config, task)
        self.actor = self.actor_critic.for_acting()
        self.optimizer = adam(self.agent, config.learning_rate)
        self.rewards = RewardNormalizer(config.gamma).to(config.device)

    @compilable
    def learn(self, minibatch: DictTensor, clip_range: float) -> Tensor:
        """Take one gradient step on a minibatch from `with_targets`, and return the loss."""
        config, terms = self.config, losses(self.actor_critic, minibatch, clip_range)
        loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
        if config.ent_coef:
            loss = loss + config.ent_coef * terms["entropy_loss"]
        gradient_step(self.optimizer, loss, config.max_grad_norm)
        return loss

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take several epochs of minibatch steps on the latest batch."""
        config, agent, batch = self.config, self.actor_critic, self.batch.to(self.config.device)
        remaining = config.fraction_remaining(step - n_new)
        reward = config.rewards(batch)  # the environment's, or their signs with clip_reward
        if config.normalize_reward:
            observe_rewards(self.rewards, batch | {"_reward": reward})
            reward = self.rewards(reward)
        data = with_targets(agent, batch, reward, config, self.task)

        learning_rate, clip_range = config.learning_rate, config.clip_range
        if config.anneal in ("learning_rate", "both"):
            learning_rate *= remaining
        if config.anneal in ("clip_range", "both"):
            clip_range *= remaining
        self.optimizer.param_groups[0]["lr"] = learning_rate
        row_length = config.n_timesteps if isinstance(data, TemporalDictTensor) else 1
        n_rows = max(1, config.batch_size // row_length)
        for minibatch in minibatches(data, n_rows, config.n_epochs):
            self.learn(minibatch, clip_range)

        # The agent's forward pass may sample an action, and logging must not change later draws.
        with torch.random.fork_rng(devices=[]):
            terms = diagnostics(agent, data, clip_range)
        # The observation statistics change last, so that the ratio starts at 1 in the first epoch.
        agent.observe(batch)
        return {**terms, "learning_rate": learning_rate, "clip_range": clip_range}


def train(
    config: Config,
    progress: Progress | None = None,
    resume: bool = False,
    *,
    on_log: OnLog | None = None,
) -> Path:
    """Train an agent, and return the run folder.

    Args:
        config: the settings.
        progress: a callback that gets the step and the latest returns, about once a second.
        resume: whether to resume the run in `config.logdir` from its last checkpoint.
        on_log: a callback that gets the step, each logged row of metrics, and the agent. It can
            return `False` to end the run.
    """
    run = Run(config, progress, resume, on_log)
    return train_on_policy(run, Learner, config.n_envs, config.n_timesteps)
