"""One gradient step, eager and compiled: `python -m benchmarks.updates`, on an idle machine.

It also prints the memory that compiling adds to a process, and how that grows with the updates.
"""

import functools
import statistics
import time

import psutil
import torch
import tyro

import batchers.agents
from batchers import SegmentBatcher, compile_update
from batchers.agents.runs import Task

from .timing import interleaved, rates, ratio

CASES = {
    "dqn": ("dqn", "CartPole-v1", {}),
    "ppo": ("ppo", "CartPole-v1", {}),
    "a2c": ("a2c", "CartPole-v1", {}),
    "sac": ("sac", "Pendulum-v1", {}),
    "sac, 256 wide": ("sac", "Pendulum-v1", {"hidden_size": 256, "batch_size": 256}),
    "sac, 512 wide": ("sac", "Pendulum-v1", {"hidden_size": 512, "batch_size": 256}),
}


def gradient_step(algorithm, env, settings):
    """A trainer's `learn`, and arguments for it."""
    module = getattr(batchers.agents, algorithm)
    config = module.Config.tuned(env, **settings)
    learner = module.Learner(config, task := Task(config))
    sizes = {"n_envs": config.n_envs, "n_timesteps": config.n_timesteps, "n_workers": 0}
    with SegmentBatcher(learner.actor, env, seed=0, **sizes) as batcher:
        learner.store(batch := batcher.collect(learner.agent_info(0)))
    if algorithm == "ppo":
        data = module.with_targets(learner.agent, batch, batch["_reward"], config, task)
        return learner.learn, (data[: config.batch_size], config.clip_range)
    return learner.learn, (
        batch if algorithm == "a2c" else learner.buffer.sample(config.batch_size),
    )


def turn(learn, arguments, n, _round=None):
    start = time.perf_counter()
    for _ in range(n):
        learn(*arguments)
    return {"steps": n, "seconds": time.perf_counter() - start}


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def main(cases: tuple[str, ...] = tuple(CASES), memory_after: int = 0) -> None:
    """Time each case. With `--memory-after N`, instead take N updates of the first, for memory."""
    torch.set_num_threads(1)
    for name in cases:
        eager, arguments = gradient_step(*CASES[name])
        turn(eager, arguments, 5)
        before, compiled = megabytes(), compile_update(eager)
        turn(compiled, arguments, 5)
        if memory_after:
            print(f"{name}: compiling adds {megabytes() - before:.0f} MB")
            for tenth in range(1, 11):
                turn(compiled, arguments, memory_after // 10)
                print(f"after {tenth * memory_after // 10:,}: {megabytes() - before:.1f} MB")
            return
        takers = {"eager": eager, "compiled": compiled}
        turns = interleaved(
            {k: functools.partial(turn, f, arguments, 10) for k, f in takers.items()}, 15
        )
        found = ratio(rates(turns["compiled"]), rates(turns["eager"]))
        times = [f"{1e3 / statistics.median(rates(own)):.1f} ms" for own in turns.values()]
        print(
            f"{name}: {' → '.join(times)}, {found.median:.1f} ({found.low:.1f} to {found.high:.1f})"
        )


if __name__ == "__main__":
    tyro.cli(main)
