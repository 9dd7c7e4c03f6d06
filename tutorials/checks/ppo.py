"""Lesson 08: from A2C to PPO."""

from math import e, exp, inf, log, pi

from .assertions import Answer, CheckFailed, Trial, floats, matches

_MEAN_OVER_DIMENSIONS = (
    "This is a mean over the action's D numbers. Their terms add up: take the sum."
)


def log_density(answer: Answer) -> None:
    trial = Trial(
        answer,
        action=floats([[1, 5], [3, 0]]),
        mean=floats([[0, 1], [3, 1]], requires_grad=True),
        std=floats([[1, 2], [0.5, 0.5]], requires_grad=True),
    )
    c = log(2 * pi)  # half of it for each of the two action dimensions
    # The actions are 1 and 2 standard deviations from the mean in row 0, and 0 and 2 in row 1.
    first, second = -2.5 - log(2) - c, -2 + log(4) - c
    trial.expect(
        [first, second],
        [
            ([first / 2, second / 2], _MEAN_OVER_DIMENSIONS),
            ([-first, -second], "The sign is flipped: actions far from the mean are less likely."),
            ([exp(first), exp(second)], "This is the density. Return its logarithm."),
            ([-2.5 - c, -2 - c], "The term -log(std) is missing, so a wider policy costs nothing."),
            ([first + c, second + c], "The constant is missing: -log(2 pi) / 2 for each number."),
            ([first - c, second - c], "The constant is not halved: it is -log(2 pi) / 2."),
            ([-0.5 + log(2) - c, -4 - c], "This sums over the steps. Sum over the last axis."),
            ([first + c / 2, second + c / 2], "The constant counts once. Each number has its own."),
            ([first - 2, second + 1], "The squared distance is divided by std. Divide by std**2."),
            ([first - 2.5, second - 2], "The squared distance is not halved."),
            (
                [[-0.5 - c / 2, -2 - log(2) - c / 2], [log(2) - c / 2, -2 + log(2) - c / 2]],
                "This is one term per number. An action has one density: sum over the last axis.",
            ),
        ],
    )
    trial.expect_gradient("mean", [[1, 1], [0, -4]])  # z / std, where z = (action - mean) / std
    trial.expect_gradient("std", [[0, 1.5], [-2, 6]])  # (z² - 1) / std
    Trial(
        answer,
        action=floats([[-1.5, 0, 2]]),
        mean=floats([[0.5, -1, 2]], requires_grad=True),
        std=floats([[2, 1, 0.25]], requires_grad=True),
    ).expect(
        [-1 + log(2) - 1.5 * c],
        [
            (
                [-1 + log(2) - c],
                "The constant is right only for D = 2. Add -log(2 pi) / 2 for each of D numbers.",
            )
        ],
    )


