"""What each of two ranks does in `test_ranks.py`. They meet by a file, and talk on loopback."""

import functools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from batchers import SegmentBatcher, TemporalDictTensor
from batchers.agents import resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.networks.collectives import distributed_mode, gradient_weight
from batchers.agents.runs import Task
from tests.agents.encoder_zoo import Regularised
from tests.agents.probes import config, train

RANK = int(sys.argv[2])


def updated(algorithm, settings, joined):
    """The weights after one update: of this rank's share of a batch, or of all of it alone."""
    settings = config(algorithm, "CartPole-v1", n_envs=5, **settings)
    torch.manual_seed(0)
    learner = ALGORITHMS[algorithm].Learner(settings, Task(settings))
    learner.optimizer = torch.optim.SGD(learner.agent.parameters())  # Adam would hide a wrong scale
    with SegmentBatcher(
        learner.actor, "CartPole-v1", n_envs=5, n_timesteps=16, n_workers=0, seed=0
    ) as b:
        batch = b.collect()
    batch = TemporalDictTensor(batch, [16, 3, 9, 16, 12], batch.info)
    share = batch if joined else batch[2:] if RANK else batch[:2]
    share.info["env_index"] = torch.arange(share.n_elems())
    shuffle = functools.partial(torch.randperm, generator=torch.Generator().manual_seed(0))
    with distributed_mode(not joined), mock.patch("torch.randperm", shuffle):
        learner.store(share)
        with gradient_weight(int(share.lengths.sum())):
            learner.update(0, 0)
    parts = (getattr(learner, name, torch.nn.Identity()) for name in ("agent", "rewards"))
    return [part.state_dict() for part in parts]


def updates():
    for algorithm, settings in [
        ("a2c", {"normalize_advantage": True}),
        ("impala", {"recurrent": True}),
        ("ppo", {}),
        ("ppo", {"recurrent": True, "batch_size": 16}),  # so that a rank has no row of some parts
    ]:
        both = (updated(algorithm, settings, joined) for joined in (False, True))
        torch.testing.assert_close(*both, atol=1e-6, rtol=1e-5)


class Unseeded(Regularised):
    def build(self):
        super().build()
        self.layer.weight.data = torch.tensor(np.random.default_rng().normal(size=(6, 4))).float()


def runs():
    def stop(step, returns):
        if step >= 100:
            os.kill(os.getpid(), signal.SIGINT)

    for algorithm in ("ppo", "impala"):
        own = {"steps": 300, "n_envs": 3, "eval_episodes": 1}
        try:
            train(algorithm, "CartPole-v1", stop, logdir=f"{algorithm}-stopped", **own)
        except KeyboardInterrupt:
            resume(f"{algorithm}-stopped")
            assert train(algorithm, "CartPole-v1", **own).samefile(
                f"runs/{algorithm}-CartPole-v1-seed0"
            )
    train("a2c", "CartPole-v1", steps=56, encoder=Unseeded, logdir="unseeded")
    try:
        train("dqn", "CartPole-v1")
    except ValueError as error:
        print(error)


def death():
    update = ALGORITHMS["a2c"].Learner.update

    def deadly(self, step, n_new):
        if RANK and step - n_new > 100:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(self, step, n_new)

    ALGORITHMS["a2c"].Learner.update = deadly
    train("a2c", "CartPole-v1", steps=1000, eval_every=56, logdir="died")


torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.distributed.init_process_group("gloo", Path(sys.argv[1]).as_uri(), world_size=2, rank=RANK)
updates()
print("updates agree", flush=True)
runs()
sys.stdout.flush()
death()
