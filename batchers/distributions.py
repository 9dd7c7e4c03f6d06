"""Lightweight distributions that sample from one random stream per environment, not per worker.

Inside a batcher, the first dimension of a sample must be the whole batch: row i comes from the
random stream of that row's environment (or episode). One seed therefore gives the same episodes for
any number of workers. Outside a batcher, samples come from torch's global random number generator.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from .core.random_streams import GivenNoise, acting, acting_device, noise
from .data.arrays import Array

__all__ = ["Beta", "Categorical", "Gaussian", "SquashedGaussian", "rand", "randn"]


def rand(*shape: int, device: torch.device | str | None = None) -> Tensor:
    """Like `torch.rand(n, ...)`: uniform numbers between 0 and 1, one random stream per row.

    `device` defaults to the batcher's device during a rollout, and to the CPU otherwise.
    """
    return torch.as_tensor(noise("uniform", shape), device=device or acting_device())


def randn(*shape: int, device: torch.device | str | None = None) -> Tensor:
    """Like `torch.randn(n, ...)`: standard normal numbers, one stream per row. See `rand`."""
    return torch.as_tensor(noise("normal", shape), device=device or acting_device())


class Categorical:
    """A categorical distribution over A actions, numbered from 0.

    Args:
        logits: `[..., A]`, unnormalised.
        action_mask: `[..., A]`, nonzero where an action is legal. A row with no legal action, as in
            padding or a terminal state, gives finite results, but choosing an action from it in a
            batcher raises an error.
    """

    def __init__(self, *, logits: Tensor, action_mask: Tensor | None = None) -> None:
        if action_mask is not None:
            logits = logits.masked_fill(~action_mask.bool(), torch.finfo(logits.dtype).min)
        self.logits = logits
        self._action_mask = action_mask

    @property
    def probs(self) -> Tensor:
        """The probabilities, `[..., A]`. They are exactly 0 for illegal actions."""
        return self.logits.softmax(-1)

    @property
    def mode(self) -> Tensor:
        """The most likely action, int64 `[...]`."""
        return self._argmax(None)

    def sample(self) -> Tensor:
        """Sample actions, int64 `[...]`, with the Gumbel-max trick: argmax(logits + noise)."""
        return self._argmax(noise("gumbel", self.logits.shape))

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(action), `[...]`, for actions `[...]`."""
        if action.shape != self.logits.shape[:-1]:
            raise ValueError(
                f"The actions have shape {list(action.shape)}, but logits of shape "
                f"{list(self.logits.shape)} need {list(self.logits.shape[:-1])}: one index each."
            )
        # Padding may hold anything, so an impossible index gives NaN there instead of an error.
        index = action.long().clamp(0, self.logits.shape[-1] - 1)
        log_prob = self.logits.log_softmax(-1).gather(-1, index.unsqueeze(-1)).squeeze(-1)
        return log_prob.masked_fill(index != action, math.nan)

    def entropy(self) -> Tensor:
        """The entropy, `[...]`. Illegal actions contribute nothing."""
        log_probs = self.logits.log_softmax(-1)
        probs = log_probs.exp()
        return -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        """KL(self ‖ other), `[...]`. Actions with probability 0 under `self` contribute nothing."""
        log_probs = self.logits.log_softmax(-1)
        probs = log_probs.exp()
        log_ratios = log_probs - other.logits.log_softmax(-1)
        return (probs * log_ratios.masked_fill(probs == 0, 0)).sum(-1)

    def _argmax(self, gumbel: Array | Tensor | None) -> Tensor:
        """The index of the largest logit, after adding the `gumbel` noise if there is any."""
        source, mask = acting(), self._action_mask
        if isinstance(source, GivenNoise):  # a compiled graph can hold only torch operations
            noisy = self.logits if gumbel is None else self.logits + torch.as_tensor(gumbel)
            source.choices.append((noisy, mask))
            return noisy.argmax(-1)

        try:  # NumPy is faster than torch on small arrays
            scores = self.logits.numpy()
        except (RuntimeError, TypeError):  # the logits need grad, are on a GPU, or are bfloat16
            scores = self.logits.detach().cpu().double().numpy()
        if gumbel is not None:
            scores = scores + gumbel
        if source is not None:
            check_choice(scores, mask)
        best = torch.from_numpy(np.asarray(scores.argmax(-1)))
        return best if self.logits.is_cpu else best.to(self.logits.device)


