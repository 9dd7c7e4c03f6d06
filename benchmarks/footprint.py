"""What a batcher costs besides its steps: the time to its first batch, and its workers' memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import torch

from . import tasks
from .contenders import agent_and_batcher

CACHE = tempfile.TemporaryDirectory()  # a cold turn empties it, and fills it for the next warm one


def footprint(task_name, mode, _round):
    """Measured in a new interpreter, since imports are much of the cost.

    The `mode` is "eager", or else says whether the cache of graphs is "cold" or "warm".
    """
    code = f"from {__name__} import measure; measure({task_name!r}, {mode != 'eager'})"
    if mode == "cold":
        shutil.rmtree(CACHE.name, ignore_errors=True)
    variables = os.environ | {"XDG_CACHE_HOME": CACHE.name}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=variables))


def measure(task_name, compile):
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # a training script has one, and it imports much of torch
    start = time.perf_counter()
    task = getattr(tasks, task_name)._replace(n_timesteps=4)
    agent, batcher = agent_and_batcher(task, compile=compile)
    with batcher:
        batcher.collect()
        seconds = time.perf_counter() - start
        for _ in range(20):  # a forked process copies memory when it first writes to it
            batcher.update(agent.state_dict())
            batcher.collect()
        workers = [p for p in psutil.Process().children(recursive=True) if not p.children()]
        megabytes = statistics.mean(worker.memory_full_info().uss for worker in workers) / 1e6
    print(json.dumps({"seconds": seconds, "megabytes": megabytes}))
