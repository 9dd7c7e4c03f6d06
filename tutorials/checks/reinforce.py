"""Lesson 02: REINFORCE."""

from math import log

import torch

from .assertions import (
    NO_MASK,
    PADDED_COUNT,
    SUMMED,
    ZERO_AS_PADDING,
    ZERO_REWARD_AS_PADDING,
    Answer,
    Trial,
    flags,
    floats,
)


def policy_loss(answer: Answer) -> None:
    probabilities = floats([[[0.8, 0.2], [0.5, 0.5]], [[0.25, 0.75], [0.5, 0.5]]])
    trial = Trial(
        answer,
        logits=(probabilities.log() + 1).requires_grad_(),  # the 1 cancels in a softmax
        action=torch.tensor([[1, 0], [1, 0]]),
        weight=floats([[2, 1], [4, 8]]),
        mask=flags([[1, 1], [1, 0]]),
    )
    total = 2 * log(0.2) + 1 * log(0.5) + 4 * log(0.75)
    without_log = 2 * 0.2 + 1 * 0.5 + 4 * 0.75
    no_log = "This uses the probability where its logarithm belongs."
    trial.expect(
        -total / 3,
        [
            (
                total / 3,
                "The sign is flipped. An optimizer minimises, so this would learn to lose.",
            ),
            (-without_log / 3, no_log),
            (without_log / 3, no_log),
            (-(total + 2 + 1 + 4) / 3, "A logit is not a log-probability until it is normalised."),
            (-(total + 8 * log(0.5)) / 4, NO_MASK),
            (-total / 4, PADDED_COUNT),
            (-total, SUMMED),
            (-total / 2, "This divides by the number of episodes. Count the real steps."),
            (
                -log(0.2 * 0.5 * 0.75) / 3,
                "The weight is missing: every action would be reinforced.",
            ),
        ],
        note="The actions taken at the three real steps have probabilities 0.2, 0.5 and 0.75.",
    )
    trial.expect_gradient("logits")

    trial = Trial(
        answer,
        logits=floats([[[0.8, 0.2], [0.4, 0.6], [0.1, 0.9], [0.5, 0.5]]]).log().requires_grad_(),
        action=torch.tensor([[0, 1, 0, 0]]),
        weight=floats([[-1.5, 0, 2, 0]]),
        mask=flags([[1, 1, 1, 0]]),
    )
    total = -1.5 * log(0.8) + 2 * log(0.1)
    trial.expect(
        -total / 3,
        [(-total / 2, ZERO_AS_PADDING)],
        note="The actions taken at the three real steps have probabilities 0.8, 0.6 and 0.1.",
    )
    # -weight / 3 * (1 - probability) for the action taken, and the opposite for the other.
    trial.expect_gradient("logits", [[[0.1, -0.1], [0, 0], [-0.6, 0.6], [0, 0]]])


def discounted_returns(answer: Answer) -> None:
    Trial(answer, reward=floats([[1, 2, 4, 8]]), gamma=0.5).expect(
        [[4, 6, 8, 8]],
        [
            ([[15, 14, 12, 8]], "The discount is missing."),
            ([[1, 2.5, 5.25, 10.625]], "This adds up the past. Go backwards from the last step."),
            ([[4, 3, 2, 1]], "The discount counts from the episode's start. Count it from step t."),
            ([[4, 4, 4, 4]], "Every step gets the whole return, with rewards that came before it."),
            ([[2, 3, 4, 4]], "A step's own reward is discounted. Only later ones should be."),
            ([[1.5, 4, 8, 8]], "The discount compounds. Each step back multiplies by gamma once."),
        ],
    )
    Trial(answer, reward=floats([[1, 1, 1], [2.5, -1, 0]]), gamma=0.9).expect(
        [[2.71, 1.9, 1], [1.6, -1, 0]]
    )
    Trial(answer, reward=floats([[1, 0, 4, 0], [0, 0, 8, 0]]), gamma=0.5).expect(
        [[2, 2, 4, 0], [2, 4, 8, 0]], otherwise=ZERO_REWARD_AS_PADDING
    )


def baseline(answer: Answer) -> None:
    returns, mask = floats([[6, 4, 1], [2, 0, 0]]), flags([[1, 1, 1], [1, 0, 0]])
    Trial(answer, returns=returns, mask=mask).expect(
        [4, 4, 1],
        [
            ([4, 2, 0.5], PADDED_COUNT),
            (
                [11 / 3, 2],
                "This averages along each episode. Average across episodes, dimension 0.",
            ),
            (13 / 4, "This is one number for the whole batch. Give one for each time step."),
            ([8, 4, 1], "This is a sum. Divide by the number of episodes that are still running."),
        ],
    )
    returns, mask = floats([[1.5, 0], [3, 0], [-9, -5]]), flags([[1, 1], [1, 0], [1, 1]])
    Trial(answer, returns=returns, mask=mask).expect(
        [-1.5, -2.5],
        [([-1.5, -5], "A real step can have a return of 0. Count steps with the mask.")],
    )


CHECKS = {
    "02.policy_loss": policy_loss,
    "02.discounted_returns": discounted_returns,
    "02.baseline": baseline,
}