def clipped_loss(answer: Answer) -> None:
    def trial_with(clip_range: float) -> Trial:
        return Trial(
            answer,
            log_prob=floats([log(p) for p in (0.2, 0.2, 0.1, 0.1, 0.44)], requires_grad=True),
            old_log_prob=floats([log(p) for p in (0.1, 0.1, 0.2, 0.2, 0.4)], requires_grad=True),
            advantage=floats([3, -1, 2, -4, 10], requires_grad=True),
            clip_range=clip_range,
        )

    # rho A is (6, -2, 1, -2, 11), and with rho clipped it is (3.6, -1.2, 1.6, -3.2, 11).
    trial, total = trial_with(0.2), 3.6 - 2 + 1 - 3.2 + 11
    of_logs = log(0.2) / log(0.1)
    trial.expect(
        -total / 5,
        [
            (total / 5, "The sign is flipped: a loss is minimised, so it is minus the gain."),
            (-total, "This is a sum, which grows with the batch. Take the mean."),
            (-14 / 5, "Nothing is clipped."),
            (-11.8 / 5, "The minimum is missing, so a move in the wrong direction is clipped too."),
            (-15.4 / 5, "This takes the larger term. Take the smaller, before the minus sign."),
            (
                -(3.6 - 1.2 + 1 - 2 + 11) / 5,
                "This takes the minimum of the ratios. Multiply by the advantage first: a "
                "negative one turns the order round.",
            ),
            (-(1.5 - 0.8 + 2.4 - 8 + 10 / 1.1) / 5, "The ratio is upside down: it is new / old."),
            (
                -(3 * log(2) - 0.8 - 2 * log(2) - 3.2 + 10 * log(1.1)) / 5,
                "This is the logarithm of the ratio. Take exp of the difference.",
            ),
            (
                -(3 * of_logs - 0.8 + 2.4 - 4 / of_logs + 10 * log(0.44) / log(0.4)) / 5,
                "This is a ratio of logarithms. That of the probabilities is exp(new - old).",
            ),
        ],
        note="The ratios are 2, 2, 0.5, 0.5 and 1.1.",
    )
    trial.expect_gradient("log_prob")
    if not matches(trial.gradient("log_prob"), [0, 0.4, -0.2, 0, -2.2]):  # -rho A / 5, or 0
        raise CheckFailed(
            "The loss is right, but its gradient is not. Detach neither the ratio nor its clip."
        )
    for name in ("old_log_prob", "advantage"):
        if trial.gradient(name).any():
            raise CheckFailed(f"`{name}` is not detached. It must stay fixed over the epochs.")
    trial_with(inf).expect(-14 / 5, [(-total / 5, "The clip is always 0.2. Use `clip_range`.")])
    Trial(
        answer,
        log_prob=floats([log(p) for p in (3, 1.2, 1.8, 2.4, 2)], requires_grad=True),  # densities
        old_log_prob=floats([log(2)] * 5, requires_grad=True),
        advantage=floats([0.5, -2.5, -1.5, 0.25, 0], requires_grad=True),
        clip_range=0.3,
    ).expect(
        -(1.3 * 0.5 - 0.7 * 2.5 - 0.9 * 1.5 + 1.2 * 0.25) / 5,
        [(-(0.35 - 1.75 - 1.35 + 0.175) / 5, "The advantage is clipped. Clip the ratio.")],
        note="The ratios are 1.5, 0.6, 0.9, 1.2 and 1.",
    )


def mean_kl(answer: Answer) -> None:
    # The second step's policy has not moved. The first step's two dimensions add 2 and 1/2 + 1/e².
    total = 2.5 + 1 / e**2
    Trial(
        answer,
        old_mean=floats([[0, 1], [3, 3]]),
        old_std=floats([[0.5, 1], [2, 2]]),
        mean=floats([[1, 0], [3, 3]]),
        std=floats([[0.5, e], [2, 2]]),
    ).expect(
        total / 2,
        [
            (total / 4, _MEAN_OVER_DIMENSIONS),
            (total, "This is a sum over the steps, which grows with the batch. Take their mean."),
            ((1 + e**2 / 2) / 2, "Old and new are swapped. The KL is not symmetric."),
            ((total - 2) / 2, "The logarithm is upside down: it is of the new std over the old."),
            (total / 2 - 2, "The difference between the means is not squared."),
            (total / 2 + 1, "The -1/2 is missing: equal policies must have a KL of 0."),
            ((1.5 + 1 / e) / 2, "The standard deviations are not squared in the fraction."),
        ],
    )
    total = (log(2 / 3) + 13 / 8) + (0 + 2 / 2) + (log(2) + 1 / 8) - 3 / 2
    Trial(
        answer,
        old_mean=floats([[-1.5, 0.5, 0]]),
        old_std=floats([[3, 1, 0.5]]),
        mean=floats([[0.5, -0.5, 0]]),
        std=floats([[2, 1, 1]]),
    ).expect(
        total,
        [
            (
                total / 3,
                "The axes are swapped: sum over the D numbers, and average over the steps.",
            ),
            (total - 6 / 8 + 1 / 8, "The old standard deviation is not squared in the fraction."),
            (
                total + 1 / 2,
                "The constant is right only for D = 2. Add -1/2 for each of D numbers.",
            ),
        ],
    )


CHECKS = {
    "08.log_density": log_density,
    "08.clipped_loss": clipped_loss,
    "08.mean_kl": mean_kl,
}
