"""Checks every step of a long run while killing its own workers: `python -m benchmarks.soak`."""

import contextlib
import random
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro

from batchers import Agent, SegmentBatcher
from batchers.distributions import Categorical

N_ENVS, N_TIMESTEPS = 256, 16


class Witness(gym.Env):
    """Observes [episode, step, last action]. The episode's random number decides how it ends."""

    observation_space = gym.spaces.Box(0, 2**62, (3,), np.int64)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**62)), 0
        return np.array([self.episode, 0, 0]), {}

    def step(self, action):
        self.t += 1
        ends, dies = self.t == length(self.episode), self.episode % 7 < 4
        return np.array([self.episode, self.t, action]), 0.5, ends and dies, ends and not dies, {}


def length(episode):
    return 1 + episode % 300


class Player(Agent):
    """Plays at random, counts its steps, and shows which weights it has.

    One of them is a convolution's, for which a compiled worker makes a new session at each update.
    """

    def __init__(self):
        super().__init__()
        self.register_buffer("version", torch.zeros(10_000, dtype=torch.int64))
        self.register_buffer("kernel", torch.zeros(1, 1, 1))

    def initial_state(self, agent_info, n):
        return {"count": torch.zeros(n, dtype=torch.int64)}

    def forward(self, state, observation, agent_info):
        n = observation.n_elems()
        output = {"action": Categorical(logits=torch.zeros(n, 3)).sample(), "count": state["count"]}
        output["version"] = self.version[[0, -1]].expand(n, 2)
        output["convolved"] = torch.conv1d(observation["reward"].view(n, 1, 1), self.kernel).view(n)
        return output, {"count": state["count"] + 1}


def check(batch, previous, version):
    """Verify every step of `batch`. Returns the number of rows that a restart began anew."""
    episode, t, last_action = batch["frame"].unbind(-1)
    ends = t + 1 == length(episode)
    expected = {
        "_frame": torch.stack([episode, t + 1, batch["action"]], -1),
        "last_action": last_action,
        "episode_start": t == 0,
        "reward": 0.5 * (t > 0),
        "_reward": torch.full(t.shape, 0.5),
        "_terminated": ends & (episode % 7 < 4),
        "_truncated": ends & (episode % 7 >= 4),
        "_done": ends,
        "_episode_length": t + 1,
        "_episode_return": 0.5 * (t + 1),
        "count": t,
        "version": torch.full((N_ENVS, N_TIMESTEPS, 2), version),
        "convolved": version * 0.5 * (t > 0),
    }
    for key, tensor in expected.items():
        assert batch[key].equal(tensor), key
    assert batch.info["agent_state/count"].equal(t[:, 0]) and batch.mask().all()
    assert (batch.info["policy_version"] == version).all()
    follows = (batch["frame"][:, 1:] == batch["_frame"][:, :-1]).all(-1)
    assert torch.where(ends[:, :-1], t[:, 1:] == 0, follows).all()
    if previous is None:
        return 0
    carried_on = (batch["frame"][:, 0] == previous["_frame"]).all(-1) & ~previous["_done"]
    assert (carried_on | (t[:, 0] == 0)).all()
    return int((~carried_on & ~previous["_done"]).sum())


def workers():
    """This process's descendants that have none of their own."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not process.children() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def usage():
    """Megabytes (proportional set size) and descriptors, over this process and its descendants."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    return f"{megabytes:.0f} MB, {sum(process.num_fds() for process in processes)} descriptors"


def main(steps: int = 50_000_000, kills: int = 100, seed: int = 0, compile: bool = False) -> None:
    """Collect `steps` with an update per batch and two requests in flight. Linux only."""
    torch.set_num_threads(1)
    rng, agent, n_batches = random.Random(seed), Player(), -(-steps // (N_ENVS * N_TIMESTEPS))
    reports = range(n_batches // 5, n_batches + 1, n_batches // 5)
    # Kills keep clear of each other and of the reports, which need every process to be there.
    turns = [i for i in range(4, n_batches - 8, 4) if all(not -2 < r - i < 5 for r in reports)]
    doomed, previous, anew, start = set(rng.sample(turns, kills)), None, 0, time.monotonic()
    settings = {"max_pending": 2, "max_restarts": kills, "seed": seed, "compile": compile}
    with (
        warnings.catch_warnings(record=True) as restarts,
        SegmentBatcher(
            agent, Witness, n_envs=N_ENVS, n_timesteps=N_TIMESTEPS, **settings
        ) as batcher,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        batcher.execute()
        for i in range(1, n_batches + 1):
            if i in doomed:
                lap = (time.monotonic() - start) / i
                threading.Timer(rng.random() * min(lap, 0.2), rng.choice(workers()).kill).start()
            agent.version.fill_(i)
            agent.kernel.fill_(i)
            batcher.update(agent.state_dict())
            batcher.execute()
            batch = batcher.get(timeout=60)
            anew += check(batch, previous, version=i - 1)
            previous = batch.last_step()
            if i in reports:
                print(f"{i * N_ENVS * N_TIMESTEPS:,} steps, {len(restarts)} restarts: {usage()}")
    assert len(restarts) == kills and anew <= kills * N_ENVS // 2 and not workers()
    print(
        f"{n_batches * N_ENVS * N_TIMESTEPS:,} steps checked in {time.monotonic() - start:.0f} s; "
        f"{kills} kills, {len(restarts)} restarts, {anew:,} rows begun anew; no process is left."
    )


if __name__ == "__main__":
    tyro.cli(main)
