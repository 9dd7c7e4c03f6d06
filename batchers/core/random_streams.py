"""One random stream per environment, which `batchers.distributions` samples from in a batcher.

The generator is counter-based: each number is a hash of (the stream's seed, the step, the index of
the draw within that step, the element). A number therefore does not depend on which worker computes
it or on which other environments are in the batch, and many steps can be computed in one vectorised
call.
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
_BLOCK = 8192  # the maximum number of values to compute in advance


class Streams:
    """The random streams of a worker's n environments.

    Inside a `with` block, `noise` draws from these streams between `begin_draws` and `advance`. The
    environments step outside that window, so an environment that runs an agent of its own gets its
    noise from torch's global generator.
    """

    def __init__(self, n: int, device: torch.device | str = "cpu") -> None:
        self.device = device  # the device that the agent runs on
        self._keys = np.zeros(n, np.uint64)  # each stream's hashed seed, minus its start time
        self._live = np.arange(n)
        self.draws: int | None = None  # the index of this step's last draw; None between steps
        self._clock = self._selected_at = 0
        self._cache: dict[tuple[Any, ...], tuple[int, list[Array]]] = {}

    def seed(self, envs: int | list[int], seeds: int | Array) -> None:
        """Seed the streams of `envs`. Call `select` before the next draw."""
        # A stream counts steps from the moment it is seeded: `_compute` adds the current clock to
        # the key, so the clock of this moment is subtracted here.
        start = np.array(self._clock * int(_GOLDEN) % 2**64, np.uint64)
        hashed = _mix(np.array(seeds, np.uint64, ndmin=1) + _GOLDEN)
        self._keys[np.array(envs, ndmin=1)] = hashed - start

    def select(self, live: list[int]) -> None:
        """Set which environments make up the rows of the batch from now on."""
        self._live, self._selected_at = np.array(live, np.int64), self._clock
        self._cache.clear()

    @property
    def live(self) -> list[int]:
        """The environments that were last passed to `select`."""
        return self._live.tolist()

    def begin_draws(self, first: int = 0) -> None:
        """Count the next draws from `first`. Within a step, each index gives different noise."""
        self.draws = first

    def advance(self) -> None:
        """End this step's draws, and move on to the next step."""
        self._clock, self.draws = self._clock + 1, None

    def state_dict(self) -> dict[str, Any]:
        """The state that determines all future numbers."""
        return {"keys": self._keys.view(np.int64), "live": self._live, "clock": self._clock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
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
        first, block = self._cache.get(key, (0, []))
        if self._clock - first >= len(block):
            if len(self._cache) > 256:  # an agent whose shapes keep changing
                self._cache.clear()
            first, block = self._cache[key] = self._clock, list(self._compute(*key))
        return block[self._clock - first]

    def _compute(self, draw: int, kind: Kind, shape: tuple[int, ...]) -> Array:
        """Compute this draw for the next few steps, `[steps, *shape]`."""
        if shape[:1] != (len(self._live),):
            raise ValueError(
                f"A random draw has shape {list(shape)}, but the batch has {len(self._live)} rows, "
                "each with its own stream. Draw for the whole batch, then choose with torch.where."
            )
        # The longer the batch has stayed the same, the further ahead we compute, because a change
        # of the batch discards the cached steps.
        steps = max(
            1, min(self._clock - self._selected_at + 16, _BLOCK // max(math.prod(shape), 1))
        )
        clock = np.arange(self._clock, self._clock + steps, dtype=np.uint64)
        step = _mix(self._keys[self._live] + clock[:, None] * _GOLDEN)
        first = draw << 32
        element = np.arange(first, first + math.prod(shape[1:]), dtype=np.uint64)
        # Putting the elements first keeps NumPy's inner loops long, even for very short rows.
        bits = _mix((element * _GOLDEN)[:, None] + step.ravel())
        bits >>= np.uint64(12)
        uniform = torch.from_numpy(bits.view(np.int64)).double().add_(0.5).mul_(2.0**-52)
        return np.ascontiguousarray(_from_uniform(kind, uniform).T).reshape(steps, *shape)


class GivenNoise:
    """Replaces `Streams` while code is being compiled, since a graph takes noise as an input.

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
        """Return the next given tensor or, if none were given, a constant that suits every kind."""
        self.asked.append((kind, shape))
        if not self._tensors:
            return torch.full(shape, 0.5, dtype=torch.float32)
        return self._tensors[len(self.asked) - 1]


_active: ContextVar[Streams | GivenNoise | None] = ContextVar("streams", default=None)


def acting() -> Streams | GivenNoise | None:
    """The noise source of the batcher that is running or compiling the agent, if there is one."""
    source = _active.get()
    return None if source is None or source.draws is None else source


def is_compiling() -> bool:
    """Whether a graph is being recorded or checked, so that shapes must not depend on values."""
    return isinstance(_active.get(), GivenNoise)


def acting_device() -> torch.device | str:
    """The device on which a batcher is running the agent; the CPU outside a batcher."""
    source = acting()
    return "cpu" if source is None else source.device


def noise(kind: Kind, shape: tuple[int, ...]) -> Array | Tensor:
    """Float32 noise: from the streams in a batcher, else from torch's generator."""
    source = acting()
    return torch_noise(kind, shape) if source is None else source.draw(kind, shape)


def torch_noise(
    kind: Kind, shape: tuple[int, ...], generator: torch.Generator | None = None
) -> Array:
    """Float32 noise from a torch generator, by default the global one."""
    uniform = torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)
    return _from_uniform(kind, uniform.clamp_(min=2.0**-53))


def _from_uniform(kind: Kind, uniform: Tensor) -> Array:
    """Transform float64 uniform samples from (0, 1) into float32 noise. May overwrite `uniform`."""
    if kind == "gumbel":
        values = uniform.log_().neg_().log_().neg_()
    elif kind == "normal":
        values = math.sqrt(2) * torch.erfinv(2 * uniform - 1)
    else:
        values = uniform.clamp(max=1 - 2.0**-24)  # float32 could otherwise round it up to 1
    return values.float().numpy()


def _mix(x: Array) -> Array:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on uint64, in place."""
    x ^= x >> _MIX[0]
    x *= _MIX[1]
    x ^= x >> _MIX[2]
    x *= _MIX[3]
    x ^= x >> _MIX[4]
    return x
