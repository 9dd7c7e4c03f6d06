"""Lesson 16: language models."""

from math import e, log, sqrt

import torch

from .assertions import (
    NO_MASK,
    PADDED_COUNT,
    SUMMED,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
    matches,
)

_SHIFT = "The logits at position t predict the token at position t + 1."


def token_log_probs(answer: Answer) -> None:
    # Both rows have these probabilities. Adding a number to all logits does not change them.
    probabilities = floats([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    logits = (probabilities.log() + 1).repeat(2, 1, 1).requires_grad_()
    trial = Trial(answer, logits=logits, tokens=torch.tensor([[0, 1, 2], [2, 0, 1]]))
    right, unshifted = (
        floats([[0.25, 0.7], [0.5, 0.2]]),
        floats([[0.5, 0.2, 0.1], [0.25, 0.1, 0.3]]),
    )
    trial.expect(
        right.log(),
        [
            *(
                (part.log(), f"Each token is scored by the logits at its own position. {_SHIFT}")
                for part in (unshifted, unshifted[:, 1:], unshifted[:, :-1])
            ),
            (floats([[0.1, 0.3], [0.7, 0.6]]).log(), f"The shift goes the wrong way. {_SHIFT}"),
            (right, "These are probabilities. Return their logarithms."),
            (right.log() + 1, "These are raw logits. Normalise them, as `Categorical` does."),
            (-right.log(), "The sign is flipped. Return the log-probabilities, and not a loss."),
            (right.log().sum(1), "This is one sum per text. Return a number for each token."),
        ],
        note="The probabilities at the three positions are (0.5, 0.25, 0.25), (0.1, 0.2, 0.7) and "
        "(0.6, 0.3, 0.1).",
    )
    trial.expect_gradient("logits")


def group_advantages(answer: Answer) -> None:
    # The groups' means are 3 and 0.5, and their standard deviations are 2 and the root of 12.
    trial = Trial(answer, rewards=floats([[1, 3, 5], [-1.5, -1.5, 4.5]]))
    centred, std = floats([[-2, 0, 2], [-2, -2, 4]]), floats([[2], [sqrt(12)]])
    around_all = floats([[-0.75, 1.25, 3.25], [-3.25, -3.25, 2.75]])  # the mean of all is 1.75
    whole_batch = "The mean or the standard deviation is that of all rewards. Use each row's own."
    if not matches(trial.result, centred / std * sqrt(3 / 2)):  # std may also divide by G
        trial.expect(
            centred / std,
            [
                (centred, "The rewards are centred, but not divided by their standard deviation."),
                (centred / std**2, "This divides by the variance. Use the standard deviation."),
                (-centred / std, "The sign is flipped. A better answer has a higher advantage."),
                (around_all / sqrt(8.275), whole_batch),
                (around_all / std, whole_batch),
                (centred / sqrt(8.275), whole_batch),
                ([[sqrt(0.5)] * 3, [-sqrt(0.5)] * 3], "A group is a row, and not a column."),
                (
                    floats([[1, 3, 5], [-1.5, -1.5, 4.5]]) / std,
                    "The group's mean is not subtracted.",
                ),
            ],
        )
    mixed = Trial(answer, rewards=floats([[0, -0.25, 0.25]]))
    if not matches(mixed.result, floats([[0, -1, 1]]) * sqrt(3 / 2)):
        mixed.expect([[0, -1, 1]])
    equal = "When a group's rewards are all equal, its advantages must be 0. Add 1e-6 to the std."
    Trial(answer, rewards=floats([[2, 2], [-1, -1]])).expect([[0, 0], [0, 0]], otherwise=equal)


def kl_penalty(answer: Answer) -> None:
    # The ratios e^x are 1/2, 4 and 3, whose product is 6. In the padding, x is 1.
    own, reference = floats([[0.5, 0.2], [0.1, 1 / e]]), floats([[0.25, 0.8], [0.3, 1]])
    trial = Trial(
        answer,
        log_prob=own.log().requires_grad_(),
        reference_log_prob=reference.log().requires_grad_(),
        mask=flags([[1, 1], [1, 0]]),
    )
    total = 7.5 - log(6) - 3
    trial.expect(
        total / 3,
        [
            (
                (31 / 12 + log(6) - 3) / 3,
                "x has the wrong sign. It is the reference minus the policy.",
            ),
            (-log(6) / 3, "This is the plain estimate, the mean of -x. Use exp(x) - x - 1."),
            (total / 3 + 1, "The -1 is missing, so equal models would get a penalty."),
            ((7.5 + log(6) - 3) / 3, "x is added. Subtract it: k is exp(x) - x - 1."),
            (-total / 3, "The sign is flipped. A penalty is positive."),
            ((total + e - 2) / 4, NO_MASK),
            (total / 4, PADDED_COUNT),
            (total, SUMMED),
        ],
        note="At the real tokens, exp(x) is 1/2, 4 and 3.",
    )
    trial.expect_gradient("log_prob", [[1 / 6, -1], [-2 / 3, 0]])
    if trial.gradient("reference_log_prob").any():
        raise CheckFailed("A gradient reaches the reference, which must not change. Detach it.")


def dpo_loss(answer: Answer) -> None:
    # h(chosen) - h(rejected) is 2 log 3 and -2 log 4, so the sigmoids are 3/4 and 1/5.
    trial = Trial(
        answer,
        chosen=floats([2 * log(3) - 5, -3], requires_grad=True),
        rejected=floats([-2, 2 * log(4) - 8], requires_grad=True),
        reference_chosen=floats([-6, -2], requires_grad=True),
        reference_rejected=floats([-3, -7], requires_grad=True),
        beta=0.5,
    )
    right, no_beta = -log(3 / 4 * 1 / 5) / 2, -log(9 / 10 * 1 / 17) / 2
    trial.expect(
        right,
        [
            (-right, "The sign is flipped: the loss is minus the log-probability."),
            (-log(1 / 4 * 4 / 5) / 2, "The chosen and the rejected answer are swapped."),
            (2 * right, "This is a sum, which grows with the data. Take the mean over the pairs."),
            (no_beta, "`beta` is missing. It multiplies the difference, inside the sigmoid."),
            (no_beta / 2, "`beta` multiplies the loss. It belongs inside the sigmoid."),
            (
                log((1 + e**1.5 / 3) * (1 + 4 / e**2.5)) / 2,
                "The reference is missing. Subtract its log-probability from each of the policy's.",
            ),
            (
                log((1 + 1 / (3 * e)) * (1 + e / 4)) / 2,
                "The rejected answer's h is added. Subtract it.",
            ),
            (-(3 / 4 + 1 / 5) / 2, "These are probabilities. Take their logarithms."),
        ],
        note="h(chosen) - h(rejected) is 2 log 3 in the first pair, and -2 log 4 in the second.",
    )
    trial.expect_gradient("chosen", [-1 / 16, -1 / 5])
    trial.expect_gradient("rejected", [1 / 16, 1 / 5])
    if trial.gradient("reference_chosen").any() or trial.gradient("reference_rejected").any():
        raise CheckFailed("A gradient reaches the reference, which must not change. Detach both.")
    Trial(
        answer,
        chosen=floats([-101.25]),
        rejected=floats([-1.5]),
        reference_chosen=floats([-1.5]),
        reference_rejected=floats([-1.75]),
        beta=2.0,
    ).expect(200, [(float("inf"), "The sigmoid has rounded to 0. Use `logsigmoid`.")])


CHECKS = {
    "16.token_log_probs": token_log_probs,
    "16.group_advantages": group_advantages,
    "16.kl_penalty": kl_penalty,
    "16.dpo_loss": dpo_loss,
}
