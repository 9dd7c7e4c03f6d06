"""The ready-made agents and critics, and the helpers that algorithms train them with."""

from .action_value import ActionValues
from .actor_critic import ActorCritic
from .deterministic_agent import Critic, DeterministicAgent, TwinCritic
from .distillation_agent import ChoiceNetwork, DistillationAgent, GaussianCritic
from .encoders import observe, shared
from .layers import polyak_update, target_of
from .optimization import (
    adam,
    explained_variance,
    gradient_step,
    minibatches,
    n_real_steps,
    observe_rewards,
    standardized,
    updates_due,
)
from .q_agent import QAgent, compressed
from .squashed_agent import SquashedAgent
from .trust_region import trust_region_step

__all__ = [
    "ActionValues",
    "ActorCritic",
    "ChoiceNetwork",
    "Critic",
    "DeterministicAgent",
    "DistillationAgent",
    "GaussianCritic",
    "QAgent",
    "SquashedAgent",
    "TwinCritic",
    "adam",
    "compressed",
    "explained_variance",
    "gradient_step",
    "minibatches",
    "n_real_steps",
    "observe",
    "observe_rewards",
    "polyak_update",
    "shared",
    "standardized",
    "target_of",
    "trust_region_step",
    "updates_due",
]
