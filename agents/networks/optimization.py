"""What the algorithms' updates share: a gradient step, minibatches, and how many are due."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from batchers import DictTensor, TemporalDictTensor
from batchers.losses import masked_normalize
from batchers.normalization import RewardNormalizer

from .collectives import average_gradients, gathered, joined, loss_over, n_ranks, rank

Rows = TypeVar("Rows", bound=DictTensor)


def gradient_step(
    optimizer: torch.optim.Optimizer,
    loss: Tensor,
    max_grad_norm: float = math.inf,
    n_steps: int | None = None,
) -> None:
    """Minimise `loss` by one step, and give gradients to the optimizer's own weights only.

    Under `torchrun`, the gradients of all ranks are averaged. Each counts by the `n_steps` that its
    loss is a mean over: by default, those of the current minibatch, or else of the current batch.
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
    """Each row of `data` once per epoch, shuffled, in equal parts of at most `n_rows`.

    Several ranks shuffle all their rows as one, and each gets its own rows of a minibatch. A rank
    that has none gets a stand-in, whose gradient `gradient_step` gives no weight.
    """
    counts = gathered(data.n_elems())
    first, total = sum(counts[: rank()]), sum(counts)
    for _ in range(n_epochs):
        for rows in gathered(torch.randperm(total))[0].tensor_split(math.ceil(total / n_rows)):
            if len(counts) == 1:
                yield data[rows]
                continue
            part = data[rows[(rows >= first) & (rows < first + data.n_elems())] - first]
            with loss_over(n_real_steps(part)):
                yield part if part.n_elems() else data[:1]


def n_real_steps(data: DictTensor) -> int:
    """The steps of a batch without its padding, or the rows of anything else."""
    return int(data.lengths.sum()) if isinstance(data, TemporalDictTensor) else data.n_elems()


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    """`masked_normalize`, over the real steps of all ranks."""
    if n_ranks() == 1:
        return masked_normalize(values, mask)
    variance, mean = torch.var_mean(joined(values[mask]), correction=0)
    return torch.where(mask, (values - mean) / (variance + 1e-16).sqrt(), 0)


def observe_rewards(normalizer: RewardNormalizer, batch: TemporalDictTensor) -> None:
    """`normalizer.observe`, on the batches of all ranks."""
    if n_ranks() > 1:
        own = batch.select("_reward", "episode_start").to("cpu")
        own.info = own.info.select(own.info.keys() & {"env_index", "player"})
        own.info["env_index"] = own.info["env_index"] * n_ranks() + rank()
        batch = TemporalDictTensor.cat(gathered(own))
    normalizer.observe(batch)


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
