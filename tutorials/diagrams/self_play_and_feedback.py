"""The diagrams of lessons 14 and 15."""

from matplotlib.patches import Circle

from .drawing import GREEN, GREY, ORANGE, arrow, board, box, drawing, label


@drawing(
    "rock_paper_scissors",
    "Rock wins 2 from scissors, scissors 1 from paper, and paper 1 from rock.",
)
def rock_paper_scissors() -> None:
    ax = board(5.0, 2.0)
    rock, paper = box(ax, 1.0, 0.4, "rock"), box(ax, 4.0, 0.4, "paper")
    scissors = box(ax, 2.5, 1.65, "scissors")
    arrow(ax, rock, scissors, linewidth=2.5)
    arrow(ax, scissors, paper)
    arrow(ax, paper, rock)
    label(ax, 1.6, 1.1, "wins 2 from", ha="right")
    label(ax, 3.4, 1.1, "wins 1 from", ha="left")
    label(ax, 2.5, 0.22, "wins 1 from")


@drawing("tangent_step", "A step at a right angle to the radius ends further from the equilibrium.")
def tangent_step() -> None:
    ax = board(5.0, 2.3)
    centre, before, after = (1.7, 1.1), (2.7, 1.1), (2.7, 2.0)
    ax.add_patch(Circle(centre, 1.0, fill=False, edgecolor="0.6", linestyle="--"))
    for start, end, colour in [(centre, before, "0.25"), (before, after, "C1")]:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 1.5})
    ax.plot(*zip(centre, after, strict=True), ":", color="0.25")
    ax.plot([2.55, 2.55, 2.7], [1.1, 1.25, 1.25], color="0.25", linewidth=0.8)  # a right angle
    ax.plot(*centre, "k*", markersize=11)
    ax.plot(*zip(before, after, strict=True), "o", markersize=5)
    label(ax, 1.45, 1.1, "$p^*$")
    label(ax, 2.2, 0.95, "$d$")
    label(ax, 2.82, 1.05, "the policy $p$", ha="left")
    label(ax, 2.82, 1.52, r"the step $\alpha g$", ha="left", color="C1")
    label(ax, 2.82, 2.0, "the next policy, further out", ha="left")


@drawing(
    "dagger", "A loop: the learner drives, the expert labels, and the learner fits all labels."
)
def dagger() -> None:
    ax = board(8.0, 2.0)
    drives = box(ax, 1.0, 1.45, "the learner\ndrives")
    labels = box(ax, 4.0, 1.45, "the expert says what\nit would have done", ORANGE)
    data = box(ax, 7.0, 1.45, "all labels\nso far", GREY)
    fit = box(ax, 4.0, 0.35, "fit the learner to them", GREEN)
    for start, end in [(drives, labels), (labels, data), (data, fit), (fit, drives)]:
        arrow(ax, start, end)
    label(ax, 2.3, 1.62, "the frames it met")
    label(ax, 5.7, 1.62, "new labels")
    label(ax, 2.0, 0.75, "new weights")


@drawing(
    "preferences",
    "A loop: the policy drives, the passenger compares, and a reward model is fitted.",
)
def preferences() -> None:
    ax = board(8.0, 2.0)
    policy = box(ax, 1.0, 1.45, "the policy\ndrives")
    passenger = box(ax, 4.0, 1.45, "the passenger says\nwhich is better", ORANGE)
    data = box(ax, 7.0, 1.45, "all answers\nso far", GREY)
    model = box(ax, 4.0, 0.35, "fit the reward model to them", GREEN)
    for start, end in [(policy, passenger), (passenger, data), (data, model), (model, policy)]:
        arrow(ax, start, end)
    label(ax, 2.35, 1.62, "pairs of segments")
    label(ax, 5.6, 1.62, "new answers")
    label(ax, 1.5, 0.7, "rewards for REINFORCE")
