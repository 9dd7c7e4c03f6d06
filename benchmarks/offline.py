"""Cloning against IQL on data of mixed quality: `python -m benchmarks.offline`, 20 minutes.

Each data set holds episodes from all stages of one PPO run, from its first weights to its last.
Data sets and runs that are already in `--out` are kept.
"""

import copy
import os
from pathlib import Path

import minari
import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from batchers import EpisodeBatcher, read_runs
from batchers.agents import evaluate, ppo
from batchers.agents.cli import main as batchers
from batchers.datasets import from_minari, to_minari

# For each environment: the steps of the PPO run, and the episodes from each of its 20 snapshots.
SOURCES = {"LunarLander-v3": (500_000, 20), "Pendulum-v1": (60_000, 25), "Hopper-v5": (250_000, 40)}
N_SNAPSHOTS = 20


def make_dataset(env: str, dataset: str, out: Path) -> None:
    (steps, n_episodes), snapshots = SOURCES[env], []

    def keep(step, row, agent):
        if step >= len(snapshots) * steps / N_SNAPSHOTS and len(snapshots) < N_SNAPSHOTS:
            snapshots.append(copy.deepcopy(agent).for_acting())

    settings = {"steps": steps, "seed": 100, "n_workers": 0, "eval_episodes": 0}
    ppo.train(ppo.Config.tuned(env, logdir=out / env / "source", **settings), on_log=keep)
    with EpisodeBatcher(copy.deepcopy(snapshots[0]), env, n_workers=0, seed=100) as batcher:

        def episodes():
            for snapshot in snapshots:
                batcher.update(snapshot.state_dict())
                yield batcher.collect(n_episodes)

        to_minari(episodes(), dataset, env)


def main(
    envs: tuple[str, ...] = tuple(SOURCES),
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path = Path("runs/offline"),
) -> None:
    """Make the data sets, train on them, print the scores, and draw offline.png."""
    os.environ["MINARI_DATASETS_PATH"] = str(out.absolute() / "datasets")
    figure = Figure(figsize=(3.6 * len(envs), 3.2), dpi=100, layout="constrained")
    for env, axes in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
        dataset = f"{env.partition('-')[0].lower()}/mixed-v0"
        if dataset not in minari.list_local_datasets():
            make_dataset(env, dataset, out)
        batches = [(b["_reward"].sum(1), b.lengths) for b in from_minari(dataset)]
        returns, lengths = (np.concatenate(column) for column in zip(*batches, strict=True))
        low, high = np.percentile(returns, [10, 90])
        print(
            f"{env}: {lengths.sum():,} steps, returns {returns.mean():.0f} ({low:.0f}, {high:.0f})"
        )
        axes.axhline(returns.mean(), color="grey", ls="--", label="the data set's mean")
        for algorithm, colour in {"bc": "C1", "iql": "C0"}.items():
            for seed in seeds:
                folder = out / env / algorithm / f"seed{seed}"
                flags = f"--dataset {dataset} --seed {seed} --n-workers 0".split()
                if not folder.exists():
                    batchers(["train", algorithm, env, *flags, "--logdir", str(folder)])
                print(f"  {algorithm} {seed}: {evaluate(folder, n_workers=0)['mean_return']:.0f}")
                rows = read_runs(folder).query("name == 'eval/return'")
                label = algorithm if seed == seeds[0] else None
                axes.plot(rows["step"], rows["value"], color=colour, label=label)
        axes.set(title=env, xlabel="gradient steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("return of 16 greedy episodes")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(out / "offline.png")


if __name__ == "__main__":
    tyro.cli(main)
