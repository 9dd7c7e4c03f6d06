"""Ready-made agents and algorithms. Each algorithm is one module, with `Config` and `train`."""

from . import a2c, bc, ddpg, dpo, dqn, impala, iql, networks, ppo, reinforce, runs, sac, td3, trpo
from .algorithms import load_config, resume
from .networks import ActorCritic, DeterministicAgent, DistillationAgent, QAgent, SquashedAgent
from .runs import TrainingConfig
from .tools.comparing import compare_runs
from .tools.evaluation import Evaluator, evaluate
from .tools.export import export_policy
from .tools.loading import load_agent
from .tools.plotting import plot_runs
from .tools.predict import Policy, load_policy
from .tools.video import record_video

__all__ = [
    "ActorCritic",
    "DeterministicAgent",
    "DistillationAgent",
    "Evaluator",
    "Policy",
    "QAgent",
    "SquashedAgent",
    "TrainingConfig",
    "a2c",
    "bc",
    "compare_runs",
    "ddpg",
    "dpo",
    "dqn",
    "evaluate",
    "export_policy",
    "impala",
    "iql",
    "load_agent",
    "load_config",
    "load_policy",
    "networks",
    "plot_runs",
    "ppo",
    "record_video",
    "reinforce",
    "resume",
    "runs",
    "sac",
    "td3",
    "trpo",
]
