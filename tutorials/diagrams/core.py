"""The diagrams of lessons 00 to 11."""

from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text

from ..plots import panels
from .drawing import BLUE, GREEN, GREY, ORANGE, arrow, board, box, drawing, label


def _chain(ax: Axes, *boxes: Text) -> None:
    for start, end in pairwise(boxes):
        arrow(ax, start, end)


@drawing("one step", "A frame leads to an action, which leads to a reward and the next frame.")
def one_step() -> None:
    ax = board(7.6, 1.7)
    _chain(
        ax,
        box(ax, 0.8, 1.0, "frame[i, t]"),
        box(ax, 3.2, 1.0, "action[i, t]", ORANGE),
        box(ax, 6.4, 1.0, "_reward[i, t]\n_frame[i, t]", GREEN),
    )
    label(ax, 2.0, 1.2, "agent", color="0.3")
    label(ax, 4.75, 1.2, "environment", color="0.3")
    for x, symbol in [(0.8, "$s_t$"), (3.2, "$a_t$"), (6.4, "$r_t$ and $s_{t+1}$")]:
        label(ax, x, 0.4, symbol, fontsize=12)


@drawing("batcher", "Your code sends requests to a batcher, which plays in several environments.")
def batcher() -> None:
    ax = board(7.6, 2.4)
    you = box(ax, 0.7, 1.1, "Your\ncode", ORANGE)
    middle = box(ax, 3.3, 1.1, "Batcher, with a\ncopy of the agent")
    arrow(ax, you, middle, -0.4)
    arrow(ax, middle, you, -0.4)
    label(ax, 1.9, 1.85, "execute: a request")
    label(ax, 1.9, 0.35, "get: a batch")
    for i, y in enumerate([1.9, 1.1, 0.3]):
        arrow(ax, middle, box(ax, 6.6, y, f"Environment {i}", GREEN), arrowstyle="<|-|>")
    label(ax, 4.8, 2.0, "actions out,\nframes and rewards back", color="0.3", fontsize=9)


@drawing("reward to go", "An action is credited only with the rewards that come after it.")
def reward_to_go() -> None:
    ax = board(7.0, 2.0)
    actions = [
        box(ax, 0.7 + 1.4 * t, 1.65, f"$a_{t}$", ORANGE if t == 2 else GREY, "square")
        for t in range(5)
    ]
    for t in range(5):
        reward = box(ax, 0.7 + 1.4 * t, 0.7, f"$r_{t}$", GREY if t < 2 else GREEN, "circle")
        if t >= 2:
            arrow(ax, actions[2], reward)
    label(ax, 1.4, 0.2, "paid before $a_2$ was chosen")
    label(ax, 4.9, 0.2, "its reward-to-go: $G_2 = r_2 + r_3 + r_4$")


@drawing("n-step return", "Three real rewards, followed by the critic's estimate of the rest.")
def n_step_return() -> None:
    ax = board(7.6, 1.6)
    colours = [BLUE, BLUE, BLUE, ORANGE, GREY, GREY]
    states = [box(ax, 0.5 + 1.3 * t, 1.05, f"$s_{t}$", c, "circle") for t, c in enumerate(colours)]
    for t, (start, end) in enumerate(pairwise(states)):
        colour = "0.25" if t < 3 else "0.7"
        arrow(ax, start, end, color=colour)
        label(ax, 1.15 + 1.3 * t, 1.25, f"$r_{t}$", color=colour)
    label(ax, 2.3, 0.4, "played: a piece of 3 steps\n" + r"$r_0 + \gamma r_1 + \gamma^2 r_2$")
    label(ax, 5.7, 0.4, "not played yet: the critic's guess\n" + r"$+\ \gamma^3 V(s_3)$")


@drawing(
    "two endings",
    "The state after a termination is worth 0. After a truncation, it keeps its value.",
)
def two_endings() -> None:
    ax = board(7.6, 2.3)
    for y, name, colour, worth in [
        (1.8, "Terminated", GREY, "worth 0"),
        (0.7, "Truncated", ORANGE, "worth $V(s'_t)$"),
    ]:
        label(ax, 0.1, y, name, ha="left")
        _chain(
            ax,
            box(ax, 1.7, y, "$s_t$", BLUE, "circle"),
            box(ax, 3.4, y, "$s'_t$", colour, "circle"),
        )
        label(ax, 2.55, y + 0.17, "$r_t$")
        label(ax, 3.4, y - 0.45, f"_frame[t], {worth}")
        box(ax, 6.2, y, "$s_0$", GREEN, "circle")
        label(ax, 6.2, y - 0.45, "frame[t + 1], of a new episode")
    ax.plot([4.8, 4.8], [0.1, 1.95], "--", color="0.5")
    label(ax, 4.8, 2.1, "reset", color="0.3")


