"""Draws a gridworld, with its values, its policy and paths through it."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

ARROWS = "←↓→↑"  # FrozenLake's actions
FILLS = {"H": "0.25", "C": "0.25", "#": "0.45", "G": "#2e7d32"}


def plot_grid(
    ax: Axes,
    layout: Sequence[str],
    values: ArrayLike | None = None,
    actions: ArrayLike | None = None,
    *,
    paths: Sequence[Sequence[int]] = (),
) -> None:
    """Draw a map, whose cells are the states 0, 1, 2 and so on, row by row.

    Args:
        layout: one string per row. S is the start, G a goal, H a hole, C a cliff and # a wall.
        values: one per state, shaded from white at 0 to blue at 1. Without them, and without
            `paths`, each cell shows its state's number.
        actions: one per state: 0 is left, 1 down, 2 right and 3 up.
        paths: lists of states, each drawn as a line.
    """
    if isinstance(layout, str) or len({len(row) for row in layout}) != 1:
        raise ValueError(f'layout is {layout!r}. Give rows of one length, such as ["SF", "HG"].')
    height, width = len(layout), len(layout[0])
    for name, given in {"values": values, "actions": actions}.items():
        if given is not None and np.shape(given) != (height * width,):
            raise ValueError(
                f"{name} has shape {list(np.shape(given))}. Give one number for each of the "
                f"map's {height * width} cells."
            )
    shades = np.zeros(height * width) if values is None else np.asarray(values)
    blues = colormaps["Blues"].with_extremes(under="white")
    ax.imshow(shades.reshape(height, width), cmap=blues, vmin=0.001, vmax=1.6)  # pale, under text
    ax.axis("off")

    for state, letter in enumerate("".join(layout)):
        y, x = divmod(state, width)
        fill, text_colour = FILLS.get(letter, "none"), "white" if letter in FILLS else "black"
        ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="0.7", lw=0.6))
        if letter in "SGHC":
            ax.text(
                x - 0.44, y - 0.42, letter, color=text_colour, va="top", fontsize=8, weight="bold"
            )
        lines = []
        if actions is not None and letter not in FILLS:
            lines.append(ARROWS[np.asarray(actions)[state]])
        if values is not None and letter not in FILLS:
            lines.append(f"{shades[state]:.2f}")
        if values is None and not paths:
            lines.append(str(state))
        ax.text(x, y, "\n".join(lines), color=text_colour, ha="center", va="center", fontsize=9)

    for index, path in enumerate(paths):
        shift = 0.5 * (index + 0.5) / len(paths) - 0.25  # so that equal paths lie side by side
        rows, columns = np.divmod(np.asarray(path, int), width)
        ax.plot(columns + shift, rows + shift, color="C3", lw=0.8)
