"""Running statistics that normalise observations and rewards.

The statistics are module buffers, so in an agent they are part of its `state_dict` and reach the
workers with `update`. Only `observe` changes them: acting and evaluating never do, and all workers
use the same values. Call `observe` in the learner. Batches and replay buffers then hold raw values,
which never go stale.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ._utils.validation import fraction
from .data.arrays import Array
from .data.temporal import TemporalDictTensor, streams_of

__all__ = ["ObservationNormalizer", "RewardNormalizer"]

_CLIP, _EPSILON = 10.0, 1e-4
_LARGEST = 1e18  # the square of a larger number would nearly overflow float32


class ObservationNormalizer(nn.Module):
    """Maps x `[..., *shape]` to (x - mean) / (std + 1e-4), clipped to ±10.

    Where `std` is below 0.01, `std / 100` replaces the 1e-4, so that a feature with a tiny scale is
    still normalised to unit variance.

    Attributes:
        count: the number of values observed so far.
        mean: `[*shape]`, their mean; initially 0.
        std: `[*shape]`, their population standard deviation; initially 1.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    epsilon: Tensor
    rounding: Tensor

    def __init__(self, shape: int | Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("epsilon", torch.full_like(self.std, _EPSILON))
        # The rounding errors of `mean` and `std`. Without this compensation, they would stop
        # changing once a batch is a small fraction of all values. Storing them in float64 is not an
        # option, because some devices do not support it.
        self.register_buffer("rounding", torch.zeros(2, *self.mean.shape))

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean
        return ((x.to(mean.dtype) - mean) / (self.std + self.epsilon)).clamp(-_CLIP, _CLIP)

    @torch.no_grad()
    def observe(self, x: Tensor, /) -> None:
        """Add values `[n, *shape]`, such as `batch["frame"][batch.mask()]`, to the statistics."""
        if x.ndim != self.mean.ndim + 1 or x.shape[1:] != self.mean.shape:
            raise ValueError(
                f"observe got the shape {list(x.shape)}, not {['n', *self.mean.shape]}. Give the "
                'valid steps without their padding: batch["frame"][batch.mask()].'
            )
        if not len(x):
            return
        # This runs in NumPy, whose small operations take a fraction of the time of torch's.
        values = _float64(x)
        if not (largest := np.abs(values).max(initial=0)) <= _LARGEST:
            raise ValueError(
                f"observe got a value of size {largest:g}. NaN, infinity or anything beyond "
                f"{_LARGEST:g} would corrupt the statistics permanently. Have the environment give "
                "finite observations and rewards of an ordinary size."
            )
        mean, std = np.array([_float64(self.mean), _float64(self.std)]) + _float64(self.rounding)
        count = self.count.item() + len(values)
        # The pooled variance of Chan, Golub and LeVeque (1979).
        weight, delta = len(values) / count, values.mean(0) - mean
        std = np.sqrt((1 - weight) * (std**2 + weight * delta**2) + weight * values.var(0))
        mean = mean + weight * delta
        varies = std > 1e-7 * np.abs(mean) + 1e-12  # by more than rounding error
        _assign(self.epsilon, np.where(varies, np.minimum(std / 100, _EPSILON), _EPSILON))
        _assign(self.count, count)
        _assign(self.mean, mean)
        _assign(self.std, std)
        _assign(self.rounding, [mean - _float64(self.mean), std - _float64(self.std)])


class RewardNormalizer(nn.Module):
    """Divides rewards by the standard deviation of their discounted sum, and clips them to ±10.

    That sum, x = gamma x + r, restarts with each episode. The mean is not subtracted, because
    shifting the rewards would change whether the agent prefers an episode to end.

    Attributes:
        sums: the statistics of x, as `count`, `mean` and `std`.
        running: x at the end of each environment's last row. It is not in the `state_dict`, because
            it belongs to the running episodes: save it together with the batcher's state.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = fraction("gamma", gamma)
        self.sums = ObservationNormalizer()
        self.running: dict[int, float] = {}

    @property
    def scale(self) -> Tensor:
        """What rewards are divided by: the standard deviation of x, or 1 if x never varies."""
        varied = self.sums.std > _EPSILON * self.sums.mean.abs()
        return torch.where(varied, self.sums.std, 1)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / self.scale).clamp(-_CLIP, _CLIP)

    def observe(self, batch: TemporalDictTensor, /) -> None:
        """Add the rewards of `batch` to the statistics.

        Each row continues the previous row with the same `env_index` and `player`. To use a
        different reward, pass `batch | {"_reward": reward}`.
        """
        envs = streams_of(batch).tolist()
        rewards, starts = batch["_reward"].tolist(), batch["episode_start"].tolist()
        sums, latest = [], {}
        for row, (env, length) in enumerate(zip(envs, batch.lengths.tolist(), strict=True)):
            x = self.running.get(env, 0.0)
            for t in range(length):
                x = rewards[row][t] + (0.0 if starts[row][t] else self.gamma * x)
                sums.append(x)
            latest[env] = x
        self.sums.observe(torch.tensor(sums, dtype=torch.float64))
        self.running |= latest


def _float64(x: Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True).astype(np.float64)


def _assign(buffer: Tensor, values: ArrayLike) -> None:
    buffer.copy_(torch.from_numpy(np.asarray(values)))