def check_choice(scores: Array, action_mask: Array | Tensor | None) -> None:
    """Raise if the argmax of `scores` `[..., A]` is meaningless: NaN, or no legal action."""
    lowest = scores.item(scores.argmin())  # argmin finds a NaN first
    if math.isnan(lowest):
        raise ValueError(
            'The logits hold NaN, so "action" would be meaningless. Look for NaN in the '
            "observations, or in the weights after a loss that diverged."
        )
    masked_out = action_mask is not None and not action_mask.any(-1).all()
    if masked_out or (lowest == -math.inf and (scores.max(-1) == -math.inf).any()):
        raise ValueError(
            'In a running episode, "action_mask" is all false or the logits are all -inf, '
            "so no action is legal. Have the environment give a mask at every reset and "
            "step, with one legal action or more until the episode ends."
        )


class Gaussian:
    """Independent normal distributions over the D dimensions of an action.

    Args:
        mean: `[..., D]`.
        std: positive, `[..., D]` or anything that broadcasts to it.
    """

    def __init__(self, *, mean: Tensor, std: Tensor | float) -> None:
        self.mean = mean
        self.std = torch.as_tensor(std, dtype=mean.dtype, device=mean.device)

    @property
    def mode(self) -> Tensor:
        """The most likely action, `[..., D]`."""
        return self.mean

    def sample(self) -> Tensor:
        """Sample actions `[..., D]`, without gradient."""
        return self.rsample().detach()

    def rsample(self) -> Tensor:
        """A reparameterised sample `[..., D]`, mean + std * noise, so gradients reach both."""
        return self.mean + self.std * randn(*self.mean.shape).to(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-density of actions `[..., D]`, summed over D: `[...]`."""
        z = (_finite(action, self.mean, 0.0) - self.mean) / self.std
        log_prob = (-0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)
        return log_prob.masked_fill(~action.isfinite().all(-1), math.nan)

    def entropy(self) -> Tensor:
        """The entropy, summed over D: `[...]`."""
        return (self.std.log() + 0.5 * math.log(2 * math.pi * math.e)).expand_as(self.mean).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self ‖ other), summed over D: `[...]`."""
        error = self.std**2 + (self.mean - other.mean) ** 2
        return ((other.std / self.std).log() + error / (2 * other.std**2) - 0.5).sum(-1)


class SquashedGaussian:
    """The tanh of a `Gaussian`, on (-1, 1): the policy of soft actor-critic.

    Args:
        mean: `[..., D]`, before the tanh.
        std: positive, `[..., D]` or anything that broadcasts to it.
    """

    _LIMIT = 1 - 1e-6  # in float32, tanh rounds to 1, where the density is undefined

    def __init__(self, *, mean: Tensor, std: Tensor | float) -> None:
        self.mean = mean
        self.std = torch.as_tensor(std, dtype=mean.dtype, device=mean.device)
        self.std = self.std.masked_fill(self.std == 0, 1)  # `replay` pads with zeros

    @property
    def mode(self) -> Tensor:
        """tanh(mean), `[..., D]`: the usual deterministic action."""
        return self._squashed(self.mean)

    def sample(self) -> Tensor:
        """Sample actions `[..., D]`, without gradient."""
        return self.rsample().detach()

    def rsample(self) -> Tensor:
        """A reparameterised sample `[..., D]`, so gradients reach `mean` and `std`."""
        return self._squashed(Gaussian(mean=self.mean, std=self.std).rsample())

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """A sample `[..., D]` and its log-density `[...]`, exact even where the tanh saturates."""
        z = randn(*self.mean.shape).to(self.mean)
        x = self.mean + self.std * z
        return self._squashed(x), self._log_density(x, z)

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-density of actions `[..., D]` in [-1, 1], summed over D: `[...]`."""
        x = _finite(action, self.mean, 0.0).clamp(-self._LIMIT, self._LIMIT).atanh()
        log_prob = self._log_density(x, (x - self.mean) / self.std)
        return log_prob.masked_fill(~action.isfinite().all(-1), math.nan)

    def _squashed(self, x: Tensor) -> Tensor:
        return x.tanh().clamp(-self._LIMIT, self._LIMIT)

    def _log_density(self, x: Tensor, z: Tensor) -> Tensor:
        """The log-density of tanh(x), where x is z standard deviations from the mean."""
        log_slope = 2 * (math.log(2) - x - softplus(-2 * x))  # log(1 - tanh(x)²)
        return (-0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi) - log_slope).sum(-1)


class Beta:
    """Independent Beta distributions on (0, 1) over the D dimensions of an action.

    Args:
        alpha: positive, `[..., D]`. Larger values move the mass towards 1.
        beta: positive, `[..., D]`. Larger values move it towards 0.
    """

    _EDGE = 1e-6  # the margin from 0 and 1, where the density may be zero or infinite

    def __init__(self, *, alpha: Tensor, beta: Tensor) -> None:
        # `replay` pads with zeros, which are invalid parameters and would give NaN gradients.
        self.alpha, self.beta = alpha.masked_fill(alpha == 0, 1), beta.masked_fill(beta == 0, 1)

    @property
    def mean(self) -> Tensor:
        """The mean, `[..., D]`, which is the usual deterministic action."""
        return self.alpha / (self.alpha + self.beta)

    def sample(self) -> Tensor:
        """Sample `[..., D]`, without gradient, as X / (X + Y) for two Gamma variables."""
        x, y = _log_gamma_sample(torch.stack([self.alpha, self.beta], -1).detach()).unbind(-1)
        return torch.sigmoid(x - y).clamp(self._EDGE, 1 - self._EDGE)

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-density of values `[..., D]` in [0, 1], summed over D: `[...]`."""
        inside = _finite(action, self.alpha, 0.5).clamp(self._EDGE, 1 - self._EDGE)
        log_prob = self._as_torch().log_prob(inside)
        return log_prob.sum(-1).masked_fill(~action.isfinite().all(-1), math.nan)  # type: ignore[no-any-return]

    def entropy(self) -> Tensor:
        """The entropy, summed over D: `[...]`."""
        return self._as_torch().entropy().sum(-1)  # type: ignore[no-any-return]

    def kl(self, other: "Beta") -> Tensor:
        """KL(self ‖ other), summed over D: `[...]`."""
        return torch.distributions.kl_divergence(self._as_torch(), other._as_torch()).sum(-1)

    def _as_torch(self) -> torch.distributions.Beta:
        return torch.distributions.Beta(self.alpha, self.beta, validate_args=False)


def _finite(action: Tensor, parameter: Tensor, filler: float) -> Tensor:
    """Replace NaN and infinity in `action`, so that padding cannot corrupt shared gradients."""
    if action.shape[-1:] != parameter.shape[-1:]:
        raise ValueError(
            f"The actions have shape {list(action.shape)}, but the distribution has "
            f"{list(parameter.shape)}. Give both as [..., D]; unsqueeze(-1) adds a D of 1."
        )
    return action.nan_to_num(filler, filler, filler)


def _log_gamma_sample(shape: Tensor) -> Tensor:
    """The logarithm of Gamma(shape) samples, by the method of Marsaglia and Tsang (2000).

    This is rejection sampling with eight proposals. Each is accepted with a probability of at least
    0.95, so all eight are rejected less than once in 10^10.
    """
    d = shape.unsqueeze(-1) + 2 / 3  # sample Gamma(shape + 1), which works for any shape > 0
    normal = randn(*shape.shape, 8).to(shape)
    log_uniform = rand(*shape.shape, 9).to(shape).log()
    v = (1 + normal / (9 * d).sqrt()).clamp(min=1e-6) ** 3
    accepted = log_uniform[..., :8] < normal**2 / 2 + d * (1 - v + v.log())
    first = accepted.byte().argmax(-1, keepdim=True)
    return (d * v).gather(-1, first).squeeze(-1).log() + log_uniform[..., 8] / shape
