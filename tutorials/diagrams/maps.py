"""The introduction's maps of the algorithms and of the course."""

from itertools import pairwise

from .drawing import BLUE, GREEN, GREY, ORANGE, arrow, board, box, drawing, label


@drawing(
    "algorithms",
    "A tree of the algorithms: those that use a model, those that learn values or a policy or "
    "both from their own play, and those that learn from recorded data or from people.",
)
def algorithms() -> None:
    ax = board(10.0, 3.9)
    root = box(ax, 5.0, 3.55, "What does the agent learn from?", GREY)
    branches = [
        (1.1, "A model of\nthe environment", GREEN),
        (5.0, "Its own trial and error", BLUE),
        (8.9, "Recorded data,\nor people", ORANGE),
    ]
    model, play, data = (box(ax, x, 2.6, text, colour) for x, text, colour in branches)
    for branch in (model, play, data):
        arrow(ax, root, branch)
    leaves = [
        (1.1, model, "It plans", "value iteration (B)\nDyna (17)\ntree search (17)"),
        (3.1, play, "It learns values", "SARSA (C)\nQ-learning (C)\nDQN (09, 13)"),
        (5.0, play, "It learns both", "A2C (04 to 07)\nPPO, TRPO (08)\nDDPG (10), SAC (12)"),
        (6.9, play, "It learns a policy", "REINFORCE (02)\nGRPO (16)"),
        (8.9, data, "It imitates,\nor improves", "cloning, DAgger (15)\nDPO (16)\nIQL (18)"),
    ]
    for x, parent, title, names in leaves:
        arrow(ax, parent, box(ax, x, 1.5, title, "white"))
        label(ax, x, 1.0, names, va="top", linespacing=1.5)


@drawing(
    "course",
    "The course in five parts: foundations, policy gradients, learning from replay, "
    "experiments and extensions, and today's problems, with an assignment after most of them.",
)
def course() -> None:
    ax = board(10.0, 2.5)
    parts = [
        ("Foundations\nA to D", "bandits, values,\ntables, features", "H1: Q-learning"),
        (
            "Policy gradients\n00 to 08",
            "REINFORCE, A2C,\nmemory, PPO",
            "H2: A2C, H4: PPO\nF: finding bugs",
        ),
        ("Replay\n09 and 10", "DQN, DDPG", "H3: DQN"),
        ("Going further\n11 to 14", "experiments, SAC,\npixels, games", "your project"),
        ("Today's problems\n15 to 18", "people, language,\nplanning, offline data", ""),
    ]
    boxes = [box(ax, 1 + 2 * i, 2.0, title) for i, (title, _, _) in enumerate(parts)]
    for start, end in pairwise(boxes):
        arrow(ax, start, end)
    for i, (_, topics, assignment) in enumerate(parts):
        label(ax, 1 + 2 * i, 1.45, topics, va="top", color="0.3")
        if assignment:
            box(ax, 1 + 2 * i, 0.45, assignment, ORANGE)
