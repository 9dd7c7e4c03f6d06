"""What every algorithm does besides learning: seeds, logs, evaluation and checkpoints."""

import contextlib
import dataclasses
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor

from batchers import EpisodeBatcher, Logger, TemporalDictTensor, WorkerError

from .actor_critic import ActorCritic
from .evaluation import Evaluator, time_limit
from .runs import create_run, save_checkpoint

Progress = Callable[[int, dict[str, float]], None]  # gets the step and the latest returns

_LOG_POINTS = 500  # how many times a run logs its training metrics, at most


@dataclass
class TrainingConfig:
    """The settings that all algorithms have."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, such as CartPole-v1 or ale_py:ALE/Pong-v5."""
    _: KW_ONLY
    steps: int = 300_000
    """Environment steps to train for. The last batch may go over."""
    seed: int = 0
    """With the same settings and hardware, the same seed gives the same weights."""
    logdir: Path | None = None
    """A new folder for the run. By default, an unused name under runs/."""
    n_workers: int = 2
    """Processes that collect; one more evaluates. 0 does all in this process, for a debugger."""
    n_threads: int = 1
    """Torch's threads for learning. More than 1 pays only for large networks."""
    max_episode_steps: int | None = None
    """A time limit, in place of the environment's own."""
    action_mask: bool = False
    """Choose only among the actions that the environment's info["action_mask"] allows."""
    eval_every: int = 20_000
    """Steps between evaluations and checkpoints, or more if an evaluation is still running."""
    eval_episodes: int = 16
    """Greedy episodes per evaluation. 0 turns evaluation off."""

    def __post_init__(self) -> None:
        self.require("at least 1", "steps", "n_threads", "eval_every", "max_episode_steps")
        self.require("at least 0", "seed", "n_workers", "eval_episodes")

    def require(self, rule: str, *names: str) -> None:
        """Refuse settings that are not "at least 0", "at least 1", "above 0" or "from 0 to 1"."""
        holds: Callable[[float], bool] = {
            "at least 0": lambda x: 0 <= x < math.inf,
            "at least 1": lambda x: isinstance(x, int) and x >= 1,
            "above 0": lambda x: x > 0,
            "from 0 to 1": lambda x: 0 <= x <= 1,
        }[rule]
        for name in names:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and holds(value)):
                kind = "an integer" if rule == "at least 1" else "a number"
                raise ValueError(f"{name} is {value!r}. Give {kind} that is {rule}.")

    def seed_for(self, purpose: str) -> int:
        """A seed derived from `seed`, so that training and evaluation share no episode."""
        return int(np.random.SeedSequence([self.seed, *purpose.encode()]).generate_state(1)[0])

    def batcher_settings(self, purpose: str = "training") -> dict[str, Any]:
        """Keyword arguments for either batcher."""
        return {
            "n_workers": self.n_workers,
            "seed": self.seed_for(purpose),
            "max_episode_steps": self.max_episode_steps,
            "info_keys": ["action_mask"] if self.action_mask else [],
        }

    @contextlib.contextmanager
    def learner(self) -> Iterator[None]:
        """Seed torch and set its threads inside the block, and restore both after it."""
        threads = torch.get_num_threads()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed_for("learner"))
            torch.set_num_threads(self.n_threads)
            try:
                yield
            finally:
                torch.set_num_threads(threads)


