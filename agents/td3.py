"""Twin delayed DDPG (Fujimoto et al., 2018): three changes to `ddpg` against overestimation.

    a' = clip(μ_target(s') + clip(noise))                  target smoothing
    y = R + Γ min(Q1_target(s', a'), Q2_target(s', a'))    twin critics
    L_Q = mean((Q1(s, a) - y)²) + mean((Q2(s, a) - y)²)
    L_μ = -mean(Q1(s, μ(s)))                               at every second update: a delayed policy

The agent, its exploration and the replay buffer are those of `ddpg`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import DictTensor
from batchers.agents.ddpg import Config as DDPGConfig
from batchers.agents.ddpg import Learner as DDPGLearner
from batchers.agents.networks import TwinCritic, gradient_step, polyak_update
from batchers.agents.runs import OnLog, Progress, Run, successor, train_off_policy
from batchers.exploration import gaussian_noise
from batchers.losses import deterministic_policy_loss, value_loss
from batchers.returns import td_target

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(DDPGConfig):
    """Twin delayed DDPG, for a Box of floats with bounds."""

    algorithm = "td3"
    policy_delay: int = 2
    """Updates of the critics for each one of the policy and the targets."""
    target_policy_noise: float = 0.2
    """The deviation of the noise on the target's action, for actions from -1 to 1."""
    target_noise_clip: float = 0.5
    """The largest size of that noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "policy_delay")
        self.require("at least 0", "target_policy_noise", "target_noise_clip")


class Learner(DDPGLearner):
    """That of `ddpg`, with two critics and another update."""

    config: Config
    critic_class = TwinCritic

    @torch.no_grad()
    def target(self, sample: DictTensor) -> Tensor:
        """y, `[N]`."""
        config, after = self.config, successor(sample)
        action, limit = self.target_agent.policy(after), config.target_noise_clip
        noise = gaussian_noise(action, config.target_policy_noise).clamp(-limit, limit)
        q1, q2 = self.target_critic(after, (action + noise).clamp(-1, 1))
        return td_target(sample, torch.minimum(q1, q2))

    def learn(self, sample: DictTensor, number: int) -> dict[str, Tensor]:
        """Take the run's update of this `number`, which counts from 0."""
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
