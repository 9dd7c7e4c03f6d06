"""The `batchers` command."""

import argparse
import atexit
import dataclasses
import functools
import gc
import json as json_module
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import gymnasium
import tyro
from tqdm import tqdm
from tyro.conf import FlagCreatePairsOff, Positional

from batchers import WorkerError

from . import algorithms
from .algorithms import ALGORITHMS, load_config
from .runs import Progress, TrainingConfig
from .runs.checkpoints import saved_step
from .runs.distributed import is_first_rank
from .runs.folder import default_folders
from .runs.periodic_evaluation import EvaluationError
from .settings.flags import Keywords
from .settings.names import algorithm_module, is_user_frame
from .settings.presets import preset_for
from .tools.comparing import compare_runs
from .tools.evaluation import evaluate
from .tools.export import export_policy
from .tools.plotting import plot_runs
from .tools.video import record_video

Trust = Annotated[
    FlagCreatePairsOff[bool],
    tyro.conf.arg(help="Allow the run's settings to call any code, not only known safe classes."),
]

_FIGURES = {  # how the progress bar shows a figure that is not a return
    "train success": "success {:.0%}",
    "eval success": "success {:.0%}",
    "loaded": "{:.0%} of the data set loaded",
}

USAGE = f"""usage: batchers COMMAND ...

  train ALGORITHM ENV   train an agent, into a new run folder
  train --config FILE   train with the settings of a config.json
  train ... --seeds 0 1 one run per seed, under one folder
  resume DIR            resume a run from its last checkpoint
  eval DIR              evaluate a run's checkpoint
  plot DIR...           draw learning curves, with a band across seeds
  compare DIR...        compare final scores, with a confidence interval across seeds
  export DIR            write a run's greedy policy as an ONNX file
  video DIR             record a GIF of a run's checkpoint

The algorithms are {", ".join(ALGORITHMS)}.
dpo is Distillation Policy Optimization; Direct Preference Optimization is in the
manual's page on language models. ALGORITHM may also be a module of your own.
Some environments have a preset of tuned settings, which flags override
and --no-preset leaves out. --trust lets a --config file name any code.
Add --help to a command for its flags. To begin: batchers train a2c CartPole-v1"""


