"""Rejects an answer that calls the library's version of the exercise, or reads the solution.

A profiler hook identifies each called function by its defining module and qualified name, so an
alias, another import style or a helper in between does not hide it.
"""

import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import translate
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from .assertions import CheckFailed

_COURSE = Path(__file__).resolve().parents[1]

_EXPLORATION = "batchers.exploration.*"
_LOSSES = "batchers.losses.*_loss"  # does not match `masked_mean`, which answers may use
_RETURNS = "batchers.returns.*"
_GREEDY = _EXPLORATION, "batchers.*.Categorical.mode"
_TARGETS = _RETURNS, "batchers.*.NStep.*"

# For each exercise, the library's functions that do what it asks the student to write.
COUNTERPARTS = {
    "A.epsilon_greedy": (_EXPLORATION,),
    "B.discounted_return": _TARGETS,
    "C.monte_carlo_update": _TARGETS,
    "C.td_update": _TARGETS,
    "C.sarsa_target": _TARGETS,
    "C.q_learning_target": _TARGETS,
    "00.make_mask": ("batchers.*.TemporalDictTensor.mask",),
    "00.masked_mean": ("batchers.losses.*",),
    "00.last_values": ("batchers.*.TemporalDictTensor.last_step",),
    "01.explore": (_EXPLORATION,),
    "02.policy_loss": (_LOSSES,),
    "02.discounted_returns": _TARGETS,
    "04.bootstrap": _TARGETS,
    "04.critic_loss": (_LOSSES,),
    "04.actor_loss": (_LOSSES,),
    "05.segment_returns": _TARGETS,
    "06.unroll": ("batchers.*.replay",),
    "07.td_errors": _TARGETS,
    "07.advantages": _TARGETS,
    "08.log_density": ("batchers.*Gaussian.*log_prob", "batchers.losses.gaussian_*"),
    "08.clipped_loss": (_LOSSES,),
    "08.mean_kl": ("batchers.*.Gaussian.kl", "batchers.losses.gaussian_*"),
    "09.best_legal": _GREEDY,
    "09.q_target": ("batchers.returns.q_target",),
    "09.n_step_rewards": _TARGETS,
    "10.policy_loss": (_LOSSES,),
    "12.soft_target": _TARGETS,
    "12.squash": ("batchers.*.SquashedGaussian.*",),
    "13.frame_stack": ("gymnasium.*.FrameStackObservation.*",),
    "13.convolve": ("torch.conv*",),
    "16.group_advantages": (_RETURNS,),
    "16.kl_penalty": ("batchers.losses.kl_penalty",),
}
_OTHER_RL_LIBRARIES = "stable_baselines3", "sb3_contrib", "tianshou", "torchrl"
_LIBRARIES = "batchers", "agents", "gymnasium", *_OTHER_RL_LIBRARIES
# An assignment forbids only these modules of `agents`, so it may use the library's networks.
ALGORITHMS = (
    *("a2c", "bc", "ddpg", "dpo", "dqn", "impala", "iql", "ppo", "reinforce", "sac", "td3", "trpo"),
)
_CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.convolution}
# Profiling makes training several times slower, so it stops once a loop only repeats itself: after
# this many consecutive calls of functions that were already seen.
_MAX_REPEATS = 200_000

_open_listeners: list[Callable[[Any], None]] = []


@contextmanager
def forbid_library_answers(exercise: str) -> Iterator[None]:
    """Raise `CheckFailed` if the block calls what `exercise` asks the student to write."""
    is_assignment = exercise.startswith("H")
    modules = [f"agents.{name}.*" for name in ALGORITHMS] if is_assignment else ["agents.*"]
    patterns = [*COUNTERPARTS.get(exercise, ()), *(f"{name}.*" for name in _OTHER_RL_LIBRARIES)]
    patterns += [prefix + module for module in modules for prefix in ("batchers.", "")]
    is_refused = re.compile("|".join(map(translate, patterns))).match
    work = "the algorithm and its loop" if is_assignment else "it"
    allowed: dict[int, CodeType] = {}  # by id, since hashing code is slow
    refusals: list[str] = []
    forbids_convolutions, repeats = is_refused("torch.conv2d"), 0

    def refuse(what: str) -> None:
        refusals.append(f"This {what}. Write {work} yourself.")
        raise CheckFailed(refusals[0])

    def on_call(frame: FrameType, event: str, builtin: Any) -> None:
        nonlocal repeats
        if event == "call" and id(frame.f_code) in allowed:
            repeats += 1
            if repeats > _MAX_REPEATS:
                sys.setprofile(None)
        elif event == "call":
            repeats = 0
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            if not is_refused(name):
                allowed[id(frame.f_code)] = frame.f_code
            elif not _is_importing(frame):
                refuse(f"calls `{name}`, a library's own answer to the exercise")
        elif event == "c_call" and forbids_convolutions and builtin in _CONVOLUTIONS:
            refuse(f"calls `torch.{builtin.__name__}`, a library's own answer to the exercise")

    def on_open(file: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            path = Path(os.fsdecode(file))
            if path.suffix == ".ipynb" and path.resolve().is_relative_to(_COURSE):
                refuse(f"reads the course's own solution, in {path.name}")

    _install_audit_hook()
    profiler, thread_profiler = sys.getprofile(), threading.getprofile()
    _open_listeners.append(on_open)
    threading.setprofile(on_call)
    sys.setprofile(on_call)
    try:
        yield
    except Exception:
        if not refusals:
            raise
    finally:
        sys.setprofile(profiler if callable(profiler) else None)  # cProfile's cannot be put back
        threading.setprofile(thread_profiler)
        _open_listeners.remove(on_open)
    if refusals:  # even if the answer caught the error, or turned it into another
        raise CheckFailed(refusals[0])


def _is_importing(frame: FrameType) -> bool:
    """Whether the call happens while a library module is imported, which is allowed."""
    return any(
        caller.f_code.co_name == "<module>"
        and str(caller.f_globals.get("__name__")).startswith(_LIBRARIES)
        for caller, _ in traceback.walk_stack(frame)
    )


@cache
def _install_audit_hook() -> None:
    """Report opened files. Python cannot remove an audit hook, so one serves all checks."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            for listener in _open_listeners:
                listener(arguments[0])

    sys.addaudithook(hook)
