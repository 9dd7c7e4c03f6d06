"""Lesson 05: environments that never end."""

from collections.abc import Mapping

from .assertions import (
    BOOTSTRAP_AFTER_TERMINATION,
    TRUNCATION_AS_TERMINATION,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
)

_ENDINGS = {
    "checkmate": ("terminated", "The rules end the game, and no reward can follow a checkmate."),
    "closing time": (
        "truncated",
        "The robot could have walked on. The lab's hours are no part of its task.",
    ),
    "final whistle": (
        "terminated",
        "This time limit is a rule of the game, and the agent sees it coming. No goal can follow.",
    ),
    "goal reached": ("terminated", "A happy ending is an ending too: no reward follows the exit."),
}


def endings(answer: Answer) -> None:
    given = Trial(answer).result
    if not isinstance(given, Mapping) or set(given) != set(_ENDINGS):
        raise CheckFailed(f"Return a dict with exactly the keys {list(_ENDINGS)}.")
    for scenario, (right, reason) in _ENDINGS.items():
        if given[scenario] not in ("terminated", "truncated"):
            raise CheckFailed(
                f'"{scenario}" is {given[scenario]!r}. Say "terminated" or "truncated".'
            )
        if given[scenario] != right:
            raise CheckFailed(f'Think again about "{scenario}". {reason}')


def segment_returns(answer: Answer) -> None:
    runs_on = "The return runs on into the next episode, whose rewards this one did not earn."
    Trial(
        answer,
        reward=floats([[2, 2, 2, 2, 2, 2]]),
        next_value=floats([[10, 20, 30, 40, 50, 60]]),
        terminated=flags([[0, 1, 0, 0, 0, 0]]),
        truncated=flags([[0, 0, 0, 1, 0, 0]]),
        gamma=0.5,
    ).expect(
        [[3, 2, 13, 22, 18, 32]],
        [
            ([[3, 2, 3, 2, 18, 32]], TRUNCATION_AS_TERMINATION),
            ([[8, 12, 13, 22, 18, 32]], BOOTSTRAP_AFTER_TERMINATION),
            ([[3, 2, 7.5, 11, 18, 32]], f"{runs_on} A truncation ends an episode too."),
            ([[6.25, 8.5, 13, 22, 18, 32]], f"{runs_on} A termination must end the sum."),
            ([[4.875, 5.75, 7.5, 11, 18, 32]], runs_on),
            ([[3, 2, 13, 22, 3, 2]], "The bootstrap is missing at the row's end."),
            ([[7, 2, 17, 22, 27, 32]], "This bootstraps at every step. Use real rewards first."),
        ],
    )
    Trial(
        answer,
        reward=floats([[1, 1], [2, 3]]),
        next_value=floats([[10, 20], [30, 40]]),
        terminated=flags([[1, 0], [0, 1]]),
        truncated=flags([[1, 0], [0, 0]]),
        gamma=0.9,
    ).expect(
        [[1, 19], [4.7, 3]],
        [
            ([[10, 19], [4.7, 3]], "When both flags are set, the termination wins."),
            (
                [[1, 19], [37.1, 39]],
                f"{BOOTSTRAP_AFTER_TERMINATION} That holds in the last column too.",
            ),
        ],
    )
    Trial(
        answer,
        reward=floats([[-1.5, 0, 2, 1]]),
        next_value=floats([[7, 0, -2.5, -4.5]]),
        terminated=flags([[0, 0, 0, 0]]),
        truncated=flags([[0, 0, 1, 1]]),
        gamma=0.5,
    ).expect(
        [[-1.3125, 0.375, 0.75, -1.25]],
        [([[-1.5, 0, 0.75, -1.25]], "A 0 is taken for an ending. Only the flags end an episode.")],
    )


CHECKS = {
    "05.endings": endings,
    "05.segment_returns": segment_returns,
}
