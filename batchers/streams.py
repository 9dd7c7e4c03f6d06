"""One random stream per environment, which `batchers.distributions` draws from in a batcher.

A number is a hash of (the stream's seed, its step, the draw within that step, the element). It
does not depend on which worker asks or on which other environments are in the batch, and many
steps can be computed in one vectorised call.
"""

import math
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .environments.spaces import Array

Kind = Literal["uniform", "normal", "gumbel"]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 8192  # how many numbers to compute ahead, at most


class Streams:
    """The streams of a worker's n environments. In a `with` block, `noise` draws from them."""

    def __init__(self, n: int) -> None:
        self._seeds = np.zeros(n, np.uint64)
        self._born = np.zeros(n, np.int64)  # the clock at which each stream began
        self._live: list[int] = []
        self._clock = self._changed = self._draws = 0
        self._ahead: dict[tuple[Any, ...], tuple[int, list[Array]]] = {}

    def seed(self, env: int, seed: int) -> None:
        """Give one environment a new stream. Call `select` before the next draw."""
        self._seeds[env], self._born[env] = seed, self._clock

    def select(self, live: list[int]) -> None:
        """Name the environments that make up the batch from now on."""
        self._live, self._changed = live, self._clock
        self._ahead.clear()

    def advance(self) -> None:
        """Move on to the next step."""
        self._clock += 1

    def drawing(self, first: int = 0) -> "Streams":
        """Number the next draws from `first`. Within a step, each number gives its own noise."""
        self._draws = first
        return self

    def __enter__(self) -> None:
        _active.set(self)

    def __exit__(self, *exception: object) -> None:
        _active.set(None)

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        """Float32 noise of `shape`, whose row i comes from the i-th live environment's stream."""
        self._draws += 1
        key = (self._draws, kind, shape)
        first, block = self._ahead.get(key, (0, []))
        if self._clock - first >= len(block):
            if len(self._ahead) > 256:  # an agent whose shapes keep changing
                self._ahead.clear()
            first, block = self._ahead[key] = self._clock, list(self._compute(kind, shape))
        return block[self._clock - first]

    def _compute(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        """This draw for the next few steps, `[steps, *shape]`."""
        if shape[:1] != (len(self._live),):
            raise ValueError(
                f"A random draw has shape {list(shape)}, but the batch has {len(self._live)} rows, "
                "each with its own stream. Draw for the whole batch, then choose with torch.where."
            )
        # Look as far ahead as the batch has stayed the same, since a change discards the rest.
        steps = max(1, min(self._clock - self._changed + 4, _BLOCK // max(math.prod(shape), 1)))
        age = np.arange(self._clock, self._clock + steps)[:, None] - self._born[self._live]
        step = _mix(_mix(self._seeds[self._live] + _GOLDEN) + age.astype(np.uint64) * _GOLDEN)
        element = np.arange(math.prod(shape[1:]), dtype=np.uint64) + np.uint64(self._draws << 32)
        bits = _mix(step[..., None] + element * _GOLDEN) >> np.uint64(12)
        return _shaped(kind, torch.from_numpy((bits + 0.5) / 2.0**52)).reshape(steps, *shape)


_active: ContextVar[Streams | None] = ContextVar("streams", default=None)


def acting() -> bool:
    """Whether a batcher is playing the agent."""
    return _active.get() is not None


def noise(kind: Kind, shape: tuple[int, ...]) -> Array:
    """Float32 noise: from the streams in a batcher, else from torch's generator."""
    streams = _active.get()
    if streams is not None:
        return streams.draw(kind, shape)
    return _shaped(kind, torch.rand(shape, dtype=torch.float64, device="cpu").clamp_(min=2.0**-53))


def _shaped(kind: Kind, uniform: Tensor) -> Array:
    """Turn float64 numbers from the open interval (0, 1) into float32 noise."""
    if kind == "gumbel":
        values = -(-uniform.log()).log()
    elif kind == "normal":
        values = math.sqrt(2) * torch.erfinv(2 * uniform - 1)
    else:
        values = uniform.clamp(max=1 - 2.0**-24)  # or it could be rounded up to 1
    return values.float().numpy()


def _mix(x: Array) -> Array:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on uint64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))
