"""Deep deterministic policy gradient (Lillicrap et al., 2016), on n-step transitions.

    y = R + Γ Q_target(s', μ_target(s'))
    L_Q = mean((Q(s, a) - y)²)          L_μ = -mean(Q(s, μ(s)))

R is the discounted sum of n rewards, and Γ is gamma^n, or 0 after a termination.

The workers collect the next batch while the learner trains, so their weights are one round of
updates behind. Each round takes `updates_per_step` gradient steps for every environment step of the
previous batch. The faster side waits for the slower, so the result does not depend on the machine.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from batchers import DictTensor, NStep, ReplayBuffer, TemporalDictTensor
from batchers.agents.networks import (
    Critic,
    DeterministicAgent,
    adam,
    gradient_step,
    observe,
    polyak_update,
    target_of,
    updates_due,
)
from batchers.agents.runs import (
    BaseLearner,
    Hindsight,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    compilable,
    seed_for,
    successor,
    train_off_policy,
)
from batchers.exploration import linear_schedule
from batchers.losses import deterministic_policy_loss, value_loss
from batchers.returns import td_target

__all__ = ["Config", "Learner", "exploration_at", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Deep deterministic policy gradient, for continuous actions in a bounded Box."""

    algorithm = "ddpg"
    takes_critic_keys = True
    steps: int = 20_000
    """The number of environment steps to train for. The last batch may exceed it."""
    eval_every: int = 2_000
    """Steps between evaluations and checkpoints. An evaluation is skipped if one is running."""
    n_envs: int = 4
    """The number of parallel environments."""
    n_timesteps: int = 16
    """Steps per environment that the workers collect before they get new weights."""
    gamma: float = 0.99
    """The discount factor."""
    n_steps: int | None = None
    """How many rewards an n-step target sums before it bootstraps: 3, or 1 with --hindsight."""
    hindsight: int = 0
    """Hindsight experience replay: how many relabelled copies of each step to store, such as 4."""
    tau: float = 0.005
    """The Polyak averaging coefficient: how far the target networks move at each update."""
    learning_rate: float = 1e-3
    """Adam's learning rate, for both networks."""
    batch_size: int = 128
    """Transitions per gradient step."""
    updates_per_step: float = 1.0
    """The update-to-data ratio: gradient steps per environment step, once learning starts."""
    learning_starts: int = 1000
    """Environment steps before the first update. Until then, actions are uniformly random."""
    buffer_size: int = 1_000_000
    """The capacity of the replay buffer, in transitions."""
    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    """The exploration noise. Ornstein-Uhlenbeck (theta 0.15, dt 1) starts each episode at 0."""
    sigma: float = 0.1
    """The standard deviation of each step's noise, for actions scaled to [-1, 1]."""
    final_sigma: float | None = None
    """The value to which sigma decays linearly. By default, sigma is constant."""
    sigma_steps: int | None = None
    """With --final-sigma, the steps over which sigma decays. By default, the whole run."""
    hidden_size: int = 256
    """The width of each network's two hidden layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_steps = self.checked_n_steps(self.n_steps, self.hindsight, default=3)
        self.require("at least 1", "n_envs", "n_timesteps", "n_steps", "batch_size", "buffer_size")
        self.require("at least 1", "sigma_steps", "hidden_size")
        self.require(
            "at least 0", "hindsight", "learning_rate", "learning_starts", "sigma", "final_sigma"
        )
        self.require("above 0", "updates_per_step")
        self.require("from 0 to 1", "gamma", "tau")
        self.require_with("sigma_steps", "final_sigma")


def exploration_at(step: int, config: Config) -> dict[str, float]:
    """The `agent_info` of the batch that starts at `step`."""
    end = config.sigma if config.final_sigma is None else config.final_sigma
    sigma = linear_schedule(step, config.sigma, end, config.sigma_steps or config.steps)
    return {"sigma": sigma, "uniform": step < config.learning_starts}


def critic_loss(
    critic: Critic, target_agent: DeterministicAgent, target_critic: Critic, sample: DictTensor
) -> Tensor:
    """The critic's loss L_Q."""
    with torch.no_grad():
        next_obs = successor(sample)
        y = td_target(sample, target_critic(next_obs, target_agent.policy(next_obs)))
    return value_loss(critic(sample, sample["unit_action"]), y)


def policy_loss(agent: DeterministicAgent, critic: Critic, sample: DictTensor) -> Tensor:
    """The policy's loss L_μ. `gradient_step` keeps its gradient from changing the critic."""
    return deterministic_policy_loss(critic(sample, agent.policy(sample)))


class Learner(BaseLearner):
    """The agent and the critic, their target networks and optimizers, and the replay buffer."""

    critic_class: Any = Critic

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task, settings = config, task, task.network_settings()
        self.agent: DeterministicAgent = DeterministicAgent(
            *task.spaces, config.hidden_size, config.noise, **settings
        )
        encoder = task.critic_encoder(self.agent.encoders)
        self.critic = self.critic_class(task.spaces[0], self.agent, encoder).to(config.device)
        self.actor = self.agent.to(config.device)
        self.target_agent, self.target_critic = target_of(self.agent), target_of(self.critic)
        self.optimizer = adam(self.agent, config.learning_rate)
        self.critic_optimizer = adam(self.critic, config.learning_rate)
        self.n_step = NStep(config.n_steps or 1, config.gamma)
        self.hindsight = Hindsight(config, task) if config.hindsight else None
        capacity = task.capacity(config.buffer_size, config.n_envs * config.n_timesteps)
        seed = seed_for(config, "replay")
        self.buffer = ReplayBuffer(capacity, seed=seed, frame_stack=task.frame_stack)

    def agent_info(self, step: int) -> dict[str, float]:
        """The exploration noise, and whether actions are still uniformly random."""
        return exploration_at(step, self.config)

    def store(self, batch: TemporalDictTensor) -> None:
        """Add `batch` to the replay buffer, and update the observation normalisation."""
        transitions = self.n_step.push(self.task.for_learning(batch))
        if self.hindsight:
            transitions, batch = self.hindsight.extend(transitions, batch)
        self.buffer.add(self.task.to_store(transitions, "unit_action"))
        observe(batch, self.agent, self.critic, self.target_agent, self.target_critic)

    @compilable
    def learn(self, sample: DictTensor, number: int) -> dict[str, Tensor]:
        """Take one gradient step on `sample`. `number` counts the run's updates from 0."""
        agent, critic = self.agent, self.critic
        terms = {"value_loss": critic_loss(critic, self.target_agent, self.target_critic, sample)}
        gradient_step(self.critic_optimizer, terms["value_loss"])
        terms["policy_loss"] = policy_loss(agent, critic, sample)
        gradient_step(self.optimizer, terms["policy_loss"])
        polyak_update(self.target_agent, agent, self.config.tau)
        polyak_update(self.target_critic, critic, self.config.tau)
        return terms

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take the gradient steps that are due under the update-to-data ratio."""
        config = self.config
        due = updates_due(step - n_new, n_new, config.updates_per_step, config.learning_starts)
        terms: dict[str, Tensor | float] = {"updates": due.stop}
        for number in due if len(self.buffer) else ():
            terms |= self.learn(self.buffer.sample(config.batch_size).to(config.device), number)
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
    return train_off_policy(run, Learner, config.n_envs, config.n_timesteps)
