"""Ready-made agents and algorithms. Each algorithm is one module, with `Config` and `train`."""

from . import a2c, reinforce
from .actor_critic import ActorCritic
from .evaluation import Evaluator, evaluate
from .plotting import plot_runs
from .runs import load_agent
from .training import Training, TrainingConfig

__all__ = [
    "ActorCritic",
    "Evaluator",
    "Training",
    "TrainingConfig",
    "a2c",
    "evaluate",
    "load_agent",
    "plot_runs",
    "reinforce",
]
