"""Deep deterministic policy gradient (Lillicrap et al., 2016), on n-step transitions.

    y = R + Γ Q_target(s', μ_target(s'))
    L_Q = mean((Q(s, a) - y)²)          L_μ = -mean(Q(s, μ(s)))

R is the discounted reward of n steps, and Γ is their discount, or 0 after a termination.

The actors play the next batch while the learner trains, so their weights are one round of updates
behind. Each round has `updates_per_step` updates for every step of the last batch: whichever side
is faster waits, and the result does not depend on the machine's speed.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import DictTensor, NStep, ReplayBuffer, SegmentBatcher, env_spaces
from batchers.exploration import linear_schedule
from batchers.losses import deterministic_policy_loss, value_loss
from batchers.returns import td_target

from .config import TrainingConfig, seed_for, seeded
from .deterministic_agent import Critic, DeterministicAgent, Noise
from .encoders import observe
from .networks import polyak_update, target_of
from .training import Progress, Training
from .updates import adam, gradient_step, to_store, updates_due

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Deep deterministic policy gradient, for a Box of floats with bounds."""

    algorithm = "ddpg"
    steps: int = 20_000
    """Environment steps to train for. The last batch may go over."""
    eval_every: int = 2_000
    """Steps between evaluations and checkpoints, or more if an evaluation is still running."""
    n_envs: int = 4
    """Environments played side by side."""
    n_timesteps: int = 16
    """Steps per environment before the actors get new weights."""
    gamma: float = 0.99
    """The discount."""
    n_steps: int = 3
    """Rewards in a target, before it bootstraps."""
    tau: float = 0.005
    """The share of the way that the target networks follow at each update."""
    learning_rate: float = 1e-3
    """Adam's step size, for both networks."""
    batch_size: int = 128
    """Transitions per update."""
    updates_per_step: float = 1.0
    """Updates per environment step, once learning has started."""
    learning_starts: int = 1000
    """Environment steps, of uniformly random actions, before the first update."""
    buffer_size: int = 1_000_000
    """Transitions that the replay buffer holds."""
    noise: Noise = "gaussian"
    """New at each step, or drifting (theta 0.15, dt 1) from zero at each episode's start."""
    sigma: float = 0.1
    """The deviation of each step's noise, for actions from -1 to 1."""
    final_sigma: float | None = None
    """What sigma falls to, linearly. By default it stays as it is."""
    sigma_steps: int | None = None
    """With --final-sigma, the steps that it takes to fall. By default, the whole run."""
    hidden_size: int = 256
    """The width of each network's two layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("at least 1", "n_envs", "n_timesteps", "n_steps", "batch_size", "buffer_size")
        self._require("at least 1", "sigma_steps", "hidden_size")
        self._require("at least 0", "learning_rate", "learning_starts", "sigma", "final_sigma")
        self._require("above 0", "updates_per_step")
        self._require("from 0 to 1", "gamma", "tau")
        self._require_with("sigma_steps", "final_sigma")


def exploration_at(step: int, config: Config) -> dict[str, float]:
    """The `agent_info` of the batch that starts at `step`."""
    end = config.sigma if config.final_sigma is None else config.final_sigma
    sigma = linear_schedule(step, config.sigma, end, config.sigma_steps or config.steps)
    return {"sigma": sigma, "uniform": step < config.learning_starts}


def critic_loss(
    critic: Critic, target_agent: DeterministicAgent, target_critic: Critic, sample: DictTensor
) -> Tensor:
    """L_Q."""
    with torch.no_grad():
        after = sample.strip_prefix("_")
        y = td_target(sample, target_critic(after, target_agent.policy(after)))
    return value_loss(critic(sample, sample["unit_action"]), y)


def policy_loss(agent: DeterministicAgent, critic: Critic, sample: DictTensor) -> Tensor:
    """L_μ. Only the policy may learn from it, which `gradient_step` sees to."""
    return deterministic_policy_loss(critic(sample, agent.policy(sample)))


def train(config: Config, progress: Progress | None = None, resume: bool = False) -> Path:
    """Train an agent, and return the run folder."""
    with seeded(config):
        frames, actions = env_spaces(config.env)
        agent = DeterministicAgent(frames, actions, config.hidden_size, config.noise)
        critic = Critic(frames, agent.scale.size, config.hidden_size)
        agent, critic = agent.to(config.device), critic.to(config.device)
        target_agent, target_critic = target_of(agent), target_of(critic)
        optimizer, critic_optimizer = (adam(net, config.learning_rate) for net in (agent, critic))
        n_step, n_new = NStep(config.n_steps, config.gamma), config.n_envs * config.n_timesteps
        capacity = min(config.buffer_size, config.steps + n_new)
        buffer = ReplayBuffer(capacity, seed=seed_for(config, "replay"))
        run = Training(
            config, agent, progress, resume, critic=critic, target_agent=target_agent,
            target_critic=target_critic, optimizer=optimizer, critic_optimizer=critic_optimizer,
            buffer=buffer,
        )  # fmt: skip
        settings = run.batcher_settings(n_envs=config.n_envs, n_timesteps=config.n_timesteps)
        with SegmentBatcher(agent, config.env, **settings) as batcher, run:
            batcher.execute(exploration_at(run.step, config))
            while run.remaining:
                batch = batcher.get()
                batcher.execute(exploration_at(run.step + n_new, config))  # overlaps the learning
                buffer.add(to_store(n_step.push(batch), "unit_action"))
                observe(batch, agent, critic, target_agent, target_critic)

                terms = {"policy_lag": batcher.policy_version - batch.info["policy_version"][0]}
                due = updates_due(run.step, n_new, config.updates_per_step, config.learning_starts)
                for _ in due if len(buffer) else ():
                    sample = buffer.sample(config.batch_size).to(config.device)
                    terms["value_loss"] = critic_loss(critic, target_agent, target_critic, sample)
                    gradient_step(critic_optimizer, terms["value_loss"])
                    terms["policy_loss"] = policy_loss(agent, critic, sample)
                    gradient_step(optimizer, terms["policy_loss"])
                    polyak_update(target_agent, agent, config.tau)
                    polyak_update(target_critic, critic, config.tau)

                batcher.update(agent.state_dict())
                run.record(batch, **terms, updates=due.stop)
    return run.folder
