"""The stages that train on probes: the values to learn, and the mistakes behind other results.

A learned value is never exact, so each mistake is recognised by a range of values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..assertions import BOOTSTRAP_AFTER_TERMINATION, TRUNCATION_AS_TERMINATION, Answer, CheckFailed
from . import probes
from .training_runs import Assignment

TOLERANCE = 0.2
MIN_PROBABILITY = 0.7

_NOT_CONVERGED = (
    "If the earlier stages pass, learning may be too slow for this budget, or too noisy at its "
    "end: make more updates, and let the step size shrink."
)
_ON_POLICY = (
    "The first state's value includes the cost of later exploratory actions. Its target must take "
    "the best next action, not the one that was played (that is SARSA), nor a mean."
)


class NotLearned(CheckFailed):
    """Raised when an answer finishes training without having learned a probe's values or policy."""


def reward(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.REWARD).values
    value = values[0]
    too_high = f"{BOOTSTRAP_AFTER_TERMINATION} The target of that step is its reward alone."
    if assignment.one_hot:
        too_high += " If yours is, see that `zero_grad()` comes before every `backward()`."
    else:
        too_high += (
            " If yours is, add a fraction of the error, target minus estimate, to the table."
        )
    _expect(
        values,
        [2],
        [
            (
                not assignment.one_hot and value in (0, 1),
                "The reward never reaches the value, or only a whole number of it does. Learn from "
                "the step that ends an episode too, and see that the table holds floats: an array "
                "of integers rounds every update.",
            ),
            (
                assignment.has_actor and 2 < value < 4,
                "The value is too high. If the advantage is not detached, the actor's loss pushes "
                "the critic up. If it is, see that nothing is added after a termination, and "
                "that `zero_grad()` comes before every `backward()`.",
            ),
            (value > 2, too_high),
            (
                _near(value, 1.5, 0.05),
                "The step's own reward seems to be discounted. Only what follows it is.",
            ),
            (
                assignment.one_hot and (_near(value, 0.5, 0.05) or _near(value, 1, 0.05)),
                "The rewards seem to be scaled or clipped. Give values in the environment's units.",
            ),
            (
                value < 0.45,
                "The reward never reaches the value. Learn from the step that ends an episode too, "
                "with the reward that this step returned, and move towards the target.",
            ),
        ],
        "The value has not converged to the reward yet. Make more updates or larger ones, and see "
        "that you return what you trained.",
    )
    values = assignment.probe(answer, probes.OTHER_REWARD).values
    _expect(values, [1], [], "When the probe pays 1 in place of 2, the value does not follow it.")


def observation(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.OBSERVATION).values
    mixed = "Both states get much the same value. Keep the observation that `reset` returns."
    if assignment.one_hot:
        mixed += (
            " And compare the shapes in your loss: [N, 1] minus [N] is [N, N], which fits every "
            "value to the mean of all targets."
        )
    else:
        mixed += " And give each state a row of its own: `[[0] * n] * m` is one list, m times."
    _expect(
        values,
        [-1, 1],
        [
            (
                _near(values, [1, -1], 0.4),
                "The values are swapped. A reward belongs to the state before the step, not to "
                "the one that the step returns.",
            ),
            (
                assignment.one_hot and _near(values, [0, 1], 0.02),
                "No value is below zero. The last layer must have no activation function.",
            ),
            (_near(values[0], values[1], 1), mixed),
        ],
    )


def discount(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.DISCOUNT).values
    stuck = "The reward is not passed back to earlier states. Add the next state's value."
    if assignment.has_target_network:
        stuck += " Is the target network ever updated?"
    if not assignment.has_actor:
        stuck += " That value is a `max`, not an `argmax`."
    _expect(
        values,
        [0.72, 1.2, 2],
        [
            (
                values.min() > 1.4,
                "The discount is missing, or is a number of your own. Use the argument `gamma`.",
            ),
            (
                _near(values, [0.26, 0.72, 2], 0.15),
                "The discount is applied twice per step.",
            ),
            (
                _near(values, [1.2, 1.2, 2], 0.15),
                "Both earlier states get the last one's value, discounted once. Discount at every "
                "step, and take any maximum over one state's actions, not over a whole table or "
                "batch.",
            ),
            (values[1] < 0.65 and _near(values[2], 2), stuck),
            (
                0.05 < values[2] < 1.7 and _near(2 * values / values[2], [0.72, 1.2, 2], 0.15),
                "All values are too small by the same factor. If you scale the critic's output or "
                "the rewards, return a function that gives values in the environment's units.",
            ),
            (
                values[2] < 0.5,
                "The last state is never learned about. After each step, go on from the state "
                "that it returned.",
            ),
        ],
    )


def negative_values(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.NEGATIVE).values
    floored = (
        "When the last state pays -2, the earlier ones do not follow it below 0. The best next "
        "value may be negative: do not start the search for a maximum from 0."
    )
    _expect(values, [-0.72, -1.2, -2], [(_near(values, [0, 0, -2]), floored)])


def chance(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.CHANCE).values
    _expect(
        values,
        [0, 1, -1],
        [
            (
                assignment.one_hot and 0.6 < values[1] - values[2] < 1.6,
                "The later values are pulled towards the earlier one, so the target seems to get a "
                "gradient. Detach it, or compute it under `torch.no_grad()`.",
            ),
            (
                _near(values[1:], [1, -1]),
                "The first state's value follows the last few episodes, where it should average "
                "many. Use a smaller step size, or one that shrinks.",
            ),
        ],
        tolerance=[0.7, TOLERANCE, TOLERANCE],  # a constant step size leaves the first one noisy
    )


