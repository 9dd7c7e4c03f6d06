"""What the algorithms' updates share: a gradient step, minibatches, and how many are due."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from batchers import DictTensor

Rows = TypeVar("Rows", bound=DictTensor)


def gradient_step(
    optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = math.inf
) -> None:
    """Minimise `loss` by one step, and give gradients to the optimizer's own weights only."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    if max_grad_norm < math.inf:
        torch.nn.utils.clip_grad_norm_(weights, max_grad_norm)
    optimizer.step()


def adam(network: torch.nn.Module, learning_rate: float) -> torch.optim.Adam:
    """Adam in its fused form, which is several times faster for small networks."""
    return torch.optim.Adam(network.parameters(), learning_rate, fused=True)


def minibatches(data: Rows, n_rows: int, n_epochs: int) -> Iterator[Rows]:
    """Each row of `data` once per epoch, shuffled, in equal parts of at most `n_rows`."""
    for _ in range(n_epochs):
        for rows in torch.randperm(data.n_elems()).tensor_split(math.ceil(data.n_elems() / n_rows)):
            yield data[rows]


def updates_due(step: int, n_new: int, updates_per_step: float, learning_starts: int) -> range:
    """The numbers of the updates that `n_new` more steps pay for, once `step` have been taken.

    They depend on the steps alone, so a run does the same on a fast and on a slow machine.
    """
    before, after = (max(0, steps - learning_starts) for steps in (step, step + n_new))
    return range(int(before * updates_per_step), int(after * updates_per_step))


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 - Var(target - value) / Var(target), for `[N]`: 1 if the critic is perfect."""
    error, spread = (x.detach().var(correction=0) for x in (target - value, target))
    return torch.where(spread > 0, 1 - error / spread, 0)
