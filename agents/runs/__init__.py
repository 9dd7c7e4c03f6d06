"""What every algorithm needs besides its mathematics: settings, a task, a run and a loop."""

from ..settings.config import TrainingConfig, seed_for
from ..settings.flags import Part, TeamList
from .building import build_actor_critic, build_q_agent, is_recurrent
from .compiling import compilable
from .dataset import Dataset
from .hindsight import Hindsight
from .learner import BaseLearner
from .loops import train_off_policy, train_offline, train_on_policy
from .metrics import OnLog, Progress
from .overlap import Overlap
from .run import Run
from .task import Task, successor

__all__ = [
    "BaseLearner",
    "Dataset",
    "Hindsight",
    "OnLog",
    "Overlap",
    "Part",
    "Progress",
    "Run",
    "Task",
    "TeamList",
    "TrainingConfig",
    "build_actor_critic",
    "build_q_agent",
    "compilable",
    "is_recurrent",
    "seed_for",
    "successor",
    "train_off_policy",
    "train_offline",
    "train_on_policy",
]
