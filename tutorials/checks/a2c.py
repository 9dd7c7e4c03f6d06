"""Lesson 04: from REINFORCE to A2C."""

from math import exp

import torch

from .assertions import (
    BOOTSTRAP_AFTER_TERMINATION,
    NO_MASK,
    PADDED_COUNT,
    SUMMED,
    ZERO_AS_PADDING,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
)


def bootstrap(answer: Answer) -> None:
    Trial(
        answer,
        last_value=floats([8, 16]),
        terminated=flags([0, 1]),
        steps_left=torch.tensor([[3, 2, 1], [3, 2, 1]]),
        gamma=0.5,
    ).expect(
        [[1, 2, 4], [0, 0, 0]],
        [
            ([[1, 2, 4], [2, 4, 8]], BOOTSTRAP_AFTER_TERMINATION),
            ([[0, 0, 0], [2, 4, 8]], "The flag is inverted: terminated rows are the ones to drop."),
            ([[8, 8, 8], [0, 0, 0]], "The discount is missing."),
            ([[4, 4, 4], [0, 0, 0]], "The value is discounted once. Do it once per step left."),
            ([[2, 4, 8], [0, 0, 0]], "The power of gamma is one too small."),
        ],
    )
    Trial(
        answer,
        last_value=floats([10, -2.5]),
        terminated=flags([0, 0]),
        steps_left=torch.tensor([[2, 1], [3, 2]]),
        gamma=0.9,
    ).expect(
        [[8.1, 9], [-1.8225, -2.025]],
        [
            (
                [[8.1, 9], [-2.025, -2.25]],
                "Rows differ in their steps left. Use all of `steps_left`.",
            )
        ],
    )


def critic_loss(answer: Answer) -> None:
    trial = Trial(
        answer,
        value=floats([[1, 2], [4, 9]], requires_grad=True),
        target=floats([[3, 1], [7, 0]], requires_grad=True),
        mask=flags([[1, 1], [1, 0]]),
    )
    trial.expect(
        (4 + 1 + 9) / 3,
        [
            ((14 + 81) / 4, NO_MASK),
            (14 / 4, PADDED_COUNT),
            (14, SUMMED),
            (-4 / 3, "The errors are not squared, so they cancel."),
            (14 / 6, "Some books halve the squared error. This loss does not."),
            ((2 + 1 + 3) / 3, "Absolute errors would learn the median return. Square them."),
            ((4 / 3) ** 2, "This squares the mean error, in which errors cancel. Square each."),
        ],
    )
    trial.expect_gradient("value")
    if trial.gradient("target").any():
        raise CheckFailed(
            "The target is not detached. The loss would also pull the next state's value towards "
            "this state's. Only this state's value should move."
        )
    Trial(
        answer,
        value=floats([[-1.5, 0, 2, 7]], requires_grad=True),
        target=floats([[-2.5, 1, 0, 4]], requires_grad=True),
        mask=flags([[1, 1, 1, 0]]),
    ).expect((1 + 1 + 4) / 3, [((1 + 1 + 9) / 3, ZERO_AS_PADDING), (2 / 2, ZERO_AS_PADDING)])


def actor_loss(answer: Answer) -> None:
    trial = Trial(
        answer,
        log_prob=floats([[-1, -2], [-0.5, -3]], requires_grad=True),
        value=floats([[1, 2], [4, 9]], requires_grad=True),
        target=floats([[3, 1], [7, 0]], requires_grad=True),
        mask=flags([[1, 1], [1, 0]]),
    )
    total = 2 * -1 + -1 * -2 + 3 * -0.5  # the advantages are 2, -1 and 3
    trial.expect(
        -total / 3,
        [
            (total / 3, "The sign is flipped: in the loss, or in the advantage, target - value."),
            ((3 * 1 + 1 * 2 + 7 * 0.5) / 3, "The baseline is missing: subtract the value."),
            (-(total + -9 * -3) / 4, NO_MASK),
            (-total / 4, PADDED_COUNT),
            (-total, SUMMED),
            (
                -(2 * exp(-1) - exp(-2) + 3 * exp(-0.5)) / 3,
                "This uses the probability where its logarithm belongs.",
            ),
        ],
    )
    trial.expect_gradient("log_prob")
    if trial.gradient("value").any() or trial.gradient("target").any():
        raise CheckFailed(
            "The advantage is not detached. This loss would train the critic too, towards values "
            "that lower the actor's loss and do not predict the return."
        )
    Trial(
        answer,
        log_prob=floats([[-1, -2, -0.5, -3]], requires_grad=True),
        value=floats([[-1.5, 2, 1, 7]], requires_grad=True),
        target=floats([[-0.25, 0, 1, 4]], requires_grad=True),
        mask=flags([[1, 1, 1, 0]]),
    ).expect(  # the advantages are 1.25, -2 and 0
        -2.75 / 3, [(wrong, ZERO_AS_PADDING) for wrong in (-7.75 / 3, -2.75 / 2, 1.25 / 2)]
    )


CHECKS = {
    "04.bootstrap": bootstrap,
    "04.critic_loss": critic_loss,
    "04.actor_loss": actor_loss,
}
