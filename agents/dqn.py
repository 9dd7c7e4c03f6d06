"""Deep Q-learning (Mnih et al., 2015), on n-step transitions from a replay buffer.

    y = R + Γ Q_target(s', argmax Q(s', ·))          L = mean(w (Q(s, a) - y)²)

R is the discounted sum of n rewards, and Γ is gamma^n, or 0 after a termination. The argmax is over
legal actions. Without double Q-learning, the target network also selects the action. The importance
weight w corrects the bias of prioritized replay, and is 1 with uniform replay. The workers collect
the next batch while the learner trains, and the result does not depend on which of them is faster.

With `recurrent` it is R2D2 (Kapturowski et al., 2019). The buffer then holds sequences (rows) of
two consecutive segments, each stored with its initial hidden state. That state is stale by the time
it is replayed, so a burn-in refreshes it first. TD errors are computed after value rescaling.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from batchers import (
    DictTensor,
    NStep,
    ReplayBuffer,
    SequenceBuffer,
    TemporalDictTensor,
    replay,
)
from batchers.agents.networks import (
    QAgent,
    adam,
    compressed,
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
    Overlap,
    Progress,
    Run,
    Task,
    TrainingConfig,
    build_q_agent,
    compilable,
    is_recurrent,
    seed_for,
    successor,
    train_off_policy,
)
from batchers.exploration import epsilon_ladder, linear_schedule
from batchers.losses import huber_loss, value_loss
from batchers.returns import q_target

__all__ = ["Config", "Learner", "train"]


@dataclass(kw_only=True)
class Config(TrainingConfig):
    """Deep Q-learning, for a Discrete action space."""

    algorithm = "dqn"
    takes_agent = True
    steps: int = 100_000
    """The number of environment steps to train for. The last batch may exceed it."""
    eval_every: int = 10_000
    """Steps between evaluations and checkpoints. An evaluation is skipped if one is running."""
    n_envs: int = 8
    """The number of parallel environments."""
    n_timesteps: int = 16
    """Steps per environment that the workers collect before they get new weights."""
    gamma: float = 0.99
    """The discount factor."""
    n_steps: int | None = None
    """How many rewards an n-step target sums before it bootstraps: 3, or 1 with --hindsight."""
    hindsight: int = 0
    """Hindsight experience replay: how many relabelled copies of each step to store, such as 4."""
    double: bool = True
    """Double Q-learning: the online network selects the next action, the target evaluates it."""
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the TD error. The Huber loss is linear, not quadratic, for errors above 1."""
    target_update_interval: int = 500
    """Environment steps between two updates of the target network."""
    learning_rate: float = 1e-3
    """Adam's learning rate, which decays linearly to 0 over the run."""
    max_grad_norm: float = 10.0
    """Gradient clipping: a gradient whose norm exceeds this is scaled down to it."""
    batch_size: int = 128
    """Transitions per gradient step. With --recurrent, a sequence counts as --n-timesteps."""
    updates_per_step: float = 0.125
    """The update-to-data ratio: gradient steps per environment step, once learning starts."""
    learning_starts: int = 1000
    """Environment steps before the first update."""
    buffer_size: int = 100_000
    """The capacity of the replay buffer, in transitions."""
    prioritized: bool = False
    """Prioritized experience replay: sample transitions with large TD errors more often."""
    priority_alpha: float = 0.6
    """With --prioritized, the exponent of the priorities. 0 samples uniformly."""
    priority_beta: float = 0.4
    """With --prioritized, the initial exponent of the importance weights. It is annealed to 1."""
    exploration_initial_eps: float = 1.0
    """The initial epsilon, which is the probability of a random action."""
    exploration_final_eps: float = 0.05
    """The final epsilon."""
    exploration_fraction: float = 0.2
    """The fraction of the run over which epsilon decays."""
    epsilon_ladder: bool = False
    """Give each environment a constant epsilon, from 0.4 to 0.0007, instead of decaying it."""
    normalize_observation: bool = True
    """Standardise observations. If all Q-values are negative, rare states then look worst."""
    hidden_size: int = 128
    """The width of the two hidden layers. Images get convolutions and 512 units instead."""
    recurrent: bool = False
    """Use a recurrent network with prioritized sequence replay (R2D2)."""
    cell: Literal["gru", "lstm"] = "gru"
    """The type of recurrent layer, with --recurrent."""
    burn_in: int | None = None
    """With --recurrent, the steps that only warm up the hidden state. Default: n_timesteps / 2."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_steps = self.checked_n_steps(self.n_steps, self.hindsight, default=3)
        self.require("at least 1", "n_envs", "n_timesteps", "n_steps", "target_update_interval")
        self.require("at least 1", "batch_size", "buffer_size", "hidden_size")
        self.require("at least 0", "hindsight", "learning_rate", "learning_starts")
        self.require("above 0", "max_grad_norm", "updates_per_step")
        self.require("from 0 to 1", "gamma", "priority_alpha", "priority_beta")
        self.require("from 0 to 1", "exploration_initial_eps", "exploration_final_eps")
        self.require("from 0 to 1", "exploration_fraction")
        self.require("at least 0", "burn_in")
        self.require_with("cell", "recurrent")
        if not self.recurrent and self.agent is None:  # the user's agent may be recurrent
            self.require_with("burn_in", "recurrent")
            self.require_with("priority_alpha", "prioritized")
            self.require_with("priority_beta", "prioritized")
        if (self.burn_in or 0) > self.n_timesteps:
            raise ValueError(
                f"burn_in is {self.burn_in}, which is more than n_timesteps ({self.n_timesteps}), "
                "so some steps would never be learned from. Lower it, or raise n_timesteps."
            )


def epsilon_at(step: int, config: Config) -> Tensor:
    """The epsilon of each environment, `[n_envs]`."""
    if config.epsilon_ladder:
        return epsilon_ladder(config.n_envs)
    start_and_end = config.exploration_initial_eps, config.exploration_final_eps
    epsilon = linear_schedule(step, *start_and_end, config.exploration_fraction * config.steps)
    return torch.full([config.n_envs], float(epsilon))


def with_mask(agent: QAgent, steps: DictTensor) -> DictTensor:
    """`steps` `[N]`, plus the next observation's action mask, where `q_target` reads it."""
    legal = agent.action_mask(steps.strip_prefix("_"))
    if legal is None:
        return steps
    # When a time limit ends a game, those who are not to move see no legal action. Allow them all.
    return steps | {"_action_mask": legal.bool() | ~legal.bool().any(1, keepdim=True)}


