"""Compares settings across seeds, with bootstrap confidence intervals (Agarwal et al., 2021)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchers import read_runs

from ..runs.folder import Folder
from .grouping import group_by_setting

Floats = NDArray[np.float64]


def compare_runs(*folders: Folder) -> list[dict[str, Any]]:
    """The final scores of the finished runs in or below `folders`, by setting, the best first.

    A run's score is the evaluation of its last weights. In a competitive game, it is the evaluation
    against random opponents. A run without such an evaluation is scored by its mean `train/return`
    over the last tenth of its steps, and is grouped separately.

    Returns:
        One dict per setting. It has the setting's `label`, its `runs`, their `scores`, and the name
        of the `metric` that was scored. `iqm` is the interquartile mean of the scores. `low` and
        `high` are its 95% bootstrap interval, or `None` for a single run. `left_out` maps each run
        that is unfinished, or repeats a seed, to that reason. If every run is left out, `iqm` and
        `metric` are `None`.
    """
    table = read_runs(*folders).sort_values("step")
    last_steps, finals = {}, {}
    for run, rows in table.groupby("run"):
        last_steps[str(run)], finals[str(run)] = int(rows["step"].max()), _final_score(rows)
    if not any(finals.values()):
        raise ValueError("None of these runs has logged a return. Train until an episode ends.")
    metrics = {run: final[0] for run, final in finals.items() if final}
    mixed = len(set(metrics.values())) > 1
    suffixes = {run: f" (by {name})" for run, name in metrics.items() if name != "eval/return"}
    suffixes = (suffixes if mixed else {}) | dict.fromkeys(finals.keys() - metrics, " (no return)")
    results = []
    for label, group in group_by_setting(last_steps, suffixes).items():
        scored = {run: final for run in group.runs if (final := finals[run])}
        left_out = group.left_out | dict.fromkeys(set(group.runs) - {*scored}, "no episode ended")
        values = np.array([score for _, score in scored.values()])
        low, high = (
            bootstrap_interval(values, interquartile_mean).tolist()
            if len(values) > 1
            else [None] * 2
        )
        results.append({
            "label": label, "runs": list(scored), "scores": values.tolist(),
            "metric": next((metrics[run] for run in scored), None),
            "iqm": float(interquartile_mean(values)) if scored else None,
            "low": low, "high": high, "left_out": left_out,
        })  # fmt: skip
    return sorted(results, key=lambda result: -result["iqm"] if result["runs"] else np.inf)


def _final_score(rows: Any) -> tuple[str, float] | None:
    """The name and the value of a run's final score, from its rows of `read_runs`."""
    is_run = Path(rows["run"].iloc[0], "config.json").exists()
    for name in ("eval/return_against_random", "eval/return"):
        evaluated = rows[rows["name"] == name]
        # An evaluation of earlier weights is not a final score.
        if len(evaluated) and (evaluated["step"].iloc[-1] == rows["step"].max() or not is_run):
            return name, float(evaluated["value"].iloc[-1])
    trained = rows[rows["name"] == "train/return"]
    late = trained[trained["step"] >= 0.9 * trained["step"].max()]
    return ("train/return", float(late["value"].mean())) if len(late) else None


def interquartile_mean(values: Floats) -> Floats:
    """The mean over the first axis, without the lowest and the highest quarter, rounded down."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def bootstrap_interval(values: Floats, statistic: Callable[[Floats], Floats]) -> Floats:
    """The 95% bootstrap interval `[2, ...]` of a `statistic` over the runs of `[runs, ...]`."""
    draws = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    return np.quantile([statistic(values[draw]) for draw in draws], [0.025, 0.975], axis=0)
