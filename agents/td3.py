"""Twin delayed DDPG (Fujimoto et al., 2018): three changes to `ddpg` that reduce overestimation.

    a' = clip(μ_target(s') + clip(noise))                  target policy smoothing
    y = R + Γ min(Q1_target(s', a'), Q2_target(s', a'))    clipped double Q-learning
    L_Q = mean((Q1(s, a) - y)²) + mean((Q2(s, a) - y)²)
    L_μ = -mean(Q1(s, μ(s)))                               delayed: at every second update

The agent, its exploration noise and the replay buffer are the same as in `ddpg`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import DictTensor
from batchers.agents.ddpg import Config as DDPGConfig
from batchers.agents.ddpg import Learner as DDPGLearner
from batchers.agents.networks import TwinCritic, gradient_step, polyak_update
from batchers.agents.runs import OnLog, Progress, Run, compilable, successor, train_off_policy
from batchers.exploration import gaussian_noise
from batchers.losses import deterministic_policy_loss, value_loss
from batchers.returns import td_target

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(DDPGConfig):
    """Twin delayed DDPG, for continuous actions in a bounded Box."""

    algorithm = "td3"
    policy_delay: int = 2
    """The number of critic updates per update of the policy and the target networks."""
    target_policy_noise: float = 0.2
    """The standard deviation of the target smoothing noise, for actions scaled to [-1, 1]."""
    target_noise_clip: float = 0.5
    """The absolute value at which the target smoothing noise is clipped."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "policy_delay")
        self.require("at least 0", "target_policy_noise", "target_noise_clip")


class Learner(DDPGLearner):
    """DDPG's learner, with two critics and TD3's update rule."""

    config: Config
    critic_class = TwinCritic

    @torch.no_grad()
    def target(self, sample: DictTensor) -> Tensor:
        """The critics' target y, `[N]`."""
        config, next_obs = self.config, successor(sample)
        action, limit = self.target_agent.policy(next_obs), config.target_noise_clip
        noise = gaussian_noise(action, config.target_policy_noise).clamp(-limit, limit)
        q1, q2 = self.target_critic(next_obs, (action + noise).clamp(-1, 1))
        return td_target(sample, torch.minimum(q1, q2))

    @compilable
    def learn(self, sample: DictTensor, number: int) -> dict[str, Tensor]:
        """Take one gradient step on `sample`. `number` counts the run's updates from 0."""
        config, agent, critic, y = self.config, self.agent, self.critic, self.target(sample)
        q1, q2 = critic(sample, sample["unit_action"])
        terms = {"value_loss": value_loss(q1, y) + value_loss(q2, y)}
        gradient_step(self.critic_optimizer, terms["value_loss"])
        if (number + 1) % config.policy_delay == 0:
            q1 = critic.first(sample, agent.policy(sample))
            terms["policy_loss"] = deterministic_policy_loss(q1)
            gradient_step(self.optimizer, terms["policy_loss"])
            polyak_update(self.target_agent, agent, config.tau)
            polyak_update(self.target_critic, critic, config.tau)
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
