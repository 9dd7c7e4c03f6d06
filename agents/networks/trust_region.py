"""A natural gradient step within a trust region (Schulman et al., 2015), for `trpo` and `dpo`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def trust_region_step(
    weights: Sequence[Tensor],
    loss_and_kl: Callable[[], tuple[Tensor, Tensor]],
    target_kl: float,
    damping: float,
    n_rounds: int,
    share: float = 1.0,
) -> float:
    """Update `weights` to reduce a loss as far as a KL divergence of `target_kl` allows.

    Args:
        weights: the policy's parameters. Frozen and unused ones stay as they are.
        loss_and_kl: computes the loss and the KL divergence at the current weights. The divergence
            must be zero at the initial weights.
        target_kl: the radius of the trust region.
        damping: the term that is added to the diagonal of the divergence's Hessian.
        n_rounds: the maximum number of conjugate gradient iterations.
        share: the fraction of the step to take, once the line search has found one.

    Returns:
        The KL divergence of the full step that the line search found. If it found none, the result
        is 0 and the weights are unchanged.
    """
    weights = [weight for weight in weights if weight.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
        loss, kl = loss_and_kl()
    gradient = _gradient(loss, weights)
    product = hessian_product(kl, weights, damping)
    direction = conjugate_gradients(product, -gradient, n_rounds)
    curvature = (direction @ product(direction)).item()
    if not 0 < curvature < math.inf:  # no gradient, or not a finite one
        return 0.0
    full_step = direction * math.sqrt(2 * target_kl / curvature)

    start = end = _vector(weights).detach()
    try:
        with torch.no_grad():
            for step in (0.8**j * full_step for j in range(10)):
                _assign(weights, start + step)
                new_loss, new_kl = loss_and_kl()
                if new_kl < target_kl and new_loss < loss:
                    end = start + share * step
                    return new_kl.item()
        return 0.0
    finally:  # also at Ctrl-C: a rejected step must not reach a checkpoint
        _assign(weights, end)


def hessian_product(
    kl: Tensor, weights: Sequence[Tensor], damping: float
) -> Callable[[Tensor], Tensor]:
    """The function v ↦ (H + damping I) v for the Hessian H of `kl`, which is never formed."""
    kl_gradient = _gradient(kl, weights, create_graph=True)

    def product(v: Tensor) -> Tensor:
        return _gradient(kl_gradient @ v, weights) + damping * v

    return product


def conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, n_rounds: int) -> Tensor:
    """Solve A x = b for a positive definite matrix A, given the function `product(v) = A v`."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(n_rounds):
        error = residual @ residual
        if not error > 1e-10 * (b @ b):  # relative, so that the scale of b changes nothing
            break
        a_direction = product(direction)
        step_size = error / (direction @ a_direction)
        x, residual = x + step_size * direction, residual - step_size * a_direction
        direction = residual + (residual @ residual) / error * direction
    return x


def _gradient(output: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    """The gradient as one vector, with zeros for the weights that `output` does not depend on."""
    parts = torch.autograd.grad(
        output, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return _vector(parts)


def _vector(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


@torch.no_grad()
def _assign(weights: Sequence[Tensor], vector: Tensor) -> None:
    for weight, part in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
        weight.copy_(part.view_as(weight))