@drawing("unrolled", "One cell is applied at every step, and passes its hidden state on.")
def unrolled() -> None:
    ax = board(7.6, 2.5)
    cells = [box(ax, 2.5 + 1.45 * t, 1.25, "cell") for t in range(4)]
    _chain(ax, box(ax, 0.7, 1.25, "memory from\nthe last segment", GREY), *cells)
    for t, cell in enumerate(cells):
        x = 2.5 + 1.45 * t
        arrow(ax, box(ax, x, 0.35, f"$o_{t}$", GREEN, "circle"), cell)
        arrow(ax, cell, box(ax, x, 2.15, "logits, value", ORANGE))
        if t < 3:
            label(ax, x + 0.72, 1.43, f"$h_{t}$")


@drawing(
    "gae weights",
    "The weights of later TD errors: none at lambda 0, fading at 0.8, nearly flat at 1.",
)
def gae_weights() -> None:
    steps, lambdas = np.arange(16), [0, 0.8, 1]
    axes = panels(*(f"lambda = {each}" for each in lambdas), height=2.0)
    for i, (ax, gae_lambda) in enumerate(zip(axes, lambdas, strict=True)):
        ax.bar(steps, (0.98 * gae_lambda) ** steps, color=f"C{i}")
        ax.set(xlabel="k, steps after the action", xticks=[0, 5, 10, 15])
    axes[0].set(ylabel=r"weight of $\delta_{t+k}$")


@drawing(
    "clipped objective",
    "The objective turns flat once the ratio has moved by epsilon in its favour.",
)
def clipped_objective() -> None:
    ratio = np.linspace(0.5, 1.5, 101)
    axes = panels("A good action: A = 1", "A bad action: A = -1", height=2.5)
    for ax, advantage in zip(axes, [1, -1], strict=True):
        clipped = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        ax.axvspan(0.8, 1.2, color=GREY)
        ax.plot(ratio, ratio * advantage, "--", label="no limit")
        ax.plot(ratio, clipped, linewidth=2.5, label="clip")
        ax.plot(1, advantage, "ko", label="the old policy")
        ax.set_xticks([0.8, 1, 1.2], [r"$1 - \varepsilon$", "1", r"$1 + \varepsilon$"])
        ax.set(xlabel=r"ratio $\rho$", ylabel="objective", yticks=advantage * np.array([0.8, 1.2]))
    axes[0].legend(fontsize=9)


@drawing(
    "dqn", "The network plays, a buffer stores the steps, and a frozen copy gives the targets."
)
def dqn() -> None:
    ax = board(6.6, 1.9)
    env = box(ax, 0.8, 1.55, "Environment", GREEN)
    buffer = box(ax, 0.8, 0.3, "Replay buffer", GREY)
    network = box(ax, 3.5, 1.55, "Network $Q$")
    frozen = box(ax, 5.7, 1.55, r"Frozen $\bar{Q}$", ORANGE)
    loss = box(ax, 3.5, 0.3, "$(Q(s, a) - y)^2$", "white")
    _chain(ax, network, env, buffer, loss, network, frozen, loss)
    label(ax, 2.15, 1.72, "plays")
    label(ax, 0.9, 0.92, "$s, a, r, s'$", ha="left")
    label(ax, 2.15, 0.47, "samples")
    label(ax, 3.4, 0.92, "trains", ha="right")
    label(ax, 4.65, 1.72, "copy")
    label(ax, 5.15, 0.8, "target $y$")


@drawing(
    "ddpg", "The policy's action goes into the critic, and the gradient flows back through both."
)
def ddpg() -> None:
    ax = board(7.4, 2.1)
    state = box(ax, 0.4, 1.05, "$s$", GREEN, "circle")
    policy = box(ax, 1.9, 1.05, r"Policy $\mu$")
    action = box(ax, 3.4, 1.05, "$a$", ORANGE, "circle")
    critic = box(ax, 4.9, 1.05, "Critic $Q$")
    value = box(ax, 6.6, 1.05, r"$Q(s, \mu(s))$", "white")
    _chain(ax, state, policy, action, critic, value)
    arrow(ax, state, critic, -0.35)
    for start, end in pairwise([value, critic, action, policy]):
        arrow(ax, start, end, -0.6, color="C3")
    label(ax, 4.2, 0.25, "the gradient passes through the critic, to the policy", color="C3")
