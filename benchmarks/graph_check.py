"""What checking a running graph costs: `python -m benchmarks.graph_check`, on an idle machine.

One compiled batcher plays in the caller, in short turns with and without its checks. No time goes
to pipes there, so the checks' share is as large as it gets.
"""

import contextlib
import time
from functools import partial
from unittest import mock

import numpy as np
import torch
import tyro

from batchers.worker import compiled_policy

from . import tasks
from .contenders import ours
from .timing import interleaved, spread

TASKS = {"CartPole": tasks.CARTPOLE, "5-step segments": tasks.SHORT, "GRU agent": tasks.RECURRENT}


@contextlib.contextmanager
def unchecked():
    with (
        mock.patch.object(compiled_policy, "CHECK_EVERY", 2**62),
        mock.patch.object(compiled_policy.CompiledPolicy, "_sync_with_agent", lambda self: None),
    ):
        yield


def turn(collect, n_batches, mode, _round):
    with mode():
        start = time.thread_time()
        collect(n_batches)
        return time.thread_time() - start


def main(rounds: int = 301) -> None:
    """Print the CPU time that the checks add to collection.

    Args:
        rounds: How many pairs of turns to take. Each turn is long enough to hold a check.
    """
    torch.set_num_threads(1)
    for name, task in TASKS.items():
        task = task._replace(n_envs=task.n_envs // 2)  # the share of one of two workers
        n_batches = -(-compiled_policy.CHECK_EVERY // task.n_timesteps)
        with ours(task, compile=True, n_workers=0) as collect:
            collect(n_batches)  # the export, and the first steps' checks
            modes = {"checked": contextlib.nullcontext, "unchecked": unchecked}
            takers = {key: partial(turn, collect, n_batches, mode) for key, mode in modes.items()}
            turns = interleaved(takers, rounds)
        cost = spread(np.divide(turns["checked"], turns["unchecked"]) - 1)
        print(f"{name}: {cost.median:+.1%} (quartiles {cost.low:+.1%} and {cost.high:+.1%})")


if __name__ == "__main__":
    tyro.cli(main)
