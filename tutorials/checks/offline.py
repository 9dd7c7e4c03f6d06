"""Lesson 18: offline learning."""

from math import log

from .assertions import Answer, CheckFailed, Trial, floats

_SUMMED = "This is a sum, which grows with the sample. Take the mean."


def expectile_loss(answer: Answer) -> None:
    # u is 2, -1 and -3.
    trial = Trial(
        answer,
        value=floats([1, 2, -1], requires_grad=True),
        target=floats([3, 1, -4], requires_grad=True),
        tau=0.9,
    )
    total = 0.9 * 4 + 0.1 * (1 + 9)
    trial.expect(
        total / 3,
        [
            (
                (0.1 * 4 + 0.9 * 10) / 3,
                "The weights are swapped, so V would learn the worst action's value. Use tau where "
                "the target is above the value.",
            ),
            (total, _SUMMED),
            ((0.9 * 2 + 0.1 * 4) / 3, "The errors are not squared. That would give a quantile."),
            (14 / 3, "This is the plain squared error. Weight each one by tau or by 1 - tau."),
            (0.9 * 14 / 3, "Every error has the weight tau. A negative u gets 1 - tau."),
            ((0.81 * 4 + 0.01 * 10) / 3, "The weights are squared too. Square only u."),
        ],
        note="u is 2, -1 and -3.",
    )
    trial.expect_gradient("value", [-1.2, 0.2 / 3, 0.2])
    if trial.gradient("target").any():
        raise CheckFailed("A gradient reaches `target`, so Q would move towards V. Detach it.")
    # u is 0.5 and -0.25.
    trial = Trial(answer, value=floats([0.25, -0.5]), target=floats([0.75, -0.75]), tau=0.6)
    trial.expect((0.6 / 4 + 0.4 / 16) / 2)


def weighted_cloning_loss(answer: Answer) -> None:
    # exp(beta A) is 2, 1/4 and 50, of which the last is capped at 10.
    advantages = [2 * log(2), -2 * log(4), 2 * log(50)]
    trial = Trial(
        answer,
        log_prob=floats([-1, -2, -0.5], requires_grad=True),
        advantage=floats(advantages, requires_grad=True),
        beta=0.5,
        max_weight=10,
    )
    trial.expect(
        2.5,
        [
            (-2.5, "The sign is flipped: the loss is minus the weighted log-probability."),
            (7.5, _SUMMED),
            (
                27.5 / 3,
                "The weight is not capped. Limit it to `max_weight`, after the exponential.",
            ),
            (55 / 3, "`max_weight` is used as a lower limit. It is the upper one."),
            (9.125 / 3, "`beta` is missing. It multiplies the advantage, inside the exponential."),
            (3.5 / 3, "Every action has the same weight, which is plain behaviour cloning."),
            (
                (log(2) - 2 * log(4) + log(50) / 2) / 3,
                "The exponential is missing. A negative weight would push the policy away from the "
                "data, towards actions that nobody has tried.",
            ),
        ],
        note="Before the cap, the weights are 2, 1/4 and 50.",
    )
    trial.expect_gradient("log_prob", [-2 / 3, -1 / 12, -10 / 3])
    if trial.gradient("advantage").any():
        raise CheckFailed("A gradient reaches `advantage`, and so the critics. Detach it.")
    # exp(beta A) is 4 and 1, of which the first is capped at 2.5.
    Trial(
        answer, log_prob=floats([-2, 1]), advantage=floats([log(2), 0]), beta=2.0, max_weight=2.5
    ).expect(2)


CHECKS = {"18.expectile_loss": expectile_loss, "18.weighted_cloning_loss": weighted_cloning_loss}
