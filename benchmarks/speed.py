"""Steps per second beside other collectors: `python -m benchmarks.speed`, on an idle machine."""

import contextlib
import statistics
import time

import torch
import tyro

from . import contenders

CONTENDERS = {
    "batchers, 2 workers": contenders.ours,
    "batchers, in the caller": lambda: contenders.ours(n_workers=0),
    "the ceiling": contenders.ceiling,
    "SyncVectorEnv loop": contenders.sync_vector_env,
    "Stable-Baselines3": contenders.stable_baselines3,
    "TorchRL, 2 workers": contenders.torchrl,
    "SyncVectorEnv loop, untuned": lambda: contenders.sync_vector_env(contenders.sample_as_usual),
    "Stable-Baselines3, untuned": lambda: contenders.stable_baselines3(tuned=False),
}


def main(rounds: int = 15, seconds: float = 0.5, skip: tuple[str, ...] = ()) -> None:
    """Time the contenders in turn, round after round, so that noise meets them all alike.

    Args:
        rounds: How many turns each contender gets.
        seconds: About how long a turn takes.
        skip: Leave out the contenders whose names start with one of these.
    """
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        names = [name for name in CONTENDERS if not name.startswith(skip)]
        collect = {name: stack.enter_context(CONTENDERS[name]()) for name in names}

        def timed(name, k):
            start = time.perf_counter()
            collect[name](k)
            return (time.perf_counter() - start) / k

        for name in names:
            timed(name, 2)  # warm up
        batches = {name: max(1, round(seconds / timed(name, 3))) for name in names}
        steps = contenders.N_ENVS * contenders.N_TIMESTEPS
        rates = {name: [] for name in names}
        for _ in range(rounds):
            for name in names:
                rates[name].append(steps / timed(name, batches[name]))

    print("| Collector | Steps per second | Quartiles | batchers / it |\n|---|---|---|---|")
    for name in names:
        low, median, high = statistics.quantiles(rates[name])
        ratio = statistics.median(rates[names[0]]) / median
        print(f"| {name} | {median:,.0f} | {low:,.0f} to {high:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    tyro.cli(main)