def train(arguments: list[str]) -> None:
    """Train an agent. Flags override the settings of a config file or a preset."""
    parser = argparse.ArgumentParser("batchers train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--no-preset", action="store_true")
    parser.add_argument("--trust", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+")
    options, arguments = parser.parse_known_args(arguments)
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else ""
    if options.config:
        config = load_config(options.config, trust=options.trust)
        if name not in ("", config.to_dict()["algorithm"]):
            raise ValueError(
                f'{options.config} is for {config.to_dict()["algorithm"]}, not "{name}". Leave the '
                "name out: batchers train --config FILE"
            )
        name = config.to_dict()["algorithm"]
        config = _parse(name, arguments, config)
    elif not name:
        return print(USAGE)
    else:
        config = _parse(name, arguments, tyro.MISSING_NONPROP)
        if not options.no_preset:
            config = _with_preset(config, arguments)
    for each in _per_seed(config, options.seeds, arguments) if options.seeds else [config]:
        _train_with_progress_bar(functools.partial(algorithm_module(name).train, each), each.steps)


def _with_preset(config: TrainingConfig, arguments: list[str]) -> TrainingConfig:
    """`config`, with the preset's value for each setting that no flag among `arguments` gave."""
    flags = {arg[2:].partition("=")[0].replace("-", "_") for arg in arguments if arg[:2] == "--"}
    given = {k: v for k, v in vars(config).items() if {k, f"no_{k}"} & flags}
    tuned = config.tuned(config.env, **given)
    if tuned.preset and is_first_rank():
        shown, settings = preset_for(config.algorithm, config.env, {}), tuned.to_dict()
        used = ", ".join(f"{key}={settings[key]}" for key in shown)
        print(f"With the preset for {config.env}: {used}")
    return tuned


def _per_seed(
    config: TrainingConfig, seeds: list[int], arguments: list[str]
) -> list[TrainingConfig]:
    """One config for each seed, with run folders under a common parent."""
    if len(set(seeds)) < len(seeds) or any(arg.partition("=")[0] == "--seed" for arg in arguments):
        raise ValueError(f"--seeds is {seeds}. Give each seed once, and leave --seed out.")
    unused = (
        f for f in default_folders("{algorithm}-{env}".format(**config.to_dict())) if not f.exists()
    )
    folder = config.logdir or next(unused)
    return [dataclasses.replace(config, seed=seed, logdir=folder / f"seed{seed}") for seed in seeds]


def resume(folder: Positional[Path], steps: int | None = None, trust: Trust = False) -> None:
    """Resume a run from its last checkpoint, as if it had never stopped.

    Args:
        folder: A folder that `batchers train` made.
        steps: The new total number of steps, over which the schedules are stretched. By default,
            the run's previous total.
    """
    total = load_config(folder, trust=trust).steps if steps is None else steps
    done = saved_step(folder / "last.pt")
    if steps is None and done >= total:
        print(
            f"The run has taken its {total:,} steps. To train for longer, give a larger total as "
            "--steps."
        )
    _train_with_progress_bar(
        functools.partial(algorithms.resume, folder, steps, trust=trust), total, done
    )


def eval_(
    folder: Positional[Path],
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Literal["last", "best"] = "last",
    n_workers: int = 2,
    json: FlagCreatePairsOff[bool] = False,
    trust: Trust = False,
    env: str | None = None,
    env_kwargs: Keywords = None,
) -> None:
    """Evaluate a run's checkpoint, with greedy actions.

    Args:
        folder: A folder that `batchers train` made.
        episodes: How many episodes to play.
        seed: The seed of the episodes.
        checkpoint: The last weights, or those that scored best during training.
        n_workers: The number of worker processes. 0 runs the episodes in this process.
        json: Print one JSON object: mean_return, std_return, min_return, max_return, mean_length,
            episodes, and success_rate if the environment gives is_success.
        env: An environment to play in place of the run's.
        env_kwargs: Keyword arguments that update the run's, or replace them if --env is given.
    """
    result = evaluate(
        folder, episodes, seed, checkpoint, n_workers, trust=trust, env=env, env_kwargs=env_kwargs
    )
    template = "{episodes} episodes: return {mean_return:.1f} +/- {std_return:.1f}"
    template += " (from {min_return:.1f} to {max_return:.1f}), length {mean_length:.1f}"
    template += ", success {success_rate:.0%}" * ("success_rate" in result)
    template += ", against random opponents {return_against_random:.2f}" * (
        "return_against_random" in result
    )
    lines = [template.format(**result)]
    lines += [f"  {k.removeprefix('mean_return/')}: {v:.2f}" for k, v in result.items() if "/" in k]
    print(json_module.dumps(result) if json else "\n".join(lines))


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


def video(
    folder: Positional[Path],
    out: Path | None = None,
    episodes: int = 1,
    seed: int = 0,
    checkpoint: Literal["last", "best"] = "last",
    max_steps: int = 1000,
    trust: Trust = False,
    env: str | None = None,
    env_kwargs: Keywords = None,
) -> None:
    """Record a GIF of a run's checkpoint, with greedy actions.

    Args:
        folder: A folder that `batchers train` made.
        out: The file to write. By default video.gif in that folder.
        episodes: How many episodes to show, one after another.
        seed: The seed of the episodes.
        checkpoint: The last weights, or those that scored best during training.
        max_steps: Episodes are truncated after this many steps.
        env: An environment to play in place of the run's.
        env_kwargs: Keyword arguments that update the run's, or replace them if --env is given.
    """
    file, returns = record_video(
        folder,
        out,
        episodes,
        seed,
        checkpoint,
        max_steps,
        trust=trust,
        env=env,
        env_kwargs=env_kwargs,
    )
    print(f"The video is in {file} (return {', '.join(f'{r:.1f}' for r in returns)})")


def compare(folders: Positional[list[Path]], json: FlagCreatePairsOff[bool] = False) -> None:
    """Compare final scores: the interquartile mean over seeds, with a 95% bootstrap interval.

    Args:
        folders: Run folders, or folders that hold some.
        json: Print a JSON list, with each setting's label, runs, scores, metric, iqm, low, high
            and left_out.
    """
    results = compare_runs(*folders)
    if json:
        return print(json_module.dumps(results))
    print(f"{'IQM':>9}  {'95% interval':<22} runs  setting")
    for each in (each for each in results if each["runs"]):
        span = "" if each["low"] is None else "{low:.4g} to {high:.4g}".format(**each)
        print(f"{each['iqm']:>9.4g}  {span:<22} {len(each['runs']):>4}  {each['label']}")
    if {each["metric"] for each in results} - {"eval/return", None}:
        print("Scores are", " or ".join(sorted({each["metric"] for each in results} - {None})))
    for run, reason in (pair for each in results for pair in each["left_out"].items()):
        print(f"Left out: {run} ({reason})")


def export(
    folder: Positional[Path],
    out: Path | None = None,
    checkpoint: Literal["last", "best"] = "last",
    trust: Trust = False,
) -> None:
    """Write a run's greedy policy as an ONNX file.

    Args:
        folder: A folder that `batchers train` made.
        out: The file to write. By default policy.onnx in that folder.
        checkpoint: The last weights, or those that scored best during training.
    """
    written = export_policy(folder, out, checkpoint, trust=trust)
    print(f"{'The policy is' if written.is_file() else 'One policy per team is'} in {written}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Bad input gets a message, not a traceback."""
    if arguments is None:  # running as the program, and not called from Python
        # Torch and its exporter create millions of long-lived objects. The garbage collector would
        # spend seconds scanning them, during the imports and again at exit.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    if os.getcwd() not in sys.path:  # for an id such as my_module:MyEnv-v0
        sys.path.append(os.getcwd())
    try:
        _run(*(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        print("\nInterrupted. Use `batchers resume DIR` to resume a run.", file=sys.stderr)
        return 130
    except (
        ValueError,
        TypeError,
        OSError,
        MemoryError,
        ImportError,
        WorkerError,
        EvaluationError,
        gymnasium.error.Error,
    ) as error:
        _report(error)
        return 1
    return 0


def _report(error: BaseException) -> None:
    """Print an error from batchers as a message, and one in the user's code with a traceback."""
    frames = list(traceback.walk_tb(error.__traceback__))
    causes = list(traceback.walk_tb(getattr(error.__cause__, "__traceback__", None)))
    raised_by_batchers = frames[-1][0].f_globals["__name__"].startswith("batchers.")
    is_unexpected = isinstance(error, TypeError) and not raised_by_batchers
    suspects = causes if raised_by_batchers else frames + causes
    if is_unexpected or any(is_user_frame(frame) for frame, _ in suspects):
        traceback.print_exception(error)
    else:
        for frame, line in [each for each in frames if is_user_frame(each[0])][-1:]:
            print(f"In {frame.f_code.co_filename}, line {line}:", file=sys.stderr)
    print(f"error: {error}", file=sys.stderr)


def _run(command: str = "", *arguments: str) -> None:
    commands: dict[str, Callable[..., None]] = {
        "resume": resume, "eval": eval_, "plot": plot, "compare": compare, "video": video,
        "export": export,
    }  # fmt: skip
    if command in ("", "-h", "--help"):
        print(USAGE)
    elif command == "train":
        train(list(arguments))
    elif command in commands:
        tyro.cli(commands[command], prog=f"batchers {command}", args=arguments)
    else:
        raise ValueError(
            f'There is no command "{command}". Choose among train, {", ".join(commands)}.'
        )


def _parse(name: str, arguments: list[str], default: TrainingConfig) -> TrainingConfig:
    return tyro.cli(
        algorithm_module(name).Config,
        prog=f"batchers train {name}",
        args=arguments,
        default=default,
    )


def _train_with_progress_bar(
    training: Callable[[Progress], Path], total: int, done: int = 0
) -> None:
    """Train with a progress bar, then draw the curve."""
    bar = None

    def progress(step: int, returns: dict[str, float]) -> None:
        nonlocal bar
        if bar is None:  # created late, so that no empty bar precedes an early error
            bar = tqdm(
                total=total, initial=min(done, total), unit="step", unit_scale=True, miniters=0,
                mininterval=0.1 if sys.stderr.isatty() else 10,
            )  # fmt: skip
        shown = ", ".join(
            _FIGURES.get(name, name + " return {:.1f}").format(value)
            for name, value in sorted(returns.items())
        )
        bar.set_postfix_str(shown, refresh=returns.get("loaded") == 1)
        bar.update(0 if "loaded" in returns else min(step, total) - bar.n)

    try:
        folder = training(progress)
    finally:
        if bar is not None:
            bar.close()
    if not is_first_rank():
        return
    print(f"The run is in {folder}")
    try:
        plot([folder], out=folder / "curve.png")
    except ValueError:
        print("No episode ended, so there is no curve.")


if __name__ == "__main__":
    sys.exit(main())
