"""Lesson C: learning from experience."""

from typing import NamedTuple

import numpy as np

from .assertions import Answer, Mistakes
from .numpy_assertions import (
    BOTH,
    NO_DISCOUNT,
    OVERWRITTEN,
    REWARD_DISCOUNTED,
    TARGET_AS_ERROR,
    TERMINATED,
    TRUNCATED,
    WRONG_DIRECTION,
    Case,
)


class Step(NamedTuple):
    """The same fields as the lesson's own `Step`."""

    state: int
    action: int
    reward: float
    next_state: int
    terminated: bool = False
    truncated: bool = False


V = np.array([2.0, 4, -2, 10])
Q = np.array([[-10.0, -2, 4], [6, 8, 12], [-6, -4, -8], [20, 14, 0]])

REWARD_ALONE = "The target is the reward alone, although the episode goes on. Add what follows."
PAST_TERMINATION = (
    "The target looks past a termination. Nothing follows one: it is the reward alone."
)
TRUNCATION_AS_TERMINATION = (
    "A truncation is treated as a termination. The task could have gone on, so the next state's "
    "value still counts."
)
BOTH_FLAGS = "When both flags are true, the episode has terminated: the target is the reward alone."
CURRENT_STATE_ROW = "This reads the row of the state that was left. Take the next state's."
ERROR_AS_TARGET = "This is the TD error. Return the target, without subtracting the old estimate."


def monte_carlo_update(answer: Answer) -> None:
    episode = [Step(1, 0, 4.0, 0), Step(0, 1, 0.0, 2), Step(2, 1, 8.0, 3, *TERMINATED)]
    Case(answer, ("V",), V=V, episode=episode, alpha=0.25, gamma=0.5).expect_argument(
        "V",
        [2.5, 4.5, 0.5, 10],  # the returns from the three steps are 6, 4 and 8
        [
            ([3.5, 6, 0.5, 10], NO_DISCOUNT),
            ([1.5, 4, 0.5, 10], "The target is one reward. Take the return from that step on."),
            ([3, 4.5, 0, 10], "Every state gets the whole return. Earlier rewards do not count."),
            ([2, 4, 0.75, 10], "This sums the rewards so far. Go backwards, to sum those to come."),
            ([3.5, 4, -1.5, 10], "A step's own reward is missing. Add it to G before the update."),
            ([3, 4, -0.5, 9.5], "The next state is updated. A return belongs to the state left."),
            ([4, 6, 8, 10], OVERWRITTEN),
            ([3, 5.5, 0, 10], TARGET_AS_ERROR),
            ([1.5, 3.5, -4.5, 10], WRONG_DIRECTION),
        ],
    )
    episode = [Step(0, 0, -2.5, 0), Step(0, 1, -8.0, 1, *TERMINATED)]
    case = Case(answer, ("V",), V=np.array([0.0, 1]), episode=episode, alpha=0.5, gamma=1.0)
    if not case.argument_equals("V", [-6.625, 1]):  # also right: updating the first visit first
        once = "A state that is visited twice is updated once. Update it at every visit."
        case.expect_argument("V", [-7.25, 1], [([-5.25, 1], once), ([-4, 1], once)])


def td_update(answer: Answer) -> None:
    def learn(step: Step, alpha: float = 0.25, gamma: float = 0.5) -> Case:
        return Case(answer, ("V",), V=V, step=step, alpha=alpha, gamma=gamma)

    bootstrapped, terminal = [2, 4, 0.5, 10], [2, 4, -0.75, 10]  # the targets are 8 and 3
    learn(Step(2, 1, 3.0, 3)).expect_argument(
        "V",
        bootstrapped,
        [
            (terminal, REWARD_ALONE),
            ([2, 4, 1.75, 10], NO_DISCOUNT),
            ([2, 4, 0.125, 10], REWARD_DISCOUNTED),
            ([2, 4, -1, 10], "The target uses this state's own value. Take the next state's."),
            ([2, 4, -2, 9.5], "The next state is updated. Update the state that was left."),
            ([2, 4, 8, 10], OVERWRITTEN),
            ([2, 4, 0, 10], TARGET_AS_ERROR),
            ([2, 4, -4.5, 10], WRONG_DIRECTION),
        ],
    )
    learn(Step(2, 1, 3.0, 3, *TERMINATED)).expect_argument(
        "V", terminal, [(bootstrapped, PAST_TERMINATION)]
    )
    learn(Step(2, 1, 3.0, 3, *TRUNCATED)).expect_argument(
        "V", bootstrapped, [(terminal, TRUNCATION_AS_TERMINATION)]
    )
    learn(Step(2, 1, 3.0, 3, *BOTH)).expect_argument("V", terminal, [(bootstrapped, BOTH_FLAGS)])
    learn(Step(0, 1, 0.0, 2), 0.5, 0.75).expect_argument("V", [0.25, 4, -2, 10])
    learn(Step(1, 0, -1.5, 0, *TERMINATED), 0.5, 0.75).expect_argument("V", [2, 1.25, -2, 10])


def sarsa_target(answer: Answer) -> None:
    mistakes = [
        (9, "This is Q-learning's target. SARSA takes the action that is played next."),
        (6, "This repeats the step's own action. Take `next_action`."),
        (2, CURRENT_STATE_ROW),
        (11, NO_DISCOUNT),
        (5.5, REWARD_DISCOUNTED),
        (17, ERROR_AS_TARGET),
    ]
    _check_every_ending(answer, 7, mistakes)
    Case(answer, Q=Q / 8, step=Step(3, 0, 0.0, 2), next_action=0, gamma=0.8).expect(-0.6)


def q_learning_target(answer: Answer) -> None:
    mistakes = [
        (7, "This is SARSA's target. Q-learning takes the best next action, played or not."),
        (4, "This adds the best action's number. Add its value: max, not argmax."),
        (6, "This is the worst next action, or the step's own. Take the best."),
        (13, "The max is over the whole table. Take it over the next state's row."),
        (5, CURRENT_STATE_ROW),
        (15, NO_DISCOUNT),
        (7.5, REWARD_DISCOUNTED),
        (19, ERROR_AS_TARGET),
    ]
    _check_every_ending(answer, 9, mistakes)
    Case(answer, Q=Q / 8, step=Step(3, 0, 0.0, 2), next_action=0, gamma=0.8).expect(
        -0.4, [(0, "The best next value may be negative, and it counts after a reward of 0 too.")]
    )


def _check_every_ending(answer: Answer, bootstrapped: float, mistakes: Mistakes) -> None:
    """Check a target on a step that pays 3. It should be `bootstrapped` unless it terminates."""

    def target(*ending: bool, reward: float = 3.0) -> Case:
        return Case(answer, Q=Q, step=Step(0, 0, reward, 1, *ending), next_action=1, gamma=0.5)

    target().expect(bootstrapped, [(3, REWARD_ALONE), *mistakes])
    target(*TERMINATED).expect(
        3,
        [(bootstrapped, PAST_TERMINATION), (0, "The step that terminates still pays its reward.")],
    )
    target(*TRUNCATED).expect(bootstrapped, [(3, TRUNCATION_AS_TERMINATION)])
    target(*BOTH).expect(3, [(bootstrapped, BOTH_FLAGS)])
    target(*TERMINATED, reward=-1.5).expect(-1.5)
    target(reward=-1.5).expect(bootstrapped - 4.5)


CHECKS = {
    "C.monte_carlo_update": monte_carlo_update,
    "C.td_update": td_update,
    "C.sarsa_target": sarsa_target,
    "C.q_learning_target": q_learning_target,
}
