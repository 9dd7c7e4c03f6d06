"""Behaviour cloning (Pomerleau, 1988): supervised learning of the actions in a data set.

    L = -mean(log π(a|s))

It ignores the rewards, so it imitates poor episodes as much as good ones.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from batchers import DictTensor, TemporalDictTensor
from batchers.agents.networks import adam, gradient_step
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
    train_offline,
)

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Behaviour cloning from a Minari data set, for any action space."""

    algorithm = "bc"
    dataset: str | None = None
    """The id of a local Minari data set, such as cartpole/expert-v0. ENV only evaluates."""
    steps: int = 50_000
    """The number of gradient steps."""
    eval_every: int = 5_000
    """Gradient steps between evaluations and checkpoints."""
    batch_size: int = 256
    """Steps of the data set per gradient step."""
    learning_rate: float = 3e-4
    """Adam's initial learning rate, which decays to 0 along a cosine."""
    hidden_size: int = 64
    """The width of each network's two hidden layers. The default is that of ppo."""
    log_std_init: float = 0.0
    """The initial log standard deviation of Box actions, in units of half the Box's width."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("at least 1", "batch_size", "hidden_size")
        self.require("at least 0", "learning_rate")


class Learner(BaseLearner):
    """The policy, its optimizer, and the data set."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.model = build_actor_critic(config, task, needs_value=False)
        self.actor = self.agent
        self.optimizer = adam(self.agent, config.learning_rate)
        self.dataset = Dataset(config, task)

    def store(self, batch: TemporalDictTensor) -> None:
        """Keep the observations and actions of some episodes, and update the normalisation."""
        self.dataset.add(self.task.observed(batch, "action").valid_steps())
        self.model.observe(batch.to(self.config.device))

    @compilable
    def learn(self, sample: DictTensor) -> dict[str, Tensor]:
        """Take one gradient step on the negative log-likelihood of the recorded actions."""
        loss = -self.model.log_prob(self.model.policy(sample), sample).mean()
        gradient_step(self.optimizer, loss)
        return {"policy_loss": loss}

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take `n_new` gradient steps."""
        config, terms = self.config, {}
        for done in range(step - n_new, step):
            learning_rate = config.learning_rate * (1 + math.cos(math.pi * done / config.steps)) / 2
            self.optimizer.param_groups[0]["lr"] = learning_rate
            terms = self.learn(self.dataset.sample(config.batch_size))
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
