"""Drawings that several lessons share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..grids import plot_grid
from ..plots import panels
from .registry import Data

LAKE = ["SFFF", "FHFH", "FFFH", "HFFG"]
CLIFF = ["." * 12] * 3 + ["SCCCCCCCCCCG"]
TRUTH: dict[str, Any] = {"color": "black", "linestyle": "--"}  # the style of a known answer
_MAX_STEPS = 40  # of an animated walk


def plot_lines(ax: Axes, lines: Mapping[Any, Data], x: Data = None, **style: Any) -> None:
    """Draw one labelled line for each entry of `lines`, against `x` or else its indices."""
    for label, y in lines.items():
        ax.plot(range(len(y)) if x is None else x, y, label=label, **style)


def plot_seeds(ax: Axes, runs: Mapping[str, Data], x: Data) -> None:
    """For each entry `[seeds, points]` of `runs`, a thin line per seed and a thick mean."""
    for i, (label, values) in enumerate(runs.items()):
        ax.plot(x, np.transpose(values), color=f"C{i}", linewidth=0.7, alpha=0.6)
        ax.plot(x, np.mean(values, 0), color=f"C{i}", linewidth=2.5, label=label)


def walks(layout: Sequence[str], paths: Mapping[str, Data]) -> Iterator[None]:
    """One panel per path of states, each with a dot that walks along it."""
    dots, width = [], len(layout[0])
    for ax in panels(*paths, height=min(2.8, 0.5 + 4.2 * len(layout) / width)):
        plot_grid(ax, layout, paths=[[]])
        dots += ax.plot([], [], "o", color="C1", markersize=11, markeredgecolor="black")
    for t in range(min(max(map(len, paths.values())), _MAX_STEPS)):
        for dot, path, title in zip(dots, paths.values(), paths, strict=True):
            step = min(t, len(path) - 1)
            row, column = divmod(int(path[step]), width)
            dot.set_data([column], [row])
            assert dot.axes is not None
            dot.axes.set_title(f"{title}: step {step}", fontsize=11)  # type: ignore[attr-defined]
        yield


def pucks(frames: Mapping[str, Data]) -> Iterator[None]:
    """One rink for each entry `[pucks, steps, 4]` of `frames`, with its pucks sliding."""
    dots = []
    for ax in panels(*frames, height=2.8):
        ax.plot(0, 0, "k+", markersize=14)
        ax.set(xlim=(-2.1, 2.1), ylim=(-2.1, 2.1), xticks=[], yticks=[], aspect="equal")
        ax.spines[:].set_visible(True)
        dots += ax.plot([], [], "o", color="C1", markeredgecolor="black")
    for t in range(min(each.shape[1] for each in frames.values())):
        for dot, each in zip(dots, frames.values(), strict=True):
            dot.set_data(each[:, t, 0], each[:, t, 1])
        yield
