"""The diagrams of lessons 12 and 13."""

from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from .drawing import BLUE, GREEN, GREY, ORANGE, arrow, board, box, drawing, label

_CELL = 0.24  # the side of a pixel, in inches


@drawing(
    "reparameterisation", "Noise enters as a separate input, so the gradient reaches the policy."
)
def reparameterisation() -> None:
    """The path from a frame to its Q-value, with the noise entering as a separate input."""
    ax = board(8.4, 2.3)
    path = [
        box(ax, 0.55, 1.1, "frame $s$", GREY),
        box(ax, 2.0, 1.1, "policy:\n$\\mu$ and $\\sigma$"),
        box(ax, 3.75, 1.1, r"$u = \mu + \sigma \xi$", GREEN),
        box(ax, 5.6, 1.1, r"$a = \tanh\, u$", GREEN),
        box(ax, 7.5, 1.1, "critics:\n$Q_\\mathrm{min}(s, a)$"),
    ]
    for start, end in pairwise(path):
        arrow(ax, start, end)
    arrow(ax, box(ax, 3.75, 2.0, r"noise $\xi$, which no weight affects", ORANGE), path[2])
    for start, end in pairwise(path[:0:-1]):
        arrow(ax, start, end, bend=-0.6, color="C3", linestyle="--")
    label(ax, 4.7, 0.25, "the gradient goes back, and treats the noise as a constant", color="C3")


@drawing("convolution", "A filter over two images responds only where the ball has moved right.")
def convolution() -> None:
    """A filter that detects "moved right", applied to two images, and its feature map."""
    ax = board(8.4, 3.3)
    for top, age, column in [(3.0, "older", 0), (1.4, "newer", 1)]:
        _pixels(ax, 0.4, top, 5, f"{age} image", {(2, 1 + column): 1}, ORANGE)
        _outline(ax, 0.4 + _CELL, top - _CELL, 3)
        label(ax, 2.1, top - 0.6, r"$\times$", fontsize=14)
        _pixels(ax, 2.6, top - _CELL, 3, f"weights for the {age}", {(1, column): 1}, BLUE)
        _outline(ax, 2.6, top - _CELL, 3)
        ax.annotate("", (4.3, 1.6), (3.5, top - 0.6), arrowprops={"arrowstyle": "-|>"})
    label(ax, 4.55, 1.6, "add\nup")
    ax.annotate("", (5.4, 1.6), (4.8, 1.6), arrowprops={"arrowstyle": "-|>"})
    _pixels(ax, 5.5, 1.96, 3, "feature map", {(1, 1): 2}, GREEN)
    _outline(ax, 5.5 + _CELL, 1.96 - _CELL, 1)
    caption = "The filter fits in nine\nplaces. It gives 2 only\nwhere the ball has\nmoved right."
    label(ax, 7.4, 1.6, caption)


def _pixels(
    ax: Axes,
    x: float,
    y: float,
    size: int,
    name: str,
    nonzero: dict[tuple[int, int], int],
    colour: str,
) -> None:
    """Draw a square of numbers with its top left at (x, y). All but `nonzero` are 0."""
    label(ax, x + size * _CELL / 2, y + 0.13, name, fontsize=9)
    for row in range(size):
        for column in range(size):
            value = nonzero.get((row, column), 0)
            left, bottom = x + column * _CELL, y - (row + 1) * _CELL
            face = colour if value else "white"
            ax.add_patch(Rectangle((left, bottom), _CELL, _CELL, facecolor=face, edgecolor="0.7"))
            text_colour = "black" if value else "0.6"
            label(
                ax, left + _CELL / 2, bottom + _CELL / 2, str(value), fontsize=8, color=text_colour
            )


def _outline(ax: Axes, x: float, y: float, size: int) -> None:
    side = size * _CELL
    ax.add_patch(Rectangle((x, y - side), side, side, fill=False, edgecolor="C3", linewidth=2))
