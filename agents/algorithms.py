"""Looks up algorithms by name, loads a stored config, and resumes a run."""

import dataclasses
from pathlib import Path
from typing import Any

from .runs import OnLog, Progress, TrainingConfig
from .runs.folder import Folder, as_python, read_config, read_settings
from .settings.names import BUILT_IN, algorithm_module, with_parts
from .settings.trust import require_trusted

ALGORITHMS: dict[str, Any] = {name: algorithm_module(name) for name in BUILT_IN}


def load_config(path: Folder, *, trust: bool = False, **parts: Any) -> TrainingConfig:
    """Load the `Config` from a `config.json` or a run folder, to start a new run with it.

    `trust` and `parts` are as for `load_agent`.
    """
    file = Path(path)
    is_file = file.is_file() or (file.suffix == ".json" and not file.exists())
    stored = read_settings(file) if is_file else read_config(file)
    folder = file.parent if is_file else file
    try:
        settings = with_parts(as_python(stored), parts)
        if not trust:
            is_run = not is_file or any(folder.glob("*.pt")) or (folder / "metrics.csv").exists()
            require_trusted(settings, folder if is_run else None)
        return algorithm_module(settings.pop("algorithm")).Config.from_dict(settings)
    except ValueError as error:
        raise ValueError(f"In {file}: {error}") from None


def resume(
    folder: Folder,
    steps: int | None = None,
    progress: Progress | None = None,
    *,
    on_log: OnLog | None = None,
    trust: bool = False,
    **parts: Any,
) -> Path:
    """Resume a run from its last checkpoint, as if it had never stopped. Returns its folder.

    Args:
        folder: a run that was stopped or killed, or one to train for longer.
        steps: the new total number of steps, over which the schedules are then stretched. The
            default is the run's previous total.
        progress: as for `train`.
        on_log: as for `train`.
        trust: as for `load_agent`.
        parts: as for `load_agent`. `train_wrappers` can be replaced too.
    """
    algorithm = read_config(folder)["algorithm"]
    config = load_config(folder, trust=trust, **parts)
    total = config.steps if steps is None else steps
    config = dataclasses.replace(config, logdir=Path(folder), steps=total)
    return Path(algorithm_module(algorithm).train(config, progress, resume=True, on_log=on_log))