class Training:
    """The record of one run. Use it in a `with` block, and call `record` after every update.

    It only reads the agent, so evaluation cannot change what training does.

    Attributes:
        folder: the run folder.
        step: the environment steps recorded so far.
    """

    def __init__(
        self,
        algorithm: str,
        config: TrainingConfig,
        agent: ActorCritic,
        optimizer: torch.optim.Optimizer,
        progress: Progress | None = None,
    ) -> None:
        if config.action_mask:
            _require_mask(config.env)
        self.step = 0
        self._config, self._agent, self._optimizer = config, agent, optimizer
        self._progress = progress
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._recent: deque[float] = deque(maxlen=20)
        self._shown: dict[str, float] = {}
        self._logged = self._saved = 0  # the steps at which each was last done
        self._best, self._evaluated = -math.inf, -1
        self._evaluator = None
        with contextlib.ExitStack() as stack:
            if config.eval_episodes:
                settings = config.batcher_settings("evaluation")
                settings["n_workers"] = min(config.n_workers, 1)
                limit = time_limit(config.env, config.max_episode_steps, otherwise=10_000)
                settings["max_episode_steps"] = limit
                n_envs = min(config.eval_episodes, 16)
                batcher = EpisodeBatcher(agent, config.env, n_envs=n_envs, **settings)
                self._evaluator = Evaluator(stack.enter_context(batcher), config.eval_episodes)
            settings = {k: v for k, v in dataclasses.asdict(config).items() if k != "logdir"}
            self.folder = create_run(config.logdir, algorithm, settings)
            self._logger = stack.enter_context(Logger(self.folder))
            self._checkpoint()
            self._resources = stack.pop_all()

    @property
    def remaining(self) -> float:
        """The share of the steps that is still to come: from 1 down to 0."""
        return max(0.0, 1 - self.step / self._config.steps)

    def record(self, batch: TemporalDictTensor, **metrics: Tensor) -> None:
        """Count the steps of `batch`, log its episodes and `metrics`, and see to what is due."""
        self.step += int(batch.lengths.sum())
        returns = batch["_episode_return"][batch["_done"]].tolist()
        self._recent += returns
        self._metrics["return"] += returns
        self._metrics["length"] += batch["_episode_length"][batch["_done"]].tolist()
        for name, value in metrics.items():
            self._metrics[name].append(value.item())

        if self.step - self._logged >= self._config.steps / _LOG_POINTS:
            self._log()
        self._take_score()
        if self.step - self._saved >= self._config.eval_every:
            self._checkpoint()

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if error is None:
                self._take_score(blocking=True)
                self._checkpoint()
                self._take_score(blocking=True)
                self._log()
            elif error is KeyboardInterrupt:  # after another error, the weights may be its cause
                self._save_last()

    def _log(self) -> None:
        """Log the mean of each metric since the last time."""
        self._logged = self.step
        for name, values in self._metrics.items():
            if values:
                self._logger.add_scalar(f"train/{name}", fmean(values), self.step)
        self._metrics.clear()
        if self._recent:
            self._shown["train"] = fmean(self._recent)
        if self._progress:
            self._progress(self.step, self._shown)

    def _checkpoint(self) -> None:
        """Save the weights, and have them evaluated unless earlier ones are still playing."""
        self._saved = self.step
        self._save_last()
        if self._evaluator and not self._evaluator.busy and self._evaluated < self.step:
            self._evaluated = self.step
            self._evaluator.start(self._agent.state_dict(), self.step)

    def _take_score(self, blocking: bool = False) -> None:
        """Log the evaluation that has finished, if one has."""
        try:
            score = self._evaluator.poll(blocking) if self._evaluator else None
        except (WorkerError, MemoryError) as error:
            score = self._evaluator = None
            warnings.warn(f"Training goes on without evaluation: {error}", stacklevel=3)
        if score is None:
            return
        mean = self._shown["eval"] = score.episodes.last_step()["_episode_return"].mean().item()
        self._logger.add_scalar("eval/return", mean, score.step)
        self._logger.add_scalar("eval/length", score.episodes.lengths.float().mean(), score.step)
        if mean >= self._best:
            self._best = mean
            self._save("best.pt", step=score.step, agent=score.weights, mean_return=mean)

    def _save_last(self) -> None:
        weights, optimizer = self._agent.state_dict(), self._optimizer.state_dict()
        self._save("last.pt", step=self.step, agent=weights, optimizer=optimizer)

    def _save(self, name: str, **contents: Any) -> None:
        save_checkpoint(self.folder / name, {"agent_arguments": self._agent.arguments, **contents})


def _require_mask(name: str) -> None:
    with contextlib.closing(gym.make(name)) as env:
        info = env.reset(seed=0)[1]
    if "action_mask" not in info or not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(
            f'action_mask needs a Discrete action space and info["action_mask"], but {name} has '
            f"{env.action_space} and the info keys {list(info)}. Leave --action-mask out."
        )
