"""Helpers for the algorithms' updates: gradient steps, minibatches and the update-to-data ratio."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from batchers import DictTensor, TemporalDictTensor
from batchers.losses import masked_mean, masked_normalize
from batchers.normalization import RewardNormalizer

from .collectives import (
    all_gather,
    all_gather_cat,
    average_gradients,
    gradient_weight,
    n_ranks,
    rank,
)

Rows = TypeVar("Rows", bound=DictTensor)


def gradient_step(
    optimizer: torch.optim.Optimizer,
    loss: Tensor,
    max_grad_norm: float = math.inf,
    n_steps: int | None = None,
) -> None:
    """Take one optimizer step on `loss`. Only the optimizer's own parameters get gradients.

    Under `torchrun`, the gradients of all ranks are averaged. Each rank's gradient is weighted by
    `n_steps`, the number of steps that its loss averages over. That defaults to the size of the
    current minibatch, or else of the current batch.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights = [weight for weight in weights if weight.requires_grad]
    if not weights:  # they are all frozen
        return
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    if n_ranks() > 1:
        average_gradients(weights, n_steps)
    if max_grad_norm < math.inf:
        torch.nn.utils.clip_grad_norm_(weights, max_grad_norm)
    optimizer.step()


def adam(network: torch.nn.Module, learning_rate: float) -> torch.optim.Adam:
    """Adam in its fused form, which is several times faster for small networks."""
    return torch.optim.Adam(network.parameters(), learning_rate, fused=True)


def minibatches(data: Rows, n_rows: int, n_epochs: int) -> Iterator[Rows]:
    """Yield `n_epochs` shuffled passes over `data`, in equal minibatches of at most `n_rows`.

    Under `torchrun`, the rows of all ranks are shuffled together, and each rank gets its own rows
    of each minibatch. A rank without any gets a placeholder row, whose gradient has no weight in
    `gradient_step`.
    """
    counts = all_gather(data.n_elems())
    first, total = sum(counts[: rank()]), sum(counts)
    for _ in range(n_epochs):
        for rows in all_gather(torch.randperm(total))[0].tensor_split(math.ceil(total / n_rows)):
            if len(counts) == 1:
                yield data[rows]
                continue
            minibatch = data[rows[(rows >= first) & (rows < first + data.n_elems())] - first]
            with gradient_weight(n_real_steps(minibatch)):
                yield minibatch if minibatch.n_elems() else data[:1]


def n_real_steps(data: DictTensor) -> int:
    """The number of valid steps in a padded batch, or the number of rows in a flat one."""
    return int(data.lengths.sum()) if isinstance(data, TemporalDictTensor) else data.n_elems()


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    """Normalise `values` to mean 0 and standard deviation 1, over the valid steps of all ranks."""
    if n_ranks() == 1:
        return masked_normalize(values, mask)
    variance, mean = torch.var_mean(all_gather_cat(values[mask]), correction=0)
    return torch.where(mask, (values - mean) / (variance + 1e-16).sqrt(), 0)


def observe_rewards(normalizer: RewardNormalizer, batch: TemporalDictTensor) -> None:
    """Update `normalizer` with the rewards in the batches of all ranks."""
    if n_ranks() > 1:
        local = batch.select("_reward", "episode_start").to("cpu")
        local.info = local.info.select(local.info.keys() & {"env_index", "player"})
        local.info["env_index"] = local.info["env_index"] * n_ranks() + rank()
        batch = TemporalDictTensor.cat(all_gather(local))
    normalizer.observe(batch)


def updates_due(step: int, n_new: int, updates_per_step: float, learning_starts: int) -> range:
    """The indices of the gradient steps that fall due between `step` and `step + n_new`.

    They follow from the update-to-data ratio `updates_per_step` and the step counts alone, so a run
    gives the same result on fast and slow machines.
    """
    before, after = (max(0, steps - learning_starts) for steps in (step, step + n_new))
    return range(int(before * updates_per_step), int(after * updates_per_step))


def explained_variance(value: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """1 - Var(target - value) / Var(target), which is 1 if the critic is perfect.

    The inputs are `[N]`, or `[B, T]` with a `mask`.
    """
    error_variance, target_variance = (
        masked_mean((x - masked_mean(x, mask)) ** 2, mask)
        for x in ((target - value).detach(), target.detach())
    )
    return torch.where(target_variance > 1e-12, 1 - error_variance / target_variance, 0)
