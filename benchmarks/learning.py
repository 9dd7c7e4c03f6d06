"""The learning table and its picture: `python -m benchmarks.learning`, about half an hour.

Each cell is `batchers train` with default settings, then `batchers eval` of the last checkpoint.
Evaluation beside training is off, which saves time and changes no weight.
Runs that are already in `--out` are kept, so the command can be stopped and started again.
"""

import json
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

from batchers.agents import plot_runs

TASKS = {
    "a2c": "a2c CartPole-v1 --steps 300000",
    "memory": "a2c batchers/CartPoleNoVelocity-v0 --recurrent --steps 500000",
    "no-memory": "a2c batchers/CartPoleNoVelocity-v0 --steps 500000",
    "reinforce": "reinforce CartPole-v1 --steps 1000000",
}


def batchers(*words):
    command = [sys.executable, "-m", "batchers", *map(str, words)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def score(task, seed, out):
    folder = out / task / f"seed{seed}"
    if not (folder / "eval.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # a run that was stopped halfway
        settings = ["--seed", seed, "--logdir", folder, "--eval-episodes", 0]
        batchers("train", *TASKS[task].split(), *settings)
        result = batchers("eval", folder, "--episodes", 100, "--json")
        (folder / "eval.json").write_text(result)
    return json.loads((folder / "eval.json").read_text())["mean_return"]


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = tuple(range(10)),
    out: Path = Path("runs/learning"),
    jobs: int = 2,
) -> None:
    """Train every task on every seed, `jobs` at a time."""
    print("| `batchers train` | Seeds at 475 | Median | Each seed |\n|---|---|---|---|")
    for task in tasks:
        with ThreadPoolExecutor(jobs) as pool:
            scores = list(pool.map(score, [task] * len(seeds), seeds, [out] * len(seeds)))
        solved, each = sum(s >= 475 for s in scores), ", ".join(f"{s:.0f}" for s in scores)
        median = statistics.median(scores)
        print(f"| `{TASKS[task]}` | {solved} of {len(seeds)} | {median:.0f} | {each} |", flush=True)
    plot_runs(*(out / task for task in tasks), metric="train/return").savefig(out / "learning.png")


if __name__ == "__main__":
    tyro.cli(main)
