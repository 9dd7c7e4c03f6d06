"""The figures of lessons 00 to 08."""

from collections.abc import Iterator

import numpy as np

from ..plots import panels, plot_curves, plot_rows
from .common import TRUTH, plot_lines, pucks
from .registry import Data, animation, figure


@figure("00.padding", "The pole's angle in 12 episodes. Without the mask, padding looks upright.")
def padding(angle: Data, mask: Data) -> None:
    left, right = panels("The tensor", "The same, with the padding in grey")
    plot_rows(left, angle, cmap="RdBu", vmin=-12, vmax=12)
    plot_rows(right, angle, mask, cmap="RdBu", vmin=-12, vmax=12, label="angle in degrees")


@figure("00.means", "The masked mean is always 1. The plain mean falls as the batch grows.")
def means(sizes: Data, masked: Data, unmasked: Data) -> None:
    (ax,) = panels("The mean reward per step")
    plot_lines(ax, {"with the mask": masked, "without": unmasked}, sizes, marker="o")
    ax.set(xscale="log", xlabel="episodes in the batch", ylim=(0, 1.1))
    ax.legend()


@figure("01.exploration", "The return falls from about 500 to about 20 as epsilon goes to 1.")
def exploration(epsilon: Data, returns: Data, mean_returns: Data) -> None:
    (ax,) = panels("What exploration costs")
    ax.plot(epsilon, returns, ".", alpha=0.3, label="one episode")
    ax.plot(epsilon.unique(), mean_returns, label="mean")
    ax.set(xlabel="epsilon", ylabel="return")
    ax.legend()


@figure("01.segments", "Rows of whole episodes end in padding. Rows of segments are full.")
def segments(*batches: Data) -> None:
    axes = panels("Eight episodes", "Eight segments", "The next eight segments")
    for ax, batch in zip(axes, batches, strict=True):
        label = "steps since the episode began" if ax is axes[-1] else ""
        plot_rows(ax, batch["_episode_length"], batch.mask(), vmin=0, vmax=80, label=label)


@figure("02.slope", "Your estimate settles on the exact slope. The other settles below zero.")
def slope(sizes: Data, with_log: Data, without_log: Data) -> None:
    (ax,) = panels("Estimates of the slope towards the better action")
    ax.axhline(0.16, label="exact", **TRUTH)
    plot_lines(ax, {"your loss": with_log, "without the logarithm": without_log}, sizes)
    ax.set(xscale="log", xlabel="games played")
    ax.legend()


@figure("02.baseline", "A baseline narrows the histogram of gradients. Both runs learn.")
def baseline(along: Data, ratio: float, *curves: Data) -> None:
    left, right = panels(f"The baseline divides the variance by {ratio:.1f}", "Learning")
    left.hist(along, bins=40, histtype="stepfilled", alpha=0.6, label=["no baseline", "baseline"])
    left.set(xlabel="one episode's gradient, along the mean", ylabel="episodes")
    left.legend()
    plot_curves(right, *curves)


@figure("03.evaluations", "The greedy policy leads the sampling one, and each score arrives late.")
def evaluations(table: Data) -> None:
    left, right = panels(
        "Two policies from the same weights", "Training went on during evaluations"
    )
    scores = table.dropna(subset="return/greedy")
    table["return/sampling"].dropna().plot(ax=left, label="sampling")
    scores["return/greedy"].plot(ax=left, marker="o", label="greedy")
    left.set(xlabel="environment steps", ylabel="return")
    left.legend()
    number = range(len(scores))
    right.hlines(number, scores.index, scores["arrived_at"], color="C1")
    right.plot(scores.index, number, "o", color="C1", label="weights sent")
    right.plot(scores["arrived_at"], number, "|", color="black", label="score arrived")
    right.set(xlabel="environment steps", ylabel="evaluation")
    right.legend()


@figure("04.two_roads", "Only with the bootstrap does the agent take the road that pays 3.")
def two_roads(curves: Data, learned: Data, truth: Data) -> None:
    left, right = panels("Which road is taken", "The critic's values on the patient road")
    plot_curves(left, *curves)
    steps = range(1, len(truth) + 1)
    for values in learned:
        right.plot(steps, values, "o-")
    right.plot(steps, truth, label="exact", **TRUTH)
    right.set(xlabel="steps from the fork", ylabel="value", xticks=[1, 4, 8, 12, 15])
    right.legend()


@figure("04.cartpole", "A2C's return on CartPole rises to above 150.")
def cartpole(curve: Data) -> None:
    plot_curves(panels("CartPole, from pieces of 16 steps")[0], curve)


