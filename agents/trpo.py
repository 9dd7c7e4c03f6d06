"""Trust region policy optimization (Schulman et al., 2015).

It takes one policy step per rollout. The step solves, to second order,

    maximise mean(A π(a|s) / π_old(a|s))    subject to mean(KL(π_old ‖ π)) < target_kl

by conjugate gradients and a line search. The critic is then fitted to the GAE targets with Adam.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from batchers import DictTensor, TemporalDictTensor, replay
from batchers.agents.networks import (
    ActorCritic,
    adam,
    explained_variance,
    gradient_step,
    minibatches,
    trust_region_step,
)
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
from batchers.losses import masked_normalize, surrogate_loss, value_loss
from batchers.normalization import RewardNormalizer
from batchers.returns import gae

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Trust region policy optimization, for any action space."""

    algorithm = "trpo"
    takes_critic_keys = True
    n_envs: int = 16
    """The number of parallel environments."""
    n_timesteps: int = 128
    """Steps per environment in a rollout."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 0.95
    """GAE's lambda: 0 bootstraps after one step, and 1 only at the end of the rollout."""
    target_kl: float = 0.01
    """The size of the trust region: the limit on the mean KL divergence of the joint action."""
    cg_max_steps: int = 10
    """The maximum number of conjugate gradient iterations."""
    cg_damping: float = 0.1
    """The damping term that is added to the diagonal of the Fisher matrix."""
    learning_rate: float = 1e-3
    """Adam's learning rate, for the critic."""
    n_critic_updates: int = 5
    """The number of passes that the critic makes over each rollout."""
    batch_size: int = 256
    """The maximum steps per minibatch of the critic."""
    normalize_reward: bool = True
    """Divide rewards by the running standard deviation of the return. Logs keep raw rewards."""
    hidden_size: int = 64
    """The width of the two hidden layers of the policy and of the critic."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "n_envs", "n_timesteps", "cg_max_steps", "n_critic_updates")
        self.require("at least 1", "batch_size", "hidden_size")
        self.require("at least 0", "learning_rate", "cg_damping")
        self.require("from 0 to 1", "gamma", "gae_lambda")
        self.require("above 0", "target_kl")


@torch.no_grad()
def with_targets(
    agent: ActorCritic, batch: TemporalDictTensor, reward: Tensor, config: Config
) -> DictTensor:
    """The valid steps `[N, ...]`, with a standardised `advantage` and the critic's `target`."""
    out = replay(agent, batch, bootstrap=True)
    advantage = gae(
        batch, out["value"], out["_value"], config.gamma, config.gae_lambda, reward=reward
    )
    target = advantage + out["value"]
    advantage = masked_normalize(advantage, batch.mask())
    return (batch | {"advantage": advantage, "target": target, "value": out["value"]}).valid_steps()


def improve_policy(agent: ActorCritic, data: DictTensor, config: Config) -> float:
    """Take one trust region step. Returns its KL divergence, or 0 if the line search failed."""
    with torch.no_grad():
        old = agent.policy(data)
        old_log_prob = agent.log_prob(old, data)

    def loss_and_kl() -> tuple[Tensor, Tensor]:
        new = agent.policy(data)
        log_prob = agent.log_prob(new, data)
        return surrogate_loss(log_prob, old_log_prob, data["advantage"]), agent.kl(old, new).mean()

    weights = [*agent.actor.parameters(), *agent.heads.parameters()]
    return trust_region_step(
        weights, loss_and_kl, config.target_kl, config.cg_damping, config.cg_max_steps
    )


class Learner(BaseLearner):
    """The agent, its critic's optimizer, and the reward normaliser."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent: ActorCritic = build_actor_critic(config, task)[0]
        self.actor = self.agent.for_acting()
        assert self.agent.critic and self.agent.value
        # Only the policy trains a shared encoder. Otherwise the critic's updates could move the
        # policy out of its trust region.
        policy_weights = set(self.agent.actor.parameters())
        critic_weights = [*self.agent.critic.parameters(), *self.agent.value.parameters()]
        critic_only = nn.ParameterList(
            weight for weight in critic_weights if weight not in policy_weights
        )
        self.optimizer = adam(critic_only, config.learning_rate)
        self.rewards = RewardNormalizer(config.gamma).to(config.device)

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take one trust region step on the latest batch, and then fit the critic to it."""
        config, agent, batch = self.config, self.agent, self.batch.to(self.config.device)
        reward = config.rewards(batch)
        if config.normalize_reward:
            self.rewards.observe(batch | {"_reward": reward})
            reward = self.rewards(reward)
        data = with_targets(agent, batch, reward, config)

        kl = improve_policy(agent, data, config)
        for minibatch in minibatches(data, config.batch_size, config.n_critic_updates):
            loss = value_loss(agent.values(minibatch), minibatch["target"])
            gradient_step(self.optimizer, loss)
        agent.observe(batch)
        explained = explained_variance(data["value"], data["target"])
        return {"kl": kl, "value_loss": loss, "explained_variance": explained}


def train(
    config: Config,
    progress: Progress | None = None,
    resume: bool = False,
    *,
    on_log: OnLog | None = None,
) -> Path:
    """Train an agent, and return the run folder."""
    run = Run(config, progress, resume, on_log)
    return train_on_policy(run, Learner, config.n_envs, config.n_timesteps)
