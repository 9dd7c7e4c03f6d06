"""The `batchers` command."""

import json as json_module
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium
import tyro
from tqdm import tqdm
from tyro.conf import Positional

from batchers import WorkerError

from . import a2c, reinforce
from .evaluation import evaluate
from .plotting import plot_runs

ALGORITHMS: dict[str, Any] = {"reinforce": reinforce, "a2c": a2c}

USAGE = f"""usage: batchers COMMAND ...

  train ALGORITHM ENV   train an agent with {" or ".join(ALGORITHMS)}, into a new run folder
  eval DIR              score a run's checkpoint
  plot DIR...           draw learning curves, with a band across seeds

Add --help to a command for its flags. To begin: batchers train a2c CartPole-v1"""


def train(algorithm: Any, config: Any) -> None:
    """Train with a progress bar, then draw the curve."""
    bar = None

    def progress(step: int, returns: dict[str, float]) -> None:
        nonlocal bar
        if bar is None:  # not before the first step, so that an early error stands alone
            interval = 0.1 if sys.stderr.isatty() else 10
            bar = tqdm(total=config.steps, unit="step", unit_scale=True, mininterval=interval)
        shown = ", ".join(f"{name} return {value:.1f}" for name, value in sorted(returns.items()))
        bar.set_postfix_str(shown, refresh=False)
        bar.update(min(step, config.steps) - bar.n)

    try:
        folder = algorithm.train(config, progress)
    finally:
        if bar is not None:
            bar.close()
    print(f"The run is in {folder}")
    try:
        plot([folder], out=folder / "curve.png")
    except ValueError:
        print("No episode ended, so there is no curve.")


def eval_(
    folder: Positional[Path],
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Literal["last", "best"] = "last",
    n_workers: int = 2,
    json: bool = False,
) -> None:
    """Score a run's checkpoint, with greedy actions.

    Args:
        folder: A folder that `batchers train` made.
        episodes: How many episodes to play.
        seed: Decides the episodes.
        checkpoint: The last weights, or those that scored best during training.
        n_workers: Processes that play. 0 plays in this one.
        json: Print one JSON object: mean_return, std_return, mean_length, episodes.
    """
    result = evaluate(folder, episodes, seed, checkpoint, n_workers)
    words = "{episodes} episodes: return {mean_return:.1f} +/- {std_return:.1f}"
    words += ", length {mean_length:.1f}"
    print(json_module.dumps(result) if json else words.format(**result))


def plot(
    folders: Positional[list[Path]], metric: str | None = None, out: Path = Path("curves.png")
) -> None:
    """Draw learning curves. Runs that differ only in their seed share a line and a band.

    Args:
        folders: Run folders, or folders that hold some.
        metric: A name in metrics.csv. By default eval/return, or else train/return.
        out: The picture to write: .png, .svg or .pdf.
    """
    figure = plot_runs(*folders, metric=metric)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)
    print(f"The curve is in {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Bad input gets a message, not a traceback."""
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        print("\nInterrupted. What was logged and saved is kept.", file=sys.stderr)
        return 130
    except (
        ValueError,
        TypeError,
        OSError,
        MemoryError,
        ImportError,
        WorkerError,
        gymnasium.error.Error,
    ) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _run(words: list[str]) -> None:
    commands: dict[str, Callable[..., None]] = {"eval": eval_, "plot": plot}
    command, name = (*words, "", "")[:2]
    if command in ("", "-h", "--help") or (command == "train" and name in ("-h", "--help")):
        print(USAGE)
    elif command in commands:
        tyro.cli(commands[command], prog=f"batchers {command}", args=words[1:])
    elif command != "train":
        raise ValueError(f'There is no command "{command}".\n\n{USAGE}')
    elif name not in ALGORITHMS:
        raise ValueError(
            f'There is no algorithm "{name}". Choose among {", ".join(ALGORITHMS)}, as in: '
            "batchers train a2c CartPole-v1"
        )
    else:
        algorithm = ALGORITHMS[name]
        train(algorithm, tyro.cli(algorithm.Config, prog=f"batchers train {name}", args=words[2:]))


if __name__ == "__main__":
    sys.exit(main())
