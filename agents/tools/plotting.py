"""Learning curves. Runs that differ only in their seed share a line and a band."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from batchers import read_runs

from ..runs.folder import Folder
from .comparing import bootstrap_interval
from .grouping import group_by_setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_POINTS = 1000  # in a line that pools several runs


def plot_runs(*folders: Folder, metric: str | None = None) -> Figure:
    """Draw `metric` for the runs in or below `folders`: the mean over seeds, in a band.

    The band is the mean's 95% bootstrap interval, over the steps that every run has reached. The
    default is `eval/return`, or `train/return` if no run was evaluated. In a competitive game, it
    is the return against random opponents. A run that is unfinished, or repeats a seed, gets a
    dashed line of its own.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    table = read_runs(*folders)
    names = sorted(set(table["name"]))
    defaults = (name for name in ("eval/return_against_random", "eval/return") if name in names)
    metric = metric or next(defaults, "train/return")
    if metric not in names:
        raise ValueError(f'No run has logged "{metric}". Choose a --metric among {names}.')
    runs = {
        str(run): rows.sort_values("step")
        for run, rows in table[table["name"] == metric].groupby("run")
    }

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes, lines, labels = figure.subplots(), [], []
    last_steps = table.groupby("run")["step"].max()
    for label, group in group_by_setting({run: int(last_steps[run]) for run in runs}, {}).items():
        if curves := [runs[run] for run in group.runs]:
            steps = np.unique(np.concatenate([curve["step"] for curve in curves]))
            if len(curves) > 1 and len(steps) > _MAX_POINTS:
                steps = np.linspace(steps[0], steps[-1], _MAX_POINTS)
            # A run counts only over the steps that it has reached.
            values = [np.interp(steps, c["step"], c["value"], np.nan, np.nan) for c in curves]
            mean = np.ma.masked_invalid(values).mean(0)
            lines += axes.plot(steps, mean, marker="o" if len(steps) == 1 else "")
            if len(curves) > 1:
                low, high = bootstrap_interval(np.array(values), lambda drawn: drawn.mean(0))
                axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
                label += f" (mean of {len(curves)} runs, 95% interval)"
            labels.append(label)
        for run, reason in group.left_out.items():
            marker = "o" if len(runs[run]) == 1 else ""
            lines += axes.plot(runs[run]["step"], runs[run]["value"], "--", lw=1, marker=marker)
            labels.append(f"{run} ({reason})")
    blanks = [" "] * len(lines)  # Matplotlib would drop a label that starts with "_"
    legend = figure.legend(lines, blanks, loc="outside upper left", frameon=False, fontsize="small")
    for text, label in zip([*legend.get_texts(), axes.yaxis.label], [*labels, metric], strict=True):
        text.set(text=label, parse_math=False)  # a "$" in a name must not start a formula
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return figure
