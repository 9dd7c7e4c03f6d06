"""Runs that differ only in their seed, as one setting with an interval (Agarwal et al., 2021)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchers import read_runs

from .config import INCIDENTAL
from .folder import Folder, read_config
from .names import BUILT_IN, algorithm_module

Floats = NDArray[np.float64]


def compare_runs(*folders: Folder) -> list[dict[str, Any]]:
    """The final scores of the runs in or below `folders`, by setting, the best first.

    A run's score is its last `eval/return`. If it has none, it is the mean `train/return` of the
    last tenth of its steps.

    Returns:
        For each setting: its `label`, its `runs` and their `scores`; `iqm`, the mean of the middle
        half of these; and `low` and `high`, its 95% bootstrap interval, or `None` for one run.
    """
    scores = {}
    for run, rows in read_runs(*folders).sort_values("step").groupby("run"):
        evaluated, trained = (rows[rows["name"] == f"{kind}/return"] for kind in ("eval", "train"))
        late = trained[trained["step"] >= 0.9 * trained["step"].max()]
        if len(evaluated) or len(late):
            scores[str(run)] = float((evaluated[-1:] if len(evaluated) else late)["value"].mean())
    if not scores:
        raise ValueError("None of these runs has logged a return. Train until an episode ends.")
    results = []
    for label, runs in by_setting(list(scores)).items():
        values = np.array([scores[run] for run in runs])
        low, high = interval(values, interquartile_mean).tolist() if len(runs) > 1 else (None, None)
        own = {"label": label, "runs": runs, "scores": values.tolist()}
        results.append(own | {"iqm": float(interquartile_mean(values)), "low": low, "high": high})
    return sorted(results, key=lambda result: -result["iqm"])


def interquartile_mean(values: Floats) -> Floats:
    """The mean over the first axis, without the lowest and the highest quarter, rounded down."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def interval(values: Floats, statistic: Callable[[Floats], Floats]) -> Floats:
    """The 95% bootstrap interval `[2, ...]` of a `statistic` over the runs of `[runs, ...]`."""
    draws = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    return np.quantile([statistic(values[draw]) for draw in draws], [0.025, 0.975], axis=0)


def by_setting(runs: list[str]) -> dict[str, list[str]]:
    """The runs by label: the algorithm, the environment, and whatever tells them apart."""
    configs = {run: _settings(run) for run in runs if Path(run, "config.json").exists()}
    groups: dict[str, list[str]] = {}
    for run in runs:
        label = run
        if config := configs.get(run):
            name = [config["algorithm"], config["env"]]
            peers = [each for each in configs.values() if [each["algorithm"], each["env"]] == name]
            keys = [key for key in config if key not in INCIDENTAL and key != "seed"]
            differing = [key for key in keys if any(peer.get(key) != config[key] for peer in peers)]
            label = " ".join([*name, *(f"{key}={config[key]}" for key in differing)])
        groups.setdefault(label, []).append(run)
    return groups


def _settings(run: str) -> dict[str, Any]:
    """A run's settings, with the default for any that its release did not have yet."""
    stored = read_config(run)
    if stored["algorithm"] not in BUILT_IN:
        return stored
    return algorithm_module(stored["algorithm"]).Config("").to_dict() | stored
