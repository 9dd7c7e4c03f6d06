"""Whole training runs at equal settings: ours, Stable-Baselines3's, and SBX's if it is installed.

Each run is a new process, timed from its launch to the end of training, so imports count.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import batchers.agents

SCRIPT = Path(__file__).with_name("one_run.py")


class Training(NamedTuple):
    algorithm: str
    env: str
    steps: int

    def config(self, seed):
        """What `batchers train` would use, without evaluation beside training."""
        kind = getattr(batchers.agents, self.algorithm).Config
        return kind.tuned(self.env, steps=self.steps, seed=seed, eval_episodes=0).to_dict()


TRAININGS = {
    "ppo": Training("ppo", "CartPole-v1", 300_000),
    "ppo-cheetah": Training("ppo", "HalfCheetah-v5", 200_000),
    "sac": Training("sac", "Pendulum-v1", 20_000),
    "a2c": Training("a2c", "CartPole-v1", 1_000_000),
    "dqn": Training("dqn", "CartPole-v1", 100_000),
}


def contenders(training):
    """By name, a function that takes a seed and gives a turn."""
    found = {
        "cold": functools.partial(cold, training),
        "warm": functools.partial(warm, training),
        "Stable-Baselines3": functools.partial(stable_baselines3, training),
    }
    if importlib.util.find_spec("sbx") and training.algorithm != "a2c":  # SBX has no A2C
        found["SBX"] = lambda seed: timed("peer", training.config(seed), library="sbx")
    return found


_caches = {}  # for each training, the cache folder that its last cold run has filled


def cold(training, seed):
    _caches[training] = tempfile.TemporaryDirectory()
    return warm(training, seed)


def warm(training, seed):
    if training not in _caches:
        cold(training, seed)
    return timed("ours", training.config(seed), {"XDG_CACHE_HOME": _caches[training].name})


def stable_baselines3(training, seed):
    settings = {"library": "stable_baselines3", "n_threads": _best_threads(training)}
    return timed("peer", training.config(seed), **settings)


@functools.cache
def _best_threads(training):
    return timed("best_threads", training.config(0))["threads"]


def timed(function, config, variables=None, **arguments):
    """Run a function of `one_run.py`, and add its steps and seconds to its result."""
    command = [
        sys.executable,
        "-P",
        SCRIPT,
        json.dumps({"function": function, "config": config} | arguments),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    with tempfile.TemporaryDirectory() as folder:  # MuJoCo writes a log where it runs
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, cwd=folder, env=environment | (variables or {})
        ) as process:
            assert process.stdout.readline() == b"\n", f"{function} failed, or printed something"
            seconds = time.perf_counter() - start
            result = json.loads(process.stdout.read())
    return {"steps": config["steps"], "seconds": round(seconds, 2)} | result
