"""Lesson 17: planning."""

from math import log, sqrt
from types import SimpleNamespace

import numpy as np

from .assertions import BOOTSTRAP_AFTER_TERMINATION, ON_PAPER, Answer, Mistakes
from .numpy_assertions import NO_DISCOUNT, OVERWRITTEN, WRONG_DIRECTION, Case, compare

Q = np.array([[0.0, 2], [4, -1], [-8, -4]])
MODEL = {(0, 1): (1.5, 1, False), (1, 0): (-1, 2, False), (1, 1): (3, 0, True)}


def _with(changes: dict[tuple[int, int], float]) -> list[list[float]]:
    """`Q`, with these entries changed."""
    return [[changes.get((s, a), Q[s, a]) for a in range(2)] for s in range(3)]


def plan(answer: Answer) -> None:
    def case(*pairs: tuple[int, int], alpha: float = 0.5, gamma: float = 0.5) -> Case:
        return Case(answer, ("Q",), Q=Q, model=MODEL, pairs=list(pairs), alpha=alpha, gamma=gamma)

    # The target is 1.5 + 0.5 * 4 = 3.5.
    mistakes = {
        3.75: NO_DISCOUNT,
        1.75: "The target is the reward alone. Add the discounted value of the next state.",
        1.5: "The target takes the same action in the next state. Take the best one.",
        1.25: WRONG_DIRECTION,
        2.25: "The maximum is over this state's actions. Take it in the next state.",
        3.5: OVERWRITTEN,
    }
    case((0, 1)).expect_argument(
        "Q", _with({(0, 1): 2.75}), [(_with({(0, 1): q}), text) for q, text in mistakes.items()]
    )
    case((1, 1)).expect_argument(
        "Q", _with({(1, 1): 1}), [(_with({(1, 1): 1.5}), BOOTSTRAP_AFTER_TERMINATION)]
    )
    # Q[1, 0] moves towards -1 + 0.75 * -4, to 2 and then to 0.5. The last target is 1.875.
    stale = "An update does not see the ones before it. Go through `pairs` in order, one by one."
    case((1, 0), (1, 0), (0, 1), alpha=0.25, gamma=0.75).expect_argument(
        "Q",
        _with({(1, 0): 0.5, (0, 1): 1.96875}),
        [
            (_with({(1, 0): 2}), "Only the first pair is used. Make one update for each."),
            (_with({(0, 1): 2.625}), "Only the last pair is used. Make one update for each."),
            (_with({(1, 0): 0.5, (0, 1): 2.625}), stale),
            (_with({(1, 0): 2, (0, 1): 2.625}), stale),
        ],
    )


def uct_scores(answer: Answer) -> None:
    totals, visits = np.array([3, -2, 0.5]), np.array([4.0, 16, 1])
    means, root = np.array([0.75, -0.125, 0.5]), np.array([1 / 2, 1 / 4, 1])  # of 1 / n
    bonus = sqrt(log(22)) * root
    Case(answer, totals=totals, visits=visits, parent_visits=22, c=0.5).expect(
        means + bonus / 2,
        [
            (totals + bonus / 2, "The first term is the total. Divide it by the visits."),
            (means, "The exploration bonus is missing."),
            (means - bonus / 2, "The bonus is subtracted, which punishes the least known moves."),
            (means + bonus, "The constant `c` is missing."),
            (means + bonus**2 / 2, "The square root is missing."),
            (means + sqrt(22) * root / 2, "The logarithm of the parent's visits is missing."),
            (means + sqrt(log(22)) * root**2 / 2, "The child's visits belong under the root too."),
            (means + 1 / bonus / 2, "The fraction under the root is upside down."),
            (means + bonus * sqrt(0.5), "`c` is under the square root. It belongs in front."),
            (
                -means + bonus / 2,
                "The totals are already for the player who chooses. Keep the sign.",
            ),
            (2, "This is the best child. Return the scores of all the children."),
        ],
    )
    Case(answer, totals=np.array([-1.0]), visits=np.array([2.0]), parent_visits=9, c=2).expect(
        [-0.5 + 2 * sqrt(log(3))]
    )


def back_up(answer: Answer) -> None:
    def expect(n: int, result: float, changes: list[float], mistakes: Mistakes = ()) -> None:
        path = [SimpleNamespace(visits=5 - i, total=2.0 - i) for i in range(n)]
        answer(list(path), result)
        given = f"Given a path of {n} nodes and the result {result:g}, from the root down,"
        uncounted = "Each node on the path needs exactly one more visit, the root included."
        visits = [node.visits - (5 - i) for i, node in enumerate(path)]
        compare(visits, [1] * n, [], f"{given} the visits change by", uncounted)
        totals = [node.total - (2.0 - i) for i, node in enumerate(path)]
        compare(totals, changes, mistakes, f"{given} the totals change by", ON_PAPER)

    expect(
        3,
        1,
        [1, -1, 1],
        [
            ([1, 1, 1], "The sign never changes, so both players try to help the same one."),
            (
                [-1, 1, -1],
                "The signs are the wrong way round. The last node gets `result` as it is.",
            ),
            ([0, 0, 0], "The totals have not changed. Add the result to each node's `total`."),
            ([-1, -2, 1], "The totals are overwritten. Add the result to them."),
        ],
    )
    from_root = "The signs are counted from the root. Start at the last node, with `result` itself."
    expect(4, -1, [1, -1, 1, -1], [([-1, 1, -1, 1], from_root)])
    expect(2, 0, [0, 0])


CHECKS = {"17.plan": plan, "17.uct_scores": uct_scores, "17.back_up": back_up}
