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

from ..data.arrays import Array

Kind = Literal["uniform", "normal", "gumbel"]

# Constants are arrays, which NumPy combines with other arrays faster than it does scalars.
_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)
_MIX = [np.array(x, np.uint64) for x in (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)]
_BLOCK = 8192  # how many numbers to compute ahead, at most


class Streams:
    """The streams of a worker's n environments.

    In a `with` block, `noise` draws from them between `begin_draws` and `advance`. The environments
    step in the gaps, so one that has an agent inside it draws from torch's generator.
    """

    def __init__(self, n: int, device: torch.device | str = "cpu") -> None:
        self.device = device  # where the agent plays
        self._keys = np.zeros(n, np.uint64)  # each stream's hashed seed, less its time of birth
        self._live = np.arange(n)
        self.draws: int | None = None  # the number of this step's last draw; None in a gap
        self._clock = self._changed = 0
        self._ahead: dict[tuple[Any, ...], tuple[int, list[Array]]] = {}

    def seed(self, envs: int | list[int], seeds: int | Array) -> None:
        """Give some environments new streams. Call `select` before the next draw."""
        # A stream counts steps from its birth: the clock, which `_compute` adds, minus this.
        born = np.array(self._clock * int(_GOLDEN) % 2**64, np.uint64)
        hashed = _mix(np.array(seeds, np.uint64, ndmin=1) + _GOLDEN)
        self._keys[np.array(envs, ndmin=1)] = hashed - born

    def select(self, live: list[int]) -> None:
        """Name the environments that make up the batch from now on."""
        self._live, self._changed = np.array(live, np.int64), self._clock
        self._ahead.clear()

    @property
    def live(self) -> list[int]:
        """What `select` was last given."""
        return self._live.tolist()

    def begin_draws(self, first: int = 0) -> None:
        """Number the next draws from `first`. Within a step, each number gives its own noise."""
        self.draws = first

    def advance(self) -> None:
        """End this step's draws, and move on to the next step."""
        self._clock, self.draws = self._clock + 1, None

    def state_dict(self) -> dict[str, Any]:
        """All that decides the numbers to come."""
        return {"keys": self._keys.view(np.int64), "live": self._live, "clock": self._clock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`."""
        self._keys, self._clock = state["keys"].view(np.uint64), state["clock"]
        self.select(state["live"].tolist())

    def __enter__(self) -> None:
        self.draws = None
        _active.set(self)

    def __exit__(self, *exception: object) -> None:
        _active.set(None)

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        """Float32 noise of `shape`, whose row i comes from the i-th live environment's stream."""
        assert self.draws is not None
        self.draws += 1
        key = (self.draws, kind, shape)
        first, block = self._ahead.get(key, (0, []))
        if self._clock - first >= len(block):
            if len(self._ahead) > 256:  # an agent whose shapes keep changing
                self._ahead.clear()
            first, block = self._ahead[key] = self._clock, list(self._compute(*key))
        return block[self._clock - first]

    def _compute(self, draw: int, kind: Kind, shape: tuple[int, ...]) -> Array:
        """This draw for the next few steps, `[steps, *shape]`."""
        if shape[:1] != (len(self._live),):
            raise ValueError(
                f"A random draw has shape {list(shape)}, but the batch has {len(self._live)} rows, "
                "each with its own stream. Draw for the whole batch, then choose with torch.where."
            )
        # Look as far ahead as the batch has stayed the same, since a change discards the rest.
        steps = max(1, min(self._clock - self._changed + 16, _BLOCK // max(math.prod(shape), 1)))
        clock = np.arange(self._clock, self._clock + steps, dtype=np.uint64)
        step = _mix(self._keys[self._live] + clock[:, None] * _GOLDEN)
        first = draw << 32
        element = np.arange(first, first + math.prod(shape[1:]), dtype=np.uint64)
        # With the elements in front, NumPy's inner loops are long even if a row has two numbers.
        bits = _mix((element * _GOLDEN)[:, None] + step.ravel())
        bits >>= np.uint64(12)
        uniform = torch.from_numpy(bits.view(np.int64)).double().add_(0.5).mul_(2.0**-52)
        return np.ascontiguousarray(_shaped(kind, uniform).T).reshape(steps, *shape)


class GivenNoise:
    """Stands in for the streams while an agent is compiled, since a graph takes noise as an input.

    Attributes:
        asked: the kind and the shape of each draw so far.
        choices: the scores and the action mask of each categorical choice, for a worker to check.
    """

    device, draws = "cpu", 0

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self.asked: list[tuple[Kind, tuple[int, ...]]] = []
        self.choices: list[tuple[Tensor, Tensor | None]] = []

    def __enter__(self) -> None:
        self._token = _active.set(self)

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> Tensor:
        """The next of the given tensors. With none given, a value that suits every kind."""
        self.asked.append((kind, shape))
        if not self._tensors:
            return torch.full(shape, 0.5, dtype=torch.float32)
        return self._tensors[len(self.asked) - 1]


_active: ContextVar[Streams | GivenNoise | None] = ContextVar("streams", default=None)


def acting() -> Streams | GivenNoise | None:
    """The source of noise of the batcher that is playing or compiling the agent, if one is."""
    source = _active.get()
    return None if source is None or source.draws is None else source


def acting_device() -> torch.device | str:
    """Where a batcher is playing the agent; the CPU if none is."""
    source = acting()
    return "cpu" if source is None else source.device


def noise(kind: Kind, shape: tuple[int, ...]) -> Array | Tensor:
    """Float32 noise: from the streams in a batcher, else from torch's generator."""
    source = acting()
    return torch_noise(kind, shape) if source is None else source.draw(kind, shape)


def torch_noise(
    kind: Kind, shape: tuple[int, ...], generator: torch.Generator | None = None
) -> Array:
    """Float32 noise from a generator of torch, by default the global one."""
    uniform = torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)
    return _shaped(kind, uniform.clamp_(min=2.0**-53))


def _shaped(kind: Kind, uniform: Tensor) -> Array:
    """Turn float64 numbers from the open interval (0, 1) into float32 noise. It spoils them."""
    if kind == "gumbel":
        values = uniform.log_().neg_().log_().neg_()
    elif kind == "normal":
        values = math.sqrt(2) * torch.erfinv(2 * uniform - 1)
    else:
        values = uniform.clamp(max=1 - 2.0**-24)  # or it could be rounded up to 1
    return values.float().numpy()


def _mix(x: Array) -> Array:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on uint64, in place."""
    x ^= x >> _MIX[0]
    x *= _MIX[1]
    x ^= x >> _MIX[2]
    x *= _MIX[3]
    x ^= x >> _MIX[4]
    return x
