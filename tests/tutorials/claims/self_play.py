"""Lesson 14."""

from math import inf

# The angle around the equilibrium, in turns. Rock, paper, scissors is anticlockwise.
TURNS = (
    "(lambda z: (z[1:] / z[:-1]).angle().sum() / (2 * torch.pi))"
    "(torch.view_as_complex((selves - NASH) @ torch.tensor([[0, 0], [1, 0], [0.5, 0.866]])))"
)
LATEST, POOL = "['the latest self']", "['the whole pool']"

CLAIMS = {
    "14": [
        ("every move to earn 0 against it", "(PAYOFF @ NASH).abs().max()", 0, 1e-6),
        ("The policy circles the equilibrium", TURNS, 1.5, inf),
        (
            "The circles grow",
            "(selves[-50:] - NASH).norm(dim=1).mean() / (selves[:50] - NASH).norm(dim=1).mean()",
            1.2,
            inf,
        ),
        (
            "more exploitable than before it had learned anything",
            "exploitable[-50:].mean() - exploitable[0]",
            0.1,
            inf,
        ),
        ("beats some of its earlier versions", "last_earns.max()", 0.1, inf),
        ("loses to others", "last_earns.min()", -inf, -0.1),
        ("jump from corner to corner", f"pools{LATEST}[5:].amax(1).mean()", 0.9, 1),
        (
            "Each beats the one before",
            f"expected_payoffs(pools{LATEST}[6:], pools{LATEST}[5:-1], PAYOFF).diag().min()",
            0.5,
            2,
        ),
        ("settles on a third each", f"(pools{LATEST}.mean(0) - 1 / 3).abs().max()", 0, 0.05),
        ("stays exploitable for about 0.33", f"mixed{LATEST}[-10:].mean()", 0.27, 0.39),
        ("exploitable for less than 0.15", f"mixed{POOL}[-10:].mean()", 0, 0.15),
        ("more than 0.4 on average", f"newest{POOL}[-20:].mean()", 0.4, 2),
    ],
}
