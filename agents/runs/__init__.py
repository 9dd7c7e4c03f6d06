"""What every algorithm needs besides its mathematics: settings, a task, and the record of a run."""

from ..settings.config import TrainingConfig, seed_for
from .in_flight import Overlap
from .learner import BaseLearner
from .metrics import OnLog, Progress
from .run import Run
from .task import Task, successor

__all__ = [
    "BaseLearner",
    "OnLog",
    "Overlap",
    "Progress",
    "Run",
    "Task",
    "TrainingConfig",
    "seed_for",
    "successor",
]
