"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature w, on n-step transitions.

    y = R + Γ (min Q_target(s', a') - w log π(a'|s'))      with a' drawn from π
    L_Q = (mean((Q1(s, a) - y)²) + mean((Q2(s, a) - y)²)) / 2
    L_π = mean(w log π(a|s) - min Q(s, a))                 with a drawn from π, and its gradient
    L_w = -log w mean(log π(a|s) + target_entropy)

R is the discounted reward of n steps, and Γ is their discount, or 0 after a termination. The
entropy of the steps in between is left out. As in `ddpg`, the actors play the next batch while the
learner trains, and the result does not depend on which is faster.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from batchers import DictTensor, NStep, ReplayBuffer, SegmentBatcher, TemporalDictTensor
from batchers.agents.networks import (
    SquashedAgent,
    TwinCritic,
    adam,
    gradient_step,
    observe,
    polyak_update,
    shared,
    target_of,
    updates_due,
)
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    seed_for,
    successor,
)
from batchers.losses import value_loss
from batchers.returns import td_target

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Soft actor-critic, for a Box of floats with bounds."""

    algorithm = "sac"
    steps: int = 100_000
    """Environment steps to train for. The last batch may go over."""
    eval_every: int = 5_000
    """Steps between evaluations and checkpoints, or more if an evaluation is still running."""
    n_envs: int = 4
    """Environments played side by side."""
    n_timesteps: int = 16
    """Steps per environment before the actors get new weights."""
    gamma: float = 0.99
    """The discount."""
    n_steps: int = 1
    """Rewards in a target, before it bootstraps."""
    tau: float = 0.005
    """The share of the way that the target critics follow at each update."""
    learning_rate: float = 1e-3
    """Adam's step size, for the networks and the temperature."""
    batch_size: int = 256
    """Transitions per update."""
    updates_per_step: float = 1.0
    """Updates per environment step, once learning has started."""
    learning_starts: int = 1000
    """Environment steps, of uniformly random actions, before the first update."""
    buffer_size: int = 1_000_000
    """Transitions that the replay buffer holds."""
    initial_temperature: float = 1.0
    """The weight of the entropy at first."""
    target_entropy: float | None = None
    """The entropy that the temperature aims at. By default, minus the action's dimensions."""
    hidden_size: int = 256
    """The width of each network's two layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("at least 1", "n_envs", "n_timesteps", "n_steps", "batch_size", "buffer_size")
        self._require("at least 1", "hidden_size")
        self._require("at least 0", "learning_rate", "learning_starts")
        self._require("above 0", "updates_per_step", "initial_temperature")
        self._require("from 0 to 1", "gamma", "tau")


class Learner(BaseLearner):
    """The agent, the critics and the temperature, their optimizers, and the replay buffer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task, settings = config, task, task.network_settings()
        self.agent: SquashedAgent = SquashedAgent(*task.spaces, config.hidden_size, **settings)
        encoder = shared(self.agent.encoders) if config.share_encoder else settings["encoder"]
        self.critic = TwinCritic(task.spaces[0], self.agent, encoder).to(config.device)
        self.actor, self.target_critic = self.agent.to(config.device), target_of(self.critic)
        first = torch.tensor([math.log(config.initial_temperature)])
        self.log_temperature = nn.ParameterList([first]).to(config.device)
        self.optimizer = adam(self.agent, config.learning_rate)
        self.critic_optimizer = adam(self.critic, config.learning_rate)
        self.temperature_optimizer = adam(self.log_temperature, config.learning_rate)
        self.n_step = NStep(config.n_steps, config.gamma)
        capacity = task.capacity(config.buffer_size, config.n_envs * config.n_timesteps)
        seed = seed_for(config, "replay")
        self.buffer = ReplayBuffer(capacity, seed=seed, frame_stack=task.frame_stack)

    def store(self, batch: TemporalDictTensor) -> None:
        """Put `batch` into the buffer, and into the statistics of the observations."""
        transitions = self.n_step.push(self.task.for_learning(batch))
        self.buffer.add(self.task.to_store(transitions, "unit_action"))
        observe(batch, self.agent, self.critic, self.target_critic)

    def learn(self, sample: DictTensor) -> dict[str, Tensor]:
        """One update of the temperature, the critics, the policy and the targets."""
        config, agent, critic = self.config, self.agent, self.critic
        action, log_prob = agent.policy(sample).rsample_with_log_prob()
        entropy, aim = -log_prob.detach().mean(), config.target_entropy
        excess = entropy - (-agent.scale.size if aim is None else aim)
        temperature = self.log_temperature[0].detach().exp()
        gradient_step(self.temperature_optimizer, self.log_temperature[0] * excess)

        with torch.no_grad():
            after = successor(sample)
            next_action, next_log_prob = agent.policy(after).rsample_with_log_prob()
            next_q = torch.minimum(*self.target_critic(after, next_action))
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
        """Take the updates that the last batch pays for, whose `n_new` steps led to `step`."""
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
    with Run(config, progress, resume, on_log) as run:
        learner = Learner(config, run.task)
        batcher = run.start(
            learner, SegmentBatcher, n_envs=config.n_envs, n_timesteps=config.n_timesteps
        )
        while run.remaining:
            batcher.execute({"uniform": run.step < config.learning_starts})
            metrics = learner.update(run.step, run.n_new)  # while the actors play
            batch = run.check(batcher.get())
            learner.store(batch)
            batcher.update(learner.actor.state_dict())
            # The batch is learned from in the next round, which starts from the weights just sent.
            lag = batcher.policy_version - batch.info["policy_version"][0]
            run.record(batch, **metrics, policy_lag=lag)
    return run.folder