def q_and_target(
    agent: QAgent, target: QAgent, sample: DictTensor, double: bool
) -> tuple[Tensor, Tensor]:
    """Q(s, a), which has a gradient, and its target y, which has none. Both are `[N]`."""
    with torch.no_grad():
        next_obs = successor(sample)
        target_q = target.q(next_obs)
        online_q = agent.q(next_obs) if double else None
        y = q_target(with_mask(agent, sample), target_q, online_q)
    return agent.q(sample).gather(1, sample["action"][:, None] - agent.start).squeeze(1), y


def n_step_returns(rows: TemporalDictTensor, next_value: Tensor, config: Config) -> Tensor:
    """R + Γ V(s') `[B, T]`, looking ahead as far as `n_steps`, the episode and the row allow."""
    ends = rows["_terminated"] | rows["_truncated"]
    continues = rows.mask().roll(-1, 1) & ~ends
    continues[:, -1] = False
    reward, bootstrap = config.rewards(rows), next_value
    for _ in range(config.n_steps or 1):  # each iteration looks one step further
        returns = reward + config.gamma * bootstrap
        bootstrap = torch.where(continues, returns.roll(-1, 1), next_value)
    return returns


def q_and_target_of_rows(
    agent: QAgent, target: QAgent, rows: TemporalDictTensor, burn_in: int, config: Config
) -> tuple[Tensor, Tensor]:
    """Q(s, a) and its target y for the sequences of a recurrent agent. Both are `[B, T]`."""
    out, mask = replay(agent, rows, bootstrap=config.double, burn_in=burn_in), rows.mask()
    with torch.no_grad():
        next_q = replay(target, rows, bootstrap=True)["_q"][mask]
        steps = with_mask(agent, rows.valid_steps())
        # With zero reward and no discounting, `q_target` gives the value of the best legal action.
        steps |= {"_reward": torch.zeros_like(steps["_reward"])}
        steps |= {"_discount": (~steps["_terminated"]).float()}
        best = q_target(steps, next_q, out["_q"][mask] if config.double else None)
        y = n_step_returns(rows, best.new_zeros(mask.shape).index_put((mask,), best), config)
    index = torch.where(mask, rows["action"] - agent.start, 0)
    return out["q"].gather(2, index[..., None]).squeeze(2), y


