"""The table of diagrams, and boxes and arrows on a figure whose coordinates are inches."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.text import Text

BLUE, ORANGE, GREEN, GREY = "#dbe9f6", "#fde5cc", "#dcf0d8", "#e8e8e8"
Draw = Callable[[], None]
DIAGRAMS: dict[str, tuple[Draw, str]] = {}


def drawing(name: str, alt: str) -> Callable[[Draw], Draw]:
    """Register a function that draws a diagram. `alt` says what the diagram shows."""

    def register(draw: Draw) -> Draw:
        DIAGRAMS[name] = draw, alt
        return draw

    return register


def board(width: float, height: float) -> Axes:
    """A blank figure whose x goes from 0 to `width`, and whose y goes from 0 up to `height`."""
    ax = plt.figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
    ax.set(xlim=(0, width), ylim=(0, height))
    ax.axis("off")
    return ax


def label(ax: Axes, x: float, y: float, text: str, **style: Any) -> Text:
    """Write `text`, centred on a point."""
    style = {"ha": "center", "va": "center", "fontsize": 10, **style}
    return ax.text(x, y, text, **style)


def box(ax: Axes, x: float, y: float, text: str, colour: str = BLUE, shape: str = "round") -> Text:
    """Write `text` in a box, whose `shape` is "round", "square" or "circle"."""
    frame = {"boxstyle": f"{shape},pad=0.5", "facecolor": colour, "edgecolor": "0.35"}
    return label(ax, x, y, text, bbox=frame, zorder=2)


def arrow(ax: Axes, start: Text, end: Text, bend: float = 0.0, **style: Any) -> None:
    """Join two boxes, edge to edge. With a positive `bend` the arrow swings out to its right."""
    line = {"arrowstyle": "-|>", "color": "0.25", "connectionstyle": f"arc3,rad={bend}"}
    style = {**line, "patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch(), **style}
    ax.annotate("", end.get_position(), start.get_position(), arrowprops=style, zorder=3)
