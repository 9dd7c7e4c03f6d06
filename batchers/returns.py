"""Returns, advantages and targets. They carry no gradient, and are zero in a batch's padding.

The end of an episode affects two things, under different conditions:

- the *bootstrap*, the value of the next observation, is dropped only at a termination;
- the *recursion* into later steps stops at a termination, at a truncation and at a row's end.
"""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ._utils.validation import require_fraction
from .core.random_streams import is_compiling
from .data.temporal import TemporalDictTensor

__all__ = [
    "discounted_returns",
    "gae",
    "group_advantages",
    "q_target",
    "td_target",
    "unified_returns",
    "vtrace",
]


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
        trajectories: provides `_reward`, `_terminated` and `_truncated`.
        gamma: the discount factor, from 0 to 1.
        next_value: `[B, T]`, the value after each step. The return bootstraps from it where a time
            limit or the row's end cuts an episode short. Without it, the rest of such an episode
            counts as zero.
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
        trajectories: provides `_reward`, `_terminated` and `_truncated`.
        value: `[B, T]`, V(s_t).
        next_value: `[B, T]`, V(s'_t): the `_value` of `replay(..., bootstrap=True)`.
        gamma: the discount factor, from 0 to 1.
        gae_lambda: 0 gives the one-step TD error, and 1 gives the return minus the value.
        reward: `[B, T]`, used in place of `_reward`.
    """
    tensors = {"value": value, "next_value": next_value, "reward": reward}
    _check(trajectories, {"gamma": gamma, "gae_lambda": gae_lambda}, tensors)
    reward = trajectories["_reward"] if reward is None else reward
    delta = reward + gamma * torch.where(trajectories["_terminated"].bool(), 0, next_value) - value
    return _sum_backwards(delta, gamma * gae_lambda, _continues(trajectories), trajectories.mask())


@torch.no_grad()
def vtrace(
    batch: TemporalDictTensor,
    value: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    gamma: float,
    *,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    reward: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): the critic's target v and the advantage A, each `[B, T]`.

    The batch was collected by a behaviour policy μ, such as an older version of π. rho and c are
    the importance ratio π / μ, clipped at `rho_bar` and `c_bar`.

        v_t = V(s_t) + rho_t (r_t + gamma V(s'_t) - V(s_t)) + gamma c_t (v_{t+1} - V(s_{t+1}))
        A_t = rho_t (r_t + gamma v_{t+1} - V(s_t))

    Where a time limit or the row's end cuts an episode short, v_{t+1} is V(s'_t).

    Args:
        batch: provides `_reward`, `_terminated` and `_truncated`.
        value: `[B, T]`, V(s_t).
        next_value: `[B, T]`, V(s'_t).
        log_ratio: `[B, T]`, log π(a_t|s_t) - log μ(a_t|s_t).
        gamma: the discount factor, from 0 to 1.
        rho_bar: determines which value function is learned: μ's if it is near 0, and π's if it is
            infinite.
        c_bar: determines how far TD errors propagate back in time, and so the variance.
        reward: `[B, T]`, used in place of `_reward`.
    """
    tensors = {"value": value, "next_value": next_value, "log_ratio": log_ratio, "reward": reward}
    _check(batch, {"gamma": gamma}, tensors)
    if not (rho_bar >= 0 and c_bar >= 0):
        raise ValueError(f"rho_bar is {rho_bar} and c_bar is {c_bar}. Give 0 or more for both.")
    reward = batch["_reward"] if reward is None else reward
    mask, continues, ratio = batch.mask(), _continues(batch), log_ratio.exp()
    rho, c = ratio.clamp(max=rho_bar), ratio.clamp(max=c_bar)
    bootstrap = torch.where(batch["_terminated"].bool(), 0, next_value)
    errors = torch.where(mask, rho * (reward + gamma * bootstrap - value), 0.0)  # becomes v - V
    for t in reversed(range(batch.n_timesteps() - 1)):
        errors[:, t] += torch.where(continues[:, t], gamma * c[:, t] * errors[:, t + 1], 0)
    target = torch.where(mask, value + errors, 0.0)
    bootstrap = torch.where(continues, target.roll(-1, 1), bootstrap)
    return target, torch.where(mask, rho * (reward + gamma * bootstrap - value), 0.0)


@torch.no_grad()
def unified_returns(
    trajectories: TemporalDictTensor,
    particles: Tensor,
    next_particles: Tensor,
    gamma: float,
    gae_lambda: float,
    critic_share: float,
    *,
    reward: Tensor | None = None,
) -> Tensor:
    """The returns R `[B, T, K]` of the unified advantage estimator (arXiv:2302.00533).

    Its advantage is `R.mean(-1) - b`, for any baseline b(s). For each of K particles Z:

        G_t = r_t + gamma Z'_t + gamma lambda (G_{t+1} - Z_{t+1})      the SARSA(lambda) return
        R_t = critic_share Z_t + (1 - critic_share) G_t

    Args:
        trajectories: provides `_reward`, `_terminated` and `_truncated`.
        particles: `[B, T, K]`, Z_t: samples from the critic's distribution at the action taken.
        next_particles: `[B, T, K]`, Z'_t where a time limit or the row's end cuts an episode short.
            Where the episode continues, Z'_t is the same sample as Z_{t+1}, and this argument is
            ignored.
        gamma: the discount factor, from 0 to 1.
        gae_lambda: 0 bootstraps from the critic after one step, and 1 only at the episode's end.
        critic_share: from 0 to 1, the paper's nu.
        reward: `[B, T]`, used in place of `_reward`.
    """
    _check(trajectories, {"critic_share": critic_share}, {})
    if particles.ndim != 3 or next_particles.shape != particles.shape:
        raise ValueError(
            f"particles has shape {list(particles.shape)} and next_particles "
            f"{list(next_particles.shape)}. Give both as [B, T, K]; K may be 1."
        )
    _check(trajectories, {}, {"particles[..., 0]": particles[..., 0]})
    successors = torch.where(
        _continues(trajectories)[..., None], particles.roll(-1, 1), next_particles
    )
    errors = [  # G - Z is the advantage that GAE gives with Z as the value
        gae(trajectories, z, next_z, gamma, gae_lambda, reward=reward)
        for z, next_z in zip(particles.unbind(-1), successors.unbind(-1), strict=True)
    ]
    returns = particles + (1 - critic_share) * torch.stack(errors, -1)
    return torch.where(trajectories.mask()[..., None], returns, 0)


@torch.no_grad()
def td_target(transitions: Mapping[str, Tensor], next_value: Tensor) -> Tensor:
    """`_reward + _discount * next_value`, `[N]`, for transitions from `NStep`.

    `next_value` `[N]` is the value of `_frame`. After a termination it may be anything, even NaN.
    """
    discount = _discount(transitions)
    if next_value.shape != discount.shape:
        raise ValueError(
            f"next_value has shape {list(next_value.shape)}, but the transitions are "
            f"{list(discount.shape)}. Give one number per transition; squeeze(-1) removes a last "
            "dimension of 1."
        )
    return transitions["_reward"] + torch.where(discount > 0, discount * next_value, 0)


@torch.no_grad()
def q_target(
    transitions: Mapping[str, Tensor], next_q: Tensor, online_q: Tensor | None = None
) -> Tensor:
    """Q-learning's target `[N]`: `td_target` with the value of the best legal action at `_frame`.

    Args:
        transitions: from `NStep`. If they hold `_action_mask`, it says which actions are legal.
        next_q: `[N, A]`, the target network's values at `_frame`.
        online_q: `[N, A]`, the online network's values at `_frame`. If given, they select the
            action and `next_q` evaluates it, which is double Q-learning (van Hasselt et al., 2016).
    """
    selection_q, legal = next_q if online_q is None else online_q, transitions.get("_action_mask")
    shapes = [list(x.shape) for x in (next_q, online_q, legal) if x is not None]
    if any(shape != [*_discount(transitions).shape, next_q.shape[-1]] for shape in shapes):
        raise ValueError(
            f"next_q, online_q and _action_mask have the shapes {shapes}. Give each as [N, A]: "
            "one row per transition, and one column per action."
        )
    if legal is not None:
        if (~legal.bool().any(-1) & (_discount(transitions) > 0)).any():
            raise ValueError(
                '"_action_mask" is all false after a step that did not terminate, so its value is '
                "unknown. Have the environment give a mask at every step, also at a time limit."
            )
        selection_q = selection_q.masked_fill(legal == 0, -torch.inf)
    return td_target(
        transitions, next_q.gather(-1, selection_q.argmax(-1, keepdim=True)).squeeze(-1)
    )


@torch.no_grad()
def group_advantages(
    returns: Tensor, group: Tensor | Sequence[Hashable], normalize: bool = True
) -> Tensor:
    """A = (R - mean R) / std R, within each row's group: GRPO's advantage (Shao et al., 2024).

    The group's mean is the baseline, so no critic is needed. The standard deviation is the sample
    one, which divides by n - 1. A group whose returns are all equal gets exactly zero.

    Args:
        returns: `[B]`, one per episode, such as `batch["_reward"].sum(1)`.
        group: `[B]`, a label per episode, such as its prompt or its `env_seed`. Groups may differ
            in size, and their rows may come in any order.
        normalize: whether to divide by the standard deviation, which Dr. GRPO does not do.

    Returns:
        `[B]`. For a loss over steps, use `advantage[:, None].expand_as(mask)`.
    """
    if returns.ndim != 1 or tuple(getattr(group, "shape", [len(group)])) != returns.shape:
        raise ValueError(
            f"returns has shape {list(returns.shape)} and group has shape "
            f"{list(getattr(group, 'shape', [len(group)]))}. Give both as [B], with one value per "
            'episode. The returns of whole episodes are batch["_reward"].sum(1).'
        )
    first = _first_row_of_group(group).to(returns.device)

    def group_sum(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add(0, first, values)[first]

    # Subtracting one of the group's returns first makes equal returns cancel without any rounding
    # error, which the division below would magnify.
    returns = returns.to(torch.promote_types(returns.dtype, torch.float32))
    shifted = returns - returns[first]
    size = group_sum(torch.ones_like(shifted))
    centred = shifted - group_sum(shifted) / size
    if not normalize:
        return centred
    return centred / ((group_sum(centred**2) / (size - 1).clamp(min=1)).sqrt() + 1e-8)


def _first_row_of_group(group: Tensor | Sequence[Hashable]) -> Tensor:
    """For each row, the index of the first row with the same label."""
    if isinstance(group, Tensor) and is_compiling():  # a graph cannot read the labels
        return (group[:, None] == group).int().argmax(1)
    labels = group.tolist() if isinstance(group, Tensor) else group
    first: dict[Hashable, int] = {}
    return torch.tensor(
        [first.setdefault(x, row) for row, x in enumerate(labels)], dtype=torch.long
    )


def _discount(transitions: Mapping[str, Tensor]) -> Tensor:
    if "_discount" not in transitions:
        raise ValueError(
            f'The transitions have no "_discount", only {list(transitions)}. '
            "Make them with NStep(n, gamma).push(batch), and keep that key."
        )
    return transitions["_discount"]


def _continues(trajectories: TemporalDictTensor) -> Tensor:
    """Bool `[B, T]`: whether the next column holds the next step of the same episode."""
    has_next = trajectories.mask().roll(-1, 1)
    has_next[:, -1:] = False
    return has_next & ~trajectories["_terminated"].bool() & ~trajectories["_truncated"].bool()


def _sum_backwards(terms: Tensor, discount: float, continues: Tensor, mask: Tensor) -> Tensor:
    # `torch.where`, unlike a multiplication by zero, stops a NaN in the padding or in the next
    # episode from spreading.
    terms = torch.where(mask, terms, 0.0)
    if is_compiling():
        # A graph would repeat the loop below for every step. Doubling the span that each sum covers
        # gives the same result in log T rounds.
        for span in (2**i for i in range((terms.shape[1] - 1).bit_length())):
            terms = terms + discount**span * torch.where(continues, terms.roll(-span, 1), 0)
            continues = continues & continues.roll(-span, 1)
        return terms
    sums, stops, zero = list(terms.unbind(1)), (~continues).unbind(1), terms.new_zeros(())
    for t in reversed(range(len(sums) - 1)):
        sums[t] = sums[t].add(torch.where(stops[t], zero, sums[t + 1]), alpha=discount)
    return torch.stack(sums, 1) if sums else terms


def _check(
    trajectories: TemporalDictTensor, rates: dict[str, float], tensors: dict[str, Tensor | None]
) -> None:
    if not isinstance(trajectories, TemporalDictTensor):
        raise TypeError(
            f"The first argument is a {type(trajectories).__name__}. Give the whole batch, "
            "which holds the episode ends; reward= substitutes another reward."
        )
    for name, rate in rates.items():
        require_fraction(name, rate)
    size = (trajectories.n_elems(), trajectories.n_timesteps())
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != size:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but the batch is {list(size)}. "
                "Give one number per step; squeeze(-1) removes a last dimension of 1."
            )
