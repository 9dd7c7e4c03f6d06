"""The figures of lessons 09 to 13."""

from collections.abc import Iterator

import matplotlib.pyplot as plt
import numpy as np

from ..plots import panels, plot_curves, plot_rows
from .common import TRUTH, plot_lines, plot_seeds
from .registry import Data, animation, figure


@figure("09.corridors", "In each of four corridors, the run with the remedy nears the true value.")
def corridors(experiments: Data, values: Data, truth: Data) -> None:
    _, grid = plt.subplots(2, 2, figsize=(9, 4.8), layout="constrained")
    for ax, (name, (_, runs)) in zip(grid.flat, experiments.items(), strict=False):
        for label in runs:
            ax.plot(np.arange(len(values[label])) / 5, values[label], label=label)
        ax.axhline(truth[name], label="true value", **TRUTH)
        ax.set(title=name, xlabel="rounds of 100 updates", ylabel="Q of the first door")
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params("x", integer=True)
        ax.legend(fontsize=9, loc=(0.3, 0.38) if name == "Long" else "best")
    grid[0, 0].set(yscale="symlog", ylim=(-1, None))


@figure("09.stones", "The return rises to near 1. The best moves leave a multiple of four stones.")
def stones(curve: Data, q: Data, legal: Data) -> None:
    left, right = panels("A win is 1, and a loss is -1", "What the agent has learned", height=2.3)
    plot_curves(left, curve)
    plot_rows(right, q.T, legal.T, label="Q", cmap="RdBu", vmin=-1, vmax=1)
    right.set(xlabel="stones in the pile", ylabel="stones taken")
    right.set_xticks(range(len(q)), [str(pile + 1) for pile in range(len(q))])
    right.set_yticks(range(3), ["1", "2", "3"])


@figure("10.timelines", "Taking turns, actors and learner alternate. With overlap both are busy.")
def timelines(times_by_title: Data) -> None:
    longest = max(times.max() for times in times_by_title.values())
    for ax, times in zip(panels(*times_by_title, height=2), times_by_title.values(), strict=True):
        colours = [f"C{i}" for i in range(len(times))]
        ax.barh("learner", times[:, 3] - times[:, 2], left=times[:, 2], color=colours)
        ax.barh("actors", times[:, 1] - times[:, 0], left=times[:, 0], color=colours)
        ax.set(xlabel=f"seconds: {times.max():.2f} for {len(times)} batches", xlim=(0, longest))


@figure("10.lag", "A policy lag of 1 learns about as fast as none. A lag of 16 is much slower.")
def lag(played: Data, tested: Data) -> None:
    axes = panels("The actors, in each batch", "The learner's newest policy")
    for ax, returns in zip(axes, [played, tested], strict=True):
        for rounds, values in returns.items():
            ax.plot(range(1, len(values) + 1), values, label=f"lag {rounds}")
        ax.set(xlabel="round", ylabel="return, mean of three seeds", ylim=(-72, 0))
    axes[1].legend()


@figure("11.runs", "Sixteen runs of each setting. They overlap, and lambda 1 is higher on average.")
def runs_of_settings(returns: Data, baseline: float) -> None:
    (ax,), middles = panels("One dot per run, and one line for its 50 episodes"), []
    for i, runs in enumerate(returns.values()):
        x = np.arange(len(runs)) + (len(runs) + 2) * i
        ax.vlines(x, runs.amin(1), runs.amax(1), color=f"C{i}", alpha=0.4)
        ax.plot(x, runs.mean(1), "o", color=f"C{i}")
        middles.append(x.mean())
    ax.axhline(baseline, label="topping up to 6", **TRUTH)
    ax.set_xticks(middles, [f"lambda = {each}" for each in returns])
    ax.set(ylabel="return", ylim=(35, None))
    ax.legend(loc="lower right")


@figure("11.tests", "Episodes as samples give false positives. More runs give more power.")
def error_rates(false_positives: Data, power: Data) -> None:
    axes = panels("No difference: false positives", "A real difference: how often it is found")
    for ax, shares, colour in zip(axes, [false_positives, power], ["C3", "C2"], strict=True):
        bars = ax.bar([str(name) for name in shares], list(shares.values()), color=colour)
        ax.bar_label(bars, fmt="%.0f%%")
        ax.set(ylabel="% of tests with p < 0.05", ylim=(0, 110))
    axes[1].set(xlabel="runs on each side")


