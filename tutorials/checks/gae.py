"""Lesson 07: recurrent A2C with GAE."""

from .assertions import (
    BOOTSTRAP_AFTER_TERMINATION,
    NO_MASK,
    TRUNCATION_AS_TERMINATION,
    ZERO_AS_PADDING,
    Answer,
    CheckFailed,
    Trial,
    flags,
    floats,
    matches,
)


def td_errors(answer: Answer) -> None:
    Trial(
        answer,
        reward=floats([[1, 1, 1, 1]]),
        value=floats([[1, 2, 3, 5]]),
        next_value=floats([[2, 8, 6, 4]]),
        terminated=flags([[0, 1, 0, 0]]),
        truncated=flags([[0, 0, 1, 0]]),
        gamma=0.5,
    ).expect(
        [[1, -1, 1, -2]],
        [
            ([[-1, 1, -1, 2]], "The sign is flipped: the error is the target minus the value."),
            ([[1, -1, -2, -2]], TRUNCATION_AS_TERMINATION),
            ([[1, 3, 1, -2]], BOOTSTRAP_AFTER_TERMINATION),
            ([[1, 0, 1, -2]], "A termination drops the next value alone. The step itself counts."),
            ([[0, -2, 0, -3]], "The reward is missing."),
            ([[0, -1, -2, -4]], "The next value is missing. Only a termination drops it."),
            ([[2, -1, 4, 0]], "The discount is missing."),
            ([[2, 1, 4, 3]], "This is the target. Subtract the value to get its error."),
            (
                [[1, -1, 0.5, -2]],
                "This takes the next column of `value`, which after a reset belongs to another "
                "episode. Use `next_value`.",
            ),
        ],
    )
    Trial(
        answer,
        reward=floats([[0, -1.5], [2, 1]]),
        value=floats([[0.5, -2], [3, 4]]),
        next_value=floats([[-2, -2.5], [10, 20]]),
        terminated=flags([[0, 0], [0, 1]]),
        truncated=flags([[0, 0], [0, 0]]),
        gamma=0.9,
    ).expect(
        [[-2.3, -1.75], [8, -3]],
        [([[-1.5, -0.75], [4, -3]], "The discount is always 0.5. Use `gamma`.")],
    )
    Trial(
        answer,
        reward=floats([[1, 1]]),
        value=floats([[3, 2]]),
        next_value=floats([[8, 4]]),
        terminated=flags([[1, 0]]),
        truncated=flags([[1, 0]]),
        gamma=0.5,
    ).expect(
        [[-2, 1]],
        otherwise="A step can be both terminated and truncated, as when the pole falls just at the "
        "time limit. The termination wins: there is no future to value.",
    )


def advantages(answer: Answer) -> None:
    runs_on = "The sum runs on into the next episode."
    Trial(
        answer,
        delta=floats([[1, 2, 3, 4, 5, 10]]),
        terminated=flags([[0, 1, 0, 0, 0, 0]]),
        truncated=flags([[0, 0, 0, 1, 0, 0]]),
        gamma=0.8,
        gae_lambda=0.5,
    ).expect(
        [[1.8, 2, 4.6, 4, 9, 10]],
        [
            (
                [[2, 2, 5, 4, 10, 10]],
                "Gamma is missing: each step back multiplies by gamma * lambda.",
            ),
            ([[2.6, 2, 6.2, 4, 13, 10]], "Lambda is missing, as if it were always 1."),
            ([[1.8, 2, 6.04, 7.6, 9, 10]], f"{runs_on} A truncation stops it too."),
            ([[2.7664, 4.416, 6.04, 7.6, 9, 10]], runs_on),
            (
                [[1, 3.2, 3, 7.6, 9, 10]],
                "The flags are read one step late. Column t says whether step t ended its episode.",
            ),
        ],
    )
    no_end = flags([[0, 0, 0], [0, 0, 0]])
    Trial(
        answer,
        delta=floats([[1, 2, 4], [0, 0, -8]]),
        terminated=no_end,
        truncated=no_end,
        gamma=1.0,
        gae_lambda=0.5,
    ).expect(
        [[3, 4, 4], [-2, -4, -8]],
        [([[2, 4, 4], [0, -4, -8]], "This adds the next error alone. Add the next advantage.")],
    )
    Trial(
        answer,
        delta=floats([[-1.5, 0, 10], [1, 2, 4]]),
        terminated=flags([[0, 0, 0], [1, 0, 0]]),
        truncated=no_end,
        gamma=0.5,
        gae_lambda=1.0,
    ).expect(
        [[1, 5, 10], [1, 4, 4]],
        [
            ([[-0.875, 2.5, 10], [1, 3, 4]], "Lambda is always 0.5. Use `gae_lambda`."),
            ([[-1.5, 5, 10], [1, 4, 4]], "One row's ending stops the sum in every row."),
        ],
    )
    Trial(
        answer,
        delta=floats([[1, 2, 4]]),
        terminated=flags([[0, 1, 0]]),
        truncated=flags([[0, 1, 0]]),
        gamma=1.0,
        gae_lambda=0.5,
    ).expect(
        [[2, 2, 4]],
        otherwise="A step can be both terminated and truncated, and it still stops the sum. "
        "Join the flags with `|`.",
    )


