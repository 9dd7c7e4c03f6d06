"""Distillation Policy Optimization (arXiv:2302.00533), not Direct Preference Optimization.

An on-policy learner (PPO, A2C or TRPO) gets a critic that also learns from replay, and a second
policy gradient at replayed states. After each rollout:

1. the critic, a Gaussian over the return of (s, a), learns one-step targets from replay;
2. the residual f learns the baseline b(s) = E_π[(1 + f(s, a)) Q(s, a)] from replay;
3. samples from the critic (particles) give SARSA(λ) returns R and advantages A = mean(R) - b(s);
4. the policy learns from w L_on + (1 - w) L_off, and the critic from the particles R. L_on is the
   on-policy algorithm's loss. L_off imitates the actions whose Q exceeds b at replayed states.

A is standardised but Q - b is not, so the balance between the two losses depends on the scale of
the rewards. Rewards are therefore always normalised. The buffer holds raw values, which are
normalised when they are sampled.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from batchers import DictTensor, NStep, ReplayBuffer, TemporalDictTensor
from batchers.agents.networks import (
    ChoiceNetwork,
    DistillationAgent,
    GaussianCritic,
    adam,
    gradient_step,
    minibatches,
    observe,
    polyak_update,
    target_of,
    trust_region_step,
    updates_due,
)
from batchers.agents.runs import (
    BaseLearner,
    OnLog,
    Part,
    Progress,
    Run,
    Task,
    TrainingConfig,
    seed_for,
    successor,
    train_on_policy,
)
from batchers.losses import (
    clipped_policy_loss,
    distillation_loss,
    gaussian_kl_loss,
    gaussian_nll_loss,
    masked_normalize,
    policy_gradient_loss,
    surrogate_loss,
    value_loss,
)
from batchers.normalization import RewardNormalizer
from batchers.returns import td_target, unified_returns

__all__ = ["Config", "Learner", "train"]

_LEARNER_DEFAULTS = {  # defaults that depend on the on-policy algorithm
    "ppo": {"n_timesteps": 256, "n_epochs": 10, "n_minibatches": 8, "n_baseline_updates": 12},
    "a2c": {"n_timesteps": 32, "n_epochs": 1, "n_minibatches": 1, "n_baseline_updates": 4},
    "trpo": {"n_timesteps": 512, "n_epochs": 1, "n_minibatches": 1, "n_baseline_updates": 12},
}


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Distillation Policy Optimization, for Discrete actions or a bounded Box of floats.

    It is not Direct Preference Optimization: for that, see the manual's page on language models.
    """

    algorithm = "dpo"
    takes_critic_keys = True
    learner: Part = "ppo"
    """The on-policy algorithm: ppo, a2c or trpo. A subclass of Learner is based on ppo."""
    n_envs: int = 8
    """The number of parallel environments."""
    n_timesteps: int | None = None
    """Steps per environment in a rollout. By default 256 for ppo, 32 for a2c, 512 for trpo."""
    n_epochs: int | None = None
    """The number of passes over each rollout. By default 10 for ppo, else 1."""
    n_minibatches: int | None = None
    """Minibatches per epoch. By default 8 for ppo, else 1."""
    n_baseline_updates: int | None = None
    """Updates of the residual baseline per rollout. By default 4 for a2c, else 12."""
    updates_per_step: float = 1.0
    """The critic's gradient steps on replayed data, per environment step."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 0.95
    """GAE's lambda: 0 bootstraps after one step, and 1 only at the end of the rollout."""
    critic_share: float = 0.3
    """The weight of the critic's own sample in each return (the paper's nu)."""
    on_policy_share: float = 0.7
    """The weight w of the on-policy term (the paper's omega)."""
    ent_coef: float = 0.03
    """The coefficient of the entropy bonus in the off-policy term (the paper's alpha)."""
    clip_range: float = 0.2
    """With the ppo learner, how far the probability ratio may move from 1."""
    target_kl: float = 0.1
    """With the trpo learner, the limit on the KL divergence, per action dimension."""
    cg_max_steps: int = 20
    """With the trpo learner, the maximum number of conjugate gradient iterations."""
    cg_damping: float = 0.1
    """With the trpo learner, the damping of the Fisher matrix, per action dimension."""
    n_critic_updates: int = 10
    """With the trpo learner, the critic's gradient steps on the rollout per policy step."""
    critic_batch_size: int = 256
    """With the trpo learner, the minibatch size of the critic's gradient steps on the rollout."""
    n_particles: int = 25
    """The number of samples from the critic for each step's return."""
    n_actions: int = 30
    """Sampled actions per estimate of the baseline. Discrete actions are summed over exactly."""
    learning_rate: float = 3e-4
    """Adam's learning rate, for all three networks."""
    tau: float = 0.005
    """The Polyak averaging coefficient: how far the target critic moves at each update."""
    batch_size: int = 256
    """Transitions per minibatch from the replay buffer."""
    buffer_size: int = 1_000_000
    """The capacity of the replay buffer, in transitions."""
    hidden_size: int = 256
    """The width of each network's two hidden layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_algorithm_name = isinstance(self.learner, str) and not {":", "<"} & set(self.learner)
        if is_algorithm_name and self.learner not in _LEARNER_DEFAULTS:
            raise ValueError(f"learner is {self.learner!r}. Give one of {list(_LEARNER_DEFAULTS)}.")
        self.require("at least 1", *_LEARNER_DEFAULTS["ppo"], "n_envs", "n_particles", "n_actions")
        self.require("at least 1", "batch_size", "buffer_size", "hidden_size")
        self.require("at least 0", "learning_rate", "ent_coef", "updates_per_step")
        self.require("at least 1", "cg_max_steps", "n_critic_updates", "critic_batch_size")
        self.require("at least 0", "cg_damping")
        self.require("above 0", "clip_range", "target_kl")
        self.require("from 0 to 1", "gamma", "gae_lambda", "critic_share", "on_policy_share", "tau")

    @property
    def on_policy(self) -> str:
        """The name of the on-policy algorithm."""
        return self.learner if self.learner in _LEARNER_DEFAULTS else "ppo"

    def count(self, name: str) -> int:
        """The value of a setting whose default depends on the on-policy algorithm."""
        return int(getattr(self, name) or _LEARNER_DEFAULTS[self.on_policy][name])


class Networks(nn.Module):
    """The networks and their losses. Each loss has a gradient for only one network."""

    def __init__(self, config: Config, task: Task) -> None:
        super().__init__()
        self.config, observation_space = config, task.spaces[0]
        self.agent = DistillationAgent(*task.spaces, config.hidden_size, **task.network_settings())
        encoder = task.critic_encoder(self.agent.encoders)
        self.critic = GaussianCritic(observation_space, self.agent, encoder)
        self.target = target_of(self.critic)
        self.residual = ChoiceNetwork(observation_space, self.agent, 1, encoder)
        self.rewards = RewardNormalizer(config.gamma)

    def replay_loss(self, sample: DictTensor) -> Tensor:
        """The critic's loss on replayed transitions, KL(target ‖ prediction).

        At a termination, the target's standard deviation does not drop to zero.
        """
        with torch.no_grad():
            next_obs = successor(sample)
            mean, std = self.target(next_obs, self.agent.policy(next_obs).sample())
            mean = td_target(sample | {"_reward": self.rewards(sample["_reward"])}, mean)
        prediction: tuple[Tensor, Tensor] = self.critic(sample, sample["choice"])
        return gaussian_kl_loss(*prediction, mean, (self.config.gamma * std).clamp(min=1e-6))

    def rollout_loss(self, steps: DictTensor) -> Tensor:
        """The critic's loss on the rollout: the negative log-likelihood of the sampled returns."""
        mean, std = self.critic(steps, steps["choice"])
        return gaussian_nll_loss(mean, std, steps["returns"])

    def baseline(self, steps: DictTensor) -> Tensor:
        """The baseline b(s), `[n]`. Only the residual gets a gradient from it."""
        with torch.no_grad():
            choices, weight, _ = self.agent.candidates(steps, self.config.n_actions)
            q = self.critic.q(steps, choices)
        return (weight * (1 + self.residual(steps, choices)[..., 0]) * q).sum(1)

    def baseline_loss(self, sample: DictTensor) -> Tensor:
        """The residual's loss: the squared error between b(s) and Q of the stored action."""
        return value_loss(self.baseline(sample), self.critic(sample, sample["choice"])[0])

    def off_policy_loss(self, sample: DictTensor) -> Tensor:
        """The policy's off-policy loss L_off. It uses only the states of the replayed steps."""
        choices, weight, log_prob = self.agent.candidates(sample, 1)
        with torch.no_grad():
            advantage = self.critic.q(sample, choices) - self.baseline(sample)[:, None]
        return distillation_loss(log_prob, advantage, weight, ent_coef=self.config.ent_coef)

    def on_policy_loss(self, steps: DictTensor) -> Tensor:
        """The policy's on-policy loss L_on, for a minibatch from `with_targets`."""
        log_prob = self.agent.policy(steps).log_prob(steps["choice"])
        if self.config.on_policy == "a2c":
            return policy_gradient_loss(log_prob, steps["advantage"])
        arguments = log_prob, steps["old_log_prob"], steps["advantage"]
        if self.config.on_policy == "trpo":
            return surrogate_loss(*arguments)
        return clipped_policy_loss(*arguments, clip_range=self.config.clip_range)

    @torch.no_grad()
    def with_targets(self, batch: TemporalDictTensor) -> DictTensor:
        """The valid steps `[N]`, with `returns` `[N, K]`, `advantage` and `old_log_prob`."""
        config, mask, steps = self.config, batch.mask(), batch.valid_steps()
        next_obs = successor(steps)
        mean, std = self.critic(steps, steps["choice"])
        next_mean, next_std = self.critic(next_obs, self.agent.policy(next_obs).sample())
        next_std = next_std.masked_fill(steps["_truncated"], 0)  # at a truncation, use the mean
        particles = mean.new_zeros(2, *mask.shape, config.n_particles)
        for z, m, s in zip(particles, (mean, next_mean), (std, next_std), strict=True):
            z[mask] = m[:, None] + s[:, None] * torch.randn(len(m), config.n_particles).to(m)
        returns = unified_returns(
            batch, particles[0], particles[1], config.gamma, config.gae_lambda,
            config.critic_share, reward=self.rewards(batch["_reward"]),
        )[mask]  # fmt: skip
        return steps | {
            "returns": returns,
            "advantage": masked_normalize(returns.mean(1) - self.baseline(steps)),
            "old_log_prob": self.agent.policy(steps).log_prob(steps["choice"]),
        }

    def trust_region_step(self, steps: DictTensor) -> float:
        """Take the fraction w of TRPO's step on L_on. Returns the full step's KL divergence."""
        with torch.no_grad():
            old = self.agent.policy(steps)
        dimensions = 1 if self.agent.discrete else self.agent.size
        return trust_region_step(
            list(self.agent.parameters()),
            lambda: (self.on_policy_loss(steps), old.kl(self.agent.policy(steps)).mean()),
            target_kl=self.config.target_kl * dimensions,
            damping=self.config.cg_damping * dimensions,
            n_rounds=self.config.cg_max_steps,
            share=self.config.on_policy_share,
        )


