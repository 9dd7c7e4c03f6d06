"""Exploration for deterministic policies. In a batcher, each row has its own random stream.

A rate such as `epsilon` or `sigma` is either a number or a tensor `[n]` with one value per row,
such as an entry of `agent_info`.
"""

import math

import torch
from torch import Tensor

from .distributions import Categorical, rand, randn

__all__ = [
    "epsilon_greedy",
    "epsilon_ladder",
    "gaussian_noise",
    "linear_schedule",
    "ornstein_uhlenbeck",
]


def epsilon_greedy(q: Tensor, epsilon: Tensor | float, action_mask: Tensor | None = None) -> Tensor:
    """Choose a random legal action with probability `epsilon`, else the greedy one; int64 `[n]`.

    Args:
        q: `[n, A]`, the value of each action.
        epsilon: from 0 to 1.
        action_mask: `[n, A]`, nonzero where an action is legal.
    """
    explores = rand(q.shape[0]).to(q.device) < _per_row("epsilon", epsilon, q[:, 0])
    any_action = Categorical(logits=torch.zeros_like(q), action_mask=action_mask).sample()
    return torch.where(explores, any_action, Categorical(logits=q, action_mask=action_mask).mode)


def epsilon_ladder(n: int) -> Tensor:
    """One epsilon for each of n environments, from 0.4 down to 0.4^8 (Horgan et al., 2018); `[n]`.

    A single environment gets 0.1.
    """
    if n < 1:
        raise ValueError(f"n is {n}. Give the number of environments, 1 or more.")
    return 0.4 ** torch.linspace(1, 8, n) if n > 1 else torch.tensor([0.1])


def linear_schedule(step: float, start: float, end: float, duration: float) -> float:
    """Interpolate linearly from `start` at step 0 to `end` at step `duration`, then stay there."""
    if step < 0 or duration < 0:
        raise ValueError(f"step is {step} and duration is {duration}. Give 0 or more for both.")
    return end if step >= duration else start + (end - start) * step / duration


def gaussian_noise(action: Tensor, sigma: Tensor | float) -> Tensor:
    """Independent Gaussian noise with standard deviation `sigma`, in the shape of `action`.

    The result is the noise alone, `[n, ...]`: add it to `action` yourself.
    """
    return _per_row("sigma", sigma, action) * randn(*action.shape).to(action)


def ornstein_uhlenbeck(
    noise: Tensor, sigma: Tensor | float, theta: float = 0.15, dt: float = 1.0
) -> Tensor:
    """The next value `[n, ...]` of an Ornstein-Uhlenbeck process: x - theta x dt + sigma √dt ξ.

    The noise reverts to zero, with a correlation time of about 1 / (theta dt) steps. Keep it in the
    agent's state, with zeros as `initial_state`, so that it is reset with each episode.
    """
    if not (dt > 0 and 0 <= theta * dt <= 1):
        raise ValueError(
            f"theta is {theta} and dt is {dt}, so the noise would not drift back to zero. "
            "Give a dt above 0, and keep theta * dt from 0 to 1."
        )
    return (1 - theta * dt) * noise + math.sqrt(dt) * gaussian_noise(noise, sigma)


def _per_row(name: str, rate: Tensor | float, like: Tensor) -> Tensor | float:
    """Reshape `rate` so that it broadcasts over the rows of `like`."""
    if not isinstance(rate, Tensor) or rate.ndim == 0:
        return rate
    if rate.shape != like.shape[:1]:
        raise ValueError(
            f"{name} has shape {list(rate.shape)}, but there are {len(like)} rows. "
            "Give one number per row, or a single number for all of them."
        )
    return rate.to(like).view(-1, *[1] * (like.ndim - 1))
