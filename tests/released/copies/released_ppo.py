"""Proximal policy optimization (Schulman et al., 2017).

Several epochs of minibatch steps on each batch of segments. With r = π(a|s) / π_old(a|s),

    L = -mean(min(r A, clip(r, 1 - ε, 1 + ε) A)) + vf_coef mean((V(s) - y)²) - ent_coef mean(H(π))

The advantage A and the critic's target y come from GAE, once per batch, with the old weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import DictTensor, SegmentBatcher, TemporalDictTensor, replay
from batchers.agents.networks import (
    ActorCritic,
    adam,
    explained_variance,
    gradient_step,
    minibatches,
    n_real_steps,
    observe_rewards,
    standardized,
)
from batchers.agents.runs import BaseLearner, OnLog, Progress, Run, Task, TrainingConfig
from batchers.losses import (
    clipped_policy_loss,
    entropy_loss,
    masked_mean,
    value_loss,
)
from batchers.normalization import RewardNormalizer
from batchers.returns import gae

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Proximal policy optimization, for any action space."""

    algorithm = "ppo"
    takes_ranks = True
    n_envs: int = 16
    """Environments played side by side."""
    n_timesteps: int = 128
    """Steps per environment in a batch, and how far gradients reach back in time."""
    n_epochs: int = 10
    """How often each batch is learned from."""
    batch_size: int = 256
    """Steps per minibatch, at most. With --recurrent, a minibatch holds whole rows."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 0.95
    """0 trusts the critic after one step; 1 uses the rewards to the segment's end."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    clip_range: float = 0.2
    """How far the probability ratio may move from 1 before a step stops pulling on it."""
    anneal: Literal["nothing", "learning_rate", "clip_range", "both"] = "learning_rate"
    """What falls linearly to 0 over the run."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the critic's loss."""
    max_grad_norm: float = 0.5
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    normalize_advantage: bool = True
    """Give each batch's advantages mean 0 and deviation 1."""
    normalize_reward: bool = True
    """Divide rewards, except in logs, by the running deviation of their discounted sum."""
    hidden_size: int = 64
    """The width of the policy's and the critic's two layers."""
    log_std_init: float = 0.0
    """For a Box, the logarithm of the policy's first deviation, in half-widths of the Box."""
    recurrent: bool = False
    """Give the agent a memory."""
    cell: Literal["gru", "lstm"] = "gru"
    """The kind of memory, with --recurrent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(
            "at least 1", "n_envs", "n_timesteps", "n_epochs", "batch_size", "hidden_size"
        )
        self._require("at least 0", "learning_rate", "ent_coef", "vf_coef")
        self._require("from 0 to 1", "gamma", "gae_lambda")
        self._require("above 0", "clip_range", "max_grad_norm")
        self._require_with("cell", "recurrent")


@torch.no_grad()
def with_targets(
    agent: ActorCritic,
    batch: TemporalDictTensor,
    reward: Tensor,
    config: Config,
    task: Task | None = None,
) -> DictTensor:
    """`batch` with what stays fixed over the epochs: `advantage`, `target` and `old_*`.

    With memory, rows stay whole and keep their stored state. Otherwise a row is one step.
    """
    out = replay(agent, batch, bootstrap=True)
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"]
    if config.normalize_advantage:
        advantage = standardized(advantage, batch.mask())
    # π_old is the policy that acted, whose parameters the batch holds. With a request in flight
    # while you learn, the agent's own would be newer.
    old_log_prob = agent.log_prob(batch, batch)
    if task is not None:  # every minibatch is a copy of some rows, so keep only what is read
        batch = task.observed(batch, "action")
    batch |= {"old_value": out["value"]}
    batch |= {"advantage": advantage, "target": target, "old_log_prob": old_log_prob}
    return batch if config.recurrent else batch.valid_steps()


def outputs(agent: ActorCritic, part: DictTensor) -> tuple[Mapping[str, Tensor], Tensor | None]:
    """The agent's outputs for some rows of what `with_targets` returned, and the rows' mask."""
    if isinstance(part, TemporalDictTensor):
        return replay(agent, part), part.mask()
    return agent.policy_and_values(part), None


def losses(agent: ActorCritic, part: DictTensor, clip_range: float) -> dict[str, Tensor]:
    """The three terms of the loss, before their weights."""
    out, mask = outputs(agent, part)
    log_prob = agent.log_prob(out, part)
    return {
        "policy_loss": clipped_policy_loss(
            log_prob, part["old_log_prob"], part["advantage"], mask, clip_range=clip_range
        ),
        "value_loss": value_loss(out["value"], part["target"], mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
    }


@torch.no_grad()
def diagnostics(agent: ActorCritic, data: DictTensor, clip_range: float) -> dict[str, Tensor]:
    """For the log: the losses, how far the policy has moved, and how good the critic was before."""
    out, mask = outputs(agent, data)
    log_ratio = agent.log_prob(out, data) - data["old_log_prob"]
    steps = data.valid_steps() if isinstance(data, TemporalDictTensor) else data
    return losses(agent, data, clip_range) | {
        "approx_kl": masked_mean(log_ratio**2, mask) / 2,
        "clip_fraction": masked_mean(((log_ratio.exp() - 1).abs() > clip_range).float(), mask),
        "explained_variance": explained_variance(steps["old_value"], steps["target"]),
    }


class Learner(BaseLearner):
    """The agent, its optimizer, and the statistics of the rewards."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        cell = config.cell if config.recurrent else None
        self.agent: ActorCritic = ActorCritic(
            *task.spaces, config.hidden_size, cell, **task.network_settings(),
            share_encoder=config.share_encoder, log_std_init=config.log_std_init,
        ).to(config.device)  # fmt: skip
        self.actor = self.agent.for_acting()
        self.optimizer = adam(self.agent, config.learning_rate)
        self.rewards = RewardNormalizer(config.gamma).to(config.device)

    def update(self, batch: TemporalDictTensor, remaining: float) -> dict[str, Tensor | float]:
        """Learn from `batch`, with the share `remaining` of the run still to come."""
        config, agent, batch = self.config, self.agent, batch.to(self.config.device)
        reward = config.rewards(batch)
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
        n_rows = max(1, config.batch_size // (config.n_timesteps if config.recurrent else 1))
        for part in minibatches(data, n_rows, config.n_epochs):
            n_steps = n_real_steps(part)  # a rank may have none, and must still take part
            terms = losses(agent, part if n_steps else data[:1], clip_range)
            loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
            if config.ent_coef:
                loss = loss + config.ent_coef * terms["entropy_loss"]
            gradient_step(self.optimizer, loss, config.max_grad_norm, n_steps)

        with torch.random.fork_rng(devices=[]):  # logging must not use up random numbers
            terms = diagnostics(agent, data, clip_range)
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
        progress: is called about once a second, with the step and the latest returns.
        resume: go on with the run in `config.logdir`, from its last checkpoint.
        on_log: is called with the step, each logged row, and the agent. `False` ends the run.
    """
    with Run(config, progress, resume, on_log) as run:
        learner = Learner(config, run.task)
        batcher = run.start(
            learner, SegmentBatcher, n_envs=config.n_envs, n_timesteps=config.n_timesteps
        )
        while run.remaining:
            batch = run.check(batcher.collect())
            metrics = learner.update(batch, run.remaining)
            batcher.update(learner.actor.state_dict())
            run.record(batch, **metrics)
    return run.folder
