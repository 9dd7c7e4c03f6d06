"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature, on n-step transitions.

    y = R + Γ (min Q_target(s', a') - alpha log π(a'|s'))   with a' sampled from π
    L_Q = (mean((Q1(s, a) - y)²) + mean((Q2(s, a) - y)²)) / 2
    L_π = mean(alpha log π(a|s) - min Q(s, a))              with a reparameterised sample a from π
    L_alpha = -log(alpha) mean(log π(a|s) + target_entropy)

The temperature is alpha. R is the discounted sum of n rewards, and Γ is gamma^n, or 0 after a
termination. The entropy bonus of the intermediate steps is omitted. The workers collect the next
batch while the learner trains, and the result does not depend on which of them is faster.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from batchers import DictTensor, NStep, ReplayBuffer, TemporalDictTensor
from batchers.agents.networks import (
    SquashedAgent,
    TwinCritic,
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
from batchers.losses import value_loss
from batchers.returns import td_target

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Soft actor-critic, for continuous actions in a bounded Box."""

    algorithm = "sac"
    takes_critic_keys = True
    steps: int = 100_000
    """The number of environment steps to train for. The last batch may exceed it."""
    eval_every: int = 5_000
    """Steps between evaluations and checkpoints. An evaluation is skipped if one is running."""
    n_envs: int = 4
    """The number of parallel environments."""
    n_timesteps: int = 16
    """Steps per environment that the workers collect before they get new weights."""
    gamma: float = 0.99
    """The discount factor."""
    n_steps: int = 1
    """The n of n-step returns: how many rewards the target sums before it bootstraps."""
    hindsight: int = 0
    """Hindsight experience replay: how many relabelled copies of each step to store, such as 4."""
    tau: float = 0.005
    """The Polyak averaging coefficient: how far the target critics move at each update."""
    learning_rate: float = 1e-3
    """Adam's learning rate, for the networks and the temperature."""
    batch_size: int = 256
    """Transitions per gradient step."""
    updates_per_step: float = 1.0
    """The update-to-data ratio: gradient steps per environment step, once learning starts."""
    learning_starts: int = 1000
    """Environment steps before the first update. Until then, actions are uniformly random."""
    buffer_size: int = 1_000_000
    """The capacity of the replay buffer, in transitions."""
    initial_temperature: float = 1.0
    """The initial temperature, which is the coefficient of the entropy bonus."""
    target_entropy: float | None = None
    """The entropy to which the temperature is tuned. By default, minus the action dimension."""
    hidden_size: int = 256
    """The width of each network's two hidden layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_steps = self.checked_n_steps(self.n_steps, self.hindsight, default=1)
        self.require("at least 1", "n_envs", "n_timesteps", "n_steps", "batch_size", "buffer_size")
        self.require("at least 1", "hidden_size")
        self.require("at least 0", "hindsight", "learning_rate", "learning_starts")
        self.require("above 0", "updates_per_step", "initial_temperature")
        self.require("from 0 to 1", "gamma", "tau")


class Learner(BaseLearner):
    """The agent, the critics and the temperature, their optimizers, and the replay buffer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task, settings = config, task, task.network_settings()
        self.agent: SquashedAgent = SquashedAgent(*task.spaces, config.hidden_size, **settings)
        encoder = task.critic_encoder(self.agent.encoders)
        self.critic = TwinCritic(task.spaces[0], self.agent, encoder).to(config.device)
        self.actor, self.target_critic = self.agent.to(config.device), target_of(self.critic)
        initial = torch.tensor([math.log(config.initial_temperature)])
        self.log_temperature = nn.ParameterList([initial]).to(config.device)
        self.optimizer = adam(self.agent, config.learning_rate)
        self.critic_optimizer = adam(self.critic, config.learning_rate)
        self.temperature_optimizer = adam(self.log_temperature, config.learning_rate)
        self.n_step = NStep(config.n_steps, config.gamma)
        self.hindsight = Hindsight(config, task) if config.hindsight else None
        capacity = task.capacity(config.buffer_size, config.n_envs * config.n_timesteps)
        seed = seed_for(config, "replay")
        self.buffer = ReplayBuffer(capacity, seed=seed, frame_stack=task.frame_stack)

    def agent_info(self, step: int) -> dict[str, bool]:
        """Whether actions are still uniformly random."""
        return {"uniform": step < self.config.learning_starts}

    def store(self, batch: TemporalDictTensor) -> None:
        """Add `batch` to the replay buffer, and update the observation normalisation."""
        transitions = self.n_step.push(self.task.for_learning(batch))
        if self.hindsight:
            transitions, batch = self.hindsight.extend(transitions, batch)
        self.buffer.add(self.task.to_store(transitions, "unit_action"))
        observe(batch, self.agent, self.critic, self.target_critic)

    @compilable
    def learn(self, sample: DictTensor) -> dict[str, Tensor]:
        """Update the temperature, the critics, the policy and the target critics once each."""
        config, agent, critic = self.config, self.agent, self.critic
        action, log_prob = agent.policy(sample).rsample_with_log_prob()
        entropy, target_entropy = -log_prob.detach().mean(), config.target_entropy
        action_size = action.shape[1]
        excess = entropy - (-action_size if target_entropy is None else target_entropy)
        temperature = self.log_temperature[0].detach().exp()
        gradient_step(self.temperature_optimizer, self.log_temperature[0] * excess)

        with torch.no_grad():
            next_obs = successor(sample)
            next_action, next_log_prob = agent.policy(next_obs).rsample_with_log_prob()
            next_q = torch.minimum(*self.target_critic(next_obs, next_action))
            y = td_target(sample, next_q - temperature * next_log_prob)
        q1, q2 = critic(sample, sample["unit_action"])
        critic_loss = (value_loss(q1, y) + value_loss(q2, y)) / 2
        gradient_step(self.critic_optimizer, critic_loss)

        policy_loss = (temperature * log_prob - torch.minimum(*critic(sample, action))).mean()
        gradient_step(self.optimizer, policy_loss)
        polyak_update(self.target_critic, critic, config.tau)
        terms = {"value_loss": critic_loss, "policy_loss": policy_loss}
        return terms | {"entropy": entropy, "temperature": temperature}

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take the gradient steps that are due under the update-to-data ratio."""
        config = self.config
        due = updates_due(step - n_new, n_new, config.updates_per_step, config.learning_starts)
        terms: dict[str, Tensor | float] = {"updates": due.stop}
        for _ in due if len(self.buffer) else ():
            terms |= self.learn(self.buffer.sample(config.batch_size).to(config.device))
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
