"""Policy heads, which map features to a distribution over one part of an action space.

A head's `forward` returns the distribution's parameters, which the agent outputs. Given those
parameters, `act` samples actions `[n, ...]`, and `log_prob`, `entropy` and `kl` return one number
per step.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from batchers import flatten_space
from batchers.distributions import Categorical, Gaussian

from .layers import linear
from .masks import mask_of

_MAX_CHOICES = 4096  # per element of an integer Box
_NO_BOUND = 1e18  # a larger bound, such as the float32 maximum, counts as infinite


class Heads(nn.ModuleList):
    """One head for each part of an action space. Together they are the policy's distribution.

    With `n_features=None` the heads have no weights, and only interpret a user's agent's outputs.
    """

    def __init__(
        self, action_space: Space[Any], n_features: int | None, log_std_init: float = 0.0
    ) -> None:
        super().__init__()
        self._n_choices: list[int] = []
        for key, space in flatten_space(action_space, "action").items():
            self._n_choices.append(n_choices(space, key))
            if np.dtype(space.dtype).kind == "f":
                self.append(GaussianHead(space, n_features, key, log_std_init))
            else:
                self.append(ChoiceHead(space, n_features, key))

    def with_masks(
        self, observation: Mapping[str, Tensor], encoder: nn.Module
    ) -> Iterable[tuple[Any, Tensor | None]]:
        """Each head, with its part of the observation's action mask or with `None`."""
        mask = mask_of(observation, sum(self._n_choices), encoder)
        if mask is None:
            return zip(self, itertools.repeat(None))
        ends = itertools.pairwise([0, *itertools.accumulate(self._n_choices)])
        return zip(self, (mask[:, start:stop] for start, stop in ends), strict=True)

    def log_prob(self, output: Mapping[str, Tensor], actions: Mapping[str, Tensor]) -> Tensor:
        """log π(a|s) of the joint action, one per step."""
        heads: Iterable[Any] = self
        return _total(head.log_prob(output, actions[head.key]) for head in heads)

    def entropy(self, output: Mapping[str, Tensor]) -> Tensor:
        """The entropy of the joint action, one per step."""
        heads: Iterable[Any] = self
        return _total(head.entropy(output) for head in heads)

    def kl(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Tensor:
        """KL(old ‖ new) of the joint action, one per step."""
        heads: Iterable[Any] = self
        return _total(head.kl(old, new) for head in heads)


class ChoiceHead(nn.Module):
    """Independent categoricals, for Discrete, MultiDiscrete, MultiBinary, or a Box of integers."""

    start: Tensor
    impossible: Tensor
    places: Tensor

    def __init__(self, space: Any, n_features: int | None, key: str) -> None:
        super().__init__()
        self.key, self.logits_key = key, "logits" + key.removeprefix("action")
        start, counts = _choices(space, key)
        self.shape = (*counts.shape, int(counts.max()))  # smaller choices are padded
        if n_features is not None:
            self.layer = linear(n_features, math.prod(self.shape), gain=0.01)
        impossible = np.arange(self.shape[-1]) >= counts[..., None]
        self.register_buffer("start", torch.as_tensor(start), persistent=False)
        self.register_buffer("impossible", torch.as_tensor(impossible), persistent=False)
        self.padded, self.shifted = bool(impossible.any()), bool(start.any())
        # An action mask concatenates the masks of all choices. `places` holds the index of each
        # logit's entry in it.
        self.n_choices = int(counts.sum())
        places = np.cumsum(~impossible).reshape(self.shape) - 1
        self.register_buffer("places", torch.as_tensor(places), persistent=False)

    def forward(self, features: Tensor, action_mask: Tensor | None) -> dict[str, Tensor]:
        return self._masked(self.layer(features), action_mask)

    def read(self, output: Mapping[str, Tensor], action_mask: Tensor | None) -> dict[str, Tensor]:
        """The equivalent of `forward`, for the logits that a user's agent has output."""
        logits = output[self.logits_key].flatten(1)
        if self.padded and logits.shape[1] == self.n_choices:  # the choices are concatenated
            logits = logits[:, self.places]
        return self._masked(logits, action_mask)

    def expected(self) -> dict[str, list[tuple[int, ...]]]:
        """The outputs that `read` needs, and the shapes that one row of each may have."""
        return {self.logits_key: [self.shape, (self.n_choices,)]}

    def _masked(self, logits: Tensor, action_mask: Tensor | None) -> dict[str, Tensor]:
        if len(self.shape) > 1:
            logits = logits.reshape(-1, *self.shape)
        if self.padded:
            logits = logits.masked_fill(self.impossible, torch.finfo(logits.dtype).min)
        # The mask is applied to the logits, so that the loss sees the distribution that chose the
        # action.
        return {
            self.logits_key: Categorical(logits=logits, action_mask=self._legal(action_mask)).logits
        }

    def act(
        self, output: Mapping[str, Tensor], stochastic: Tensor | None, action_mask: Tensor | None
    ) -> Tensor:
        policy = Categorical(logits=output[self.logits_key], action_mask=self._legal(action_mask))
        index = _choose(policy, stochastic)
        return index + self.start if self.shifted else index

    def log_prob(self, output: Mapping[str, Tensor], action: Tensor) -> Tensor:
        index = action - self.start if self.shifted else action
        return self._joint(Categorical(logits=output[self.logits_key]).log_prob(index))

    def entropy(self, output: Mapping[str, Tensor]) -> Tensor:
        return self._joint(Categorical(logits=output[self.logits_key]).entropy())

    def kl(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Tensor:
        before, after = (Categorical(logits=output[self.logits_key]) for output in (old, new))
        return self._joint(before.kl(after))

    def _legal(self, action_mask: Tensor | None) -> Tensor | None:
        """Rearrange a flat mask `[n, n_choices]` to the shape of the logits."""
        if action_mask is None or len(self.shape) == 1:
            return action_mask
        return action_mask[:, self.places].bool() & ~self.impossible

    def _joint(self, per_choice: Tensor) -> Tensor:
        """The sum over the independent choices of one action."""
        return (
            per_choice.sum(tuple(range(1 - len(self.shape), 0)))
            if len(self.shape) > 1
            else per_choice
        )


class GaussianHead(nn.Module):
    """A diagonal Gaussian for a Box of floats. It starts centred on the bounds, and as wide."""

    centre: Tensor
    scale: Tensor

    def __init__(self, space: Any, n_features: int | None, key: str, log_std_init: float) -> None:
        super().__init__()
        self.key, self.shape = key, space.shape
        self.mean_key, self.std_key = (n + key.removeprefix("action") for n in ("mean", "log_std"))
        low, high = (torch.tensor(bound.ravel().tolist()) for bound in (space.low, space.high))
        bounded = (high > low) & (high - low < 1e6)
        centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("scale", torch.where(bounded, (high - low) / 2, 1), persistent=False)
        if n_features is not None:
            self.layer = linear(n_features, len(low), gain=0.01)
            self.log_std = nn.Parameter(self.scale.log() + log_std_init)

    def forward(self, features: Tensor, action_mask: Tensor | None) -> dict[str, Tensor]:
        mean = self.centre + self.scale * self.layer(features)
        return {self.mean_key: mean, self.std_key: self.log_std.expand_as(mean)}

    def read(self, output: Mapping[str, Tensor], action_mask: Tensor | None) -> dict[str, Tensor]:
        """The equivalent of `forward`, for the mean and `log_std` from a user's agent."""
        mean, size = output[self.mean_key], len(self.scale)
        log_std = output[self.std_key].expand_as(mean)  # it may be the same for all rows
        return {self.mean_key: mean.reshape(-1, size), self.std_key: log_std.reshape(-1, size)}

    def expected(self) -> dict[str, list[tuple[int, ...]]]:
        """The outputs that `read` needs, and the shapes that one row of each may have."""
        return {self.mean_key: [self.shape, (len(self.scale),)], self.std_key: []}

    def act(
        self, output: Mapping[str, Tensor], stochastic: Tensor | None, action_mask: Tensor | None
    ) -> Tensor:
        return _choose(self._policy(output), stochastic).reshape(-1, *self.shape)

    def log_prob(self, output: Mapping[str, Tensor], action: Tensor) -> Tensor:
        policy = self._policy(output)
        return policy.log_prob(action.reshape(policy.mean.shape))

    def entropy(self, output: Mapping[str, Tensor]) -> Tensor:
        return self._policy(output).entropy()

    def kl(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Tensor:
        return self._policy(old).kl(self._policy(new))

    def _policy(self, output: Mapping[str, Tensor]) -> Gaussian:
        return Gaussian(mean=output[self.mean_key], std=output[self.std_key].exp())


class BoxScale(nn.Module):
    """Maps `size` numbers in [-1, 1] onto a bounded Box of floats. Errors name `algorithm`."""

    low: Tensor
    high: Tensor

    def __init__(self, space: Space[Any], algorithm: str, encoder: nn.Module) -> None:
        super().__init__()
        floats = isinstance(space, spaces.Box) and space.dtype.kind == "f"
        limit = getattr(encoder, "action_limit", None) or _NO_BOUND
        if not (isinstance(space, spaces.Box) and floats and _largest_bound(space) < limit):
            others = "dqn or ppo" if isinstance(space, spaces.Discrete) else "ppo"
            raise ValueError(
                f"{algorithm} cannot act in {space}: its continuous actions need a Box of floats "
                f"with finite bounds. Use {others} for this environment."
            )
        self.size = math.prod(space.shape)
        self.register_buffer("low", torch.tensor(space.low.tolist()), persistent=False)
        self.register_buffer("high", torch.tensor(space.high.tolist()), persistent=False)

    def forward(self, unit: Tensor) -> Tensor:
        return self.low + (unit.reshape(-1, *self.low.shape) + 1) * (self.high - self.low) / 2


def per_row(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` `[n, ...]` in the rows where `condition` `[n]` holds, `otherwise` in the rest."""
    return torch.where(condition.bool().view(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)


def n_choices(space: Space[Any], key: str) -> int:
    """The number of entries that the action `key` has in an action mask."""
    return 0 if np.dtype(space.dtype).kind == "f" else int(_choices(space, key)[1].sum())


def _largest_bound(space: spaces.Box) -> float:
    return float(np.abs(np.array([space.low, space.high], float)).max())


def _choose(policy: Categorical | Gaussian, stochastic: Tensor | None) -> Tensor:
    sample = policy.sample()
    return sample if stochastic is None else per_row(stochastic, sample, policy.mode)


def _choices(space: Any, key: str) -> tuple[Any, Any]:
    """The first value and the number of values of each element of an action, as int64 arrays."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.start, np.int64), np.array(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2, np.int64)
    counts = np.asarray(space.high.astype(float) - space.low + 1)
    if counts.max() > _MAX_CHOICES:
        raise ValueError(
            f'"{key}" is {space}, with more than {_MAX_CHOICES} integers to choose from. Use a '
            "Box of floats instead, and round the actions with gymnasium.wrappers.TransformAction."
        )
    return space.low.astype(np.int64), counts.astype(np.int64)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)
