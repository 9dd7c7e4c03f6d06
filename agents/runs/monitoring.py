"""A run's log: rows of metrics, evaluations, video clips, and calls to `progress` and `on_log`."""

import contextlib
import math
import time
from collections.abc import Iterator
from statistics import fmean

from batchers import Logger

from ..networks.collectives import together
from ..settings.config import TrainingConfig, seed_for
from .global_rng import others_turn
from .learner import BaseLearner
from .metrics import Metrics, OnLog, Progress
from .periodic_evaluation import PeriodicEvaluation
from .rendering import film
from .saver import Saver
from .task import Task

_PROGRESS_EVERY = 1.0  # seconds between two calls of `progress`, where rows are further apart
_CLIP_STEPS = 500  # the longest clip for TensorBoard


class Journal:
    """Writes a run's folder from `step` on. Nothing in it can change what training does.

    Attributes:
        saver: writes the checkpoints.
        ended: whether `on_log` has asked for the run to end, or evaluation has failed for good.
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
        self._shown: dict[str, float] = {}
        self._filmed, self._reported = step, time.monotonic()

    def note(self, step: int, row: dict[str, float] | None, metrics: Metrics) -> None:
        """After an iteration: log `row`, if there is one, and see to whatever is due."""
        if metrics.recent:
            self._shown["train"] = fmean(metrics.recent)
        if metrics.recent_successes:
            self._shown["train success"] = fmean(metrics.recent_successes)
        if row is not None:
            self.write(step, row)
        if row is not None or time.monotonic() - self._reported >= _PROGRESS_EVERY:
            self.report(step)
        self.take_score()
        if step - self._filmed >= (self._config.video_every or math.inf):
            self._filmed = step
            seed = seed_for(self._config, "video")  # one episode each time, so that clips compare
            clip = film(self._learner.actor, self._task, 1, seed, _CLIP_STEPS).gif
            self.logger.add_image("eval/clip", clip, step)

    def write(self, step: int, row: dict[str, float]) -> None:
        """Log `row`, and show it to `on_log`."""
        for name, value in row.items():
            self.logger.add_scalar(name, value, step)
        if row and self._on_log:
            with _users_turn():
                answer = self._on_log(step, row, self._learner.agent)
            self.ended |= answer is not None and not answer

    def report(self, step: int) -> None:
        """Show the latest returns to `progress`."""
        self._reported = time.monotonic()
        if self._progress:
            with _users_turn():
                self._progress(step, self._shown)

    def evaluate(self, step: int) -> None:
        """Have the weights of this `step` evaluated, unless earlier ones are still playing."""
        if self.evaluation:
            self.evaluation.start(step)

    def take_score(self, blocking: bool = False) -> None:
        """Log the evaluation that has finished, if one has."""
        if self.evaluation and (result := self.evaluation.poll(blocking)):
            step, row = result
            self._shown["eval"] = row.get("eval/return_against_random", row["eval/return"])
            if "eval/success_rate" in row:
                self._shown["eval success"] = row["eval/success_rate"]
            self.write(step, row)
        self.ended |= bool(self.evaluation and self.evaluation.failure)

    def evaluate_last(self, step: int) -> None:
        """Wait until the weights of this `step` have a score, or evaluation has failed for good."""
        while self.evaluation and self.evaluation.is_behind(step):
            self.evaluate(step)
            self.take_score(blocking=True)


@contextlib.contextmanager
def _users_turn() -> Iterator[None]:
    """Whatever a callback draws or observes, training goes on the same."""
    with others_turn(), together(False):
        yield
