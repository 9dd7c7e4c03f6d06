"""Detects side effects and random draws in a function, which its graph would leave out."""

import pickle
import random
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .captured import Captured, checksum
from .reachable import GENERATORS, Reachable, is_user_code, tracing
from .refusals import Line, NotCompilable, users_line

Function = Callable[[], object]

GLOBAL_GENERATORS: dict[str, Function] = {
    "torch's own": torch.get_rng_state,
    "NumPy's": np.random.get_state,
    "Python's": random.getstate,
}
FOREIGN_GENERATORS = "NumPy's", "Python's"
_MODULE_INTERNALS = set(vars(nn.Module()))
_HOW_TO_DRAW = "Draw with batchers.distributions: Categorical, Gaussian, Beta, rand or randn."


def refuse_side_effects(module: nn.Module, first: Function, other: Function) -> Captured:
    """Raise if a call draws random numbers, or changes `module`, a global or a closure.

    `first` and `other` each call the module, with different inputs. The first call may fill a cache
    that then stays constant. So during that call, the only changes that are errors are those to
    parameters, buffers and the global random number generators.

    Returns:
        The Python values that the calls read.
    """

    def tensors() -> dict[str, Any]:
        return dict(module.named_parameters()) | dict(module.named_buffers())

    executed = Reachable(module)

    def follow_first() -> None:
        with executed.following():
            first()

    _refuse_changes(tensors, follow_first, executed, again=first)
    captured = Captured(module, first)
    _refuse_changes(captured.values, other, executed, other, attributes_of=module)
    refuse_new_generators(first, _HOW_TO_DRAW)
    return captured


def _refuse_changes(
    values: Callable[[], dict[str, Any]],
    call: Function,
    executed: Reachable,
    again: Function,
    attributes_of: nn.Module | None = None,
) -> None:
    """Raise if `call` changes anything. `again` repeats it, to find the line."""

    def contents() -> dict[str, int]:
        found = {name: content_hash(state()) for name, state in GLOBAL_GENERATORS.items()}
        found |= {path: checksum(value, sample=None) for path, value in values().items()}
        return found | (_attributes(attributes_of) if attributes_of is not None else {})

    before = contents()
    call()
    after = contents()
    for name in before | after:
        # The built-in agents never draw from these, so another thread must have.
        by_other_thread = name in FOREIGN_GENERATORS and executed.is_ready_made()
        if before.get(name) == after.get(name) or by_other_thread:
            continue
        line = line_that_changes(lambda: contents().get(name), again)  # noqa: B023
        if name in GLOBAL_GENERATORS:
            cause = f"it draws {name} random numbers, which a graph cannot repeat."
            raise NotCompilable(line, cause, _HOW_TO_DRAW)
        if isinstance(values().get(name), GENERATORS):
            cause = f'it draws from the generator "{name}", which a graph cannot repeat.'
            raise NotCompilable(line, cause, _HOW_TO_DRAW)
        raise NotCompilable(
            line, f'forward changes "{name}", which a graph would never update.',
            "Keep what changes from step to step in the state, give a schedule as agent_info, "
            "return what you want to look at as an output, and change statistics in the learner.",
        )  # fmt: skip


def line_that_changes(read: Function, call: Function) -> Line | None:
    """The line of the user's code after which `read()` first has another value."""
    before = read()
    found: Line | None = None
    last: Line | None = None

    def trace(frame: FrameType, event: str, _: object) -> Any:
        """Python calls this before each line, as it would call a debugger."""
        nonlocal found, last
        if found or not is_user_code(frame.f_code.co_filename):
            return None
        if read() != before:
            found = last
        last = users_line(frame.f_back if event == "return" else frame)
        return trace

    with tracing(trace):
        call()
    return found


def refuse_new_generators(call: Function, remedy: str) -> None:
    """Raise if the call creates its own random number generator.

    Such a generator leaves no state behind to compare. But Python's generators run code in the
    `random` module, and NumPy's get their entropy through it, so this traces calls into that
    module.
    """
    lines: list[Line | None] = []

    def trace(frame: FrameType, *_: object) -> None:
        if frame.f_globals is vars(random):
            lines.append(users_line(frame))

    with tracing(trace):
        call()
    if lines:
        cause = "it draws from a generator of its own, which a graph cannot repeat."
        raise NotCompilable(lines[0], cause, remedy)


def _attributes(root: nn.Module) -> dict[str, int]:
    """A hash of every attribute of every module. Pickling also sees inside C objects."""
    return {
        f"{path}.{name}" if path else name: content_hash(value)
        for path, module in root.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS
    }


def content_hash(value: Any) -> int:
    """A hash of everything in `value`, which is valid within this process."""
    if isinstance(value, Tensor):
        return checksum(value, sample=None)
    try:
        return hash(pickle.dumps(value))
    except Exception:  # for example a lambda, which has no contents to compare
        return id(value)
