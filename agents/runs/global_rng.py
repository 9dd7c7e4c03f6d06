"""Seeds, saves and restores the process's global random number generators.

The generators and torch's thread count are global, so runs in different threads take turns under a
lock. Each run finds both as it left them, so its result depends only on its seed.
"""

import contextlib
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchers import prestart_workers

from ..settings.config import TrainingConfig, seed_for

_RNG_LOCK = threading.RLock()
_contenders: list[int] = []  # the threads that hold the lock or wait for it


def seed_generators(seed: int) -> None:
    """Seed the generators of torch, NumPy and `random`, and the current GPU's if it is in use."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def generator_states() -> dict[str, Any]:
    """The states of the global generators, in a form that a checkpoint can hold."""
    numpy: Any = np.random.get_state()
    states = {"torch": torch.get_rng_state(), "python": random.getstate()}
    states["numpy"] = (numpy[0], numpy[1].tolist(), *numpy[2:])
    return states | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_generator_states(states: Mapping[str, Any]) -> None:
    """Restore each generator that `states` holds."""
    if "torch" in states:
        torch.set_rng_state(states["torch"].clone())
    if "numpy" in states:
        np.random.set_state(states["numpy"])
        random.setstate(states["python"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"].clone())


@contextlib.contextmanager
def seeded(config: TrainingConfig) -> Iterator[None]:
    """Seed the global generators and set torch's threads inside the block, and restore both after.

    This also starts the worker processes, which can then do their imports during the seconds that
    this process takes to make its first optimizer.
    """
    try:
        torch.ones(1).to(config.device).item()
    except Exception as error:  # torch raises a different type for each cause
        raise ValueError(
            f"device is {config.device!r}, which torch cannot use here: "
            f'{str(error).splitlines()[0]}\nGive "cpu", or "cuda" if you have a GPU and a CUDA '
            "build of torch."
        ) from None
    in_processes = config.backend == "process" and config.n_workers > 0
    with exclusive_rng(), prestart_workers() if in_processes else contextlib.nullcontext():
        seed_generators(seed_for(config, "learner"))
        torch.set_num_threads(config.n_threads)
        yield


@contextlib.contextmanager
def exclusive_rng() -> Iterator[None]:
    """Lock the global generators against runs in other threads, and restore their state after."""
    _contenders.append(threading.get_ident())
    try:
        with _RNG_LOCK, _restored():
            yield
    finally:
        _contenders.remove(threading.get_ident())


def let_others_draw() -> None:
    """Inside `exclusive_rng`, give a run in another thread its turn, if there is one."""
    if len(set(_contenders)) > 1:
        with released_rng():
            pass


@contextlib.contextmanager
def released_rng() -> Iterator[None]:
    """Inside `exclusive_rng`, release the lock, and undo whatever others draw in the meantime."""
    with _restored():
        _RNG_LOCK.release()
        try:
            yield
        finally:
            _RNG_LOCK.acquire()


@contextlib.contextmanager
def _restored() -> Iterator[None]:
    states, n_threads = generator_states(), torch.get_num_threads()
    try:
        yield
    finally:
        set_generator_states(states)
        if torch.get_num_threads() != n_threads:
            torch.set_num_threads(n_threads)
