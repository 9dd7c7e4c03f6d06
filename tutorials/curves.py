"""A learning curve that shows a progress bar during training."""

import math
import statistics
import time

from batchers import TemporalDictTensor

WINDOW = 64  # episodes


class LearningCurve:
    """Counts a run's steps, keeps the return of each finished episode, and shows a progress bar.

    Attributes:
        steps: the environment steps so far.
        returns: the return of every episode that has finished.
        ends: for each of those episodes, the value of `steps` after the batch in which it ended.
    """

    def __init__(self, label: str, total_steps: int) -> None:
        from IPython.display import display

        if total_steps < 1:
            raise ValueError(f"total_steps is {total_steps}. Give 1 or more.")
        self.label, self.total_steps, self.steps = label, total_steps, 0
        self.returns: list[float] = []
        self.ends: list[int] = []
        self._bar = display(self, display_id=True)  # type: ignore[no-untyped-call]
        self._shown = time.monotonic()

    @property
    def remaining(self) -> float:
        """The fraction of the run that is left: 1 at the start, and 0 at the end."""
        return max(1 - self.steps / self.total_steps, 0.0)

    @property
    def recent_return(self) -> float:
        """The mean return of the last 64 episodes, or NaN before the first has finished."""
        return statistics.fmean(self.returns[-WINDOW:]) if self.returns else math.nan

    def add(self, batch: TemporalDictTensor) -> None:
        """Record a batch of episodes or segments."""
        self.steps += int(batch.lengths.sum())
        finished = batch["_episode_return"][batch["_done"] & batch.mask()].tolist()
        self.returns += finished
        self.ends += [self.steps] * len(finished)
        if self._bar is not None and (not self.remaining or time.monotonic() > self._shown + 0.25):
            self._bar.update(self)
            self._shown = time.monotonic()

    def __repr__(self) -> str:
        bar = "█" * int(20 * (1 - self.remaining))
        score = f", recent return {self.recent_return:.1f}" if self.returns else ""
        return f"{self.label:<24} {bar:░<20} {self.steps:>7,} steps{score}"
