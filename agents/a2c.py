"""Advantage actor-critic (Mnih et al., 2016) with generalised advantage estimation.

One gradient step per batch of segments, on

    L = -mean(A log π(a|s)) + vf_coef mean((V(s) - (A + V(s)))²) - ent_coef mean(H(π))

where the advantage A and the critic's target carry no gradient.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from batchers import SegmentBatcher, TemporalDictTensor, env_spaces, replay
from batchers.losses import entropy_loss, masked_normalize, policy_gradient_loss, value_loss
from batchers.returns import gae

from .actor_critic import ActorCritic
from .config import TrainingConfig, seeded
from .training import Progress, Training
from .updates import gradient_step

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Advantage actor-critic with GAE, on segments of episodes."""

    algorithm = "a2c"
    n_envs: int = 32
    """Environments played side by side."""
    n_timesteps: int = 16
    """Steps per environment between two updates, and how far gradients reach back in time."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 1.0
    """0 trusts the critic after one step; 1 uses the rewards to the segment's end."""
    learning_rate: float = 3e-3
    """Adam's step size, which falls linearly to 0 over the run."""
    reward_scale: float = 0.05
    """Multiplies rewards, except in logs. A critic learns best when values stay under 10."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the critic's loss."""
    max_grad_norm: float = 0.5
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    normalize_advantage: bool = False
    """Give each batch's advantages mean 0 and deviation 1."""
    hidden_size: int = 64
    """The width of the policy's and the critic's two layers."""
    recurrent: bool = False
    """Give the agent a memory."""
    cell: Literal["gru", "lstm"] = "gru"
    """The kind of memory, with --recurrent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("at least 1", "n_envs", "n_timesteps", "hidden_size")
        self._require("at least 0", "learning_rate", "ent_coef", "vf_coef")
        self._require("from 0 to 1", "gamma", "gae_lambda")
        self._require("above 0", "max_grad_norm", "reward_scale")
        self._require_with("cell", "recurrent")


def losses(agent: ActorCritic, batch: TemporalDictTensor, config: Config) -> dict[str, Tensor]:
    """The three terms of the loss, before their weights."""
    out, mask = replay(agent, batch, bootstrap=True), batch.mask()
    reward = config.reward_scale * batch["_reward"]
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"].detach()
    if config.normalize_advantage:
        advantage = masked_normalize(advantage, mask)
    return {
        "policy_loss": policy_gradient_loss(agent.log_prob(out, batch), advantage, mask),
        "value_loss": value_loss(out["value"], target, mask),
        "entropy_loss": entropy_loss(agent.entropy(out), mask),
    }


def train(config: Config, progress: Progress | None = None, resume: bool = False) -> Path:
    """Train an agent, and return the run folder."""
    with seeded(config):
        cell = config.cell if config.recurrent else None
        agent = ActorCritic(*env_spaces(config.env), config.hidden_size, cell).to(config.device)
        # With momentum, the policy overshoots the critic and oscillates. Without amsgrad, steps
        # stay large after the gradients have died down, and a solved task is lost again.
        optimizer = torch.optim.Adam(
            agent.parameters(), betas=(0.0, 0.99), amsgrad=True, fused=True
        )
        run = Training(config, agent, progress, resume, optimizer=optimizer)
        settings = run.batcher_settings(n_envs=config.n_envs, n_timesteps=config.n_timesteps)
        actor = agent.for_acting()
        with SegmentBatcher(actor, config.env, **settings) as batcher, run:
            while run.remaining:
                batch = batcher.collect().to(config.device)
                terms = losses(agent, batch, config)
                loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
                if config.ent_coef:
                    loss = loss + config.ent_coef * terms["entropy_loss"]

                optimizer.param_groups[0]["lr"] = config.learning_rate * run.remaining
                gradient_step(optimizer, loss, config.max_grad_norm)

                agent.observe(batch)
                batcher.update(actor.state_dict())
                run.record(batch, **terms)
    return run.folder
