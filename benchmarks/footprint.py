"""What a batcher costs besides its steps: the time to its first batch, and its workers' memory."""

import json
import statistics
import subprocess
import sys
import time

import psutil
import torch

from . import tasks
from .contenders import agent_and_batcher


def footprint(task_name, _round, compile):
    """Measured in a new interpreter, since imports are much of the cost."""
    code = f"from {__name__} import measure; measure({task_name!r}, {compile})"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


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
