"""Losses over the real steps of a batch. Each is a scalar to minimise.

All arguments have the shape of `mask`, usually `[B, T]`. The padding may hold anything, even NaN:
it changes neither a value nor a gradient. Transitions `[N]` have no padding, and need no mask.
"""

import torch
from torch import Tensor

__all__ = [
    "clipped_policy_loss",
    "deterministic_policy_loss",
    "distillation_loss",
    "entropy_loss",
    "gaussian_kl_loss",
    "gaussian_nll_loss",
    "huber_loss",
    "masked_mean",
    "masked_normalize",
    "policy_gradient_loss",
    "surrogate_loss",
    "value_loss",
]


def masked_mean(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over the real steps, each with the same weight; 0 if there is none."""
    (values,) = _real(mask, values=values)
    return values.sum() / (max(len(values), 1) if mask is None else mask.sum().clamp(min=1))


def masked_normalize(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`values` with mean 0 and (population) deviation 1 over the real steps, and 0 elsewhere."""
    (values,) = _real(mask, values=values)
    (centred,) = _real(mask, centred=values - masked_mean(values, mask))
    return centred / (masked_mean(centred**2, mask) + 1e-16).sqrt()


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(A log π(a|s)) (Williams, 1992). `advantage` gets no gradient."""
    log_prob, advantage = _real(mask, log_prob=log_prob, advantage=advantage)
    return -masked_mean(log_prob * advantage.detach(), mask)


def surrogate_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, mask: Tensor | None = None
) -> Tensor:
    """-mean(r A), with r = π(a|s) / π_old(a|s): TRPO's objective (Schulman et al., 2015).

    Only `log_prob` gets a gradient.
    """
    new, old, advantage = _real(
        mask, log_prob=log_prob, old_log_prob=old_log_prob, advantage=advantage
    )
    return -masked_mean((new - old.detach()).exp() * advantage.detach(), mask)


def clipped_policy_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantage: Tensor,
    mask: Tensor | None = None,
    *,
    clip_range: float = 0.2,
) -> Tensor:
    """-mean(min(r A, clip(r, 1 - ε, 1 + ε) A)): PPO's objective (Schulman et al., 2017).

    r is π(a|s) / π_old(a|s) and ε is `clip_range`. Only `log_prob` gets a gradient.
    """
    if not clip_range >= 0:
        raise ValueError(f"clip_range is {clip_range}. Give 0 or more, such as 0.2.")
    new, old, advantage = _real(
        mask, log_prob=log_prob, old_log_prob=old_log_prob, advantage=advantage
    )
    ratio, advantage = (new - old.detach()).exp(), advantage.detach()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -masked_mean(torch.minimum(ratio * advantage, clipped * advantage), mask)


def deterministic_policy_loss(q: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(Q(s, μ(s))): DDPG's objective (Lillicrap et al., 2016).

    Its gradient passes through the critic, which must not learn from it:
    call `loss.backward(inputs=list(policy.parameters()))`.
    """
    return -masked_mean(q, mask)


def distillation_loss(
    log_prob: Tensor,
    advantage: Tensor,
    weight: Tensor,
    mask: Tensor | None = None,
    *,
    ent_coef: float = 0.0,
) -> Tensor:
    """mean(Σ w log π (ent_coef log π - max(A, 0))), where only the first log π has a gradient.

    The off-policy term of Distillation Policy Optimization (arXiv:2302.00533). It imitates the
    actions that beat the baseline, and raises the entropy. The sum is over M actions per step.

    Args:
        log_prob: `[B, T, M]`, log π(a|s).
        advantage: `[B, T, M]`, Q(s, a) - b(s).
        weight: `[B, T, M]`: 1 / M for actions drawn from π, or π(a|s) for a list of all actions.
        mask: `[B, T]`.
        ent_coef: the weight of the entropy.
    """
    (weight,) = _real(_along_last(mask, weight), weight=weight.detach())
    log_prob, advantage = _real(weight > 0, log_prob=log_prob, advantage=advantage)
    pull = (ent_coef * log_prob - advantage.clamp(min=0)).detach()
    return masked_mean((weight * log_prob * pull).sum(-1), mask)


def value_loss(
    value: Tensor, target: Tensor, mask: Tensor | None = None, *, weight: Tensor | None = None
) -> Tensor:
    """mean(w (V - target)²), for V or Q. Only `value` gets a gradient.

    `weight` is w, such as that of a prioritized sample. Without it, w is 1.
    """
    value, target = _real(mask, value=value, target=target)
    return _weighted_mean((value - target.detach()) ** 2, mask, weight)


def huber_loss(
    value: Tensor, target: Tensor, mask: Tensor | None = None, *, weight: Tensor | None = None
) -> Tensor:
    """Like `value_loss`, but no error e pulls harder than one of size 1 (Huber, 1964).

    mean(w h(e)), where h(e) is e² / 2 for |e| up to 1, and |e| - 1/2 beyond.
    """
    value, target = _real(mask, value=value, target=target)
    size = (value - target.detach()).abs()
    return _weighted_mean(torch.where(size <= 1, size**2 / 2, size - 0.5), mask, weight)


def gaussian_kl_loss(
    mean: Tensor, std: Tensor, target_mean: Tensor, target_std: Tensor, mask: Tensor | None = None
) -> Tensor:
    """mean(KL(target ‖ prediction)), for a critic that predicts a Gaussian over the return.

    That is log(s / s') + (s'² + (m' - m)²) / 2s² - 1/2, for the deviations s and means m of the
    prediction, and s' and m' of the target, which gets no gradient.
    """
    mean, std, target_mean, target_std = _real(
        mask, 1.0, mean=mean, std=std, target_mean=target_mean.detach(),
        target_std=target_std.detach(),
    )  # fmt: skip
    error = target_std**2 + (target_mean - mean) ** 2
    return masked_mean((std / target_std).log() + error / (2 * std**2) - 0.5, mask)


def gaussian_nll_loss(
    mean: Tensor, std: Tensor, samples: Tensor, mask: Tensor | None = None
) -> Tensor:
    """mean(log s + (x - m)² / 2s²): fits a Gaussian to K `samples` x per step, `[B, T, K]`.

    It is the negative log-likelihood less a constant. The samples get no gradient.
    """
    (samples,) = _real(_along_last(mask, samples), samples=samples.detach())
    mean, std, centre = _real(
        mask, 1.0, mean=mean, std=std, **{"samples[..., 0]": samples.mean(-1)}
    )
    error = samples.var(-1, correction=0) + (centre - mean) ** 2
    return masked_mean(std.log() + error / (2 * std**2), mask)


def entropy_loss(entropy: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(H): minimising it keeps a policy random."""
    (entropy,) = _real(mask, entropy=entropy)
    return -masked_mean(entropy, mask)


def _weighted_mean(values: Tensor, mask: Tensor | None, weight: Tensor | None) -> Tensor:
    if weight is not None:
        values, weight = _real(mask, value=values, weight=weight.detach())
        values = weight * values
    return masked_mean(values, mask)


def _real(mask: Tensor | None, filler: float = 0, /, **tensors: Tensor) -> list[Tensor]:
    """The tensors with `filler` in the padding, put there before any arithmetic can meet a NaN."""
    first, shape = next((name, tensor.shape) for name, tensor in tensors.items())
    if mask is None and len(shape) != 1:
        raise ValueError(
            f"{first} has shape {list(shape)}, and there is no mask. Give trajectories.mask() for "
            "[B, T] steps. Only transitions [N] need none; squeeze(-1) removes a last 1."
        )
    if mask is not None:
        if mask.dtype != torch.bool:
            raise TypeError(f"mask is {mask.dtype}, not bool. Give trajectories.mask(), last.")
        first, shape = "the mask", mask.shape
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but {first} has {list(shape)}, and "
                "broadcasting would give a wrong loss. Give one number per step; squeeze(-1) "
                "removes a last dimension of 1."
            )
    return [t if mask is None else torch.where(mask, t, filler) for t in tensors.values()]


def _along_last(mask: Tensor | None, like: Tensor) -> Tensor:
    """`mask`, repeated for each entry of the last dimension of `like`."""
    if mask is None:
        return torch.ones_like(like, dtype=torch.bool)
    return mask.unsqueeze(-1).expand(*mask.shape, like.shape[-1])
