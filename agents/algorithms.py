"""The algorithms by name, and runs that start from a file: an edited config, or a checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

from . import a2c, ddpg, dpo, dqn, ppo, reinforce, trpo
from .checkpoints import load_checkpoint
from .config import TrainingConfig
from .runs import Folder, read_config, read_settings
from .training import Progress

ALGORITHMS: dict[str, Any] = {
    module.Config.algorithm: module for module in (reinforce, a2c, ppo, trpo, dqn, ddpg, dpo)
}


def algorithm_named(name: str) -> Any:
    """The module of an algorithm, with its `Config` and `train`."""
    if name not in ALGORITHMS:
        raise ValueError(
            f'There is no algorithm "{name}". Choose among {", ".join(ALGORITHMS)}, as in: '
            "batchers train a2c CartPole-v1"
        )
    return ALGORITHMS[name]


def load_config(path: Folder) -> TrainingConfig:
    """The `Config` in a `config.json`, or in that of a run folder, for starting a new run."""
    file = Path(path)
    is_file = file.is_file() or (file.suffix == ".json" and not file.exists())
    settings = read_settings(file) if is_file else read_config(file)
    try:
        kind: type[TrainingConfig] = algorithm_named(settings.pop("algorithm")).Config
        return kind.from_dict(settings)
    except ValueError as error:
        raise ValueError(f"In {file}: {error}") from None


def resume(folder: Folder, steps: int | None = None, progress: Progress | None = None) -> Path:
    """Go on with a run from its last checkpoint, with new episodes, and return its folder.

    Args:
        folder: a run that was stopped or killed, or one to train for longer.
        steps: the new total, over which the schedules are then stretched. By default, the old one.
        progress: as for `train`.
    """
    read_config(folder)  # raises unless this is a run folder
    config, last = load_config(folder), Path(folder, "last.pt")
    total = config.steps if steps is None else steps
    if total != config.steps and last.exists() and total < (done := load_checkpoint(last)["step"]):
        raise ValueError(
            f"steps is {total:,}, but the run has taken {done:,} already. Give the new total, "
            f"such as {done + total} for {total:,} more."
        )
    config = dataclasses.replace(config, logdir=Path(folder), steps=total)
    return Path(ALGORITHMS[config.algorithm].train(config, progress, resume=True))
