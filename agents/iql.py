"""Implicit Q-learning (Kostrikov et al., 2022): offline RL that stays with the data's actions.

    u   = min Q_target(s, a) - V(s)                      the advantage of the recorded action
    L_V = mean(|expectile - [u < 0]| u²)
    L_Q = mean((Q(s, a) - r - gamma V(s'))²)             averaged over two critics
    L_π = -mean(min(exp(beta u), 100) log π(a|s))

With an expectile above 0.5, V approaches the value of the best recorded action, so Q is never asked
about an action that the data set lacks. The policy imitates each action by its advantage.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from batchers import DictTensor, NStep, TemporalDictTensor
from batchers.agents.networks import (
    ActionValues,
    gradient_step,
    observe,
    polyak_update,
    target_of,
)
from batchers.agents.runs import (
    BaseLearner,
    Dataset,
    OnLog,
    Progress,
    Run,
    Task,
    TrainingConfig,
    build_actor_critic,
    compilable,
    successor,
    train_offline,
)
from batchers.losses import value_loss
from batchers.normalization import RewardNormalizer
from batchers.returns import td_target

__all__ = ["Config", "Learner", "train"]

MAX_WEIGHT = 100  # of one action in the policy's loss


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Implicit Q-learning from a Minari data set, for any action space."""

    algorithm = "iql"
    takes_critic_keys = True
    dataset: str | None = None
    """The id of a local Minari data set, such as cartpole/expert-v0. ENV only evaluates."""
    steps: int = 50_000
    """The number of gradient steps."""
    eval_every: int = 5_000
    """Gradient steps between evaluations and checkpoints."""
    batch_size: int = 256
    """Steps of the data set per gradient step."""
    gamma: float = 0.99
    """The discount factor."""
    expectile: float = 0.7
    """The expectile of Q that V learns: 0.5 is the mean, and values near 1 approach the maximum."""
    beta: float = 3.0
    """The inverse temperature of the advantage weights. 0 is behaviour cloning."""
    tau: float = 0.005
    """The Polyak averaging coefficient: how far the target critics move at each update."""
    learning_rate: float = 3e-4
    """Adam's learning rate. The policy's decays to 0 along a cosine."""
    hidden_size: int = 64
    """The width of each network's two hidden layers. The default is that of ppo."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "batch_size", "hidden_size")
        self.require("at least 0", "learning_rate", "beta")
        self.require("from 0 to 1", "gamma", "expectile", "tau")


class Learner(BaseLearner):
    """The agent, whose critic is V, the twin Q critics, their optimizer, and the data set."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.model = build_actor_critic(config, task)
        self.actor = self.model.for_acting()
        widths = self.model.arguments["net_arch"]
        encoder = task.critic_encoder(self.model.actor.encoders)
        self.critic = ActionValues(*task.spaces, widths, encoder).to(config.device)
        self.target_critic = target_of(self.critic)
        policy = dict.fromkeys(self.actor.parameters())
        values = [
            w for w in (*self.agent.parameters(), *self.critic.parameters()) if w not in policy
        ]
        groups = [{"params": list(policy)}, {"params": values}]
        self.optimizer = torch.optim.Adam(groups, config.learning_rate, fused=True)
        # Values are learned on PPO's scale of rewards, so that PPO can go on with this V.
        self.rewards = RewardNormalizer(config.gamma).to(config.device)
        self.dataset = Dataset(config, task)
        self.worst_return, self.best_return, self.longest_episode = math.inf, -math.inf, 1

    def store(self, batch: TemporalDictTensor) -> None:
        """Keep the transitions of some episodes, and update the normalisers."""
        batch = self.task.for_learning(batch)
        self.dataset.add(self.task.to_store(NStep(1, self.config.gamma).push(batch), "action"))
        observe(batch.to(self.config.device), self.agent, self.critic, self.target_critic)
        self.rewards.observe(batch)
        returns = batch["_reward"].sum(1).tolist()
        self.worst_return = min(self.worst_return, *returns)
        self.best_return = max(self.best_return, *returns)
        self.longest_episode = max(self.longest_episode, batch.n_timesteps())

    @compilable
    def learn(self, sample: DictTensor, beta: float) -> dict[str, Tensor]:
        """Take one gradient step on V, Q and the policy, and move the target critics."""
        config, out = self.config, self.model.policy_and_values(sample)
        with torch.no_grad():
            target_q = torch.minimum(*self.target_critic(sample))
            scaled = sample | {"_reward": sample["_reward"] / self.rewards.scale}
            y = td_target(scaled, self.model.values(successor(sample)))
        advantage = target_q - out["value"]
        asymmetry = torch.where(advantage < 0, 1 - config.expectile, config.expectile)
        v_loss = (asymmetry * advantage**2).mean()
        q1, q2 = self.critic(sample)
        q_loss = (value_loss(q1, y) + value_loss(q2, y)) / 2
        weight = (beta * advantage.detach()).clamp(max=math.log(MAX_WEIGHT)).exp()
        policy_loss = -(weight * self.model.log_prob(out, sample)).mean()
        gradient_step(self.optimizer, v_loss + q_loss + policy_loss)
        polyak_update(self.target_critic, self.critic, config.tau)
        losses = {"value_loss": v_loss, "q_loss": q_loss, "policy_loss": policy_loss}
        return losses | {"weight": weight.mean()}

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take `n_new` gradient steps."""
        config, terms = self.config, {}
        # As in the paper, beta applies to rewards that are scaled so that the best and the worst
        # episode differ by 1 per step. It then means the same in every environment.
        spread = (self.best_return - self.worst_return) / self.longest_episode
        beta = config.beta * self.rewards.scale.item() / (spread or 1)
        for done in range(step - n_new, step):
            learning_rate = config.learning_rate * (1 + math.cos(math.pi * done / config.steps)) / 2
            self.optimizer.param_groups[0]["lr"] = learning_rate
            terms = self.learn(self.dataset.sample(config.batch_size), beta)
        return {**terms, "learning_rate": self.optimizer.param_groups[0]["lr"]}


def train(
    config: Config,
    progress: Progress | None = None,
    resume: bool = False,
    *,
    on_log: OnLog | None = None,
) -> Path:
    """Train an agent, and return the run folder."""
    return train_offline(Run(config, progress, resume, on_log), Learner)
