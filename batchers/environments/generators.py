"""The state of a single environment's random generators, from which an episode can be replayed."""

from typing import Any

import numpy as np

from .autoreset import ale_is_recent


def generators_of(core: Any) -> dict[str, Any]:
    """The states, as plain values, for `core`: an environment without its wrappers."""
    states: dict[str, Any] = {}
    if isinstance(generator := core.np_random, np.random.Generator):
        states["np_random"] = generator.bit_generator.state
    if _is_atari(core):  # whose sticky actions have a generator of their own, in the emulator
        states["ale"] = np.frombuffer(core.ale.cloneState(include_rng=True).serialize(), np.uint8)
    return states


def set_generators(core: Any, states: dict[str, Any]) -> None:
    """Put back what `generators_of` gave."""
    if "np_random" in states:
        core.np_random.bit_generator.state = states["np_random"]
    if "ale" in states:
        kind = type(core.ale.cloneState())
        core.ale.restoreState(kind(states["ale"].tobytes()))


def fingerprint(core: Any) -> str:
    """Tells whether a replayed episode has left `np_random` where the first one did."""
    return str(generators_of(core).get("np_random"))


def _is_atari(core: Any) -> bool:
    return type(core).__module__ == "ale_py.env" and ale_is_recent()
