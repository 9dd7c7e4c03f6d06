"""Lesson 09: learning from replay."""

import torch

from .assertions import ZERO_REWARD_AS_PADDING, Answer, CheckFailed, Trial, flags, floats

_TIMES_THE_MASK = (
    "Multiplying by the mask gives illegal actions a value of 0, which beats every negative one. "
    "Give them minus infinity."
)
_FINITE_PENALTY = "A finite penalty loses to a legal value that is lower. Use minus infinity."


def best_legal(answer: Answer) -> None:
    trial = Trial(
        answer,
        q=floats([[9, 2, 1], [-3, 5, -1], [4, 6, 8]]),
        legal=flags([[0, 1, 1], [1, 0, 1], [1, 1, 0]]),
    )
    trial.expect(
        [1, 2, 1],
        [
            ([0, 1, 2], "An illegal action wins: the mask is missing, or inverted."),
            ([1, 1, 1], _TIMES_THE_MASK),
            ([2, -1, 6], "These are the best values. Return the actions, with argmax."),
            ([0, 1, 1], "This counts among the legal actions alone. Keep each action's number."),
            ([2, 2, 0], "This is the best row for each action. Take the argmax along axis 1."),
            ([2, 0, 0], "This is the worst legal action."),
        ],
    )
    if trial.tensor([3]).dtype != torch.int64:
        raise CheckFailed(f"The actions are {trial.result.dtype}. Make them int64, with .long().")
    Trial(answer, q=floats([[0, -1e30]]), legal=flags([[0, 1]])).expect(
        [1], [([0], _FINITE_PENALTY)]
    )
    Trial(
        answer,
        q=floats([[0.4, 0.1, 0.4, 0.3], [5, -1, 0, -2]]),
        legal=flags([[0, 1, 1, 1], [0, 1, 1, 1]]),
    ).expect(
        [2, 2],
        [
            ([0, 2], "An illegal action wins by a tie with the best value. Use the masked argmax."),
            ([2, 1], "A legal action can have a value of 0. Only `legal` says what is allowed."),
        ],
    )


def q_target(answer: Answer) -> None:
    # The online network picks action 1 in the first two rows. The third has terminated.
    trial = Trial(
        answer,
        reward=floats([1, 2, 3]),
        discount=floats([0.9, 0.5, 0]),
        online_q=floats([[9, 2, 1], [-4, -2, 7], [1, 2, 3]], requires_grad=True),
        target_q=floats([[8, 3, 5], [-2, -6, 4], [5, 5, 5]], requires_grad=True),
        legal=flags([[0, 1, 1], [1, 1, 0], [1, 1, 1]]),
    )
    trial.expect(
        [3.7, -1, 3],
        [
            (
                [5.5, 1, 3],
                "The target network selects too, which is the plain maximum. Use `online_q`.",
            ),
            (
                [2.8, 1, 3],
                "The online network evaluates too. Take the action's value from `target_q`.",
            ),
            ([1.9, 0, 3], "The roles are swapped: `online_q` selects, and `target_q` evaluates."),
            ([8.2, 4, 3], "The choice includes illegal actions, whose values nothing corrects."),
            ([3.7, 4, 3], _TIMES_THE_MASK),
            ([4, -4, 8], "The discount is missing."),
            ([2.7, -3, 0], "The reward is missing."),
        ],
    )
    if trial.gradient("target_q").any():
        raise CheckFailed("The target is not detached. It must stay fixed while Q moves to it.")
    Trial(
        answer,
        reward=floats([1]),
        discount=floats([0]),
        online_q=floats([[1, 2]]),
        target_q=floats([[3, 4]]),
        legal=flags([[0, 0]]),
    ).expect(
        [1],
        [
            (
                [torch.nan],
                "When a game is over no action may be legal, and minus infinity times 0 is NaN. "
                "Mask only the values that choose.",
            )
        ],
    )
    Trial(
        answer,
        reward=floats([-1.5, 0]),
        discount=floats([0.5, 1]),
        online_q=floats([[0.1, 0.2], [0, -1e30]]),
        target_q=floats([[4, -2.5], [7, 1.5]]),
        legal=flags([[1, 1], [0, 1]]),
    ).expect([-2.75, 1.5], [([-2.75, 7], _FINITE_PENALTY)])


def n_step_rewards(answer: Answer) -> None:
    Trial(answer, reward=floats([[1, 2, 3, 4, 5]]), gamma=0.5, n=3).expect(
        [[2.75, 4.5, 6.25, 6.5, 5]],
        [
            ([[6, 9, 12, 9, 5]], "The discount is missing."),
            ([[3.5, 5.5, 7.5, 6.5, 5]], "Later rewards are discounted once. Use gamma**k."),
            ([[1, 2, 3, 4, 5]], "This is each step's own reward alone. Add the next n - 1 too."),
            ([[2, 3.5, 5, 6.5, 5]], "This adds n - 1 rewards."),
            ([[3.25, 5.125, 6.25, 6.5, 5]], "This adds n + 1 rewards. The step's own is one of n."),
            ([[3.5625, 5.125, 6.25, 6.5, 5]], "This is the whole return. Stop after n rewards."),
            ([[2.75, 4.5, 6.25, 6.75, 6]], "The sum wraps round to the episode's start."),
            (
                [[2.75, 4.5, 6.25, 0, 0]],
                "The last n - 1 steps are left out, and they are often the ones that win or lose.",
            ),
        ],
    )
    for n, right in [(1, [[1, -10], [2.5, 0]]), (4, [[-8, -10], [2.5, 0]])]:
        Trial(answer, reward=floats([[1, -10], [2.5, 0]]), gamma=0.9, n=n).expect(right)
    Trial(answer, reward=floats([[1, 0, 4, 0], [0, 0, 8, 0]]), gamma=0.5, n=3).expect(
        [[2, 2, 4, 0], [2, 4, 8, 0]], otherwise=ZERO_REWARD_AS_PADDING
    )


CHECKS = {
    "09.best_legal": best_legal,
    "09.q_target": q_target,
    "09.n_step_rewards": n_step_rewards,
}
