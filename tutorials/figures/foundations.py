"""The figures of the introduction, and of lessons A to D."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from ..grids import plot_grid
from ..plots import panels
from .common import CLIFF, LAKE, TRUTH, plot_lines, walks
from .registry import Data, animation, figure


@figure("intro.curves", "The return of each of the three agents rises as it takes more steps.")
def learning(curves: Data) -> None:
    for ax, (steps, returns) in zip(panels(*curves, height=2.6), curves.values(), strict=True):
        ax.plot(steps, returns)
        ax.set(xlabel="steps taken", ylabel="return")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))


@figure("A.lake", "A grid of four by four numbered cells, with a start, a goal and four holes.")
def lake() -> None:
    plot_grid(panels("FrozenLake, and the observation in each cell", height=2.6)[0], LAKE)


@figure("A.regret", "Regret of three agents. It is lowest with an epsilon of 0.1.")
def regret(regrets: Data) -> None:
    left, right = panels("The mean over the machines", "Each machine by itself")
    for epsilon, curves in regrets.items():
        left.plot(curves.mean(0), label=f"epsilon = {epsilon}")
        right.plot(np.sort(curves[:, -1]), ".")
    left.set(xlabel="pulls", ylabel="regret")
    right.set(xlabel="machines, from the agent's best to its worst")
    right.set(ylabel="regret after 1,000 pulls")
    left.legend()


@figure("B.model", "The lake's states. Aiming down from 9 leads to 8, 10 or 13, a third each.")
def model(probabilities: Data) -> None:
    left, right = panels("The states", "P: where aiming down from 9 leads", height=2.6)
    plot_grid(left, LAKE)
    plot_grid(right, LAKE, probabilities)


@figure("B.sweeps", "The lake's values after more and more sweeps. They spread from the goal.")
def sweeps(values: Data) -> None:
    axes = panels(*(f"After sweep {n}" for n in values), height=2.6)
    for ax, each in zip(axes, values.values(), strict=True):
        plot_grid(ax, LAKE, each)


@figure("B.values", "A random policy's low values, beside the optimal values and actions.")
def policy_values(random: Data, best: Data, best_actions: Data) -> None:
    left, right = panels("A random policy's values", "The optimal values, and policy")
    plot_grid(left, LAKE, random)
    plot_grid(right, LAKE, best, best_actions)


@figure("B.returns", "Single returns vary widely, and their mean settles on the computed value.")
def sampled_returns(returns: Data, computed: Data) -> None:
    left, right = panels("Single episodes from the start", "Their mean, and the computed value")
    for name, each in returns.items():
        played = np.arange(1, len(each) + 1)
        right.plot(played, np.cumsum(each) / played, label=name)
        right.axhline(computed[name], linewidth=0.8, **TRUTH)
    left.hist(returns["optimal"], bins=25, range=(0, 1), label="optimal")
    left.set(xlabel="discounted return", ylabel="episodes")
    right.set(xlabel="episodes played", ylabel="mean discounted return", xscale="log")
    left.legend()
    right.legend()


@animation("B.walks", "Two policies walk on the slippery lake.", 250)
@animation("H1.walks", "Your greedy policy walks on the lake, early and late in training.", 250)
def lake_walks(paths: Data) -> Iterator[None]:
    return walks(LAKE, paths)


@figure("C.prediction", "Monte Carlo's estimates are unbiased and noisy. TD's lag, and vary less.")
def prediction(starts: Data, alphas: Data, errors: Data) -> None:
    left, right = panels("Learning with alpha = 0.1", "The error after 100 episodes", height=2.7)
    for i, (name, runs) in enumerate(starts.items()):
        episodes, (low, high) = range(1, runs.shape[1] + 1), np.percentile(runs, [10, 90], axis=0)
        left.fill_between(episodes, low, high, color=f"C{i}", alpha=0.25, linewidth=0)
        left.plot(episodes, runs.mean(axis=0), color=f"C{i}")
        right.plot(alphas, errors[name], "o-", label=name)
    left.axhline(0.5, **TRUTH)
    left.set(xlabel="episodes", ylabel="estimate of V(3)")
    right.set(xscale="log", xlabel="step size alpha", ylabel="error", ylim=(0, None))
    right.set_xticks(alphas, alphas)
    right.minorticks_off()
    right.legend()


@figure("C.time_limit", "Treating a truncation as a termination makes every value too low.")
def time_limit(truth: Data, right: Data, wrong: Data) -> None:
    (ax,), states = panels("TD on walks that are cut short", height=2.4), range(1, 6)
    ax.plot(states, truth, label="true values", **TRUTH)
    ax.plot(states, right, "o", color="C1", label="bootstraps after a truncation")
    ax.plot(states, wrong, "s", color="C3", label="treats it as a termination")
    ax.set(xlabel="state", ylabel="value", xticks=states)
    ax.legend()


@figure("C.paths", "SARSA's greedy paths keep away from the cliff. Q-learning's follow its edge.")
def cliff_paths(paths: Data) -> None:
    axes = panels(*(f"{name}: five greedy paths" for name in paths), height=1.9)
    for ax, each in zip(axes, paths.values(), strict=True):
        plot_grid(ax, CLIFF, paths=each)


@figure("C.returns", "While they explore, SARSA's return ends higher than Q-learning's.")
def cliff_returns(returns: Data) -> None:
    (ax,) = panels("While they learn, with epsilon = 0.1", height=2.4)
    for (name, runs), colour in zip(returns.items(), ["C2", "C4"], strict=False):
        means = np.mean(runs, axis=0).reshape(-1, 20).mean(axis=1)  # 20 episodes a point
        ax.plot(20 * np.arange(1, len(means) + 1), means, color=colour, label=name)
    ax.set(xlabel="episodes", ylabel="mean return")
    ax.legend()


@animation("C.walks", "An untrained agent wanders, and trained ones walk past the cliff.", 200)
@animation("18.walks", "The greedy policies that were learned offline walk near the cliff.", 200)
def cliff_walks(paths: Data) -> Iterator[None]:
    return walks(CLIFF, paths)


@figure("D.features", "Three sets of features: one per state, one per group, and smooth bumps.")
def features(tables: Data) -> None:
    for ax, table in zip(panels(*tables, height=2.2), tables.values(), strict=True):
        ax.plot(table[:, :: max(1, table.shape[1] // 10)], linewidth=1)
        ax.set(xlabel="state", ylabel="value of the feature")


@figure("D.generalisation", "Features learn far sooner than a table, but keep a small error.")
def generalisation(truth: Data, early: Data, errors: Data) -> None:
    left, right = panels("The estimates after 100 episodes", "The error")
    plot_lines(left, early)
    left.plot(truth, label="true values", **TRUTH)
    left.set(xlabel="state", ylabel="value")
    left.legend()
    plot_lines(right, errors, 1 + np.arange(len(next(iter(errors.values())))))
    right.lines[0].set_zorder(3)  # the table's error ends lowest, and must not be hidden
    right.set(xlabel="episodes", ylabel="root mean squared error", xscale="log", ylim=(0, None))


@figure("D.triad", "With all three parts of the triad the value grows without bound. Without "
        "any one of them it falls to the true value, zero.")  # fmt: skip
def triad(values: Data) -> None:
    (ax,) = panels("The estimate of V(B), whose true value is 0")
    styles: list[dict[str, Any]] = [{"color": "C3", "linewidth": 2.5}, {}, {}, {}]
    for (label, each), style in zip(values.items(), styles, strict=False):
        ax.plot(each, label=label, **style)
    ax.set(xlabel="episodes", ylabel="estimate (logarithmic above 2)", yscale="symlog")
    ax.set_ylim(bottom=-0.2)
    ax.legend()
