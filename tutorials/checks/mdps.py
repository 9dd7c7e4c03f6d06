"""Lesson B: Markov decision processes."""

import numpy as np

from .assertions import ON_PAPER, Answer, Mistakes
from .numpy_assertions import NO_DISCOUNT, REWARD_DISCOUNTED, Case

# Three states and two actions, so that no two axes can be swapped unnoticed.
P = np.array([[[0.5, 0.5, 0], [0, 0, 1]], [[1, 0, 0], [0, 0.25, 0.75]], [[0, 1, 0], [0, 0, 1]]])
R = np.array([[0.0, 2], [4, -1], [-2, -4]])

TOO_FEW = "There is one sweep too few."
TOO_MANY = "There is one sweep too many."
RESTARTS_FROM_ZERO = (
    "Every sweep starts from zeros again. Each must start from the values of the last."
)
ACCUMULATES = "A sweep's result is added to the old values. It replaces them."
IN_PLACE = (
    "Later states see values that this same sweep has changed. That converges too, but here a "
    "sweep computes all its new values from the old ones."
)
ALIASED = (
    "The old and the new values are one array from the second sweep on: `V = new_V` gives the "
    "same array a second name, and copies nothing. Make a new array in each sweep, or write "
    "`V = new_V.copy()`."
)
SECOND_SWEEP = (
    "The first sweep is right, but the second is not. Each sweep needs a new array for its values: "
    "one that is used again still holds the last sweep's, and after `V = new_V` both names refer "
    "to the same array."
)


def discounted_return(answer: Answer) -> None:
    Case(answer, rewards=[2.0, 0.0, -4.0, 16.0], gamma=0.5).expect(
        3,
        [
            (14, NO_DISCOUNT),
            (1.5, "The first reward is discounted too. Its weight is gamma to the power 0."),
            (14.25, "The order is reversed: it is the late rewards that count for less."),
            (8, "Every later reward is discounted just once. Each step multiplies by gamma again."),
            (4, "A step that pays 0 is skipped. It takes time too, so it discounts what follows."),
            ([3, 2, 4, 16], "These are the returns from every step. Return only the first."),
        ],
    )
    Case(answer, rewards=[0.0, 0.0, -1.5], gamma=0.9).expect(-1.215)


def action_values(answer: Answer) -> None:
    Case(answer, P=P, R=R, V=np.array([4.0, 8, -4]), gamma=0.5).expect(
        [[3, 0], [6, -1.5], [2, -6]],
        [
            ([[6, -2], [8, -2], [6, -8]], NO_DISCOUNT),
            ([[3, -1], [4, -1], [3, -4]], REWARD_DISCOUNTED),
            ([[3, -2], [2, -0.5], [4, -2]], "The reward is missing."),
            (
                [[2, 4], [8, 3], [-4, -6]],
                "This takes the value of the state that is left. Take those of the next states.",
            ),
            (
                [[5, 2], [3, 0], [-2, -1]],
                "You sum over the first axis of P. The next state is its last axis.",
            ),
            (
                [[1, 4 / 3], [14 / 3, -7 / 6], [-2 / 3, -14 / 3]],
                "The probabilities already add up to 1. Take a sum with them, not a mean.",
            ),
        ],
    )
    Case(answer, P=P, R=R / 4, V=np.array([0.5, -1.5, 2]), gamma=0.8).expect(
        [[-0.4, 2.1], [1.4, 0.65], [-1.7, 0.6]]
    )


def evaluate_policy(answer: Answer) -> None:
    def sweeps(n: int, right: list[float], mistakes: Mistakes = (), advice: str = ON_PAPER) -> None:
        policy = np.array([[0.5, 0.5], [0.2, 0.8], [1, 0]])
        Case(answer, P=P, R=R, policy=policy, gamma=0.5, n_sweeps=n).expect(right, mistakes, advice)

    first, second = [1.0, 0, -2], [0.625, -0.5, -2]
    sweeps(
        1,
        first,
        [
            ([0, 0, 0], TOO_FEW),
            (second, TOO_MANY),
            ([2, 4, -2], "This takes the best action. Weigh the actions as the policy does."),
            ([1, 1.5, -3], "All actions weigh the same here. Use the policy's probabilities."),
            ([0.5, 0, -1], "The policy's probabilities add up to 1. Take a sum, not a mean."),
            ([1, 0.1, -1.95], IN_PLACE),
        ],
    )
    sweeps(
        2,
        second,
        [
            (first, RESTARTS_FROM_ZERO),
            ([0.25, -1, -2], NO_DISCOUNT),
            ([1.625, -0.5, -4], ACCUMULATES),
            ([0.625, -0.5375, -2.26875], ALIASED),
        ],
        SECOND_SWEEP,
    )
    sweeps(3, [0.515625, -0.5875, -2.25])
    policy = np.array([[0.0, 1], [1, 0], [1, 0]])
    Case(answer, P=P, R=R / 4, policy=policy, gamma=0.8, n_sweeps=2).expect([0.1, 1.4, 0.3])


def value_iteration(answer: Answer) -> None:
    def sweeps(n: int, right: list[float], mistakes: Mistakes = (), advice: str = ON_PAPER) -> None:
        Case(answer, P=P, R=R, gamma=0.5, n_sweeps=n).expect(right, mistakes, advice)

    first, second = [2.0, 4, -2], [1.5, 5, 0]
    sweeps(
        1,
        first,
        [
            ([0, 0, 0], TOO_FEW),
            (second, TOO_MANY),
            ([0, -1, -4], "This takes the worst action. Take the best."),
            (
                [1, 1.5, -3],
                "This averages over the actions, as a random policy does. Take the max.",
            ),
            ([1, 0, 0], "These are the best actions. Return their values: max, not argmax."),
            ([2, 4, 0], "A value may be negative: the best action can still be a bad one."),
            ([2, 5, 0.5], IN_PLACE),
        ],
    )
    sweeps(
        2,
        second,
        [
            (first, RESTARTS_FROM_ZERO),
            ([3, 6, 2], NO_DISCOUNT),
            ([3.5, 9, -2], ACCUMULATES),
            ([1.5, 4.75, 0.375], ALIASED),
        ],
        SECOND_SWEEP,
    )
    sweeps(3, [2, 4.75, 0.5])
    Case(answer, P=P, R=R / 4, gamma=0.8, n_sweeps=2).expect([0.6, 1.4, 0.3])


CHECKS = {
    "B.discounted_return": discounted_return,
    "B.action_values": action_values,
    "B.evaluate_policy": evaluate_policy,
    "B.value_iteration": value_iteration,
}