def truncation(assignment: Assignment, answer: Answer) -> None:
    values = assignment.probe(answer, probes.TRUNCATION).values
    slow = f"State 1 builds on its own value, which takes many rounds. {_NOT_CONVERGED}"
    if assignment.has_target_network:
        slow += " Update the target network ten times or more."
    lost = (
        "The truncated step is left out, or its target reaches into the next episode. "
        "Bootstrap from the observation that `step` returned, not from that of `reset`."
    )
    if assignment.has_actor:
        lost += " If you normalise advantages, compute the targets first."
    _expect(
        values,
        [-1, 2, -1.5, 1],
        [
            (
                values[3] > 1.5,
                "A step that is both terminated and truncated gets a bootstrap. The termination "
                "counts: nothing follows it.",
            ),
            (_near(values[1], 1, 0.25), TRUNCATION_AS_TERMINATION),
            (values[1] < 0.75, lost),
        ],
        slow,
    )


def action_values(assignment: Assignment, answer: Answer) -> None:
    q = assignment.probe(answer, probes.ACTION).preferences
    _expect(
        q,
        [[0, -1, 1], [1, 0, -1]],
        [
            (
                _near(q, q.mean(1, keepdims=True), 0.1),
                "All actions of a state get the same value. Update only the action that was taken.",
            )
        ],
        "Some action's value is wrong. Explore, so that every action is tried often, and update "
        "the action that was taken, which need not be the greedy one.",
        what="action values",
    )


def off_policy(assignment: Assignment, answer: Answer) -> None:
    q = assignment.probe(answer, probes.OFF_POLICY).preferences
    advice = _ON_POLICY
    if assignment.has_target_network:
        advice += " The rewards of several steps bring those mistakes in too: use one step."
    _expect(
        q,
        [[1.5, 1.5, 1.5], [-4, 2, -4]],
        [(q[0].min() < 1.5 - TOLERANCE and _near(q[1, 1], 2), advice)],
        tolerance=[[TOLERANCE] * 3, [2, TOLERANCE, 2]],  # the bad actions are seldom tried
        what="action values",
    )


def cliff(assignment: Assignment, answer: Answer) -> None:
    """Make bad actions so costly that SARSA is detected even if it ends with a small epsilon."""
    q = assignment.probe(answer, probes.CLIFF).preferences
    what = "first state's action values, when the blunders pay -400"
    _expect(q[0], [1.5] * 3, [(q[0].min() < 1.5 - TOLERANCE, _ON_POLICY)], what=what)


def action_choice(assignment: Assignment, answer: Answer) -> None:
    policy = _softmax(assignment.probe(answer, probes.ACTION).preferences)
    if policy[[0, 1], [2, 0]].min() >= MIN_PROBABILITY:
        return
    if policy[[0, 1], [1, 2]].mean() > 0.45:
        advice = "The actor prefers the worst actions. The sign of its loss is flipped."
    elif policy.max() < MIN_PROBABILITY:
        advice = (
            "The actor has hardly moved. See that the optimizer has its parameters, that the "
            "log-probability is that of the action that was played, with a gradient and the "
            "advantage's shape, and that the entropy bonus is small."
        )
    else:
        advice = (
            "The actor has settled on a poor action, or has not converged yet. Sample the actions, "
            "play with the latest weights, and try another learning rate."
        )
    raise _wrong_policy(advice, policy, "action 2 in state 0, and action 0 in state 1,")


def patience(assignment: Assignment, answer: Answer) -> None:
    policy = _softmax(assignment.probe(answer, probes.PATIENCE).preferences)
    if policy[[0, 1], [1, 0]].min() < MIN_PROBABILITY:
        advice = (
            "The actor does not wait for the larger reward. Its advantage must count what follows "
            "a step, not that step's reward alone. If it does, the actor may have settled before "
            "the critic was accurate: give the critic the higher learning rate."
        )
        raise _wrong_policy(advice, policy, "action 1 in state 0, and action 0 in state 1,")


def _expect(
    learned: Any,
    right: Any,
    mistakes: Sequence[tuple[Any, str]],
    otherwise: str = _NOT_CONVERGED,
    *,
    tolerance: Any = TOLERANCE,
    what: str = "values of the states",
) -> None:
    """Fail unless `learned` is near `right`, with the first of the `mistakes` that is true."""
    if not _near(learned, right, tolerance):
        advice = next((message for applies, message in mistakes if applies), otherwise)
        raise NotLearned(
            f"{advice}\n\nAs the {what}, you learned\n    {_text(learned)}\n"
            f"in place of\n    {_text(right)}\ngive or take {_text(tolerance)}."
        )


def _wrong_policy(advice: str, policy: Any, best: str) -> NotLearned:
    return NotLearned(
        f"{advice}\n\nYour policy, with a row for each state, is\n    {_text(policy)}\n"
        f"but {best} should have a probability of {MIN_PROBABILITY} or more."
    )


def _near(values: Any, others: Any, tolerance: Any = TOLERANCE) -> bool:
    return bool((np.abs(np.subtract(values, others)) <= tolerance).all())


def _softmax(logits: Any) -> Any:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _text(values: Any) -> str:
    if np.ndim(values):
        return f"[{', '.join(map(_text, values))}]"
    return f"{round(float(values), 2) + 0.0:g}"  # adding 0.0 turns -0 into 0
