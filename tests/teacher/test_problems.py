"""Each problem's answers equal those worked out by hand, and a seed decides a class's numbers."""

import re
from math import e, log, sqrt

import pytest

from teacher.problems import POOL, show
from teacher.sheets import CORE, sheets

ROOT_2PI = log(sqrt(2 * 3.14159265))
BY_HAND = {  # the numbers, in the order of the arguments, and each part's result
    "A running average": (([4, 8, 6], 0.5), [[4, 6, 6], [2, 5, 5.5], [0.125, 0.25, 0.5]]),
    "Epsilon-greedy": (([1, 5, 2, 0], [8, 4, 0, 2], 0.2), [[0.05, 0.85, 0.05, 0.05], 3.9, 410]),
    "Regret": (([2, 7, 6], [3, 4, 5], 0.1), [20, 2, 200]),
    "Discounted returns": (([1, -2, 4, 8], 0.5, 4), [[2, 2, 8, 8], 7.5, 8]),
    "One step ahead": ((0.25, 16, -4, 2, 0.5), [[2, 0.5], [1.25, 2], 0.4]),
    "Value iteration": ((2, 10, 0.5), [[5, 15], [10, 20], 0.2]),
    "Monte Carlo and TD": (([2, 6, 8], [1, -2], 0.25, 0.5), [1.5, 2.5, [-2, 2]]),
    "SARSA and Q-learning": ((4, 1, [10, -2, 2], 0.5, 0.5), [2, 5, 5]),
    "The same data, two answers": ((6, 1, 4), [[0, 3], [3, 3], "That of TD"]),
    "Semi-gradient TD": (([1, -1], [3, 1], [4, 0], 5, 0.5), [[2, 4], [2.5, -0.5], 2]),
    "Divergence": ((4, 0.75, 0.5), [2, 1024, 0.25]),
    "Padding": (([2, 5, 3], [6, 1, 5]), [5, [3.2, 32 / 15], "The third, and no mask is needed"]),
    "The policy gradient": ((0.2, [5, 10]), [[6, 0.8], [-0.2, 0.8], [-1, 8, 0.8]]),
    "What a baseline removes": ((0.4, 10, 5), [[1.2, 40.56], [1.2, 0.24], 13]),
    "The reward-to-go": (([0, 2, 4], [5, 5, 5], 0.5, 3), [[2, 4, 4], 10 / 3 * log(2), 2]),
    "Bootstrapping": (([1, 2, 4], [3, 6, 9, 16], 0.5), [[4, 5], 2, [5, 1.25]]),
    "An episode ends inside a segment": (
        ([1, 2, 3, 4], [5, 8, 9, 12], 0.5),
        [[8, 10], [2, 2], [4, 6]],
    ),
    "A time limit taken for death": ((2, 4, 0.8), [10, 5, 0.6]),
    "Generalised advantage estimation": (
        ([1, 0, 4], [2, 6, 4, 8], 0.5, 0.5),
        [[2, -4, 4], [1.25, -3, 4], [2, 1]],
    ),
    "What memory is worth": ((0.25, 8, 4), [[-1, 5], 5, 3]),
    "Backpropagation through time": ((0.5, 4, [2, 1, 6, 5]), [[4, 3, 6, 8], 6, [0, 0.125]]),
    "Importance sampling": (([5, 8], 10), [[0.4, 1.6], 3, log(1.25)]),
    "PPO's clip": ((2, 0.5, [5, 1, 4, 10], 0.2), [[6, -2, 2, -8], 0.5, [0, -1, 4, 0]]),
    "A Gaussian policy": (([0, 2], 2, 2), [-0.5 - log(2) - ROOT_2PI, sqrt(e), 0.5]),
    "Double Q-learning": (([5, 9, 1], [2, 4, 8], 1, 0.5), [5, 3, 2]),
    "Overestimation": ((3, 4, 0.8), [3, 0, 12]),
    "Replay and target networks": ((32, 4, 200, 10, 3), [8, [10, 4], 300]),
    "The deterministic policy gradient": (([1, 3], 2, 0.1), [8, 2.6, 3]),
    "A soft update": (([8, 0], 0.5), [[4, 6], 1 / 1024, 7]),
    "A permutation test": (([1, 2, 6], [7, 9], 3), [5, 0.2, 0.1]),
    "The soft target": (([7, 5], 2, 0.5, 1, 0.5), [4, [3, 1], "It rises"]),
    "A squashed Gaussian": (
        (log(2) - 1, 0.5, 2),
        [0.6, -2 + log(2 / 0.64) - ROOT_2PI, [0.64, 1.28]],
    ),
    "Counting weights": ((8, 2, 3, 4), [[4, 6, 6], 216, 384 * 144 / 216]),
    "Rock, paper, scissors": (([1, 2, 1], [2, 3]), [[0.7, -0.3, -0.1], 0.7, [0.25, 0.5, 0.25]]),
    "Errors that compound": ((0.1, 3), [0.729, 0.6, 0.3]),
    "A preference": (([log(3), 1], [0, 1], 5), [0.75, [log(4), 0.75], 0]),
    "Advantages within a group": (([1, 3, 5], 0.5, 4), [[-1, 0, 1], -1, 0.125]),
    "The KL penalty": (([5, 2], 1), [[-0.6 - log(0.4), 0.6 - log(1.6)], log(1.25), e / (e + 4)]),
    "Direct Preference Optimization": (
        ([2 * log(3) - 3, -5], [-3, -5], 0.5),
        [[log(3), 0], log(4 / 3), -0.125],
    ),
    "Dyna": ((8, 0.5, 0.5), [[0, 0, 4], [0.25, 1, 4], [2, 4, 8]]),
    "Tree search": (
        ([1, 4, 16], [0, 2, 8], 1),
        [[1.74486, 1.37243, 0.93621], "It selects A, and C would be played", -0.5],
    ),
    "Implicit Q-learning": ((1, 4, 0.75, log(2), 12), [[12, 4], [0.125, 2], [1 / 17, 16 / 17, 0]]),
}


