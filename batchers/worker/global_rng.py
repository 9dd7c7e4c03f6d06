"""The global random number generators (RNGs) of torch, NumPy and `random`, in a worker."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def seed_global_rngs(seed: Sequence[int], device: torch.device | None = None) -> None:
    """Seed all three RNGs. A worker in its own process passes `device` to seed its RNG too."""
    seeds = np.random.SeedSequence(seed).generate_state(6).tolist()
    torch.default_generator.manual_seed(seeds[0])
    if device is not None and device.type != "cpu":
        torch.manual_seed(seeds[0])  # this also seeds every GPU
    np.random.seed(seeds[1:3])
    random.seed(bytes(np.array(seeds[3:], np.int64)))


def get_global_rng_states() -> tuple[Any, Any, Any]:
    """The states of torch's, NumPy's and Python's global RNGs."""
    numpy_state: Any = np.random.get_state(legacy=False)
    # NumPy restores this generator from a list three times as fast as from an array.
    if numpy_state["bit_generator"] == "MT19937":
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    return torch.get_rng_state(), numpy_state, random.getstate()


def set_global_rng_states(states: tuple[Any, Any, Any]) -> None:
    """Restore the states that `get_global_rng_states` returned."""
    torch.set_rng_state(torch.as_tensor(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])
