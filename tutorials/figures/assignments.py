"""The figures of the assignments."""

import matplotlib.pyplot as plt
import numpy as np

from ..grids import plot_grid
from ..plots import panels
from .common import LAKE, TRUTH, plot_lines
from .registry import Data, figure

_POLE = {"xlabel": "angle of the pole (radians)", "ylabel": "angular velocity (radians/s)"}


@figure("F.fixed", "The right answers are learned: action 1 at the fork, and all four true values.")
@figure("F.curves", "The probability of the right action, and the four values against the truth.")
def symptoms(*histories: Data) -> None:
    left, right = panels("The actor", "The critic (dashes are the best policy's true values)")
    truth = {"fork": 4, "coin": 2, "poor": 0, "rich": 5}
    for history in histories:
        left.plot(history[:, 0], color="C4")
        for i in range(len(truth)):
            right.plot(history[:, 1 + i], color=f"C{i}")
    for i, value in enumerate(truth.values()):
        right.axhline(value, color=f"C{i}", linestyle="--", linewidth=1)
    left.set(xlabel="batches", ylabel="probability of action 1 at the fork", ylim=(0, 1))
    right.set(xlabel="batches", ylabel="value")
    right.legend(right.lines[: len(truth)], truth, loc="upper left", bbox_to_anchor=(1, 1))


@figure("H1.tables", "The lake's values and greedy actions, after three budgets of steps.")
def tables(values: Data, actions: Data, wins: Data) -> None:
    titles = [f"{budget:,} steps: wins {share:.0%}" for budget, share in wins.items()]
    for ax, budget in zip(panels(*titles, height=3.2), wins, strict=True):
        plot_grid(ax, LAKE, values[budget], actions[budget])


@figure("H2.networks", "The actor pushes towards the fall. The critic values an upright pole most.")
def actor_and_critic(angle: Data, turning: Data, right: Data, value: Data) -> None:
    first, second = panels("The actor", "The critic")
    image = first.pcolormesh(angle, turning, right, cmap="RdBu", vmin=0, vmax=1)
    plt.colorbar(image, label="probability of pushing right")
    plt.colorbar(second.pcolormesh(angle, turning, value), label="value")
    first.set(**_POLE)
    second.set(**_POLE)


@figure("H3.values", "The better push follows the fall, and Q is above the real return.")
def action_values(angle: Data, turning: Data, gap: Data, expected: Data, real: Data) -> None:
    first, second = panels("Which push is better?", "One greedy episode")
    most = gap.abs().max()
    image = first.pcolormesh(angle, turning, gap, cmap="RdBu", vmin=-most, vmax=most)
    plt.colorbar(image, label="Q(right) - Q(left)")
    first.set(**_POLE)
    plot_lines(second, {"highest Q": expected})
    second.plot(real, label="real return", **TRUTH)
    second.set(xlabel="step", ylabel="discounted return", ylim=(0, None))
    second.legend()


@figure("H4.training", "The return of each training episode, and its running mean, which rises.")
def landings(returns: Data) -> None:
    (ax,), window = panels("Every episode of training"), min(50, len(returns))
    ax.plot(returns, ".", markersize=2, alpha=0.5, label="one episode")
    means = np.convolve(returns, np.ones(window) / window, "valid")
    ax.plot(range(window - 1, len(returns)), means, label=f"mean of the last {window}")
    ax.set(xlabel="episode", ylabel="return")
    ax.legend()
