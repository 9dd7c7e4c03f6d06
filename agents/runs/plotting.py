"""Learning curves. Runs that differ only in their seed share a line and a band."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from batchers import read_runs

from .comparing import by_setting, interval
from .folder import Folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_runs(*folders: Folder, metric: str | None = None) -> Figure:
    """Draw `metric` for the runs in or below `folders`: the mean over seeds, in a band.

    The band is the mean's 95% bootstrap interval, over the steps that every run has reached. The
    default is `eval/return`, or `train/return` if no run was evaluated.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    table = read_runs(*folders)
    names = sorted(set(table["name"]))
    metric = metric or ("eval/return" if "eval/return" in names else "train/return")
    if metric not in names:
        raise ValueError(f'No run has logged "{metric}". Choose a --metric among {names}.')
    runs = {
        str(run): rows.sort_values("step")
        for run, rows in table[table["name"] == metric].groupby("run")
    }

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes, lines, labels = figure.subplots(), [], []
    for label, members in by_setting(list(runs)).items():
        curves = [runs[run] for run in members]
        steps = np.unique(np.concatenate([curve["step"] for curve in curves]))
        # A run counts only over the steps that it has reached.
        values = [np.interp(steps, c["step"], c["value"], np.nan, np.nan) for c in curves]
        known = np.ma.masked_invalid(values)
        (line,) = axes.plot(steps, known.mean(0), marker="o" if len(steps) == 1 else "")
        if len(curves) > 1:
            low, high = interval(np.array(values), lambda drawn: drawn.mean(0))
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, lw=0)
            label += f" (mean of {len(curves)} runs, 95% interval)"
        lines.append(line)
        labels.append(label)
    blanks = [" "] * len(lines)  # Matplotlib would drop a label that starts with "_"
    legend = figure.legend(lines, blanks, loc="outside upper left", frameon=False, fontsize="small")
    for text, label in zip([*legend.get_texts(), axes.yaxis.label], [*labels, metric], strict=True):
        text.set(text=label, parse_math=False)  # a "$" in a name is no formula
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return figure
