"""A run's logging: metrics, evaluations, videos, and the `progress` and `on_log` callbacks."""

import contextlib
import math
import time
from collections.abc import Iterator
from statistics import fmean

from batchers import Logger

from ..networks.collectives import distributed_mode
from ..settings.config import TrainingConfig, seed_for
from .global_rng import released_rng
from .learner import BaseLearner
from .metrics import Metrics, OnLog, Progress
from .periodic_evaluation import PeriodicEvaluation
from .rendering import render_episodes
from .saver import Saver
from .task import Task

_PROGRESS_EVERY = 1.0  # seconds between calls of `progress`, if logged rows are further apart
_VIDEO_STEPS = 500  # the maximum length of a video for TensorBoard


class Monitor:
    """Logs and evaluates a run, starting at `step`. This never affects what the run learns.

    Attributes:
        saver: writes the checkpoints.
        ended: whether `on_log` has asked for the run to end, or evaluation has failed permanently.
    """

    def __init__(
        self,
        config: TrainingConfig,
        task: Task,
        learner: BaseLearner,
        saver: Saver,
        logger: Logger,
        evaluation: PeriodicEvaluation | None,
        callbacks: tuple[Progress | None, OnLog | None],
        step: int,
    ) -> None:
        self._config, self._task, self._learner, self.logger = config, task, learner, logger
        self.evaluation, (self._progress, self._on_log) = evaluation, callbacks
        self.saver, self.ended = saver, False
        self._latest: dict[str, float] = {}
        self._video_step, self._report_time = step, time.monotonic()

    def after_iteration(self, step: int, row: dict[str, float] | None, metrics: Metrics) -> None:
        """Log `row`, if any, and do whatever is due: progress reports, scores and videos."""
        if metrics.recent:
            self._latest["train"] = fmean(metrics.recent)
        if metrics.recent_successes:
            self._latest["train success"] = fmean(metrics.recent_successes)
        if row is not None:
            self.write(step, row)
        if row is not None or time.monotonic() - self._report_time >= _PROGRESS_EVERY:
            self.report(step)
        self.poll_evaluation()
        if step - self._video_step >= (self._config.video_every or math.inf):
            self._video_step = step
            seed = seed_for(self._config, "video")  # a fixed seed, so that videos are comparable
            clip = render_episodes(self._learner.actor, self._task, 1, seed, _VIDEO_STEPS).gif
            self.logger.add_image("eval/clip", clip, step)

    def write(self, step: int, row: dict[str, float]) -> None:
        """Log `row`, and pass it to `on_log`."""
        for name, value in row.items():
            self.logger.add_scalar(name, value, step)
        if row and self._on_log:
            with isolated_callback():
                answer = self._on_log(step, row, self._learner.agent)
            self.ended |= answer is not None and not answer

    def report(self, step: int) -> None:
        """Pass the latest returns to `progress`."""
        self._report_time = time.monotonic()
        if self._progress:
            with isolated_callback():
                self._progress(step, self._latest)

    def evaluate(self, step: int) -> None:
        """Start to evaluate the weights of this `step`, unless an evaluation is still running."""
        if self.evaluation:
            self.evaluation.start(step)

    def poll_evaluation(self, blocking: bool = False) -> None:
        """Log the evaluation that has finished, if one has."""
        if self.evaluation and (result := self.evaluation.poll(blocking)):
            step, row = result
            self._latest["eval"] = row.get("eval/return_against_random", row["eval/return"])
            if "eval/success_rate" in row:
                self._latest["eval success"] = row["eval/success_rate"]
            self.write(step, row)
        self.ended |= bool(self.evaluation and self.evaluation.failure)

    def evaluate_last(self, step: int) -> None:
        """Wait until the weights of this `step` have a score, unless evaluation has given up."""
        while self.evaluation and self.evaluation.is_behind(step):
            self.evaluate(step)
            self.poll_evaluation(blocking=True)


@contextlib.contextmanager
def isolated_callback() -> Iterator[None]:
    """Keep a callback's random numbers and collective operations from affecting training."""
    with released_rng(), distributed_mode(False):
        yield
