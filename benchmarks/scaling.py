"""Time and memory at ten times the size: `python -m benchmarks.scaling`, on an idle Linux."""

import statistics
import time

import psutil
import torch

from batchers import EpisodeBatcher, SegmentBatcher

from .contenders import Policy
from .tasks import ENV

CASES = {
    "environments": ("n_envs", 100),
    "steps": ("n_timesteps", 200),
    "episodes": ("n_episodes", 200),
    "weights": ("n_weights", 2_500_000),
}


class Workload:
    """An `update` and a `collect` on CartPole, with two workers."""

    def __init__(self, n_envs=16, n_timesteps=32, n_episodes=0, n_weights=1):
        self.agent, self.request = Policy(), [n_episodes] if n_episodes else []
        self.agent.register_buffer("ballast", torch.ones(n_weights))
        if n_episodes:
            self.batcher = EpisodeBatcher(self.agent, ENV, n_envs=n_envs, seed=0)
        else:
            self.batcher = SegmentBatcher(self.agent, ENV, n_envs=n_envs, n_timesteps=n_timesteps)

    def seconds(self):
        start = time.perf_counter()
        self.batcher.update(self.agent.state_dict())
        self.batcher.collect(*self.request)
        return time.perf_counter() - start


def memory(**size):
    """The workers' private and shared data, without the libraries' files, in megabytes.

    No other batcher may be open, since it would share the process that forks the workers.
    """
    workload, total = Workload(**size), 0
    with workload.batcher:
        for _ in range(5):
            workload.seconds()
        for process in psutil.Process().children(recursive=True):
            with open(f"/proc/{process.pid}/smaps_rollup") as file:
                rows = [line.split() for line in file]
            total += sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
    return total / 1024


def main():
    torch.set_num_threads(1)
    print("| Ten times the | From | Time | Ratio | Workers' memory |\n|---|---|---|---|---|")
    for name, (argument, size) in CASES.items():
        pair = [Workload(**{argument: n}) for n in (size, 10 * size)]
        times = [[workload.seconds() for workload in pair] for _ in range(9)][2:]
        for workload in pair:
            workload.batcher.close()
        small, large = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        sizes = " to ".join(f"{memory(**{argument: n}):.0f}" for n in (size, 10 * size))
        cost = f"{small:.0f} to {large:.0f} ms | {large / small:.1f} | {sizes} MB"
        print(f"| {name} | {size:,} | {cost} |")


if __name__ == "__main__":
    main()
