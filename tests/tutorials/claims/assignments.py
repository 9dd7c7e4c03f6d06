"""The assignments, and the exercises that find a bug."""

from math import inf

# On the lake: the states beside a single hole, and the action that aims away from it.
AWAY = "(actions[100_000][[1, 3, 4, 8, 9, 13]] == torch.tensor([3, 3, 0, 3, 1, 2])).sum()"
# The pictures of CartPole have 41 rows and columns, from the bottom left.
TOP_RIGHT, BOTTOM_LEFT, MIDDLE = "[30:, 30:]", "[:11, :11]", "[20, 20]"
# The end of a run in F: the probability of action 1, and the values of fork, coin, poor and rich.
END = "broken[{}][-20:].mean(0)"
FIXED = "torch.stack(fixed)"

CLAIMS = {
    "H1": [
        ("the start is still worth almost nothing", "values[2000][0]", 0, 0.1),
        ("in the end it is worth about 0.5", "values[100_000][0]", 0.42, 0.6),
        ("wins more than 60% of its episodes", "wins[100_000]", 0.6, 0.9),
        ("aim straight away from it", AWAY, 5, 6),
        ("lower than the share of episodes", "wins[100_000] - values[100_000][0]", 0.05, 1),
    ],
    "H2": [
        ("right when the pole falls to the right", f"right{TOP_RIGHT}.mean()", 0.8, 1),
        ("left when it falls to the left", f"right{BOTTOM_LEFT}.mean()", 0, 0.2),
        ("upright and still at more than 40", f"value{MIDDLE}", 40, 60),
        ("the value is lower", f"value{MIDDLE} - (value[0, 0] + value[-1, -1]) / 2", 2, inf),
    ],
    "H3": [
        ("right when the pole falls to the right", f"gap{TOP_RIGHT}.mean()", 0, inf),
        ("left when it falls to the left", f"gap{BOTTOM_LEFT}.mean()", -inf, 0),
        ("At the start it expects more than 40", "expected[0]", 40, 150),
        ("less than a tenth of their value", f"gap{MIDDLE}.abs() / expected[0]", 0, 0.1),
    ],
    "H4": [
        ("with a mean return below -100", "sum(returns[:50]) / 50", -inf, -100),
        ("the lander does far better", "sum(returns[-50:]) / 50", 0, inf),
    ],
    "F": [
        ("choose the right action at the fork", f"{FIXED}[:, -1, 0].min()", 0.85, 1),
        (
            "all four find the true values",
            f"({FIXED}[:, -20:, 1:].mean(1) - torch.tensor([4, 2, 0, 5])).abs().max()",
            0,
            0.3,
        ),
        ("At first they all prefer the bonus", f"{FIXED}[:, :, 0].amin(1).max()", 0, 0.45),
        ("less than half of its true value", END.format(1) + "[4]", 0, 2.5),
        ("while `poor` is right", END.format(1) + "[3]", -0.1, 0.1),
        ("all four states get nearly the same value", END.format(2) + "[1:].std()", 0, 0.2),
        ("the critic is right", END.format(3) + "[4]", 4.8, 5.2),
        ("the policy stops at about 0.6", END.format(3) + "[0]", 0.55, 0.7),
        ("`poor` is too high", END.format(4) + "[3]", 0.5, 2.5),
        ("`rich` is too low", END.format(4) + "[4]", 2, 4.5),
    ],
}
