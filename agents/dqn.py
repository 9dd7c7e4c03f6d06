"""Deep Q-learning (Mnih et al., 2015), on n-step transitions from a replay buffer.

    y = R + Γ Q_target(s', argmax Q(s', ·))          L = mean(w (Q(s, a) - y)²)

R is the discounted reward of n steps, and Γ is their discount, or 0 after a termination. The
argmax is over legal actions. Without double Q-learning, the target network chooses too. The
weight w undoes the bias of prioritized replay, and is 1 without it.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import DictTensor, NStep, ReplayBuffer, SegmentBatcher, env_spaces
from batchers.exploration import epsilon_ladder, linear_schedule
from batchers.losses import value_loss
from batchers.returns import q_target

from .config import TrainingConfig, seed_for, seeded
from .encoders import observe
from .networks import polyak_update, target_of
from .q_agent import QAgent
from .training import Progress, Training
from .updates import adam, gradient_step, to_store, updates_due

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Deep Q-learning, for a Discrete action space."""

    algorithm = "dqn"
    steps: int = 100_000
    """Environment steps to train for. The last batch may go over."""
    eval_every: int = 10_000
    """Steps between evaluations and checkpoints, or more if an evaluation is still running."""
    n_envs: int = 8
    """Environments played side by side."""
    n_timesteps: int = 16
    """Steps per environment before the workers get new weights."""
    gamma: float = 0.99
    """The discount."""
    n_steps: int = 3
    """Rewards in a target, before it bootstraps."""
    double: bool = True
    """Choose the next action with the learning network, and value it with the target network."""
    target_update_interval: int = 500
    """Environment steps between two copies to the target network."""
    learning_rate: float = 1e-3
    """Adam's step size, which falls linearly to 0 over the run."""
    max_grad_norm: float = 10.0
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    batch_size: int = 128
    """Transitions per update."""
    updates_per_step: float = 0.125
    """Updates per environment step, once learning has started."""
    learning_starts: int = 1000
    """Environment steps before the first update."""
    buffer_size: int = 100_000
    """Transitions that the replay buffer holds."""
    prioritized: bool = False
    """Replay transitions with large errors more often."""
    priority_alpha: float = 0.6
    """With --prioritized, how much errors count: 0 is uniform."""
    priority_beta: float = 0.4
    """With --prioritized, how much of its bias is undone at first. It rises to 1 over the run."""
    exploration_initial_eps: float = 1.0
    """The probability of a random action at first."""
    exploration_final_eps: float = 0.05
    """That probability in the end."""
    exploration_fraction: float = 0.2
    """The share of the run over which it falls."""
    epsilon_ladder: bool = False
    """In place of that schedule, each environment keeps an epsilon of its own, 0.4 to 0.0007."""
    normalize_observation: bool = True
    """Standardise floats. Where all values are negative, that makes rare states look worst."""
    hidden_size: int = 128
    """The width of the two layers. Images get convolutions and 512 units instead."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("at least 1", "n_envs", "n_timesteps", "n_steps", "target_update_interval")
        self._require("at least 1", "batch_size", "buffer_size", "hidden_size")
        self._require("at least 0", "learning_rate", "learning_starts")
        self._require("above 0", "max_grad_norm", "updates_per_step")
        self._require("from 0 to 1", "gamma", "priority_alpha", "priority_beta")
        self._require("from 0 to 1", "exploration_initial_eps", "exploration_final_eps")
        self._require("from 0 to 1", "exploration_fraction")
        self._require_with("priority_alpha", "prioritized")
        self._require_with("priority_beta", "prioritized")


def epsilon_at(step: int, config: Config) -> Tensor:
    """The epsilon of each environment, `[n_envs]`."""
    if config.epsilon_ladder:
        return epsilon_ladder(config.n_envs)
    ends = config.exploration_initial_eps, config.exploration_final_eps
    epsilon = linear_schedule(step, *ends, config.exploration_fraction * config.steps)
    return torch.full([config.n_envs], float(epsilon))


def q_and_target(
    agent: QAgent, target: QAgent, sample: DictTensor, double: bool
) -> tuple[Tensor, Tensor]:
    """Q(s, a) with its gradient, and y without; each `[N]`."""
    with torch.no_grad():
        after = sample.strip_prefix("_")
        y = q_target(sample, target.q(after), agent.q(after) if double else None)
    return agent.q(sample).gather(1, sample["action"][:, None] - agent.start).squeeze(1), y


def train(config: Config, progress: Progress | None = None, resume: bool = False) -> Path:
    """Train an agent, and return the run folder."""
    with seeded(config):
        agent = QAgent(*env_spaces(config.env), config.hidden_size, config.normalize_observation)
        agent.to(config.device)
        target, optimizer = target_of(agent), adam(agent, config.learning_rate)
        copy_every = max(1, round(config.target_update_interval * config.updates_per_step))
        n_step = NStep(config.n_steps, config.gamma)
        buffer = ReplayBuffer(
            min(config.buffer_size, config.steps + config.n_envs * config.n_timesteps),
            alpha=config.priority_alpha if config.prioritized else 0,
            seed=seed_for(config, "replay"),
        )
        run = Training(
            config, agent, progress, resume, target=target, optimizer=optimizer, buffer=buffer
        )
        settings = run.batcher_settings(n_envs=config.n_envs, n_timesteps=config.n_timesteps)
        with SegmentBatcher(agent, config.env, **settings) as batcher, run:
            while run.remaining:
                epsilon = epsilon_at(run.step, config)
                batch = batcher.collect({"epsilon": epsilon})
                buffer.add(to_store(n_step.push(batch), "action"))
                observe(batch, agent, target)

                terms = {"epsilon": epsilon.mean()}
                optimizer.param_groups[0]["lr"] = config.learning_rate * run.remaining
                beta = linear_schedule(run.step, config.priority_beta, 1, config.steps)
                due = updates_due(
                    run.step, int(batch.lengths.sum()), config.updates_per_step,
                    config.learning_starts,
                )  # fmt: skip
                for update in due if len(buffer) else ():
                    if update % copy_every == 0:
                        polyak_update(target, agent, tau=1)
                    sample = buffer.sample(config.batch_size, beta).to(config.device)
                    q, y = q_and_target(agent, target, sample, config.double)
                    terms["value_loss"] = value_loss(q, y, weight=sample["weight"])
                    gradient_step(optimizer, terms["value_loss"], config.max_grad_norm)
                    buffer.update_priorities(sample["index"], q - y)
                    terms["q"] = y.mean()

                batcher.update(agent.state_dict())
                run.record(batch, **terms)
    return run.folder
