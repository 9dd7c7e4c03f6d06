"""The figures of lessons 14 to 18."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from ..grids import plot_grid
from ..plots import panels
from .common import CLIFF, TRUTH, plot_lines, plot_seeds, walks
from .registry import Data, animation, figure

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.866]])


def _on_simplex(policies: Data) -> Data:
    """The x and the y of policies `[..., 3]`."""
    return (np.asarray(policies) @ _CORNERS).T


def _simplex(ax: Axes, equilibrium: Data) -> None:
    ax.fill(*_CORNERS.T, facecolor="none", edgecolor="0.6")
    for move, (x, y) in zip(["rock", "paper", "scissors"], _CORNERS, strict=True):
        ax.text(x, y + 0.04 if y else -0.09, move, ha="center")
    ax.plot(*_on_simplex(equilibrium), "k*", markersize=11, zorder=3)
    ax.set(aspect="equal", ylim=(-0.12, 1))
    ax.axis("off")


@animation("14.circling", "The policy spirals outwards around the equilibrium.", 100)
def circling(selves: Data, equilibrium: Data) -> Iterator[None]:
    (ax,) = panels("The policy ● and the equilibrium ★")
    _simplex(ax, equilibrium)
    (trail,), (dot,) = ax.plot([], [], linewidth=1), ax.plot([], [], "o", color="C0")
    for n in np.linspace(1, len(selves), 40).astype(int):
        trail.set_data(*_on_simplex(selves[:n]))
        dot.set_data(*_on_simplex(selves[n - 1 : n]))
        yield


@figure("14.latest", "Exploitability rises in waves. The last policy beats some earlier ones only.")
def latest(exploitability: Data, payoffs: Data) -> None:
    left, right = panels("Against a best response", "The last policy against each earlier one")
    left.plot(exploitability)
    left.set(xlabel="updates", ylabel="exploitability", ylim=(0, None))
    right.plot(payoffs)
    right.axhline(0, color="black", linewidth=0.5)
    right.set(xlabel="updates that the opponent had", ylabel="payoff of the last policy")


@figure("14.pools", "Only against the whole pool does the mixture approach the equilibrium.")
def pools(members: Data, mixtures: Data, equilibrium: Data, newest: Data, mixed: Data) -> None:
    *triangles, right = panels(*(f"Against {name}" for name in members), "Against a best response")
    for i, (ax, name) in enumerate(zip(triangles, members, strict=True)):
        _simplex(ax, equilibrium)
        ax.plot(*_on_simplex(members[name]), ".", color=f"C{i}", markersize=4)
        ax.plot(*_on_simplex(mixtures(members[name])), color=f"C{i}")
        right.plot(newest[name], ".", color=f"C{i}", markersize=4)
        right.plot(mixed[name], color=f"C{i}")
    right.set(xlabel="generation", ylabel="exploitability", ylim=(0, 2.1))
    labels = ["each member", "the mixture so far"]
    right.figure.legend(right.lines[:2], labels, loc="outside lower center", ncols=2)


@animation("15.drives", "Many cloned drivers drift off the road. DAgger's stay in the middle.", 120)
def drives(offsets: Data) -> Iterator[None]:
    lines: list[Data] = []
    for i, ax in enumerate(panels(*offsets, height=2.4)):
        paths = np.asarray(list(offsets.values())[i].flatten(0, -2))
        ax.axhspan(-1, 1, color="0.92")
        ax.set(xlabel="step", ylabel="offset (the road is grey)")
        ax.set(xlim=(0, paths.shape[1]), ylim=(-2.1, 2.1))
        lines += zip(ax.plot(paths.T, color=f"C{i}", linewidth=0.8), paths, strict=True)
    for n in [paths.shape[1], *range(2, paths.shape[1] + 1, 2)]:  # a still view shows the first
        for line, path in lines:
            line.set_data(range(n), path[:n])
        yield


@figure("15.labels", "More labels do not help plain cloning. DAgger and wind both do far better.")
def labels(distance: Data) -> None:
    (ax,) = panels("The mean, and each of five policies")
    for i, (name, each) in enumerate(distance.items()):
        n_labels = 50 * np.arange(1, each.shape[1] + 1)
        ax.plot(n_labels, each.mean(0), color=f"C{i}", label=name)
        ax.plot(n_labels + 3 * (i - 1), each.T, ".", color=f"C{i}", alpha=0.5)
    ax.set(xlabel="labels", ylabel="distance from the middle", yscale="log")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


@figure("15.hacking", "A reward model that saw only slow rides is exploited: true return falls.")
def hacking(speeds: Data, rewards: Data, predicted: Data, true: Data, first_rides: Data) -> None:
    axes = panels("What each reward pays", "The return by that reward", "The true return")
    for name, style in zip(rewards, ["C3", "C0", "k--"], strict=False):
        axes[0].plot(50 * speeds, rewards[name], style, label=name)
        axes[1].plot(predicted[name], style)
        axes[2].plot(true[name], style)
    axes[0].axvspan(
        0, 50 * first_rides.quantile(0.99), color="0.92", label="99% of the first rides"
    )
    axes[0].set(xlabel="speed in km/h", ylabel="reward")
    axes[1].set(xlabel="updates", ylabel="return (final model)")
    axes[2].set(xlabel="updates", ylabel="return")
    axes[0].figure.legend(loc="outside lower center", ncols=4)


@figure("16.grpo", "Without a KL penalty the reward soars, and well-formed reviews disappear.")
def grpo(histories: Data) -> None:
    axes = panels("The reward", "The distance from the reference", "What we really wanted")
    ylabels = ["mean reward", "KL per review", "share that is positive\nand well-formed"]
    for column, (ax, ylabel) in enumerate(zip(axes, ylabels, strict=True)):
        plot_lines(ax, {name: np.asarray(rows)[:, column] for name, rows in histories.items()})
        ax.set(xlabel="updates", ylabel=ylabel)
    axes[2].set(ylim=(0, 1.05))
    axes[0].figure.legend(axes[0].lines, list(histories), loc="outside lower center", ncols=3)


@figure("16.dpo", "During DPO, the share of positive, well-formed reviews rises.")
def dpo(steps: Data, losses: Data, shares: Data) -> None:
    left, right = panels("The loss on the pairs", "New reviews by the model", height=2.6)
    left.plot(steps, losses)
    left.set(xlabel="gradient steps", ylabel="loss", ylim=(0, None))
    right.plot(steps, shares, "o-")
    right.set(xlabel="gradient steps", ylabel="share that is positive\nand well-formed")
    right.set(ylim=(0, 1.05))


@figure("17.dyna", "With more planning steps, the agent finds a short path in fewer episodes.")
def dyna(lengths: Data, shortest: int) -> None:
    (ax,) = panels("Dyna-Q in the maze")
    lines = {f"{n} planning steps": np.mean(runs, 0) for n, runs in lengths.items()}
    plot_lines(ax, lines, 1 + np.arange(len(next(iter(lines.values())))))
    ax.axhline(shortest, label="the shortest path", **TRUTH)
    ax.set(xlabel="episode", ylabel="steps in the episode", yscale="log")
    ax.set_yticks([20, 50, 100, 200, 500], ["20", "50", "100", "200", "500"])
    ax.locator_params("x", integer=True)
    ax.minorticks_off()
    ax.legend()


@figure("17.values", "After two episodes, planning has spread the goal's value through the maze.")
def maze_values(layout: Data, values: Data) -> None:
    for ax, each in zip(panels(*values), values.values(), strict=True):
        plot_grid(ax, layout, each)


@animation("17.walks", "In its third episode, only the agent that plans goes to the goal.", 150)
def maze_walks(layout: Data, paths: Data) -> Iterator[None]:
    return walks(layout, paths)


@figure(
    "17.search", "With more simulations, tree search stops making mistakes. Flat search does not."
)
def search(budgets: Data, mistakes: Data) -> None:
    (ax,) = panels("Positions in which the chosen move is a mistake")
    plot_lines(ax, {name: 100 * np.asarray(y) for name, y in mistakes.items()}, budgets, marker="o")
    ax.set(xscale="log", xlabel="simulations per move", ylabel="% of positions", ylim=(0, None))
    ax.set_xticks(budgets, budgets)
    ax.minorticks_off()
    ax.legend()


@animation("17.game", "Tic-tac-toe, with the number of visits that each move has got.", 900)
def game(boards: Data, visits: Data) -> Iterator[None]:
    (ax,) = panels("Both players search. Numbers are visits.")
    for board, counts in zip(boards, visits, strict=True):
        for artist in [*ax.images, *ax.texts]:
            artist.remove()
        shades = np.array([counts.get(cell, 0) for cell in range(9)]) / max([1, *counts.values()])
        ax.imshow(shades.reshape(3, 3), cmap="Blues", vmin=0, vmax=1.6)
        for cell, mark in enumerate(board):
            text, size = (counts.get(cell, ""), 11) if mark == "." else (mark, 26)
            ax.text(cell % 3, cell // 3, text, fontsize=size, ha="center", va="center")
        ax.set(xticks=[0.5, 1.5], yticks=[0.5, 1.5], xticklabels=[], yticklabels=[])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
        ax.grid(True, color="black")
        yield


@figure("18.data", "Some episodes of the data set: short, aimless walks that avoid the cliff.")
def data(paths: Data) -> None:
    (ax,) = panels("Eight episodes of the data set, each starting at its dot", height=2.3)
    plot_grid(ax, CLIFF, paths=paths)
    for i, line in enumerate(ax.lines[-len(paths) :]):
        line.set(color=f"C{i}", linewidth=1.5, marker="o", markevery=[0])


@figure("18.values", "Q-learning's estimate stays far above the best possible. IQL's is near it.")
def offline_values(steps: Data, values: Data, best: float) -> None:
    (ax,) = panels("The estimated value of the start")
    plot_seeds(ax, values, steps)
    ax.axhline(best, label="the best possible", **TRUTH)
    ax.set(xlabel="gradient steps", ylabel="estimated value")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


@figure("18.policies", "The greedy action in each cell, for each method.")
def policies(actions: Data) -> None:
    for ax, each in zip(panels(*actions, height=1.9), actions.values(), strict=True):
        plot_grid(ax, CLIFF, actions=each, paths=[[]])
