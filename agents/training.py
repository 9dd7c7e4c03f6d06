"""What every algorithm does besides learning: logs, evaluation, clips and checkpoints."""

import contextlib
import copy
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from batchers import Agent, EpisodeBatcher, Logger, TemporalDictTensor, WorkerError, read_runs

from .checkpoints import load_checkpoint, save_checkpoint
from .config import INCIDENTAL, TrainingConfig, seed_for
from .evaluation import Evaluator, time_limit
from .runs import create_run, load_weights, occupied, write_config
from .video import film

Progress = Callable[[int, dict[str, float]], None]  # gets the step and the latest returns

_LOG_POINTS = 500  # how many times a run logs its training metrics, at most
_CLIP_STEPS = 500  # the longest clip for TensorBoard


class Training:
    """The record of one run. Make it, then the batcher, enter both, and `record` every batch.

    Nothing is written before it is entered. Evaluation cannot change what training does.

    Args:
        config: the run's settings.
        agent: is evaluated and saved.
        progress: is called now and then, with the step and the latest returns.
        resume: go on with the run in `config.logdir`, by loading its `last.pt` right here.
        parts: whatever else has a `state_dict` to save: optimizers, target networks, a buffer.

    Attributes:
        folder: the run folder, once entered.
        step: the environment steps recorded so far.
    """

    def __init__(
        self,
        config: TrainingConfig,
        agent: Agent,
        progress: Progress | None = None,
        resume: bool = False,
        **parts: Any,
    ) -> None:
        self.step = 0
        self._config, self._agent, self._parts = config, agent, parts
        self._progress, self._resume = progress, resume
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._recent: deque[float] = deque(maxlen=20)
        self._shown: dict[str, float] = {}
        self._best, self._evaluated = -math.inf, -1
        self._evaluator: Evaluator | None = None
        if config.action_mask:
            _require_mask(config.env)
        if config.video_every:
            self._film(max_steps=1)  # if the environment cannot draw, say so now
        if resume:
            self._restore()
        self._logged = self._saved = self._filmed = self.step  # when each was last done

    @property
    def remaining(self) -> float:
        """The share of the steps that is still to come: from 1 down to 0."""
        return max(0.0, 1 - self.step / self._config.steps)

    def batcher_settings(self, purpose: str = "training", **more: Any) -> dict[str, Any]:
        """Keyword arguments for either batcher. A resumed run does not meet its episodes again."""
        config = self._config
        return {
            "n_workers": config.n_workers,
            "backend": config.backend,
            "device": config.worker_device,
            "compile": config.compile,
            "seed": seed_for(config, f"{purpose} from {self.step}" if self.step else purpose),
            "max_episode_steps": config.max_episode_steps,
            "info_keys": ["action_mask"] if config.action_mask else [],
        } | more

    def record(self, batch: TemporalDictTensor, **metrics: Tensor | float) -> None:
        """Count the steps of `batch`, log its episodes and `metrics`, and see to what is due."""
        self.step += int(batch.lengths.sum())
        returns = batch["_episode_return"][batch["_done"]].tolist()
        self._recent += returns
        self._metrics["return"] += returns
        self._metrics["length"] += batch["_episode_length"][batch["_done"]].tolist()
        for name, value in metrics.items():
            self._metrics[name].append(value.item() if isinstance(value, Tensor) else value)

        if self.step - self._logged >= self._config.steps / _LOG_POINTS:
            self._log()
        self._take_score()
        if self.step - self._filmed >= (self._config.video_every or math.inf):
            self._filmed = self.step
            self._logger.add_image("eval/clip", self._film(_CLIP_STEPS), self.step)
        if self.step - self._saved >= self._config.eval_every:
            self._checkpoint()

    def __enter__(self) -> "Training":
        config = self._config
        with contextlib.ExitStack() as stack:
            if config.eval_episodes:
                settings = self.batcher_settings(
                    "evaluation",
                    n_envs=min(config.eval_episodes, 16),
                    n_workers=min(config.n_workers, 1),
                    compile=False,  # it plays too few steps to pay for an export of its own
                    max_episode_steps=time_limit(config.env, config.max_episode_steps, 10_000),
                )
                batcher = EpisodeBatcher(self._agent, config.env, **settings)
                self._evaluator = Evaluator(stack.enter_context(batcher), config.eval_episodes)
            if not self._resume:
                self.folder = create_run(config.logdir, config.to_dict())
            stack.enter_context(occupied(self.folder))
            resume_at = self.step if self._resume else None
            self._logger = stack.enter_context(Logger(self.folder, resume_at))
            if self._resume:
                write_config(self.folder, config.to_dict())
                scored = read_runs(self.folder).query("name == 'eval/return'")["step"]
                self._evaluated = max(scored, default=-1)
            self._checkpoint()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if error is None:
                self._log()
                self._take_score(blocking=True)
                self._checkpoint()
                self._take_score(blocking=True)
                self._log()  # shows the last score
            elif error is KeyboardInterrupt:  # after another error, the weights may be its cause
                self._save_last()

    def _log(self) -> None:
        """Log the mean of each metric since the last time."""
        self._logged = self.step
        metrics, self._metrics = self._metrics, defaultdict(list)
        for name, values in metrics.items():
            if values:
                self._logger.add_scalar(f"train/{name}", fmean(values), self.step)
        if self._recent:
            self._shown["train"] = fmean(self._recent)
        if self._progress:
            self._progress(self.step, self._shown)

    def _checkpoint(self) -> None:
        """Save everything, and have the weights evaluated unless earlier ones are still playing."""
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
        if mean >= self._best:
            self._best = mean
            self._save("best.pt", step=score.step, agent=score.weights, mean_return=mean)
        self._logger.add_scalar("eval/return", mean, score.step)
        self._logger.add_scalar("eval/length", score.episodes.lengths.float().mean(), score.step)

    def _film(self, max_steps: int) -> bytes:
        seed = seed_for(self._config, "video")  # the same episode each time, so that clips compare
        return film(self._agent, self._config.to_dict(), 1, seed, max_steps).gif

    def _save_last(self) -> None:
        self._logger.update_csv()  # so that no row before a checkpoint is ever missing
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        own = {"settings": self._config.to_dict(), "random": torch.get_rng_state()}
        self._save("last.pt", step=self.step, agent=self._agent.state_dict(), **own, **parts)

    def _save(self, name: str, **contents: Any) -> None:
        agent = {
            "agent_class": type(self._agent).__name__,
            "agent_arguments": getattr(self._agent, "arguments", {}),
        }
        save_checkpoint(self.folder / name, agent | contents)

    def _restore(self) -> None:
        """Load `last.pt`. A run that was stopped before it saved one starts from step 0."""
        if self._config.logdir is None:
            raise ValueError("resume is true, but logdir is None. Give the run's folder there.")
        self.folder = Path(self._config.logdir)
        last, best = self.folder / "last.pt", self.folder / "best.pt"
        if not last.exists() and not best.exists() and not _has_steps(self.folder):
            return
        saved = load_checkpoint(last)
        _require_same(saved.get("settings", {}), self._config, self.folder)
        for name, part in {"agent": self._agent, **self._parts}.items():
            if name not in saved:
                raise ValueError(f'{last} has no "{name}" to resume from. Restore the run\'s own.')
            if isinstance(part, torch.nn.Module):
                load_weights(part, saved[name], last)
            else:  # an optimizer keeps the tensors it is given, which would hold the file open
                keeps = isinstance(part, torch.optim.Optimizer)
                part.load_state_dict(copy.deepcopy(saved[name]) if keeps else saved[name])
        torch.set_rng_state(saved.get("random", torch.get_rng_state()).clone())
        self.step = saved["step"]
        if best.exists():
            self._best = load_checkpoint(best)["mean_return"]


def _has_steps(folder: Path) -> bool:
    """Whether a run has logged anything, which it does only after its first checkpoint."""
    file = folder / "metrics.csv"
    return file.exists() and file.read_bytes().count(b"\n") > 1


def _require_same(saved: dict[str, Any], config: TrainingConfig, folder: Path) -> None:
    now = config.to_dict()
    for key, value in saved.items():
        if key not in INCIDENTAL and key != "steps" and now.get(key) != value:
            raise ValueError(
                f"{key} is {now.get(key)!r}, but the run in {folder} was trained with {value!r}. "
                "Change it back to resume, or start a new run: batchers train --config FILE."
            )


def _require_mask(name: str) -> None:
    with contextlib.closing(gym.make(name)) as env:
        info = env.reset(seed=0)[1]
    if "action_mask" not in info or not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(
            f'action_mask needs a Discrete action space and info["action_mask"], but {name} has '
            f"{env.action_space} and the info keys {list(info)}. Leave --action-mask out."
        )
