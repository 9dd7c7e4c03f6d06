"""Running statistics that bring observations and rewards to a scale that networks learn well.

The statistics are buffers: in an agent, they travel with `update` and with its `state_dict`. Only
`observe` changes them, so acting and evaluating never do, and all workers use the same ones. Call
it in the learner. Batches and replay buffers then hold raw values, which never go stale.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._utils.validation import fraction
from .data.temporal import TemporalDictTensor, streams_of

__all__ = ["ObservationNormalizer", "RewardNormalizer"]

_CLIP, _EPSILON = 10.0, 1e-4
_LARGEST = 1e18  # the square of a larger number is near the end of float32


class ObservationNormalizer(nn.Module):
    """Maps x `[..., *shape]` to (x - mean) / (std + 1e-4), clipped to ±10.

    Where `std` is below 0.01, a hundredth of it takes the place of 1e-4, so that a number in a
    tiny unit counts as much as any other.

    Attributes:
        count: how many values it has observed.
        mean: `[*shape]`, of all of them; 0 at first.
        std: `[*shape]`, their population deviation; 1 at first.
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
        # What `mean` and `std` have lost to rounding. Without it, they would stop moving once a
        # batch is a small share of all values. Some devices have no float64 to hold them in.
        self.register_buffer("rounding", torch.zeros(2, *self.mean.shape))
        self.register_load_state_dict_pre_hook(_add_missing_buffers)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean
        return ((x.to(mean.dtype) - mean) / (self.std + self.epsilon)).clamp(-_CLIP, _CLIP)

    @torch.no_grad()
    def observe(self, x: Tensor, /) -> None:
        """Add values `[n, *shape]`, such as `batch["frame"][batch.mask()]`, to the statistics."""
        if x.ndim != self.mean.ndim + 1 or x.shape[1:] != self.mean.shape:
            raise ValueError(
                f"observe got the shape {list(x.shape)}, not {['n', *self.mean.shape]}. Give the "
                'real steps without their padding: batch["frame"][batch.mask()].'
            )
        if not len(x):
            return
        values = x.cpu().double().numpy()
        if not (largest := np.abs(values).max(initial=0)) <= _LARGEST:
            raise ValueError(
                f"observe got a value of size {largest:g}. NaN, infinity or anything beyond "
                f"{_LARGEST:g} would spoil the statistics for good. Have the environment give "
                "finite observations and rewards of an ordinary size."
            )
        rounded = torch.stack([self.mean, self.std])
        mean, std = rounded.cpu().double().numpy() + self.rounding.cpu().double().numpy()
        self.count += len(x)
        # The pooled variance of Chan, Golub and LeVeque (1979).
        share, shift = len(x) / int(self.count), values.mean(0) - mean
        std = np.sqrt((1 - share) * (std**2 + share * shift**2) + share * values.var(0))
        mean = mean + share * shift
        varies = std > 1e-7 * np.abs(mean) + 1e-12  # by more than rounding errors do
        self.epsilon.copy_(
            torch.tensor(np.where(varies, np.minimum(std / 100, _EPSILON), _EPSILON))
        )
        exact = torch.from_numpy(np.stack([mean, std]))
        rounded = exact.to(rounded.dtype)
        self.mean.copy_(rounded[0])
        self.std.copy_(rounded[1])
        self.rounding.copy_(exact - rounded)


def _add_missing_buffers(
    normalizer: ObservationNormalizer, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """The first release saved only `count`, `mean` and `std`."""
    if f"{prefix}std" in state:
        state.setdefault(f"{prefix}epsilon", torch.full_like(normalizer.epsilon, _EPSILON))
        state.setdefault(f"{prefix}rounding", torch.zeros_like(normalizer.rounding))


class RewardNormalizer(nn.Module):
    """Divides rewards by the deviation of their discounted sum, and clips them to ±10.

    That sum, x = gamma x + r, starts again with each episode. The mean is not subtracted: that
    would change whether an agent wants an episode to end.

    Attributes:
        sums: the statistics of x, as `count`, `mean` and `std`.
        running: x at the end of each environment's last row. It is not in the `state_dict`, since
            it belongs to the running episodes: save it along with a batcher's state.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = fraction("gamma", gamma)
        self.sums = ObservationNormalizer()
        self.running: dict[int, float] = {}

    def forward(self, reward: Tensor) -> Tensor:
        # Sums that are all alike, as in one-step episodes with one reward, give no scale.
        varied = self.sums.std > _EPSILON * self.sums.mean.abs()
        return (reward / torch.where(varied, self.sums.std, 1)).clamp(-_CLIP, _CLIP)

    def observe(self, batch: TemporalDictTensor, /) -> None:
        """Add the rewards of `batch`. A row goes on from the last of its `env_index` and `player`.

        For another reward, give `batch | {"_reward": reward}`.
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
