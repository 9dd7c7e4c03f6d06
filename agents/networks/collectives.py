"""Collective operations between the learners of a `torchrun` job. With one rank they are no-ops.

Every rank must make the same calls in the same order.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")

_is_distributed = ContextVar("is_distributed", default=False)
_loss_steps = ContextVar("loss_steps", default=1)


@contextlib.contextmanager
def distributed_mode(active: bool = True) -> Iterator[None]:
    """Turn the collectives on inside the block. If not `active`, each rank acts as if alone."""
    token = _is_distributed.set(active)
    try:
        yield
    finally:
        _is_distributed.reset(token)


@contextlib.contextmanager
def gradient_weight(n_steps: int) -> Iterator[None]:
    """Declare that this rank's losses are means over `n_steps`, which weights its gradients."""
    token = _loss_steps.set(n_steps)
    try:
        yield
    finally:
        _loss_steps.reset(token)


def n_ranks() -> int:
    """The world size, or 1 outside `distributed_mode`."""
    return distributed.get_world_size() if _is_distributed.get() else 1


def rank() -> int:
    """This process's rank, or 0 outside `distributed_mode`."""
    return distributed.get_rank() if _is_distributed.get() else 0


def all_gather(value: T) -> list[T]:
    """Each rank's `value`, in the order of the ranks. Tensors in it must be on the CPU."""
    values: list[Any] = [value] * n_ranks()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def all_gather_state(state: Any) -> list[Any]:
    """`all_gather` for parts of a checkpoint. Plain pickle fails on a dtype such as uint32."""
    if n_ranks() == 1:
        return [state]
    torch.save(state, file := io.BytesIO())
    return [torch.load(io.BytesIO(each)) for each in all_gather(file.getvalue())]


def all_gather_cat(rows: Tensor) -> Tensor:
    """The `rows` `[n, ...]` of all ranks, concatenated in the order of the ranks."""
    if n_ranks() == 1:
        return rows
    return torch.cat(all_gather(rows.detach().to("cpu", copy=True))).to(rows.device)


def average_gradients(weights: Sequence[Tensor], n_steps: int | None) -> None:
    """Turn the gradient of a mean over this rank's `n_steps` into that of a mean over all ranks.

    `n_steps` defaults to the count of the enclosing `gradient_weight` block. If that count is 0, it
    overrides `n_steps`, and this rank's gradient gets no weight.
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
