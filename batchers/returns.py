"""Returns and advantages. The results are `[B, T]`, zero in the padding, and carry no gradient.

Two things can happen at the end of a step, and they are not the same:

- the *bootstrap*, the value of the next observation, is dropped only at a termination;
- the *recursion* into later steps stops at a termination, at a truncation and at a row's end.
"""

import torch
from torch import Tensor

from .data.temporal import TemporalDictTensor

__all__ = ["discounted_returns", "gae"]


@torch.no_grad()
def discounted_returns(
    trajectories: TemporalDictTensor,
    gamma: float,
    *,
    next_value: Tensor | None = None,
    reward: Tensor | None = None,
) -> Tensor:
    """G_t = r_t + gamma G_{t+1}, within each episode.

    Args:
        trajectories: gives `_reward`, `_terminated` and `_truncated`.
        gamma: the discount, from 0 to 1.
        next_value: `[B, T]`, the value after each step. It stands for the rest of an episode that
            a time limit or the row's end cut short. Without it, that rest counts as zero.
        reward: `[B, T]`, used in place of `_reward`.
    """
    _check(trajectories, {"gamma": gamma}, {"next_value": next_value, "reward": reward})
    terms = trajectories["_reward"] if reward is None else reward
    continues = _continues(trajectories)
    if next_value is not None:
        cut_short = ~continues & ~trajectories["_terminated"].bool()
        terms = terms + gamma * torch.where(cut_short, next_value, 0)
    return _sum_backwards(terms, gamma, continues, trajectories.mask())


@torch.no_grad()
def gae(
    trajectories: TemporalDictTensor,
    value: Tensor,
    next_value: Tensor,
    gamma: float,
    gae_lambda: float,
    *,
    reward: Tensor | None = None,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016). Add `value` for a critic's target.

        delta_t = r_t + gamma V(s'_t) - V(s_t)        with V(s'_t) = 0 at a termination
        A_t = delta_t + gamma lambda A_{t+1}          within each episode

    Args:
        trajectories: gives `_reward`, `_terminated` and `_truncated`.
        value: `[B, T]`, V(s_t).
        next_value: `[B, T]`, V(s'_t): the `_value` of `replay(..., bootstrap=True)`.
        gamma: the discount, from 0 to 1.
        gae_lambda: 0 gives the one-step error, and 1 the return minus the value.
        reward: `[B, T]`, used in place of `_reward`.
    """
    tensors = {"value": value, "next_value": next_value, "reward": reward}
    _check(trajectories, {"gamma": gamma, "gae_lambda": gae_lambda}, tensors)
    reward = trajectories["_reward"] if reward is None else reward
    delta = reward + gamma * torch.where(trajectories["_terminated"].bool(), 0, next_value) - value
    return _sum_backwards(delta, gamma * gae_lambda, _continues(trajectories), trajectories.mask())


def _continues(trajectories: TemporalDictTensor) -> Tensor:
    """Bool `[B, T]`: whether the next column holds the next step of the same episode."""
    has_next = trajectories.mask().roll(-1, 1)
    has_next[:, -1:] = False
    return has_next & ~trajectories["_terminated"].bool() & ~trajectories["_truncated"].bool()


def _sum_backwards(terms: Tensor, discount: float, continues: Tensor, mask: Tensor) -> Tensor:
    # Selecting, where one might multiply by zero, keeps a NaN in the padding or in the next
    # episode from spreading.
    total = torch.where(mask, terms, 0.0)
    columns, goes_on = total.unbind(1), continues.unbind(1)
    for t in reversed(range(len(columns) - 1)):
        columns[t].add_(columns[t + 1].where(goes_on[t], 0), alpha=discount)
    return total


def _check(
    trajectories: TemporalDictTensor, rates: dict[str, float], tensors: dict[str, Tensor | None]
) -> None:
    if not isinstance(trajectories, TemporalDictTensor):
        raise TypeError(
            f"The first argument is a {type(trajectories).__name__}. Give the whole batch, "
            "which holds the episode ends; reward= substitutes another reward."
        )
    for name, rate in rates.items():
        if not 0 <= rate <= 1:
            raise ValueError(f"{name} is {rate}. Give a number from 0 to 1.")
    size = (trajectories.n_elems(), trajectories.n_timesteps())
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != size:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but the batch is {list(size)}. "
                "Give one number per step; squeeze(-1) removes a last dimension of 1."
            )
