"""The random number generators of a process, which a run seeds, saves and shares with threads.

There is one set of them, and one count of torch's threads, so runs in several threads take turns.
Each finds both as it left them, and so gives its seed's weights whatever the others do.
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

_TURN = threading.RLock()


def seed_generators(seed: int) -> None:
    """Seed those of torch, NumPy and `random`, and that of the current GPU if it is in use."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def generator_states() -> dict[str, Any]:
    """The states of those generators, as a checkpoint can hold them."""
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

    Worker processes begin to load here too, since the first optimizer keeps this one busy for
    seconds.
    """
    try:
        torch.ones(1).to(config.device).item()
    except Exception as error:  # torch has a different kind for each reason
        raise ValueError(
            f"device is {config.device!r}, which torch cannot use here: "
            f'{str(error).splitlines()[0]}\nGive "cpu", or "cuda" with a GPU and a torch for it.'
        ) from None
    in_processes = config.backend == "process" and config.n_workers > 0
    with own_turn(), prestart_workers() if in_processes else contextlib.nullcontext():
        seed_generators(seed_for(config, "learner"))
        torch.set_num_threads(config.n_threads)
        yield


@contextlib.contextmanager
def own_turn() -> Iterator[None]:
    """A block in which no run of another thread draws. It leaves the generators as they were."""
    with _TURN, _restored():
        yield


@contextlib.contextmanager
def others_turn() -> Iterator[None]:
    """A block within `own_turn` in which anyone may draw, such as a user's callback."""
    with _restored():
        _TURN.release()
        try:
            yield
        finally:
            _TURN.acquire()


@contextlib.contextmanager
def _restored() -> Iterator[None]:
    states, n_threads = generator_states(), torch.get_num_threads()
    try:
        yield
    finally:
        set_generator_states(states)
        if torch.get_num_threads() != n_threads:
            torch.set_num_threads(n_threads)
