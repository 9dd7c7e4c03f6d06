"""The diagrams of lessons 16 and 17."""

from itertools import pairwise

from .drawing import BLUE, GREEN, GREY, ORANGE, arrow, board, box, drawing, label


@drawing("next token", "The output at each position predicts the token at the next position.")
def next_token() -> None:
    ax, words = board(7.6, 2.2), ["the", "soup", "was", "good", "."]
    tokens = [box(ax, 1.9 + 1.25 * t, 0.4, word, GREY) for t, word in enumerate(words)]
    for t, (token, following) in enumerate(pairwise(tokens)):
        logits = box(ax, 1.9 + 1.25 * t, 1.6, f"logits[{t}]")
        arrow(ax, token, logits)
        arrow(ax, logits, following, color="C1", linestyle="--")
    label(ax, 0.1, 0.4, "the text", ha="left")
    label(ax, 0.1, 1.6, "the model's\noutputs", ha="left")
    label(ax, 6.7, 1.1, "predicts", color="C1")


@drawing("dyna", "Real steps train both Q and a model. The model's simulated steps train Q too.")
def dyna() -> None:
    ax = board(7.0, 2.0)
    env, steps = box(ax, 0.8, 1.55, "Environment", GREEN), box(ax, 3.3, 1.55, "real steps", GREY)
    q, model = box(ax, 6.0, 1.55, "$Q$"), box(ax, 3.3, 0.35, "Model", ORANGE)
    simulated = box(ax, 6.0, 0.35, "simulated steps", GREY)
    for start, end in [
        (env, steps),
        (steps, q),
        (steps, model),
        (model, simulated),
        (simulated, q),
    ]:
        arrow(ax, start, end)
    label(ax, 4.8, 1.72, "Q-learning")
    label(ax, 3.2, 0.95, "model learning", ha="right")
    label(ax, 5.9, 0.95, "Q-learning, as planning", ha="right")


@drawing("tree search", "The four phases of a simulation: select, expand, roll out and back up.")
def tree_search() -> None:
    ax = board(9.2, 3.0)
    places = [(0, 2.35), (-0.5, 1.75), (0.5, 1.75), (0.15, 1.15), (0.85, 1.15), (0.15, 0.55)]
    edges, path = [(0, 1), (0, 2), (2, 3), (2, 4), (3, 5)], [0, 2, 3, 5]
    for phase, title in enumerate(["1. Select", "2. Expand", "3. Roll out", "4. Back up"]):
        left, active = 1.0 + 2.3 * phase, [path[:3], [5], [5], path][phase]
        label(ax, left, 2.85, title)
        nodes = [
            box(ax, left + x, y, " ", ORANGE if i in active else BLUE, "circle")
            for i, (x, y) in enumerate(places[: 6 if phase else 5])
        ]
        for parent, child in edges[: len(nodes) - 1]:
            pair = nodes[parent], nodes[child]
            is_active = child in active and phase != 2
            ends = pair[::-1] if is_active and phase == 3 else pair
            arrow(ax, *ends, color="C1" if is_active else "0.6", linewidth=1 + is_active)
        if phase == 2:
            result = box(ax, left + 1.3, 0.25, "who\nwins?", GREEN)
            arrow(ax, nodes[5], result, color="C1", linestyle=":", linewidth=2)
