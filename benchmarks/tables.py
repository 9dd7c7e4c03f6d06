"""Markdown tables from measured workloads. Each function yields the rows of one table."""

import statistics
from typing import NamedTuple

from .timing import Spread, rates, ratio, spread
from .workloads import MODES, RACES, RUNS, STARTS


class Comparison(NamedTuple):
    workload: str
    peer: str
    rate: float  # the peer's, in steps per second
    ratios: dict[str, Spread]  # ours over that, by mode


def comparisons(measured):
    """One for each peer of each workload that has been measured."""
    for key, workload in RACES.items():
        best = _fastest_settings(measured, key)
        for peer, theirs in best.items():
            if peer not in MODES and MODES.keys() <= best.keys():
                ratios = {mode: ratio(best[mode], theirs) for mode in MODES}
                yield Comparison(workload.title, peer, statistics.median(theirs), ratios)


def run_seconds(measured):
    """For each whole run that has been measured, its title and each contender's seconds."""
    for key, workload in RUNS.items():
        turns = _turns(measured, key)
        if {"warm", "cold", "Stable-Baselines3"} <= turns.keys():
            yield workload.title, {k: [turn["seconds"] for turn in own] for k, own in turns.items()}


def runs(measured):
    names = "Stable-Baselines3", "SBX", "cold", "warm"
    yield "Run", "Stable-Baselines3", "SBX", "Ours, cold", "Ours, warm", "Times Stable-Baselines3"
    for title, seconds in run_seconds(measured):
        medians = (f"{statistics.median(seconds[k]):.0f} s" if k in seconds else "" for k in names)
        each = sorted(a / b for a, b in zip(seconds[names[0]], seconds["warm"], strict=True))
        yield (
            title,
            *medians,
            f"**{statistics.median(each):.1f}** ({each[0]:.1f} to {each[-1]:.1f})",
        )


def standing(measured):
    yield "Workload", "Against", "Its steps per second", "Eager", "Compiled"
    for workload, peer, rate, ratios in comparisons(measured):
        cells = (f"**{r.median:.2f}** ({r.low:.2f} to {r.high:.2f})" for r in ratios.values())
        yield workload, peer, f"{rate:,.0f}", *cells


def start(measured):
    yield "Workload", "Seconds to the first batch", "Steps until it has paid", "MB per worker"
    for key, workload in STARTS.items():
        turns, best = _turns(measured, key), _fastest_settings(measured, key.removesuffix("-start"))
        if not workload.contenders.keys() <= turns.keys():
            continue
        (eager, cold, warm), (small, _, large) = (
            [
                statistics.median(turn[figure] for turn in turns[name])
                for name in workload.contenders
            ]
            for figure in ("seconds", "megabytes")
        )
        paid = "not measured"
        if MODES.keys() <= best.keys():
            saved = 1 / statistics.median(best["eager"]) - 1 / statistics.median(best["compiled"])
            steps = (float(f"{max(each - eager, 0) / saved:.2g}") for each in (cold, warm))
            paid = "{:,.0f} or {:,.0f}".format(*steps) if saved > 0 else "never"
        seconds = f"{eager:.1f} → {cold:.1f} or {warm:.1f}"
        yield workload.title, seconds, paid, f"{small:.0f} → {large:.0f}"


def contenders(measured):
    yield "Workload", "Contender", "Steps per second", "Quartiles", "Scores"
    for key, workload in (RUNS | RACES).items():
        for name, turns in _turns(measured, key).items():
            median, low, high = (f"{rate:,.0f}" for rate in spread(rates(turns)))
            scores = ", ".join(f"{turn['score']:.0f}" for turn in turns if "score" in turn)
            yield workload.title, name, median, f"{low} to {high}", scores


def tables(measured):
    """By name, each table that has a row."""
    made = {}
    for table in (contenders, runs, standing, start):
        header, *rows = (f"| {' | '.join(row)} |" for row in table(measured))
        if rows:
            rule = "|---" * (header.count("|") - 1) + "|"
            made[table.__name__] = "\n".join([header, rule, *rows])
    return made


def _turns(measured, key):
    return measured[key]["turns"] if key in measured else {}


def _fastest_settings(measured, key):
    """For each mode and each peer, the rates of its settings with the highest median."""
    found = {}
    for name, turns in _turns(measured, key).items():
        found.setdefault(name.partition(",")[0], []).append(rates(turns))
    return {name: max(each, key=statistics.median) for name, each in found.items()}
