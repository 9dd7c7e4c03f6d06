"""Steps an optimizer between two stages of a graph."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

_ONE = torch.ones((), device="cpu")
_MOMENTS: Any = operator.itemgetter("exp_avg", "exp_avg_sq", "step")


def step(optimizer: Optimizer) -> None:
    """`optimizer.step()`. For plain Adam, this calls torch's fused kernel directly.

    That kernel takes a twentieth of the time of the default `step`, and a fifth of that of a fused
    one, whose time goes into Python.
    """
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    is_plain = type(optimizer) in (Adam, AdamW) and not hooks
    calls = [_arguments(optimizer, group) for group in optimizer.param_groups] if is_plain else []
    if not (calls and all(calls)):
        optimizer.step()
        return
    for group, lists in zip(optimizer.param_groups, calls, strict=True):
        weights, *_, counts = lists
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        with torch.no_grad():
            torch._foreach_add_(counts, [_ONE] * len(counts))
            kernel(
                *lists, lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1],
                weight_decay=group["weight_decay"], eps=group["eps"], amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )  # fmt: skip
        torch.autograd.graph.increment_version(weights)  # as any other in-place operation does


def _arguments(optimizer: Optimizer, group: dict[str, Any]) -> list[list[Any]]:
    """The kernel's lists of tensors for one group, or `[]` if `step` must handle the group."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = list(map(optimizer.state.get, weights))
    are_numbers = all(isinstance(x, float) for x in (group["lr"], *group["betas"]))
    # The first step creates the state.
    if not (states and all(states) and are_numbers and all(map(Tensor.is_contiguous, weights))):
        return []
    means, squares, counts = zip(*map(_MOMENTS, states), strict=True)
    maxima = [state["max_exp_avg_sq"] for state in states if state] if group["amsgrad"] else []
    return [weights, [w.grad for w in weights], list(means), list(squares), maxima, list(counts)]
