"""Checks an answer to an exercise, and names the mistake.

There is one module per lesson. None holds a solution: each compares an answer with values that
were worked out on paper, for the right answer and for the usual wrong ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import (
    a2c,
    agents,
    assignments,
    bandits,
    batches_and_masks,
    bugs,
    ddpg,
    dqn,
    experiments,
    function_approximation,
    gae,
    human_feedback,
    language_models,
    mdps,
    monte_carlo_td,
    offline,
    parallel_evaluation,
    pixels,
    planning,
    ppo,
    recurrent,
    reinforce,
    sac,
    self_play,
    truncation,
)
from .assertions import Answer, CheckFailed
from .library_calls import forbid_library_answers

__all__ = ["EXERCISES", "CheckFailed", "check"]

_LESSONS = (
    bandits,
    mdps,
    monte_carlo_td,
    function_approximation,
    batches_and_masks,
    agents,
    reinforce,
    parallel_evaluation,
    a2c,
    truncation,
    recurrent,
    gae,
    ppo,
    dqn,
    ddpg,
    experiments,
    sac,
    pixels,
    self_play,
    human_feedback,
    language_models,
    planning,
    offline,
    assignments,
    bugs,
)
_CHECKS: dict[str, Callable[[Answer], None]] = {
    name: check for lesson in _LESSONS for name, check in lesson.CHECKS.items()
}

EXERCISES = tuple(_CHECKS)  # the names are stable: notebooks in students' hands use them


def check(name: str, answer: Callable[..., Any]) -> None:
    """Check the function or class `answer` against the exercise `name`, and say if it is right.

    It does not change torch's random state. An error in the answer's code propagates.

    Raises:
        CheckFailed: the answer is missing or wrong, or calls the library's own answer. The message
            names the mistake.
    """
    if name not in _CHECKS:
        raise ValueError(
            f"There is no exercise {name!r}. Give one of {', '.join(EXERCISES)}. "
            "An exercise of your teacher's own needs no `check`: hand it in as it is."
        )
    run_check(name, partial(_check_without_library, name), answer)
    print(f"✓ {name} is right.")


def _check_without_library(name: str, answer: Answer) -> None:
    if name in assignments.CHECKS:  # profiling restarts with each training run
        _CHECKS[name](forbid_library_answers(name)(answer))
    else:
        with forbid_library_answers(name):
            _CHECKS[name](answer)


def run_check(name: str, test: Callable[[Answer], object], answer: Answer) -> None:
    """Run `test(answer)` with a fixed seed. Both the course's checks and a teacher's use this."""
    if not callable(answer) or isinstance(answer, torch.nn.Module):
        raise TypeError(
            f"The answer to {name} is a {type(answer).__name__}. Give the function or class "
            "itself, without parentheses after its name."
        )
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            test(answer)
    except NotImplementedError:
        raise CheckFailed(
            f"{name} has no answer yet. Replace the line `raise NotImplementedError` with your "
            "code, run that cell, and then run this check again."
        ) from None
    except CheckFailed as mistake:
        raise CheckFailed(f"{name} is not right yet. {mistake}") from None
    except Exception as error:  # show the student's own lines, and not those of the check
        entry = error.__traceback__
        while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(__name__):
            entry = entry.tb_next
        raise error.with_traceback(entry or error.__traceback__)  # noqa: B904
