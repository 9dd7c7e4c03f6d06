"""Sets up distributed training in a job that `torchrun` has started."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import distributed

from ..networks.collectives import distributed_mode
from ..settings.config import TrainingConfig


def is_first_rank() -> bool:
    """Whether this process is rank 0, which writes the run folder and prints messages."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return int(os.environ.get("RANK", 0)) == 0 or int(os.environ.get("WORLD_SIZE", 1)) == 1


@contextlib.contextmanager
def process_group(config: TrainingConfig) -> Iterator[None]:
    """Train on all ranks of the job inside the block. An existing process group is reused."""
    has_group = distributed.is_available() and distributed.is_initialized()
    n = distributed.get_world_size() if has_group else int(os.environ.get("WORLD_SIZE", 1))
    if n > 1 and not config.takes_ranks:
        raise ValueError(
            f"This job has {n} ranks, but {config.algorithm} has one learner. Start it without "
            "torchrun, or use a2c, ppo or impala."
        )
    if n > getattr(config, "n_envs", n):
        raise ValueError(
            f"This job has {n} ranks, more than n_envs. Give each rank at least one environment."
        )
    if n > 1 and not has_group:
        distributed.init_process_group("gloo")  # later runs in this process reuse it
    with distributed_mode(n > 1), _on_learner_gpu(config.device):
        yield


def device_of_rank(device: str) -> str:
    """`device`, where "cuda" without an index becomes this rank's own GPU."""
    if device != "cuda" or "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return device
    return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"


@contextlib.contextmanager
def _on_learner_gpu(device: str) -> Iterator[None]:
    """Make the learner's GPU the current device inside the block, with deterministic cuDNN."""
    index = device_of_rank(device).partition(":")[2]
    is_cuda = device.startswith("cuda") and torch.cuda.is_available()
    if not is_cuda or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        yield  # `seeded` reports an invalid device
        return
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with torch.cuda.device(int(index or torch.cuda.current_device())):
            yield
    finally:
        torch.backends.cudnn.deterministic = before
