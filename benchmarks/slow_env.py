"""Environments that sleep, beside a plain loop over them: `python -m benchmarks.slow_env`."""

import functools
import statistics
import time

import gymnasium as gym
import torch

from batchers import SegmentBatcher

from .contenders import ENV, Policy, network, sample


class Slow(gym.Wrapper):
    def __init__(self, seconds):
        super().__init__(gym.make(ENV))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return self.env.step(action)


@torch.inference_mode()
def plain_loop(net, envs, n_timesteps):
    frame, _ = envs.reset()
    for _ in range(n_timesteps):
        frame, *_ = envs.step(sample(net(torch.from_numpy(frame))).numpy())


def timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - start)


def main():
    torch.set_num_threads(1)
    print("| Step | Environments and workers | Steps each | batchers | Plain loop |")
    print("|---|---|---|---|---|")
    # The last step is just longer than the interval at which a silent worker is looked at.
    for seconds, n, steps in [(0.001, 1, 100), (0.001, 2, 100), (0.001, 8, 100), (1.05, 1, 1)]:
        make = functools.partial(Slow, seconds)
        plain = (plain_loop, network(), gym.vector.SyncVectorEnv([make] * n), steps)
        with SegmentBatcher(Policy(), make, n_envs=n, n_timesteps=steps, n_workers=n) as batcher:
            times = [(timed(batcher.collect), timed(*plain)) for _ in range(5)]
        ours, loop = map(statistics.median, zip(*times, strict=True))
        print(f"| {1000 * seconds:g} ms | {n} | {steps} | {ours:.0f} ms | {loop:.0f} ms |")


if __name__ == "__main__":
    main()