class Learner(BaseLearner):
    """The networks, an optimizer for each, and the replay buffer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.networks = Networks(config, task).to(config.device)
        self.agent = self.actor = self.networks.agent
        self.optimizer = adam(self.agent, config.learning_rate)
        self.critic_optimizer = adam(self.networks.critic, config.learning_rate)
        self.residual_optimizer = adam(self.networks.residual, config.learning_rate)
        capacity = task.capacity(config.buffer_size, config.n_envs * config.count("n_timesteps"))
        self.buffer = ReplayBuffer(
            capacity,
            seed=seed_for(config, "replay"),
            frame_stack=task.frame_stack,
        )

    def store(self, batch: TemporalDictTensor) -> None:
        """Keep `batch`, add it to the buffer, and update every normaliser except the policy's."""
        nets, batch = self.networks, self.task.for_learning(batch)
        self.buffer.add(self.task.to_store(NStep(1, self.config.gamma).push(batch), "choice"))
        self.batch = batch.to(self.config.device)
        nets.rewards.observe(self.batch)
        observe(self.batch, nets.critic, nets.target, nets.residual)

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Take the four steps that are listed at the top of this file."""
        config, nets, w, batch = self.config, self.networks, self.config.on_policy_share, self.batch
        terms: dict[str, Tensor | float] = {}

        def sample() -> DictTensor:
            return self.buffer.sample(config.batch_size).to(config.device)

        def learn(name: str, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
            gradient_step(optimizer, loss)
            terms[name] = loss.detach()

        for _ in updates_due(step - n_new, n_new, config.updates_per_step, config.batch_size):
            learn("replay_loss", self.critic_optimizer, nets.replay_loss(sample()))
            polyak_update(nets.target, nets.critic, config.tau)
        for _ in range(config.count("n_baseline_updates")):
            learn("baseline_loss", self.residual_optimizer, nets.baseline_loss(sample()))

        steps, trpo = nets.with_targets(batch), config.on_policy == "trpo"
        minibatch_size = math.ceil(n_new / config.count("n_minibatches"))
        for minibatch in minibatches(steps, minibatch_size, config.count("n_epochs")):
            if trpo:  # this comes first, so that L_off is computed at the new weights
                terms["kl"] = nets.trust_region_step(minibatch)
            loss = (1 - w) * nets.off_policy_loss(sample())
            if not trpo:
                loss = loss + w * nets.on_policy_loss(minibatch)
            learn("policy_loss", self.optimizer, loss)
            for _ in range(config.n_critic_updates if trpo else 1):
                critic_batch = minibatch
                if trpo:
                    rows = torch.randint(minibatch.n_elems(), [config.critic_batch_size])
                    critic_batch = minibatch[rows]
                learn("rollout_loss", self.critic_optimizer, nets.rollout_loss(critic_batch))
            polyak_update(nets.target, nets.critic, config.tau)

        # Update the policy's observation normaliser last. Until here, π_old had to be exactly the
        # policy that collected the batch.
        observe(batch, self.agent)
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
    return train_on_policy(run, Learner, config.n_envs, config.count("n_timesteps"))
