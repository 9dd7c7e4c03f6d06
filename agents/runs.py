"""The run folder: `config.json`, and the checkpoints `last.pt` and `best.pt`."""

import io
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import torch

from batchers import env_spaces

from .actor_critic import ActorCritic

CONFIG_VERSION = 1
CHECKPOINT_VERSION = 1

Folder = str | os.PathLike[str]


def create_run(logdir: Folder | None, algorithm: str, settings: dict[str, Any]) -> Path:
    """A new run folder with its `config.json`: `logdir`, or an unused name under `runs/`."""
    text = json.dumps(
        {"format_version": CONFIG_VERSION, "algorithm": algorithm, **settings}, indent=2
    )
    if logdir is not None:
        if not _claim(Path(logdir), text):
            raise FileExistsError(
                f"{logdir} exists and is not an empty folder, and an earlier run is never "
                "overwritten. Give another --logdir, or leave it out for a new one under runs/."
            )
        return Path(logdir)
    name = re.sub(r"[^\w.-]+", "-", f"{algorithm}-{settings['env']}-seed{settings['seed']}")
    folders = (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(folder for folder in folders if _claim(folder, text))


def read_config(folder: Folder) -> dict[str, Any]:
    """The settings that a run was started with."""
    file = Path(folder, "config.json")
    if not file.is_file():
        inside = sorted(Path(folder).glob("*/config.json"))
        such_as = f", such as {inside[0].parent}" if inside else ""
        cause = "it has no config.json" if Path(folder).exists() else "it does not exist"
        raise FileNotFoundError(
            f"{folder} is no run: {cause}. Give a folder that `batchers train` made{such_as}."
        )
    try:
        config: dict[str, Any] = json.loads(file.read_bytes())
        _check_version(file, config["format_version"], CONFIG_VERSION)
        for key in ("algorithm", "env", "max_episode_steps", "action_mask"):
            config[key]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{file} is damaged, or not from `batchers train`: {cause}. Restore it."
        ) from None
    return config


def save_checkpoint(file: Path, contents: dict[str, Any]) -> None:
    """Replace `file` in one move, so that it is whole whenever the program stops."""
    data = io.BytesIO()
    torch.save({"format_version": CHECKPOINT_VERSION, **contents}, data)
    partial = file.with_name(file.name + ".partial")
    try:
        with partial.open("wb") as stream:
            stream.write(data.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {file}: {error.strerror}. Any earlier one is intact."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def load_agent(folder: Folder, checkpoint: Literal["last", "best"] = "last") -> ActorCritic:
    """The agent of a run, with its last weights or with those that scored best."""
    if checkpoint not in ("last", "best"):
        raise ValueError(f'checkpoint is {checkpoint!r}. Give "last" or "best".')
    env, file = read_config(folder)["env"], Path(folder, f"{checkpoint}.pt")
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist: the run stopped before it saved one.")
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
        version = int(saved["format_version"])
    except Exception:  # a cut or foreign file fails in many ways
        raise ValueError(
            f"{file} is damaged, or no checkpoint of batchers. Copy it again, or use the other one."
        ) from None
    _check_version(file, version, CHECKPOINT_VERSION)
    with torch.random.fork_rng(devices=[]):
        agent = ActorCritic(*env_spaces(env), **saved["agent_arguments"])
    try:
        agent.load_state_dict(saved["agent"])
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {file} do not fit {env}: {str(error).splitlines()[1].strip()} "
            "Restore the environment, or the config.json, that they were trained with."
        ) from None
    return agent


def _claim(folder: Path, config: str) -> bool:
    """Make `folder` this run's, unless it is in use. Of two runs that try at once, one wins."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / "config.json").open("x", encoding="utf-8") as file:
            file.write(config + "\n")
    except FileExistsError:
        return False
    return True


def _check_version(file: Path, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{file} has format version {version}, and this release reads up to {newest}. "
            "Upgrade batchers."
        )
