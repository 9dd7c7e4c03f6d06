"""REINFORCE (Williams, 1992): one gradient step per batch of whole episodes, on

    L = -mean(C (G - b(s)) log π(a|s)) + mean((b(s) - G)²) - ent_coef mean(H(π))

G is the discounted return and b is a learned baseline, which also bootstraps the return of a
truncated episode. Without a baseline b is 0, and a truncated episode's return simply ends at the
time limit. The credit C is 1 at an episode's last step, and is multiplied by `credit` for each step
further back.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import TemporalDictTensor, replay
from batchers.agents.networks import ActorCritic, gradient_step
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    build_actor_critic,
    train_on_policy,
)
from batchers.losses import entropy_loss, policy_gradient_loss, value_loss
from batchers.returns import discounted_returns

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """REINFORCE, on whole episodes."""

    algorithm = "reinforce"
    takes_agent = takes_critic_keys = True
    steps: int = 1_000_000
    """The number of environment steps to train for. The last batch may exceed it."""
    n_episodes: int = 16
    """Episodes per update."""
    gamma: float = 0.99
    """The discount factor."""
    learning_rate: float = 5e-3
    """Adam's learning rate, which decays linearly to 0 over the run."""
    reward_scale: float = 0.05
    """Scales the rewards, except in logs. The baseline learns best when values stay below 10."""
    baseline: bool = True
    """Learn a state-value baseline, and subtract it from the return."""
    credit: float = 1.0
    """Values below 1 give most credit to an episode's last actions. This biases the gradient."""
    ent_coef: float = 0.0
    """The coefficient of the entropy bonus."""
    hidden_size: int = 64
    """The width of each network's two hidden layers."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "n_episodes", "hidden_size")
        self.require("at least 0", "learning_rate", "ent_coef")
        self.require("from 0 to 1", "gamma", "credit")
        self.require("above 0", "reward_scale")


def credits(batch: TemporalDictTensor, credit: float) -> Tensor:
    """`credit` to the power of the number of steps left in the episode, `[B, T]`."""
    steps_left = batch.lengths[:, None] - 1 - torch.arange(batch.n_timesteps()).to(batch.lengths)
    return torch.pow(credit, steps_left.clamp(min=0))


def losses(agent: ActorCritic, batch: TemporalDictTensor, config: Config) -> dict[str, Tensor]:
    """The unweighted terms of the loss."""
    out, mask = replay(agent, batch, bootstrap=config.baseline), batch.mask()
    reward = config.reward_scale * config.rewards(batch)
    has_baseline = config.baseline and "value" in out  # an agent of your own may have none
    returns = discounted_returns(batch, config.gamma, next_value=out.get("_value"), reward=reward)
    advantage = returns - out["value"] if has_baseline else returns
    log_prob, entropy = agent.log_prob(out, batch), agent.entropy(out)
    terms = {
        "policy_loss": policy_gradient_loss(
            log_prob, credits(batch, config.credit) * advantage, mask
        ),
        "entropy_loss": entropy_loss(entropy, mask),
    }
    if has_baseline:
        terms["value_loss"] = value_loss(out["value"], returns, mask)
    return terms


class Learner(BaseLearner):
    """The agent and its optimizer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.actor_critic = build_actor_critic(config, task, needs_value=False)
        self.actor = self.actor_critic.for_acting()
        self.optimizer = torch.optim.Adam(self.agent.parameters(), betas=(0.5, 0.99), amsgrad=True)

    def update(self, step: int, n_new: int) -> dict[str, Tensor]:
        """Take one gradient step on the latest batch."""
        config, batch = self.config, self.batch.to(self.config.device)
        remaining = config.fraction_remaining(step - n_new)
        terms = losses(self.actor_critic, batch, config)
        loss = terms["policy_loss"] + terms.get("value_loss", 0.0)
        loss = loss + config.ent_coef * terms["entropy_loss"]
        self.optimizer.param_groups[0]["lr"] = config.learning_rate * remaining
        gradient_step(self.optimizer, loss)
        self.actor_critic.observe(batch)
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
    return train_on_policy(run, Learner, min(config.n_episodes, 32), n_episodes=config.n_episodes)
