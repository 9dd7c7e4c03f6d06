"""Turns, taken in rounds so that noise meets every contender alike, and their statistics.

A turn is a dict of raw figures, such as `{"steps": 2048, "seconds": 0.03}`.
"""

import contextlib
import functools
import time
from typing import NamedTuple

import numpy as np


class Spread(NamedTuple):
    """A median, with its quartiles."""

    median: float
    low: float
    high: float


def spread(values):
    return Spread(*np.quantile(values, [0.5, 0.25, 0.75]).tolist())


def ratio(ours, theirs):
    """The median and the quartiles of each round's own ratio, in which slow drift cancels."""
    return spread(np.divide(ours, theirs))


def rates(turns):
    return [turn["steps"] / turn["seconds"] for turn in turns]


def interleaved(takers, rounds):
    """Each name's turns, from a function of the round's number. Odd rounds go backwards."""
    turns = {name: [] for name in takers}
    for i in range(rounds):
        for name in reversed(takers) if i % 2 else takers:
            turns[name].append(takers[name](i))
    return turns


def race(contenders, rounds, seconds=0.3):
    """Turns of about `seconds`, or of one batch if that takes longer."""
    with contextlib.ExitStack() as stack:
        takers = {}
        for name, contender in contenders.items():
            collect = stack.enter_context(contender())
            collect(2)  # warm up
            k = 1
            while (taken := _turn(collect, k)["seconds"]) < seconds / 4:
                k *= 2
            takers[name] = functools.partial(_turn, collect, max(1, round(k * seconds / taken)))
        return interleaved(takers, rounds)


def _turn(collect, k, _round=None):
    start = time.perf_counter()
    steps = collect(k)
    return {"steps": steps, "seconds": time.perf_counter() - start}
