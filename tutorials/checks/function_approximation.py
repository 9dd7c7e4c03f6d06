"""Lesson D: from tables to functions."""

from typing import NamedTuple

import numpy as np

from .assertions import BOOTSTRAP_AFTER_TERMINATION, TRUNCATION_AS_TERMINATION, Answer
from .numpy_assertions import (
    BOTH,
    NO_DISCOUNT,
    REWARD_DISCOUNTED,
    TARGET_AS_ERROR,
    TERMINATED,
    TRUNCATED,
    WRONG_DIRECTION,
    Case,
)

RECOMPUTED = "The error is computed again for each weight. Compute it once, before changing any."
NO_FEATURES = "Every weight changes by the same amount. Multiply each change by its own feature."


class Step(NamedTuple):
    """The same fields as the lesson's own `Step`."""

    state: int
    reward: float
    next_state: int
    terminated: bool = False
    truncated: bool = False


def group_features(answer: Answer) -> None:
    which = "The 1 is in the wrong place. Divide the state by `group_size`, and round down."
    Case(answer, state=13, group_size=5, n_groups=4).expect(
        [0, 0, 1, 0],
        [
            ([0, 0, 0, 1], which),
            ([0, 1, 0, 0], which),
            ([0, 0, 0, 0], "All the features are 0. Set the one of the state's group to 1."),
            (2, "This is the group's number. Return an array with a 1 at that place."),
        ],
    )
    first = "The groups are numbered from 0, and each begins at a multiple of `group_size`."
    Case(answer, state=6, group_size=3, n_groups=3).expect([0, 0, 1], otherwise=first)
    Case(answer, state=1, group_size=2, n_groups=2).expect([1, 0], otherwise=first)


def gradient_step(answer: Answer) -> None:
    # The value is 2 - 1 - 3 = -2, so the error is 6.
    w, x = np.array([1.0, -2, 3]), np.array([2, 0.5, -1])
    Case(answer, ("w",), w=w, x=x, target=4.0, alpha=0.25).expect_argument(
        "w",
        [4, -1.25, 1.5],
        [
            ([2.5, -0.5, 4.5], NO_FEATURES),
            ([-2, -2.75, 4.5], WRONG_DIRECTION),
            ([3, -1.5, 2], TARGET_AS_ERROR),
            ([4, -2, 3], RECOMPUTED),
            (w, "`w` has not changed. Change it in place, with `w += ...`."),
            ([13, 1, -3], "The step size is missing."),
            ([2, -1.375, 1.25], "`x * w` is an array. The value is its sum, `x @ w`."),
            ([2.5, -5, 7.5], "Each change is multiplied by its weight. Use its feature."),
        ],
    )
    # The value is 2.5, so the error is -3.
    w, x = np.array([0.5, 1.5]), np.array([-1.0, 2])
    Case(answer, ("w",), w=w, x=x, target=-0.5, alpha=0.1).expect_argument("w", [0.8, 0.9])


def semi_gradient_td(answer: Answer) -> None:
    # The values of the three states are 1, 3 and -3.5.
    w, features = np.array([1.0, -2]), np.array([[3, 1], [1, -1], [0.5, 2]])

    def case(step: Step, alpha: float = 0.5, gamma: float = 0.5) -> Case:
        return Case(answer, ("w",), w=w, X=features, step=step, alpha=alpha, gamma=gamma)

    bootstraps, reward_alone = [5.5, -0.5], [3.25, -1.25]  # with errors of 3 and of 1.5
    case(Step(0, 2.5, 1)).expect_argument(
        "w",
        bootstraps,
        [
            ([7.75, 0.25], NO_DISCOUNT),
            (reward_alone, "The target is the reward alone. Add the next state's value."),
            ([3.625, -1.125], REWARD_DISCOUNTED),
            ([2.5, -0.5], NO_FEATURES),
            ([2.5, -3.5], "The weights move along the next state's features. Use this state's."),
            ([4.75, 0.25], "This is the full gradient. Treat the target as a fixed number."),
            ([5.5, -7.25], RECOMPUTED),
            (
                [1.75, -1.75],
                "The next state's value is `X[step.next_state] @ w`, and no single weight.",
            ),
            ([-3.5, -3.5], WRONG_DIRECTION),
        ],
    )
    for ending in (TERMINATED, BOTH):
        case(Step(0, 2.5, 1, *ending)).expect_argument(
            "w", reward_alone, [(bootstraps, BOOTSTRAP_AFTER_TERMINATION)]
        )
    case(Step(0, 2.5, 1, *TRUNCATED)).expect_argument(
        "w", bootstraps, [(reward_alone, TRUNCATION_AS_TERMINATION)]
    )
    # The target is -1.2 - 0.8 * 3.5 = -4, so the error is -7.
    case(Step(1, -1.2, 2), alpha=0.1, gamma=0.8).expect_argument("w", [0.3, -1.3])


CHECKS = {
    "D.group_features": group_features,
    "D.gradient_step": gradient_step,
    "D.semi_gradient_td": semi_gradient_td,
}