def burn_in_of(config: Config) -> int:
    """The number of steps at the start of a sequence that only warm up the hidden state."""
    return config.n_timesteps // 2 if config.burn_in is None else config.burn_in


def burn_in_of_players(segments: TemporalDictTensor, config: Config) -> Tensor:
    """The burn-in `[B]` in a multi-agent game, for the sequences that begin with `segments`.

    A player acts in only some of a game's steps. Its burn-in is shortened in proportion, so that it
    never extends into the sequence's second segment. At the start of an episode the hidden state is
    exact, and needs no burn-in.
    """
    n_moves = segments.lengths.clamp(max=config.n_timesteps)
    return burn_in_of(config) * n_moves // config.n_timesteps * ~segments["episode_start"][:, 0]


class Learner(BaseLearner):
    """The agent and its target network, the optimizer, and the replay buffer."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config, self.task = config, task
        self.agent, self.q_agent = build_q_agent(config, task)
        self.actor, self.target = self.q_agent, target_of(self.q_agent)
        self.recurrent = is_recurrent(self.q_agent)
        self.optimizer = adam(self.agent, config.learning_rate)
        self.loss_of = huber_loss if config.loss == "huber" else value_loss
        capacity = task.capacity(config.buffer_size, config.n_envs * config.n_timesteps)
        alpha = config.priority_alpha if config.prioritized or self.recurrent else 0
        settings: dict[str, Any] = {"alpha": alpha, "seed": seed_for(config, "replay")}
        settings["frame_stack"] = task.frame_stack
        if config.hindsight and self.recurrent:
            raise ValueError(
                "hindsight relabels single steps, but a recurrent agent learns from sequences, "
                "whose hidden states hold the real goal. Leave out one of the two."
            )
        self.hindsight = Hindsight(config, task) if config.hindsight else None
        self.buffer: Any
        if self.recurrent:
            self.overlap = Overlap()
            # Sequences overlap, so each step is stored twice. A player's sequences are shorter, so
            # a game needs more of them.
            n_rows = max(1, capacity // config.n_timesteps)
            min_steps = 2 * config.buffer_size if task.n_players else 0
            self.buffer = SequenceBuffer(n_rows, min_steps=min_steps, **settings)
        else:
            self.n_step = NStep(config.n_steps or 1, config.gamma)
            self.buffer = ReplayBuffer(capacity, **settings)

    def agent_info(self, step: int) -> dict[str, Tensor]:
        """The epsilon of each environment, or of each player in a game."""
        n_rows = max(self.task.n_players, 1)
        return {"epsilon": epsilon_at(step, self.config).repeat_interleave(n_rows)}

    def store(self, batch: TemporalDictTensor) -> None:
        """Add `batch` to the replay buffer, and update the observation normalisation."""
        task = self.task
        if not batch.n_elems():  # in a game, no move's outcome may be known yet
            return
        if self.recurrent:
            outcome = "_frame", "_reward", "_terminated", "_truncated"
            segments = task.observed(batch, "action", "last_action", *outcome)
            if task.n_players:  # a sequence keeps the info of its first segment
                segments.info["burn_in"] = burn_in_of_players(batch, self.config)
            self.buffer.add(self.overlap.push(segments))
        else:
            transitions = self.n_step.push(task.for_learning(batch))
            if self.hindsight:
                transitions, batch = self.hindsight.extend(transitions, batch)
            self.buffer.add(task.to_store(transitions, "action"))
        observe(batch, self.q_agent)

    @compilable
    def learn(self, sample: DictTensor) -> tuple[dict[str, Tensor], Tensor]:
        """Take one gradient step on transitions. Returns what to log, and the TD errors `[N]`."""
        q, y = q_and_target(self.q_agent, self.target, sample, self.config.double)
        loss = self.loss_of(q, y, weight=sample["weight"])
        gradient_step(self.optimizer, loss, self.config.max_grad_norm)
        return {"value_loss": loss, "q": q.mean()}, q - y

    def learn_from_transitions(self, beta: float) -> dict[str, Tensor]:
        """Sample transitions, learn from them, and update their priorities."""
        sample = self.buffer.sample(self.config.batch_size, beta).to(self.config.device)
        terms, errors = self.learn(sample)
        if self.config.prioritized:
            self.buffer.update_priorities(sample["index"], errors)
        return terms

    def learn_from_rows(self, beta: float) -> dict[str, Tensor]:
        """Sample sequences, and take one gradient step on them."""
        loss, q = self.loss_on_rows(beta)
        gradient_step(self.optimizer, loss, self.config.max_grad_norm)
        return {"value_loss": loss, "q": q.mean()}

    def loss_on_rows(self, beta: float) -> tuple[Tensor, Tensor]:
        """Sample sequences and update their priorities. Returns the loss and the Q-values."""
        config, n_rows = self.config, max(1, self.config.batch_size // self.config.n_timesteps)
        rows = self.buffer.sample(n_rows, beta).to(config.device)
        burn_in = rows.info.get("burn_in", rows.lengths.new_tensor([burn_in_of(config)]))[:, None]
        q, y = q_and_target_of_rows(self.q_agent, self.target, rows, int(burn_in.min()), config)
        loss_mask = rows.mask() & (torch.arange(q.shape[1], device=q.device) >= burn_in)
        # R2D2's priority is mostly the largest TD error, because the mean would hide a single
        # surprising step in a long sequence.
        errors = torch.where(loss_mask, compressed(q.detach()) - compressed(y), 0).abs()
        priority = 0.9 * errors.amax(1) + 0.1 * errors.sum(1) / loss_mask.sum(1).clamp(min=1)
        self.buffer.update_priorities(rows.info["index"], priority)
        weight = rows.info["weight"][:, None].expand_as(q)
        return self.loss_of(compressed(q), compressed(y), loss_mask, weight=weight), q[rows.mask()]

    def update(self, step: int, n_new: int) -> dict[str, Tensor]:
        """Take the gradient steps that are due under the update-to-data ratio."""
        config, start_step = self.config, step - n_new
        remaining = 1 - start_step / config.steps
        self.optimizer.param_groups[0]["lr"] = config.learning_rate * remaining
        beta = linear_schedule(start_step, config.priority_beta, 1, config.steps)
        target_interval = max(1, round(config.target_update_interval * config.updates_per_step))
        terms = {"epsilon": self.agent_info(step)["epsilon"].mean()}  # that of the next batch
        due = updates_due(start_step, n_new, config.updates_per_step, config.learning_starts)
        for update in due if len(self.buffer) else ():
            if update % target_interval == 0:
                polyak_update(self.target, self.q_agent, tau=1)
            terms |= (self.learn_from_rows if self.recurrent else self.learn_from_transitions)(beta)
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
