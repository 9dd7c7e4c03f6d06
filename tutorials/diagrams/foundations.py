"""The diagrams of lessons A to D."""

from .drawing import BLUE, GREEN, GREY, ORANGE, arrow, board, box, drawing, label


@drawing(
    "agent and environment",
    "The agent sends an action. The environment answers with an observation and a reward.",
)
def agent_and_environment() -> None:
    ax = board(6.4, 2.3)
    agent = box(ax, 1.1, 1.15, "Agent\npolicy(observation)")
    env = box(ax, 5.3, 1.15, "Environment\nenv.step(action)", GREEN)
    arrow(ax, agent, env, -0.35)
    arrow(ax, env, agent, -0.35)
    label(ax, 3.2, 2.08, "action")
    label(ax, 3.2, 0.2, "observation, reward, terminated, truncated")


@drawing(
    "bellman backup",
    "A tree in which a state branches into actions, and each action into next states.",
)
def bellman_backup() -> None:
    ax = board(7.4, 2.9)
    state = box(ax, 2.2, 2.5, "$s$", BLUE, "circle")
    for x, name in [(1.1, "$a_1$"), (3.3, "$a_2$")]:
        action = box(ax, x, 1.45, name, ORANGE, "square")
        arrow(ax, state, action)
        for shift in (-0.7, 0, 0.7):
            arrow(ax, action, box(ax, x + shift, 0.4, "$s'$", BLUE, "circle"))
    for y, text in [(2.5, "$V(s)$"), (1.45, "$Q(s, a)$"), (0.4, "$V(s')$")]:
        label(ax, 4.6, y, text, ha="left", fontsize=11)
    for y, text in [
        (1.98, r"the agent picks $a$, by $\pi(a \mid s)$"),
        (0.92, "the environment pays $r$,\nand picks $s'$, by $P(s' \\mid s, a)$"),
    ]:
        label(ax, 5.0, y, text, ha="left", color="0.3")


@drawing("random walk", "Seven states in a row. The walk starts at 3, and the step into 6 pays 1.")
def random_walk() -> None:
    ax = board(6.6, 1.4)
    cells = [
        box(ax, 0.6 + 0.9 * state, 0.7, str(state), *look)
        for state, look in enumerate([(GREY, "square"), *[(BLUE, "circle")] * 5, (GREY, "square")])
    ]
    for state in range(1, 6):
        arrow(ax, cells[state], cells[state + 1], -0.45)
        arrow(ax, cells[state], cells[state - 1], -0.45)
    label(ax, 5.55, 1.1, "reward 1")
    for x, text in [(0.6, "end"), (3.3, "start"), (6.0, "end")]:
        label(ax, x, 0.2, text, color="0.3")


@drawing(
    "two targets", "Monte Carlo adds up all rewards. TD takes one, and an estimate for the rest."
)
def two_targets() -> None:
    ax = board(7.4, 2.1)
    for y, name, n_seen in [(1.6, "Monte Carlo", 4), (0.6, "Temporal\ndifference", 1)]:
        label(ax, 0.1, y, name, ha="left")
        last = box(ax, 1.6, y, "$s_0$", BLUE, "circle")
        for t in range(1, n_seen + 1):
            x = 1.6 + 1.3 * t
            if t == 4:
                new = box(ax, x, y, "end", GREY, "square")
            else:
                new = box(ax, x, y, f"$s_{t}$", ORANGE if t == n_seen else BLUE, "circle")
            arrow(ax, last, new)
            label(ax, x - 0.65, y + 0.17, f"$r_{t - 1}$")
            last = new
    label(ax, 3.35, 0.6, "the estimate $V(s_1)$ stands in for all the rest", ha="left")


@drawing("two states", "State A leads to B. In B the agent stays, or quits and ends the episode.")
def two_states() -> None:
    ax = board(6.4, 1.9)
    a, b = box(ax, 0.8, 0.8, "A", BLUE, "circle"), box(ax, 3.2, 0.8, "B", BLUE, "circle")
    arrow(ax, a, b)
    arrow(ax, b, box(ax, 5.6, 0.8, "end", GREY, "square"), linestyle="--")
    loop = {"arrowstyle": "-|>", "color": "0.25", "connectionstyle": "arc3,rad=2.2"}
    ax.annotate("", (3.05, 0.95), (3.35, 0.95), arrowprops=loop)
    for x, y, text in [(2.0, 0.97, "go"), (3.2, 1.5, "stay"), (4.4, 0.97, "quit")]:
        label(ax, x, y, text)
    label(ax, 0.8, 0.3, "feature 1, so $V = w$", color="0.3")
    label(ax, 3.2, 0.3, "feature 2, so $V = 2w$", color="0.3")
