"""The global generators of torch, NumPy and `random`, for a worker that has them to itself."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def seed_global_generators(seed: Sequence[int], device: torch.device | None = None) -> None:
    """Seed all three. A worker in a process of its own also seeds that of its `device`."""
    seeds = np.random.SeedSequence(seed).generate_state(6).tolist()
    torch.default_generator.manual_seed(seeds[0])
    if device is not None and device.type != "cpu":
        torch.manual_seed(seeds[0])  # which also seeds every GPU
    np.random.seed(seeds[1:3])
    random.seed(bytes(np.array(seeds[3:], np.int64)))


def global_generators() -> tuple[Any, Any, Any]:
    """The states of all three."""
    numpys: Any = np.random.get_state(legacy=False)
    if numpys["bit_generator"] == "MT19937":  # which reads a list three times as fast as an array
        numpys["state"]["key"] = numpys["state"]["key"].tolist()
    return torch.get_rng_state(), numpys, random.getstate()


def set_global_generators(states: tuple[Any, Any, Any]) -> None:
    """Put back what `global_generators` gave."""
    torch.set_rng_state(torch.as_tensor(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])
