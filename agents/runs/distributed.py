"""Joins the other ranks of a job that `torchrun` has started."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import distributed

from ..networks.collectives import together
from ..settings.config import TrainingConfig


def is_first_rank() -> bool:
    """Whether this process is the one that writes a run, and speaks of it."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return int(os.environ.get("RANK", 0)) == 0 or int(os.environ.get("WORLD_SIZE", 1)) == 1


@contextlib.contextmanager
def joined_ranks(config: TrainingConfig) -> Iterator[None]:
    """A block in which the job's ranks learn as one. It takes your process group, if any."""
    has_group = distributed.is_available() and distributed.is_initialized()
    n = distributed.get_world_size() if has_group else int(os.environ.get("WORLD_SIZE", 1))
    if n > 1 and not config.takes_ranks:
        raise ValueError(
            f"This job has {n} ranks, but {config.algorithm} has one learner. Start it without "
            "torchrun, or use a2c, ppo or impala."
        )
    if n > getattr(config, "n_envs", n):
        raise ValueError(f"This job has {n} ranks, more than n_envs. Give each one or more.")
    if n > 1 and not has_group:
        distributed.init_process_group("gloo")  # it is kept, for the next run of this process
    with together(n > 1), _on_own_gpu(config.device):
        yield


def device_of_rank(device: str) -> str:
    """`device`, where "cuda" without an index becomes this rank's own GPU."""
    if device != "cuda" or "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return device
    return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"


@contextlib.contextmanager
def _on_own_gpu(device: str) -> Iterator[None]:
    """A block in which the learner's GPU is the current one, with deterministic convolutions."""
    index = device_of_rank(device).partition(":")[2]
    is_cuda = device.startswith("cuda") and torch.cuda.is_available()
    if not is_cuda or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        yield  # `seeded` says what is wrong with the device
        return
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with torch.cuda.device(int(index or torch.cuda.current_device())):
            yield
    finally:
        torch.backends.cudnn.deterministic = before