@figure("12.casino", "One critic overestimates a value of 0 by far more than twin critics do.")
def casino(values: Data) -> None:
    (ax,) = panels("A game in which nothing can be won", height=2.6)
    plot_seeds(ax, values, 1 + np.arange(next(iter(values.values())).shape[1]))
    ax.axhline(0, label="true value", **TRUTH)
    ax.set(xlabel="rounds of 20 updates", ylabel="estimated value")
    ax.locator_params("x", integer=True)
    ax.legend()


@figure("12.hills", "With little noise the policy stays on the low hill. SAC finds the high one.")
def hills(height: Data, played: Data) -> None:
    landscape, *axes = panels("The reward", *played, height=2.4)
    grid = np.linspace(-1, 1, 200)
    landscape.plot(height(grid), grid, color="black")
    landscape.set(xlabel="reward", ylabel="action", ylim=(-1.05, 1.05))
    for ax, actions in zip(axes, played.values(), strict=True):
        for run in actions[..., 0]:  # [rounds, actions]
            rounds = range(1, len(run) + 1)
            ax.fill_between(rounds, *np.percentile(run, [10, 90], axis=1), alpha=0.2)
            ax.plot(rounds, np.median(run, axis=1))
        ax.axhline(0.7, color="black", linestyle=":")
        ax.set(xlabel="round", ylim=(-1.05, 1.05))


@animation("12.climbing", "The actions over time, as dots on the two hills of the reward.", 400)
def climbing(height: Data, played: Data) -> Iterator[None]:
    grid, dots = np.linspace(-1, 1, 200), []
    for ax in panels(*played, height=2):
        ax.plot(grid, height(grid), color="black", linewidth=1)
        ax.set(xlabel="action", ylabel="reward")
        dots += ax.plot([], [], "o", color="C1", markersize=5)
    for rounds in zip(*(runs[0, ::2, ..., 0] for runs in played.values()), strict=True):
        for dot, actions in zip(dots, rounds, strict=True):
            dot.set_data(actions, height(actions))
        yield


@figure("13.stacks", "Four frames of two images each. The ball moves one pixel per step.")
def stacks(frames: Data) -> None:
    _, grid = plt.subplots(2, len(frames), figsize=(6, 3.2), layout="constrained")
    for t, stack in enumerate(frames):
        grid[0, t].set_title(f"frame at step {t}", fontsize=10)
        for ax, image, age in zip(grid[:, t], stack, ["older image", "newer image"], strict=True):
            ax.imshow(image)
            ax.set(xticks=[], yticks=[], ylabel="" if t else age)


@figure("13.networks", "With one image nothing learns. With two, the pooled network is quickest.")
def networks(screens: Data, returns: Data) -> None:
    axes = panels(*screens)
    for ax, screen in zip(axes, screens.values(), strict=True):
        lines = {kind: each for (kind, *rest), each in returns.items() if tuple(rest) == screen}
        plot_lines(ax, lines, 512 * np.arange(len(next(iter(lines.values())))))
        ax.axhline(7.25 if screen[0] > 1 else 2, label="best possible mean", **TRUTH)
        ax.set(xlabel="steps learned from", ylabel="test return", ylim=(0, 8))
    axes[0].legend(fontsize=9)


@animation(
    "13.goalkeeper", "A ball rolls. A bar marks the guarded side, green if it is right.", 350
)
def goalkeeper(episodes: Data) -> Iterator[None]:
    axes, steps = panels(*episodes, height=2.6), [each.valid_steps() for each in episodes.values()]
    for t in range(min(each.n_elems() for each in steps)):
        for ax, played in zip(axes, steps, strict=True):
            for artist in [*ax.images, *ax.lines]:
                artist.remove()
            image = played["frame"][t, -1]
            low, high = -0.9, len(image) - 0.1
            ax.imshow(image)
            along = [low, high]
            sides = [
                (along, [low] * 2),
                (along, [high] * 2),
                ([low] * 2, along),
                ([high] * 2, along),
            ]
            colour = "C2" if played["_reward"][t] else "C3"
            ax.plot(*sides[played["action"][t]], color=colour, linewidth=6)
            ax.set(xlim=(low - 0.5, high + 0.5), ylim=(high + 0.5, low - 0.5))
            ax.axis("off")
        yield
