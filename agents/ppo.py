"""Proximal policy optimization (Schulman et al., 2017).

Several epochs of minibatch steps on each batch of segments. With r = π(a|s) / π_old(a|s),

    L = -mean(min(r A, clip(r, 1 - ε, 1 + ε) A)) + vf_coef mean((V(s) - y)²) - ent_coef mean(H(π))

The advantage A and the critic's target y come from GAE, once per batch, with the old weights.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import DictTensor, SegmentBatcher, TemporalDictTensor, env_spaces, replay
from batchers.losses import (
    clipped_policy_loss,
    entropy_loss,
    masked_mean,
    masked_normalize,
    value_loss,
)
from batchers.normalization import RewardNormalizer
from batchers.returns import gae

from .actor_critic import ActorCritic
from .config import TrainingConfig, seeded
from .training import Progress, Training
from .updates import adam, gradient_step, minibatches

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Proximal policy optimization, for any action space."""

    algorithm = "ppo"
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
    agent: ActorCritic, batch: TemporalDictTensor, reward: Tensor, config: Config
) -> DictTensor:
    """`batch` with what stays fixed over the epochs: `advantage`, `target` and `old_log_prob`.

    With memory, rows stay whole and keep their stored state. Otherwise a row is one step.
    """
    out = replay(agent, batch, bootstrap=True)
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"]
    if config.normalize_advantage:
        advantage = masked_normalize(advantage, batch.mask())
    old_log_prob = agent.log_prob(out, batch)
    # Every minibatch is a copy of some rows, so keep only the keys that the loss reads.
    seen = {"frame", "episode_start", "action_mask", "action"}
    batch = batch.select(key for key in batch if key.partition("/")[0] in seen)
    batch |= {"advantage": advantage, "target": target, "old_log_prob": old_log_prob}
    return batch if config.recurrent else batch.valid_steps()


def losses(agent: ActorCritic, part: DictTensor, clip_range: float) -> dict[str, Tensor]:
    """The three terms of the loss before their weights, and the KL from the old policy.

    `part` is some rows of what `with_targets` returned.
    """
    if isinstance(part, TemporalDictTensor):
        out, mask = dict(replay(agent, part)), part.mask()
    else:
        out, mask = agent.policy(part) | {"value": agent.values(part)}, None
    log_prob, old_log_prob = agent.log_prob(out, part), part["old_log_prob"]
    return {
        "policy_loss": clipped_policy_loss(
            log_prob, old_log_prob, part["advantage"], mask, clip_range=clip_range
        ),
        "value_loss": value_loss(out["value"], part["target"], mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
        "approx_kl": masked_mean((log_prob.detach() - old_log_prob) ** 2, mask) / 2,
    }


def train(config: Config, progress: Progress | None = None, resume: bool = False) -> Path:
    """Train an agent, and return the run folder.

    Args:
        config: the settings.
        progress: is called now and then, with the step and the latest "train" and "eval" returns.
        resume: go on with the run in `config.logdir`, from its last checkpoint.
    """
    with seeded(config):
        cell = config.cell if config.recurrent else None
        agent = ActorCritic(*env_spaces(config.env), config.hidden_size, cell).to(config.device)
        optimizer = adam(agent, config.learning_rate)
        rewards = RewardNormalizer(config.gamma).to(config.device)
        n_rows = max(1, config.batch_size // (config.n_timesteps if config.recurrent else 1))
        run = Training(config, agent, progress, resume, optimizer=optimizer, rewards=rewards)
        settings = run.batcher_settings(n_envs=config.n_envs, n_timesteps=config.n_timesteps)
        actor = agent.for_acting()
        with SegmentBatcher(actor, config.env, **settings) as batcher, run:
            while run.remaining:
                batch = batcher.collect().to(config.device)
                reward = batch["_reward"]
                if config.normalize_reward:
                    rewards.observe(batch)
                    reward = rewards(reward)
                data = with_targets(agent, batch, reward, config)

                learning_rate, clip_range = config.learning_rate, config.clip_range
                if config.anneal in ("learning_rate", "both"):
                    learning_rate *= run.remaining
                if config.anneal in ("clip_range", "both"):
                    clip_range *= run.remaining
                optimizer.param_groups[0]["lr"] = learning_rate
                for part in minibatches(data, n_rows, config.n_epochs):
                    terms = losses(agent, part, clip_range)
                    loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
                    if config.ent_coef:
                        loss = loss + config.ent_coef * terms["entropy_loss"]
                    gradient_step(optimizer, loss, config.max_grad_norm)
                # The losses once more, for the log. That must not use up random numbers.
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    terms = losses(agent, data, clip_range)

                agent.observe(batch)
                batcher.update(actor.state_dict())
                run.record(batch, **terms, learning_rate=learning_rate, clip_range=clip_range)
    return run.folder
