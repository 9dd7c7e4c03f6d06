"""Several players and several learners: `python -m benchmarks.together`, on an idle machine.

It times collecting simple_spread against a plain loop, and PPO on two ranks against one.
"""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from batchers import SegmentBatcher
from batchers.agents import ppo

from .contenders import Policy
from .learners import report
from .timing import interleaved, race

N_GAMES, N_TIMESTEPS, N_PLAYERS = 16, 25, 3
# A wide network on a cheap environment, so that nearly all the time is the learner's.
HEAVY = {"steps": 5 * 4096, "n_envs": 32, "batch_size": 2048, "n_epochs": 4, "hidden_size": 512}


def spread():
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env()


def network():
    return nn.Sequential(
        nn.Linear(18, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5)
    )


@contextlib.contextmanager
def batcher(compile):
    agent = Policy(network)

    def collect(k):
        for _ in range(k):
            games.update(agent.state_dict())
            games.collect()
        return k * N_GAMES * N_TIMESTEPS * N_PLAYERS

    sizes = {"n_envs": N_GAMES, "n_timesteps": N_TIMESTEPS}
    with SegmentBatcher(agent, spread, seed=0, compile=compile, **sizes) as games:
        yield collect


@contextlib.contextmanager
def plain_loop():
    """One pass for all players of all games, with noise drawn in bulk and arrays made once."""
    net, games, rows = network(), [spread() for _ in range(N_GAMES)], (N_GAMES, N_PLAYERS)
    frames = np.zeros((N_TIMESTEPS + 1, *rows, 18), np.float32)
    actions, rewards = np.zeros((N_TIMESTEPS, *rows), int), np.zeros((N_TIMESTEPS, *rows))
    frames[-1] = [list(game.reset(seed=i)[0].values()) for i, game in enumerate(games)]

    @torch.inference_mode()
    def collect(k):
        for _ in range(k):
            frames[0], noise = frames[-1], np.random.gumbel(size=(*actions.shape, 5))
            for t in range(N_TIMESTEPS):
                actions[t] = (net(torch.from_numpy(frames[t])).numpy() + noise[t]).argmax(-1)
                for i, (game, own) in enumerate(zip(games, actions[t].tolist(), strict=True)):
                    seen, paid, *_ = game.step(dict(zip(game.agents, own, strict=True)))
                    rewards[t, i] = list(paid.values())
                    frames[t + 1, i] = list((seen if game.agents else game.reset()[0]).values())
        return k * actions.size

    yield collect


def learner(rank, n_ranks, folder, results):
    """Times a run from its first iteration's end to its last one's, with no worker beside it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting, moments = Path(folder, "meeting").as_uri(), {}
    torch.distributed.init_process_group("gloo", meeting, world_size=n_ranks, rank=rank)
    own = {"n_workers": 0, "eval_episodes": 0, "eval_every": 10**9, "logdir": Path(folder, "run")}
    config = ppo.Config("CartPole-v1", compile=False, **HEAVY, **own)
    ppo.train(config, lambda step, _: moments.setdefault(step, time.perf_counter()))
    if rank == 0:
        first, last = min(moments), max(moments)
        results.put({"steps": last - first, "seconds": moments[last] - moments[first]})


def ranks(n_ranks, _round):
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(learner, (n_ranks, folder, results), n_ranks)
    return results.get()


def main():
    torch.set_num_threads(1)
    modes = {
        "eager": functools.partial(batcher, False),
        "compiled": functools.partial(batcher, True),
    }
    turns = race(modes | {"loop": plain_loop}, 15)
    for mode in modes:
        report(f"simple_spread, {mode}", {"ours": turns[mode], "theirs": turns["loop"]})
    takers = {"ours": functools.partial(ranks, 2), "theirs": functools.partial(ranks, 1)}
    report("two ranks", interleaved(takers, 3))


if __name__ == "__main__":
    main()
