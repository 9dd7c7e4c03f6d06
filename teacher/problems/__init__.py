"""The pool of problems for pen and paper. Each module registers three for each of its weeks."""

from . import beyond_rewards, foundations, off_policy, policy_gradients  # noqa: F401
from .pool import POOL, Instance, Problem, show

__all__ = ["POOL", "Instance", "Problem", "show"]
