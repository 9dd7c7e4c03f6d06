"""The pictures that several lessons draw."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from torch import Tensor

from .curves import WINDOW, LearningCurve


def panels(*titles: str, height: float = 3.0) -> list[Axes]:
    """A new figure with one panel per title, side by side."""
    if not titles:
        raise ValueError('panels got no title. Give one per panel: panels("Left", "Right").')
    size = (max(6.0, min(4.5 * len(titles), 10.0)), height)
    _, grid = plt.subplots(1, len(titles), figsize=size, squeeze=False, layout="constrained")
    for ax, title in zip(grid[0], titles, strict=True):
        ax.set_title(title, fontsize=11)
        ax.spines[["top", "right"]].set_visible(False)
    return list(grid[0])


def plot_rows(
    ax: Axes, values: Tensor, mask: Tensor | None = None, *, label: str = "", **style: Any
) -> None:
    """Draw `values` `[B, T]` as a grid, grey where `mask` is false.

    A `label` adds a colour bar, and `style` goes to `imshow`.
    """
    if values.ndim != 2 or (mask is not None and mask.shape != values.shape):
        raise ValueError(
            f"values has shape {list(values.shape)}. Give one number per step, [B, T], and a mask "
            'of that shape, such as batch["frame"][:, :, 2] and batch.mask().'
        )
    cells = values.float() if mask is None else values.float().masked_fill(~mask, np.nan)
    image = ax.imshow(cells.numpy(force=True), aspect="auto", interpolation="nearest", **style)
    ax.set(xlabel="step in the row", ylabel="row", facecolor="0.7")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if label:
        ax.figure.colorbar(image, ax=ax, label=label)


def plot_curves(ax: Axes, *curves: LearningCurve) -> None:
    """Draw the mean return of the last 64 episodes against the steps played."""
    for curve in curves:
        finished = {step: n for n, step in enumerate(curve.ends, 1)}  # episodes so far, by step
        means = [np.mean(curve.returns[max(n - WINDOW, 0) : n]) for n in finished.values()]
        ax.plot(list(finished), means, label=curve.label)
    ax.set(xlabel="environment steps", ylabel=f"return, last {WINDOW} episodes")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.legend()
