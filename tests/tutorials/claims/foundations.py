"""Lessons A to D."""

from math import inf

FINAL = "regrets[{}][:, -1]"
GREEDY, TENTH, HALF = (FINAL.format(epsilon) for epsilon in (0, 0.1, 0.5))
SLOPE = "(regrets[{0}][:, {2}] - regrets[{0}][:, {1}]).mean() / ({2} - {1})"
MONTE_CARLO, TD = "starts['Monte Carlo']", "starts['TD']"
LATE_RETURN = "np.mean(returns[{!r}], axis=0)[-200:].mean()"

CLAIMS = {
    "A": [
        ("fewer than one episode in twenty", "by_chance", 0.001, 0.05),
        ("still loses more than 0.25 a pull", SLOPE.format(0, 800, 999), 0.25, inf),
        ("the line bends", f"{SLOPE.format(0.1, 0, 99)} / ({SLOPE.format(0.1, 800, 999)})", 2, inf),
        ("it ends lowest of the three", f"{GREEDY}.mean() / {TENTH}.mean()", 1.2, inf),
        ("more than twice the regret of 0.1", f"{HALF}.mean() / {TENTH}.mean()", 2, inf),
        (
            "On its best machines it beats both others",
            f"({GREEDY} < np.minimum({TENTH}, {HALF})).mean()",
            0.2,
            0.7,
        ),
        ("On its worst it loses more than 1,000", f"np.sort({GREEDY})[-5]", 1000, inf),
    ],
    "B": [
        (
            "one cell per sweep",  # the start is six steps from the goal
            "value_iteration(P, R, GAMMA, 5)[0] == 0 < value_iteration(P, R, GAMMA, 6)[0]",
            1,
            1,
        ),
        ("worth 0.01 to a random walker", "V_random[0]", 0.005, 0.015),
        ("0.54 to the best one", "V_best[0]", 0.535, 0.545),
        (
            "the arrow points straight away from it",
            "best_actions[[1, 3, 4, 8, 9, 10, 13]].tolist() == [3, 3, 0, 3, 1, 0, 2]",
            1,
            1,
        ),
        ("It is worth less than the start", "V_best[0] - V_best[6]", 0.1, 1),
        ("Each mean settles", "np.mean(returns['optimal']) - V_best[0]", -0.04, 0.04),
        ("settles on its dashed line", "np.mean(returns['random']) - V_random[0]", -0.012, 0.015),
        ("more than one episode in ten", "np.mean(np.equal(returns['optimal'], 0))", 0.1, 0.3),
    ],
    "C": [
        ("Monte Carlo gets near the true value first", f"{MONTE_CARLO}[:, 10].mean()", 0.38, 0.62),
        (
            "TD's runs stay close together",
            f"{MONTE_CARLO}[:, -1].std() / {TD}[:, -1].std()",
            2,
            inf,
        ),
        ("for the first 30 episodes they are far too low", f"{TD}[:, 29].mean()", 0, 0.3),
        (
            "Monte Carlo wins at small step sizes and TD at large ones",
            "((errors['TD'] - errors['Monte Carlo'])[[0, 1, -2, -1]] * [1, 1, -1, -1]).min()",
            0.05,
            inf,
        ),
        (
            "TD's error is a little lower",
            "errors['TD'].min() / errors['Monte Carlo'].min()",
            0.5,
            1,
        ),
        ("still finds the true values", "abs(V_right - truth).max()", 0, 0.05),
        ("more than a third of its value", "1 - V_wrong[2] / truth[2]", 1 / 3, 1),
        ("13 steps along the edge", "max(len(path) - 1 for path in paths['Q-learning'])", 13, 13),
        (
            "SARSA takes a longer way round",
            "np.median([len(path) - 1 for path in paths['SARSA']])",
            15,
            19,
        ),
        (
            "by over 10 an episode",
            f"{LATE_RETURN.format('SARSA')} - {LATE_RETURN.format('Q-learning')}",
            10,
            inf,
        ),
    ],
    "D": [
        (
            "less than half the table's error",
            "max(errors['10 groups'][99], errors['10 bumps'][99]) / errors['table'][99]",
            0,
            0.5,
        ),
        (
            "the table overtakes the groups",
            "(errors['table'] / errors['10 groups'])[-300:].mean()",
            0,
            0.6,
        ),
        (
            "The bumps fit the true values better",
            "(errors['10 bumps'] / errors['10 groups'])[-300:].mean()",
            0,
            0.6,
        ),
        ("into the hundreds or thousands", "values['all three'][-1]", 100, 100_000),
        ("falls to the true value", "max(abs(v[-1]) for v in list(values.values())[1:])", 0, 0.01),
    ],
}
