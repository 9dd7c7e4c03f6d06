"""Lesson 11: your own experiment."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from torch import Tensor

from .assertions import Answer, CheckFailed, Trial, floats

_DAY = "The two numbers are the new stock and the reward."


def shop(answer: Answer) -> None:
    def day(stock: int, customers: int, order: int) -> Tensor:
        env, visits = answer(), []

        def draw_customers() -> int:
            visits.append(customers)
            return customers

        env.reset(seed=0)
        env.stock, env.customers = stock, draw_customers
        result = env.step(np.int64(order))
        if not isinstance(result, tuple) or len(result) != 5:
            raise CheckFailed("Return five things: frame, reward, terminated, truncated and info.")
        frame, reward, terminated, truncated, info = result
        if len(visits) != 1:
            raise CheckFailed("Call `self.customers()` once a day: each call draws a new number.")
        if terminated or truncated:
            raise CheckFailed("The shop never closes, even when it is empty. Both flags are False.")
        if not isinstance(info, dict):
            raise CheckFailed("The last thing to return is the info, a dict. It may be empty.")
        if not np.array_equal(frame, env.frame()):
            raise CheckFailed("Return `self.frame()`, made after the stock has changed.")
        return floats([env.stock, reward])

    Trial(day, stock=5, customers=2, order=1).expect(
        [4, 5],
        [
            ([5, 5], "The stock has not changed. Assign the new one to `self.stock`."),
            ([6, 5], "The crates that were sold are still in the stock."),
            ([4, 6], "The order is not paid for. Each crate costs 1."),
        ],
        note=_DAY,
    )
    Trial(day, stock=1, customers=3, order=4).expect(
        [4, -1],
        [([2, 5], "This sells crates that are not there. The order only arrives at night.")],
        note=_DAY,
    )
    Trial(day, stock=7, customers=1, order=5).expect(
        [8, -2],
        [
            ([11, -2], "The shelf holds only 8, and a larger stock has no frame."),
            ([7, -2], "The order is cut to fit before the sale. It arrives afterwards."),
            ([8, 1], "Crates that do not fit on the shelf must still be paid for."),
        ],
        note=_DAY,
    )
    Trial(day, stock=2, customers=3, order=0).expect([0, 6], note=_DAY)


def probe_values(answer: Answer) -> None:
    def values(gamma: float) -> Tensor:
        result = answer(gamma)
        if not isinstance(result, Sequence | np.ndarray | Tensor) or len(result) != 3:
            raise CheckFailed("Return a list of three numbers: TwoArms, Forever and TwoRoads.")
        return floats([float(value) for value in result])

    patient = 2.580175  # 3 * 0.99**15
    Trial(values, gamma=0.99).expect(
        [2, 100, patient],
        [
            ([1.5, 100, patient], "On TwoArms the best policy always takes the better action."),
            ([1.98, 100, patient], "The first reward must not be discounted."),
            (
                [2, 4.900995, patient],
                "Forever's time limit is not part of the task: rewards go on.",
            ),
            ([2, 100, 3], "On TwoRoads the late reward must be discounted."),
            ([2, 100, 2.554373], "The 16th step comes 15 steps after the first: use gamma**15."),
        ],
    )
    Trial(values, gamma=0.5).expect(
        [2, 2, 1], [([2, 2, 3 / 2**15], "With so small a gamma, the quick road is the better one.")]
    )
    # 3 * 0.92**15 is 0.86, and 3 * 0.94**15 is 1.19.
    for gamma, right in [(0.92, [2, 12.5, 1]), (0.94, [2, 50 / 3, 1.185875])]:
        Trial(values, gamma=gamma).expect(
            right,
            otherwise="Which road is better depends on gamma. Value both, and take the larger.",
        )


def p_value(answer: Answer) -> None:
    # All ten ways to give two of the scores to a. The means then differ by 5 (sum of a - 6) / 6.
    # The sums are 1, 2, 3, 9, 3, 4, 10, 5, 11 and 12. The observed sum is 1, and three of the ten
    # are at least that far from 6.
    scores = [0, 1, 2, 3, 9]
    splits = [[*a, *(x for x in scores if x not in a)] for a in combinations(scores, 2)]
    Trial(answer, a=floats([0, 1]), b=floats([2, 3, 9]), shuffled=floats(splits)).expect(
        0.3,
        [
            (0.1, "This looks in one direction only, or leaves out the ties. Both count."),
            (1, "The observed difference needs its absolute value, as the shuffled ones do."),
            (0.2, "The shuffles' differences need their absolute value too."),
            (0.7, "This is the share of smaller differences. Count those as large, or larger."),
            (0.9, "This is the share of smaller differences. Count those as large, or larger."),
            (4 / 11, "Some books add 1 to the count and to the total. Here, take the plain share."),
            (3, "This is a count. Divide it by the number of shuffles."),
        ],
    )
    Trial(
        answer,
        a=floats([-2, -1, 0]) / 4,
        b=floats([-3]) / 4,
        shuffled=floats([[-2, -1, 0, -3], [-3, -1, 0, -2], [-3, -2, 0, -1], [0, -1, -3, -2]]) / 4,
    ).expect(
        0.25,  # the differences are 1/2, 1/6, -1/6 and 1/6
        [(0.5, "The rows are split in the middle. The first `len(a)` scores are a'.")],
    )
    Trial(
        answer,
        a=floats([0.1]),
        b=floats([-0.3, -0.7]),
        shuffled=floats([[0.1, -0.3, -0.7], [-0.3, -0.7, 0.1], [-0.7, 0.1, -0.3]]),
    ).expect(
        2 / 3,  # the differences are 0.6, 0 and -0.6, but the last is rounded to less
        [(1 / 3, "Rounding has broken a tie. Lower the observed difference by 1e-6.")],
    )


CHECKS = {
    "11.shop": shop,
    "11.probe_values": probe_values,
    "11.p_value": p_value,
}
