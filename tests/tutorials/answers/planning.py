"""Lesson 17."""

from types import SimpleNamespace

import numpy as np

from ..inputs import coins, inputs, integer, numbers, rate, sizes
from .making import exercise, variants


@variants
def planning(
    Q,
    model,
    pairs,
    alpha,
    gamma,
    later=lambda Q, s, a, after: Q[after].max(),
    ends=bool,
    picks=list,
    source=np.asarray,
):
    values = source(Q)
    for s, a in picks(pairs):
        reward, after, terminated = model[s, a]
        target = reward + gamma * later(values, s, a, after) * (not ends(terminated))
        Q[s, a] = (1 - alpha) * Q[s, a] + alpha * target


exercise(
    "17.plan",
    planning(),
    (lambda *given: planning()(*given[:-1], 1), "discount is missing"),
    (lambda Q, model, pairs, alpha, gamma: planning()(Q, model, pairs, 1, gamma), "thrown away"),
    (planning(later=lambda Q, s, a, after: 0), "reward alone"),
    (planning(later=lambda Q, s, a, after: Q[after, a]), "Take the best one"),
    (planning(later=lambda Q, s, a, after: Q[s].max()), "in the next state"),
    (planning(ends=lambda terminated: False), "goes on after a termination"),
    (planning(picks=lambda pairs: pairs[:1]), "Only the first pair"),
    (planning(picks=lambda pairs: pairs[-1:]), "Only the last pair"),
    (planning(source=np.copy), "does not see the ones before"),
)


@inputs("17.plan")
def _():
    n, a = sizes()
    pairs = [(integer(0, n - 1), integer(0, a - 1)) for _ in range(integer(1, 6))]
    model = {pair: (numbers(1).item(), integer(0, n - 1), coins(1).item()) for pair in pairs}
    return numbers(n, a).double().numpy(), model, pairs, rate(), rate()


@variants
def scoring(totals, visits, parent_visits, c, bonus=lambda n, N, c: c * (np.log(N) / n) ** 0.5):
    return [total / n + bonus(n, parent_visits, c) for total, n in zip(totals, visits, strict=True)]


exercise(
    "17.uct_scores",
    scoring(),
    (lambda totals, visits, *rest: scoring()(totals * visits, visits, *rest), "is the total"),
    (lambda totals, *rest: scoring()(-totals, *rest), "Keep the sign"),
    (lambda *given: np.argmax(scoring()(*given)), "the best child"),
    (scoring(bonus=lambda n, N, c: 0), "bonus is missing"),
    (scoring(bonus=lambda n, N, c: -c * np.sqrt(np.log(N) / n)), "is subtracted"),
    (scoring(bonus=lambda n, N, c: np.sqrt(np.log(N) / n)), "`c` is missing"),
    (scoring(bonus=lambda n, N, c: c * np.log(N) / n), "square root is missing"),
    (scoring(bonus=lambda n, N, c: c * np.sqrt(N / n)), "logarithm"),
    (scoring(bonus=lambda n, N, c: c * np.sqrt(np.log(N)) / n), "under the root too"),
    (scoring(bonus=lambda n, N, c: np.sqrt(c * np.log(N) / n)), "belongs in front"),
)


@inputs("17.uct_scores")
def _():
    visits = np.array(sizes(integer(1, 5)), dtype=float)
    return numbers(len(visits)).double().numpy(), visits, int(visits.sum()) + 1, 2 * rate()


@variants
def backing_up(path, result, sign=lambda i, n: (-1) ** (n - 1 - i), keeps=1, first=0):
    for i in range(first, len(path)):
        path[i].total = keeps * path[i].total + sign(i, len(path)) * result
        path[i].visits += 1


exercise(
    "17.back_up",
    backing_up(),
    (backing_up(first=1), "the root included"),
    (backing_up(sign=lambda i, n: 1), "sign never changes"),
    (backing_up(sign=lambda i, n: (-1) ** (n - i)), "wrong way round"),
    (backing_up(sign=lambda i, n: (-1) ** i), "counted from the root"),
    (backing_up(sign=lambda i, n: 0), "have not changed"),
    (backing_up(keeps=0), "are overwritten"),
)


def statistics(answer, rows, result):
    path = [SimpleNamespace(visits=visits, total=total) for visits, total in rows]
    answer(path, result)
    return [vars(node) for node in path]


@inputs("17.back_up", call=statistics)
def _():
    return [(integer(0, 9), integer(-5, 5)) for _ in range(integer(1, 6))], integer(-1, 1)
