"""Losses over the real steps of a batch. Each is a scalar to minimise.

All arguments have the shape of `mask`, usually `[B, T]`. The padding may hold anything, even NaN:
it changes neither a value nor a gradient.
"""

import torch
from torch import Tensor

__all__ = ["entropy_loss", "masked_mean", "masked_normalize", "policy_gradient_loss", "value_loss"]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the real steps, each with the same weight; 0 if there is none."""
    (values,) = _real(mask, values=values)
    return values.sum() / mask.sum().clamp(min=1)


def masked_normalize(values: Tensor, mask: Tensor) -> Tensor:
    """`values` with mean 0 and (population) deviation 1 over the real steps, and 0 elsewhere."""
    (values,) = _real(mask, values=values)
    centred = torch.where(mask, values - masked_mean(values, mask), 0)
    return centred / (masked_mean(centred**2, mask) + 1e-16).sqrt()


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
    """-mean(A log π(a|s)) (Williams, 1992). `advantage` gets no gradient."""
    log_prob, advantage = _real(mask, log_prob=log_prob, advantage=advantage)
    return -masked_mean(log_prob * advantage.detach(), mask)


def value_loss(value: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """mean((V - target)²). `target` gets no gradient."""
    value, target = _real(mask, value=value, target=target)
    return masked_mean((value - target.detach()) ** 2, mask)


def entropy_loss(entropy: Tensor, mask: Tensor) -> Tensor:
    """-mean(H): minimising it keeps a policy random."""
    (entropy,) = _real(mask, entropy=entropy)
    return -masked_mean(entropy, mask)


def _real(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """The tensors with zeros in the padding, put there before any arithmetic can meet a NaN."""
    if mask.dtype != torch.bool:
        raise TypeError(f"mask is {mask.dtype}, not bool. Give trajectories.mask(), last.")
    for name, tensor in tensors.items():
        if tensor.shape != mask.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but the mask has {list(mask.shape)}, and "
                "broadcasting would give a wrong loss. Give one number per step; squeeze(-1) "
                "removes a last dimension of 1."
            )
    return [torch.where(mask, tensor, 0) for tensor in tensors.values()]
