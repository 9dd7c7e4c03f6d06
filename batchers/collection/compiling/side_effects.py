"""Finds an agent whose step does more than compute its results. A graph would leave that out."""

import pickle
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...agent import Agent
from .refusals import Line, is_agents_code, refusal

_GENERATORS: dict[str, Callable[[], object]] = {
    "torch's own": torch.get_rng_state,
    "NumPy's": np.random.get_state,
    "Python's": random.getstate,
}


def refuse_side_effects(
    agent: Agent, first: Callable[[], object], other: Callable[[], object]
) -> None:
    """Raise if a step draws from a global generator, or changes the agent.

    `first` and `other` each take a step, with different inputs. The first may fill a cache, which
    then stays as it is, so only a change to a parameter or a buffer counts against it.
    """
    tensors = {name for name, _ in (*agent.named_parameters(), *agent.named_buffers())}
    changes = _changes(agent, first)
    changes = {name: line for name, line in changes.items() if name in tensors | {*_GENERATORS}}
    for name, line in (changes or _changes(agent, other)).items():
        if name in _GENERATORS:
            raise refusal(
                agent, line, f"it draws {name} random numbers, which a graph cannot repeat.",
                "Draw with batchers.distributions: Categorical, Gaussian, Beta, rand or randn.",
            )  # fmt: skip
        raise refusal(
            agent, line, f'forward changes "{name}", which would stay as it is in a graph.',
            "Keep what changes from step to step in the state, return what you want to look at as "
            "an output, and change statistics in the learner.",
        )  # fmt: skip


def _changes(agent: Agent, step: Callable[[], object]) -> dict[str, Line | None]:
    """What `step` changes, each with the line of the agent's code that first did so."""
    before = _contents(agent)
    found: dict[str, Line | None] = {}
    last: Line | None = None

    def look() -> None:
        now = _contents(agent)
        for name in before | now:
            if before.get(name) != now.get(name):
                found.setdefault(name, last)

    def trace(frame: FrameType, event: str, _: object) -> Any:
        """Python calls this before each line, as it would call a debugger."""
        nonlocal last
        if not is_agents_code(frame.f_code.co_filename):
            return None
        look()
        last = frame.f_code.co_filename, frame.f_lineno
        if event == "return":  # the line that made the call goes on
            while frame.f_back and not is_agents_code((frame := frame.f_back).f_code.co_filename):
                pass
            last = frame.f_code.co_filename, frame.f_lineno
        return trace

    debugger = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(debugger)
    after = _contents(agent)
    return {name: found.get(name) for name in before | after if before.get(name) != after.get(name)}


def _contents(agent: Agent) -> dict[str, int]:
    """A hash of each global generator, and of every attribute of every module of `agent`."""
    values = {name: state() for name, state in _GENERATORS.items()}
    for path, module in agent.named_modules():
        own = vars(module) | dict(module.named_parameters(recurse=False))
        own |= dict(module.named_buffers(recurse=False))
        for name in own.keys() - _TORCHS_OWN:
            values[f"{path}.{name}" if path else name] = own[name]
    return {name: _hash(value) for name, value in values.items()}


_TORCHS_OWN = set(vars(torch.nn.Module()))


def _hash(value: Any) -> int:
    try:
        return hash(pickle.dumps(value.numpy(force=True) if isinstance(value, Tensor) else value))
    except Exception:  # a lambda, say, which has no contents to compare
        return id(value)
