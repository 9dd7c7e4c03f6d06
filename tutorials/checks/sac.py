"""Lesson 12: soft actor-critic."""

import math

import torch
from torch import Tensor

from .assertions import (
    BOOTSTRAP_AFTER_TERMINATION,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
    matches,
)

_HIGHEST = "This takes the highest critic, which makes overestimation worse. Take the lowest."
_AVERAGED = "This averages the critics, which leaves their errors in. Take the lowest."
_FIRST = "Only the first critic counts. Take the lowest in each row."
_WHOLE_BATCH = "This is the lowest value in the whole batch. Take the lowest in each row."
_ENTROPY_SIGN = "The entropy has the wrong sign: it is minus the log-density, and it is a gain."
_NO_ENTROPY = "The entropy is missing. It is `-log_prob`, and is worth `alpha` per unit."
_NO_ALPHA = "The log-density is not multiplied by `alpha`."
_SUMMED = "This is a sum, which grows with the batch. Take the mean."


def soft_target(answer: Answer) -> None:
    trial = Trial(
        answer,
        reward=floats([1, 0, -2]),
        terminated=flags([0, 0, 1]),
        next_q=floats([[4, 8], [-2, -6], [10, 20]], requires_grad=True),
        next_log_prob=floats([-4, 8, -8], requires_grad=True),
        alpha=0.25,
        gamma=0.5,
    )
    trial.expect(
        [1 + (4 + 1) / 2, (-6 - 2) / 2, -2],
        [
            ([5.5, -2, -2], _HIGHEST),
            ([4.5, -3, -2], _AVERAGED),
            ([3.5, -2, -2], _FIRST),
            ([-1.5, -4, -2], _WHOLE_BATCH),
            ([2.5, -2, -2], _ENTROPY_SIGN),
            ([3, -3, -2], _NO_ENTROPY),
            ([5, -7, -2], _NO_ALPHA),
            ([3.5, -4, 4], BOOTSTRAP_AFTER_TERMINATION),
            ([3.5, -4, -1], "The entropy goes on after a termination, where no action follows."),
            ([4, -5, -2], "The entropy is not discounted. It belongs to the next state's value."),
            ([4, -5, 0], "The entropy is not discounted. It belongs to the next state's value."),
            ([6, -8, -2], "The next state's value is not multiplied by `gamma`."),
            ([1, 0, -2], "This is the reward alone. Add the next state's soft value."),
            ([1, 0, 4], "`terminated` is the wrong way round: true means that nothing follows."),
        ],
    )
    if trial.gradient("next_q").any() or trial.gradient("next_log_prob").any():
        raise CheckFailed("A gradient passes through the target. Detach it.")
    for next_q in ([[3.25]], [[5, 4, 3.25]]):
        Trial(
            answer,
            reward=floats([0.5]),
            terminated=flags([0]),
            next_q=floats(next_q),
            next_log_prob=floats([2.5]),
            alpha=0.1,
            gamma=0.9,
        ).expect([0.5 + 0.9 * 3], note="There may be any number of critics.")