@figure("05.autoreset", "Without auto-reset, a row ends in padding. With it, every row is full.")
def autoreset(*batches: Data) -> None:
    for ax, batch in zip(panels("Without auto-reset", "With it"), batches, strict=True):
        plot_rows(ax, batch["_episode_length"], batch.mask(), cmap="Blues", vmin=0, vmax=60)
        for key, style in [("_terminated", "rX"), ("_truncated", "ko")]:
            row, t = batch[key].nonzero().T
            ax.plot(t, row, style, label=key.strip("_"))
        ax.set_xlim(-0.5, 59.5)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


@figure("05.values", "The correct critic finds the true value. The mistaken one stays far below.")
def critic_values(forever: Data, balancing: Data) -> None:
    axes = panels("Forever", "CartPole")
    for ax, runs, ideal in zip(axes, [forever, balancing], [10, 50], strict=True):
        for curve, values in runs:
            ax.plot(list(values), list(values.values()), label=curve.label)
        ax.axhline(ideal, label="a reward of 1 for ever", **TRUTH)
        ax.set(xlabel="environment steps", ylabel="the critic's mean value")
        ax.locator_params("x", nbins=5)
    axes[0].legend(loc="center right")


@figure("06.choices", "At the same angle, the right push depends on the hidden velocity.")
def choices(steps: Data, score: float) -> None:
    (ax,) = panels(f"The speedometer's choices, for a return of {score:.0f} out of 200")
    for action, name in enumerate(["push left", "push right"]):
        chosen = steps[steps["action"] == action]
        ax.plot(chosen["frame"][:, 1], chosen["velocity"], ".", markersize=2, label=name)
    ax.set(xlabel="angle, which the frame shows", ylabel="velocity, which it hides")
    ax.legend(markerscale=5)


@figure("06.curves", "With memory the return passes 150. Without it, it stays under 60.")
def memory(*curves: Data) -> None:
    plot_curves(panels("CartPole without velocities")[0], *curves)


@figure("06.errors", "Your replay has no error. Each mistake is wrong over a part of every row.")
def replay_errors(titles: Data, errors: Data, starts: Data) -> None:
    axes, (row, t) = panels(*titles), starts.nonzero().T
    for ax, error in zip(axes, errors, strict=True):
        label = "error in the action's probability" if ax is axes[-1] else ""
        plot_rows(ax, error, cmap="Reds", vmin=0, vmax=0.5, label=label)
        ax.plot(t, row, "k>", markersize=4)


@figure("07.trade", "As lambda grows, bias falls and variance rises. Their sum dips in between.")
def trade(lambdas: Data, bias: Data, variance: Data) -> None:
    axes = panels(*(f"A critic that is {1 - scale:.0%} too low" for scale in bias))
    for ax, scale in zip(axes, bias, strict=True):
        error = bias[scale] ** 2 + variance[scale]
        plot_lines(ax, {"bias²": bias[scale] ** 2, "variance": variance[scale]})
        ax.plot(error, "k-o", markevery=[error.argmin().item()], label="their sum")
        ax.set_xticks(range(len(lambdas)), [f"{k:g}" for k in lambdas], fontsize=8, rotation=45)
        ax.set(xlabel="lambda", ylabel="squared relative error")
    axes[-1].legend(loc="upper right")


@figure("07.echo", "Lambda 0 lags in both panels. With noisy rewards, 0.8 also beats 1.")
def echo(clean: Data, noisy: Data) -> None:
    axes = panels("Clean rewards", "Noisy rewards")
    for ax, curves in zip(axes, [clean, noisy], strict=True):
        plot_curves(ax, *curves.values())
        ax.axhline(62, **TRUTH)
        ax.set(ylim=(-5, 65))
    axes[1].legend().remove()


@figure("08.reuse", "With no limit, the surrogate and the KL soar while the real return falls.")
def reuse(epochs: Data, surrogate: Data, kl: Data, real: Data, before: float) -> None:
    axes = panels("What the batch predicts", "How far the policy moves", "What really happens")
    for ax, values in zip(axes, [surrogate, kl, real], strict=True):
        plot_lines(ax, values, epochs, marker="o")
        ax.set(xscale="log", xlabel="epochs")
        ax.set_xticks(epochs, epochs)
    axes[0].set(ylabel="surrogate objective", yscale="log")
    axes[1].set(ylabel="KL from the old policy", yscale="log")
    axes[2].set(ylabel="return in new episodes")
    axes[2].axhline(before, label="before", **TRUTH)
    axes[2].legend()


@figure("08.curves", "The clip and the trust region end ahead of A2C, and of no limit.")
def limits(curves: Data) -> None:
    (ax,) = panels("Training")
    plot_curves(ax, *curves.values())
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


@animation("08.pucks", "Untrained, the pucks drift. After PPO they slide to the centre.", 90)
@animation("10.pucks", "Untrained, the pucks drift. After DDPG they slide to the centre.", 90)
def sliding_pucks(frames: Data) -> Iterator[None]:
    return pucks({title: np.asarray(each) for title, each in frames.items()})
