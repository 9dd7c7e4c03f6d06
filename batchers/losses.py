"""Losses over the valid (not padded) steps of a batch. Each is a scalar to minimise.

All arguments have the shape of `mask`, usually `[B, T]`. The padding may hold anything, even NaN:
it affects neither the value nor the gradient. Transitions `[N]` have no padding, and need no mask.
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
    "kl_penalty",
    "masked_mean",
    "masked_normalize",
    "policy_gradient_loss",
    "surrogate_loss",
    "value_loss",
]


def masked_mean(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over the valid steps, weighted equally; 0 if there are none."""
    (values,) = _fill_padding(mask, values=values)
    return values.sum() / (max(len(values), 1) if mask is None else mask.sum().clamp(min=1))


def masked_normalize(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Standardise `values` over the valid steps. The padding of the result is 0.

    The valid steps get a mean of 0 and a (population) standard deviation of 1.
    """
    (values,) = _fill_padding(mask, values=values)
    (centred,) = _fill_padding(mask, centred=values - masked_mean(values, mask))
    return centred / (masked_mean(centred**2, mask) + 1e-16).sqrt()


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(A log π(a|s)) (Williams, 1992). `advantage` gets no gradient."""
    log_prob, advantage = _fill_padding(mask, log_prob=log_prob, advantage=advantage)
    return -masked_mean(log_prob * advantage.detach(), mask)


def surrogate_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, mask: Tensor | None = None
) -> Tensor:
    """-mean(r A), with r = π(a|s) / π_old(a|s): TRPO's objective (Schulman et al., 2015).

    Only `log_prob` gets a gradient.
    """
    new, old, advantage = _fill_padding(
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
    new, old, advantage = _fill_padding(
        mask, log_prob=log_prob, old_log_prob=old_log_prob, advantage=advantage
    )
    ratio, advantage = (new - old.detach()).exp(), advantage.detach()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -masked_mean(torch.minimum(ratio * advantage, clipped * advantage), mask)


def deterministic_policy_loss(q: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(Q(s, μ(s))): DDPG's objective (Lillicrap et al., 2016).

    The gradient flows through the critic, which must not be updated by this loss, so call
    `loss.backward(inputs=list(policy.parameters()))`.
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
        weight: `[B, T, M]`: 1 / M for actions sampled from π, or π(a|s) if all actions are
            enumerated.
        mask: `[B, T]`.
        ent_coef: the entropy coefficient.
    """
    (weight,) = _fill_padding(_expand_mask(mask, weight), weight=weight.detach())
    log_prob, advantage = _fill_padding(weight > 0, log_prob=log_prob, advantage=advantage)
    coefficient = (ent_coef * log_prob - advantage.clamp(min=0)).detach()
    return masked_mean((weight * log_prob * coefficient).sum(-1), mask)


def value_loss(
    value: Tensor, target: Tensor, mask: Tensor | None = None, *, weight: Tensor | None = None
) -> Tensor:
    """mean(w (V - target)²), for V or Q. Only `value` gets a gradient.

    `weight` is w, such as the importance weights of prioritized replay. The default is 1.
    """
    value, target = _fill_padding(mask, value=value, target=target)
    return _weighted_mean((value - target.detach()) ** 2, mask, weight)


def huber_loss(
    value: Tensor, target: Tensor, mask: Tensor | None = None, *, weight: Tensor | None = None
) -> Tensor:
    """Like `value_loss`, but quadratic only for errors e up to 1, and linear beyond (Huber, 1964).

    The loss is mean(w h(e)), where h(e) is e² / 2 for |e| up to 1, and |e| - 1/2 beyond.
    """
    value, target = _fill_padding(mask, value=value, target=target)
    error = (value - target.detach()).abs()
    return _weighted_mean(torch.where(error <= 1, error**2 / 2, error - 0.5), mask, weight)


def gaussian_kl_loss(
    mean: Tensor, std: Tensor, target_mean: Tensor, target_std: Tensor, mask: Tensor | None = None
) -> Tensor:
    """mean(KL(target ‖ prediction)), for a critic that predicts a Gaussian over the return.

    That is log(s / s') + (s'² + (m' - m)²) / 2s² - 1/2, where m and s are the predicted mean and
    standard deviation, and m' and s' are the target's. The target gets no gradient.
    """
    mean, std, target_mean, target_std = _fill_padding(
        mask, 1.0, mean=mean, std=std, target_mean=target_mean.detach(),
        target_std=target_std.detach(),
    )  # fmt: skip
    error = target_std**2 + (target_mean - mean) ** 2
    return masked_mean((std / target_std).log() + error / (2 * std**2) - 0.5, mask)


def gaussian_nll_loss(
    mean: Tensor, std: Tensor, samples: Tensor, mask: Tensor | None = None
) -> Tensor:
    """mean(log s + (x - m)² / 2s²): fits a Gaussian to K `samples` x per step, `[B, T, K]`.

    m and s are `mean` and `std`. This is the negative log-likelihood, up to a constant. The samples
    get no gradient.
    """
    (samples,) = _fill_padding(_expand_mask(mask, samples), samples=samples.detach())
    mean, std, centre = _fill_padding(
        mask, 1.0, mean=mean, std=std, **{"samples[..., 0]": samples.mean(-1)}
    )
    error = samples.var(-1, correction=0) + (centre - mean) ** 2
    return masked_mean(std.log() + error / (2 * std**2), mask)


def entropy_loss(entropy: Tensor, mask: Tensor | None = None) -> Tensor:
    """-mean(H), the entropy bonus: minimising it keeps the policy stochastic."""
    (entropy,) = _fill_padding(mask, entropy=entropy)
    return -masked_mean(entropy, mask)


def kl_penalty(log_prob: Tensor, reference_log_prob: Tensor, mask: Tensor | None = None) -> Tensor:
    """mean(exp(x) - x - 1), with x = log π_ref(a|s) - log π(a|s) (Schulman, 2020).

    For actions sampled from π, this estimates KL(π ‖ π_ref) without bias, and it is never negative.
    GRPO adds it to the loss to keep π near a reference policy. Only `log_prob` gets a gradient.
    """
    own, reference = _fill_padding(mask, log_prob=log_prob, reference_log_prob=reference_log_prob)
    x = reference.detach() - own
    return masked_mean(x.expm1() - x, mask)


def _weighted_mean(values: Tensor, mask: Tensor | None, weight: Tensor | None) -> Tensor:
    if weight is not None:
        values, weight = _fill_padding(mask, value=values, weight=weight.detach())
        values = weight * values
    return masked_mean(values, mask)


def _fill_padding(mask: Tensor | None, filler: float = 0, /, **tensors: Tensor) -> list[Tensor]:
    """Check the shapes, and write `filler` into the padding before any arithmetic sees a NaN."""
    first, shape = next((name, tensor.shape) for name, tensor in tensors.items())
    if mask is None and len(shape) != 1:
        raise ValueError(
            f"{first} has shape {list(shape)}, and there is no mask. Give trajectories.mask() for "
            "[B, T] steps. Only transitions [N] need none; squeeze(-1) removes a last "
            "dimension of 1."
        )
    if mask is not None:
        if mask.dtype != torch.bool:
            raise TypeError(
                f"mask is {mask.dtype}, not bool. Give trajectories.mask() after the other tensors."
            )
        first, shape = "the mask", mask.shape
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but {first} has {list(shape)}, and "
                "broadcasting would give a wrong loss. Give one number per step; squeeze(-1) "
                "removes a last dimension of 1."
            )
    return [t if mask is None else torch.where(mask, t, filler) for t in tensors.values()]


def _expand_mask(mask: Tensor | None, like: Tensor) -> Tensor:
    """Expand `mask` along the last dimension of `like`."""
    if mask is None:
        return torch.ones_like(like, dtype=torch.bool)
    return mask.unsqueeze(-1).expand(*mask.shape, like.shape[-1])