def squash(answer: Answer) -> None:
    def both(mean: Tensor, std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        result = answer(mean, std, noise)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not all(isinstance(part, Tensor) for part in result):
            raise CheckFailed("Return two tensors: the action, and then its log-density.")
        return result[0], result[1]

    # The draws u are the logarithms of 2, 1/3 and 1, whose tanh are 0.6, -0.8 and 0.
    u = floats([[2, 1 / 3, 1], [1, 2, 2]]).log()
    action = floats([[0.6, -0.8, 0], [0, 0.6, 0.6]])
    slope = floats([[0.64, 0.36, 1], [1, 0.64, 0.64]])
    std, noise = floats([[0.5, 2, 4], [1, 0.25, 1]]), floats([[2, -0.5, 0], [1, -1, 3]])
    mean = u - std * noise

    def trial(part: int) -> Trial:
        return Trial(
            lambda *arguments: both(*arguments)[part],
            mean=mean.clone().requires_grad_(),
            std=std.clone().requires_grad_(),
            noise=noise.clone(),
        )

    actions = trial(0)
    actions.expect(
        action,
        [
            (u, "The action is not squashed. Take its tanh."),
            (u.clamp(-1, 1), "The action is clipped. Take its tanh instead."),
            (mean.tanh(), "The action ignores the noise."),
            (mean.tanh() + std * noise, "Add the noise before the tanh, to stay within bounds."),
        ],
        note="These are the actions, your first result. Use the noise that you are given.",
    )

    constant = 1.5 * math.log(2 * math.pi)
    gaussian = floats([-2.125 - math.log(4), -5.5 + math.log(4)]) - constant
    correction = -floats([0.64 * 0.36, 0.64 * 0.64]).log()
    right, densities = gaussian + correction, trial(1)
    densities.expect(
        right,
        [
            (gaussian, "The tanh correction is missing: this is the density of u."),
            (gaussian - correction, "The correction has the wrong sign: squashing adds density."),
            (gaussian + correction / 2, "The correction lacks its factor 2."),
            (right / 3, "This is a mean over the action's numbers. Their logarithms add."),
            (right - constant, "The Gaussian's constant is not halved: it is log(2 pi) / 2."),
            (right - (noise**2).sum(-1) / 2, "The squared noise is not halved."),
            (right + constant, "The Gaussian's constant, log(2 pi) / 2 per number, is missing."),
            (right + floats([4, 0.25]).log(), "The Gaussian's term -log(std) is missing."),
            (
                right + (noise**2 - u**2).sum(-1) / 2,
                "The Gaussian's first term squares u. It needs the noise, (u - mean) / std.",
            ),
            (
                gaussian - (1 - action.tanh() ** 2).log().sum(-1),
                "The correction takes the tanh twice. It needs u, from before the squashing.",
            ),
        ],
        note="These are the log-densities, your second result.",
    )

    for part, name, mean_gradient, std_gradient in [
        (actions, "action", slope, slope * noise),
        (densities, "log-density", 2 * action, 2 * action * noise - 1 / std),
    ]:
        if not (
            matches(part.gradient("mean"), mean_gradient)
            and matches(part.gradient("std"), std_gradient)
        ):
            raise CheckFailed(
                f"The {name} has the right value, but the wrong gradient. It must reach `mean` and "
                "`std` through the draw, so detach nothing."
            )

    if not both(floats([[60, -60]]), torch.ones(1, 2), torch.zeros(1, 2))[1].isfinite().all():
        raise CheckFailed(
            "The log-density is not finite for a mean of 60 or -60, where tanh rounds to 1 or -1. "
            "Use the safe form, with `softplus`."
        )


def soft_policy_loss(answer: Answer) -> None:
    trial = Trial(
        answer,
        q=floats([[4, 8], [-2, -6], [11, 20]], requires_grad=True),
        log_prob=floats([-4, 8, 2], requires_grad=True),
        alpha=0.25,
    )
    trial.expect(
        0.5 - 3,
        [
            (2.5, "The sign is flipped: the policy would look for the worst action."),
            (0.5 - 26 / 3, _HIGHEST),
            (0.5 - 35 / 6, _AVERAGED),
            (0.5 - 13 / 3, _FIRST),
            (0.5 + 6, _WHOLE_BATCH),
            (-3.5, _ENTROPY_SIGN),
            (-3, _NO_ENTROPY),
            (-1, _NO_ALPHA),
            (-7.5, _SUMMED),
            ([-5, 8, -10.5], "This is one loss per transition. Take their mean."),
        ],
    )
    trial.expect_gradient("q")
    trial.expect_gradient("log_prob")
    for q in ([[3.0]], [[5, 4, 3]]):
        Trial(answer, q=floats(q), log_prob=floats([2]), alpha=0.1).expect(
            -2.8, note="There may be any number of critics."
        )


def temperature_loss(answer: Answer) -> None:
    trial = Trial(
        answer,
        log_alpha=floats(-2, requires_grad=True),
        log_prob=floats([1, -3, -7], requires_grad=True),
        target_entropy=-1.0,
    )
    trial.expect(
        -2 * (3 + 1),
        [
            (8, "The sign is flipped: a policy that is too random would be paid more for it."),
            (4, "The entropy is *minus* the mean of `log_prob`."),
            (-4, "The target is added. Subtract it from the entropy."),
            (-6, "The target is missing, so the temperature would aim at an entropy of 0."),
            (-20, _SUMMED),
            (-24, _SUMMED),
            (4 * math.exp(-2), "This multiplies by alpha. The lesson's loss has `log_alpha`."),
        ],
    )
    trial.expect_gradient("log_alpha")
    if trial.gradient("log_prob").any():
        raise CheckFailed("A gradient reaches `log_prob`, and so the policy. Detach it.")
    Trial(answer, log_alpha=floats(0.5), log_prob=floats([4, 6.5]), target_entropy=2.0).expect(
        -3.625
    )


CHECKS = {
    "12.soft_target": soft_target,
    "12.squash": squash,
    "12.soft_policy_loss": soft_policy_loss,
    "12.temperature_loss": temperature_loss,
}
