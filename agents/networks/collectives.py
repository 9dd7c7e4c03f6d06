"""What the learners of one run share under `torchrun`. With one learner, none of it does anything.

Every rank must make the same calls in the same order.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")

_together = ContextVar("together", default=False)
_loss_steps = ContextVar("loss_steps", default=1)


@contextlib.contextmanager
def together(active: bool = True) -> Iterator[None]:
    """A block in which the ranks of torch's process group learn as one, or else each on its own."""
    token = _together.set(active)
    try:
        yield
    finally:
        _together.reset(token)


@contextlib.contextmanager
def loss_over(n_steps: int) -> Iterator[None]:
    """A block in which this rank's losses are means over `n_steps`, which weights its gradients."""
    token = _loss_steps.set(n_steps)
    try:
        yield
    finally:
        _loss_steps.reset(token)


def n_ranks() -> int:
    """How many learn together."""
    return distributed.get_world_size() if _together.get() else 1


def rank() -> int:
    """Which of them this one is, from 0."""
    return distributed.get_rank() if _together.get() else 0


def gathered(value: T) -> list[T]:
    """Each rank's `value`, in the order of the ranks. Tensors in it must be on the CPU."""
    values: list[Any] = [value] * n_ranks()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def joined(rows: Tensor) -> Tensor:
    """The `rows` `[n, ...]` of all ranks, one after another."""
    if n_ranks() == 1:
        return rows
    return torch.cat(gathered(rows.detach().to("cpu", copy=True))).to(rows.device)


def average_gradients(weights: Sequence[Tensor], n_steps: int | None) -> None:
    """Turn the gradient of a mean over this rank's `n_steps` into that of a mean over all ranks.

    By default, `n_steps` is that of the surrounding `loss_over`. Where that is 0, it always counts.
    """
    if n_steps is None or not _loss_steps.get():
        n_steps = _loss_steps.get()
    parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    used = parts[0].new_tensor([weight.grad is not None for weight in weights])
    flat = torch.cat([*(part.flatten() for part in parts), used, used.new_ones(1)])
    flat = flat * n_steps if n_steps else torch.zeros_like(flat)
    distributed.all_reduce(flat)
    *parts, used, _ = (flat / flat[-1]).split([*(w.numel() for w in weights), len(weights), 1])
    for weight, part, is_used in zip(weights, parts, used.tolist(), strict=True):
        weight.grad = torch.empty_like(weight).copy_(part.view_as(weight)) if is_used else None