@pytest.mark.parametrize("problem", POOL, ids=lambda problem: problem.title)
def test_the_answers_are_those_worked_out_by_hand(problem):
    numbers, results = BY_HAND[problem.title]
    _, parts = problem.write(*numbers)
    for part, result in zip(parts, results, strict=True):
        assert part.result == (result if isinstance(result, str) else pytest.approx(result, 1e-4))


@pytest.mark.parametrize("seed", range(10))
def test_a_term_repeats_no_numbers_and_shows_students_no_answer(seed):
    term = sheets(seed)
    assert [len(sheet.problems) for sheet in term.values()] == [3] * 14 + [7, 10]
    problems = [problem for sheet in term.values() for problem in sheet.problems]
    assert all(problems.count(problem) == 1 for problem in problems)

    weeks = {problem.title: problem.week for problem in POOL}
    midterm, final = ({p.title for p in term[f"exams/{n}"].problems} for n in ("midterm", "final"))
    assert max(map(weeks.get, midterm)) <= 7 and not midterm & final
    assert midterm | final > CORE
    assert all(len({show(part.result) for part in p.parts}) == 3 for p in problems)
    assert set(map(weeks.get, final)) > set(range(8, 15))

    for sheet in term.values():
        questions, scheme = sheet.markdown(answers=False), sheet.markdown(answers=True)
        for part in (part for problem in sheet.problems for part in problem.parts):
            assert part.question in questions
            assert part.method in scheme and part.method not in questions
        assert f"There are {scheme.count('(1 mark)')} marks" in questions
        assert not re.search(r"\d{9}|\bnan\b|\binf\b|\de-\d|\{[a-z]+\[", scheme)


def test_a_seed_gives_its_own_term_again():
    assert sheets(1) == sheets(1)
    assert all(sheet != sheets(2)[name] for name, sheet in sheets(1).items())


def test_numbers_are_rounded_for_reading():
    assert show([0.1 + 0.2, -1e-17, 2 / 3, 123456, -2.0]) == "0.3, 0, 0.6667, 123456, -2"
