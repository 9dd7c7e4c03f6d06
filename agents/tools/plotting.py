"""Learning curves. Runs that differ only in their seed share a line and a band."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from batchers import read_runs

from ..runs.folder import Folder, read_config
from .comparing import bootstrap_interval
from .grouping import group_by_setting

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MAX_POINTS = 1000  # in a line that pools several runs


def plot_runs(*folders: Folder, metric: str | None = None) -> Figure:
    """Draw `metric` for the runs in or below `folders`: the mean over seeds, in a band.

    The band is the mean's 95% bootstrap interval, over the steps that every run has reached. The
    default is `eval/return`, or `train/return` if no run was evaluated. In a competitive game, it
    is the return against random opponents. A run that is unfinished, or repeats a seed, gets a
    dashed line of its own. By default, each team of a game gets a panel of its own.
    """
    from matplotlib.figure import Figure

    table = read_runs(*folders)
    names = sorted(set(table["name"]))
    metrics = [metric] if metric else _default_metrics(names)
    if metrics[0] not in names:
        raise ValueError(f'No run has logged "{metrics[0]}". Choose a --metric among {names}.')
    figure = Figure(figsize=(3 + 4 * len(metrics), 4), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    (lines, labels), *_ = [_draw(*pair, table) for pair in zip(panels, metrics, strict=True)]
    blanks = [" "] * len(lines)  # Matplotlib would drop a label that starts with "_"
    legend = figure.legend(lines, blanks, loc="outside upper left", frameon=False, fontsize="small")
    texts = [*legend.get_texts(), *(axes.yaxis.label for axes in panels)]
    for text, label in zip(texts, [*labels, *metrics], strict=True):
        text.set(text=label, parse_math=False)  # a "$" in a name must not start a formula
    return figure


def _default_metrics(names: list[str]) -> list[str]:
    """The best score among the logged `names`: one metric, or one for each team."""
    for score in ("eval/return_against_random", "eval/return", "train/return"):
        of_teams = [n for n in names if re.fullmatch(score.replace("/", r"/team_\d+/"), n)]
        if score in names:
            break
    return of_teams or [score]


def _draw(axes: Axes, metric: str, table: pd.DataFrame) -> tuple[list[Line2D], list[str]]:
    """Draw one metric of all runs, and return the lines with their labels."""
    from matplotlib.ticker import EngFormatter

    runs = {
        str(run): rows.sort_values("step")
        for run, rows in table[table["name"] == metric].groupby("run")
    }
    lines, labels = [], []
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
    are_offline = (
        Path(run, "config.json").exists() and "dataset" in read_config(run) for run in runs
    )
    axes.set_xlabel("gradient steps" if all(are_offline) else "environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return lines, labels
