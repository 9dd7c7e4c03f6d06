"""The introduction."""

from math import inf

CLAIMS = {
    "intro": [
        ("All three agents start badly", "curves['CartPole-v1'][1].iloc[0]", 0, 60),
        ("All three agents start badly", "curves['Pendulum-v1'][1].iloc[0]", -inf, -900),
        ("All three agents start badly", "curves['Acrobot-v1'][1].iloc[0]", -inf, -150),
        ("end far better than they began", "scores['CartPole-v1']", 300, 500),
        ("end far better than they began", "scores['Pendulum-v1']", -400, 0),
        ("end far better than they began", "scores['Acrobot-v1']", -110, 0),
    ],
}