def a2c_loss(answer: Answer) -> None:
    trial = Trial(
        answer,
        log_prob=floats([[-1, -2], [-0.5, -3]], requires_grad=True),
        entropy=floats([[0.6, 0.3], [0.9, 0.2]], requires_grad=True),
        value=floats([[1, 2], [4, 9]], requires_grad=True),
        advantage=floats([[2, -1], [3, -9]], requires_grad=True),
        mask=flags([[1, 1], [1, 0]]),
        vf_coef=0.3,
        ent_coef=0.1,
    )
    actor, critic, entropy = (2 - 2 + 1.5) / 3, (4 + 1 + 9) / 3, 1.8 / 3
    trial.expect(
        actor + 0.3 * critic - 0.1 * entropy,
        [
            (-actor + 0.3 * critic - 0.1 * entropy, "The sign of the actor's term is flipped."),
            (actor + 0.3 * critic + 0.1 * entropy, "The entropy's sign is flipped: it is a bonus."),
            (actor + 0.3 * critic, "The entropy bonus is missing."),
            (
                actor - 0.1 * entropy,
                "The critic's term is 0. Its target is the advantage plus the value.",
            ),
            (actor - 0.3 * 4 / 3 - 0.1 * entropy, "The critic's errors are not squared."),
            (actor + critic - entropy, "The two coefficients are missing."),
            (-25.5 / 4 + 0.3 * 95 / 4 - 0.1 * 2 / 4, NO_MASK),
            (
                actor + 0.3 * (1 + 9 + 1) / 3 - 0.1 * entropy,
                "The critic is fitted to the advantage. Its target is a return: add the value.",
            ),
        ],
    )
    trial.expect_gradient("log_prob")
    trial.expect_gradient("entropy")
    if not matches(trial.gradient("value"), [[-0.4, 0.2], [-0.6, 0]]):  # 0.3 * 2 * -advantage / 3
        raise CheckFailed(
            "The critic's target is not detached, or the value is. The target must stay fixed "
            "while the value moves towards it."
        )
    if trial.gradient("advantage").any():
        raise CheckFailed("The advantage is not detached, so its gradient would reach the critic.")

    trial = Trial(
        answer,
        log_prob=floats([[-1, 0.5, -2, -3]], requires_grad=True),
        entropy=floats([[-0.6, 0.3, 0.9, 5]], requires_grad=True),  # a density's can be negative
        value=floats([[-1.5, 2, 0, 9]], requires_grad=True),
        advantage=floats([[2.5, -1, 0, 4]], requires_grad=True),
        mask=flags([[1, 1, 1, 0]]),
        vf_coef=0.6,
        ent_coef=0.2,
    )
    actor, critic, entropy = (2.5 + 0.5) / 3, (6.25 + 1) / 3, 0.6 / 3
    trial.expect(
        actor + 0.6 * critic - 0.2 * entropy,
        [
            (
                actor + 0.3 * critic - 0.1 * entropy,
                "Use `vf_coef` and `ent_coef`, whatever they are.",
            ),
            ((3 + 0.6 * 7.25 + 0.2 * 0.3) / 2, ZERO_AS_PADDING),
        ],
    )
    trial.expect_gradient("value", [[-1, 0.4, 0, 0]])  # 0.6 * 2 * -advantage / 3


CHECKS = {
    "07.td_errors": td_errors,
    "07.advantages": advantages,
    "07.a2c_loss": a2c_loss,
}
