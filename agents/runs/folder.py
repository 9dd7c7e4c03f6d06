"""The run folder: its `config.json`, its lock, and the checkpoint to resume from."""

import contextlib
import difflib
import errno
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ..settings.config import INCIDENTAL, TrainingConfig
from ..settings.flags import wrappers_from_json
from ..settings.keywords import from_json
from ..settings.names import LISTS_OF_PARTS, PARTS
from .checkpoints import check_version, load_checkpoint, write_atomically

CONFIG_VERSION = 2
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

Folder = str | os.PathLike[str]


def create_run(logdir: Folder | None, settings: dict[str, Any]) -> Path:
    """A new run folder with its `config.json`: `logdir`, or an unused name under `runs/`."""
    if logdir is not None:
        if not _claim(Path(logdir), settings):
            raise FileExistsError(
                f"{logdir} exists and is not an empty folder, and an earlier run is never "
                "overwritten. Give another --logdir, or resume that run with `batchers resume`."
            )
        return Path(logdir)
    folders = default_folders("{algorithm}-{env}-seed{seed}".format(**settings))
    return next(folder for folder in folders if _claim(folder, settings))


def default_folders(name: str) -> Iterator[Path]:
    """`runs/name`, `runs/name-2` and so on, without the characters that a path cannot have."""
    name = re.sub(r"[^\w.-]+", "-", name)
    return (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep any other process from training in `folder`. The lock dies with this process."""
    try:
        lock = _acquire_lock(folder)
    except filelock.Timeout as error:
        raise FileExistsError(
            f"Another process is still training in {folder}. Stop it before you resume. If it has "
            f"died on another machine, delete {error.lock_file}."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(folder: Path) -> filelock.BaseFileLock:
    """Acquire an OS file lock, or a lock file with our process id if those are not supported."""
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = filelock.SoftFileLock(folder / ".lock-owner")
        lock.acquire(timeout=0.5)  # long enough to take over from a process that has died
    return lock


def write_config(folder: Path, settings: dict[str, Any]) -> None:
    """Replace the `config.json` of a run."""
    write_atomically(folder / "config.json", lambda file: file.write(_json(settings)))


def read_config(folder: Folder) -> dict[str, Any]:
    """The settings of the run in `folder`."""
    file = Path(folder, "config.json")
    if not file.is_file():
        inside = sorted(Path(folder).glob("*/config.json"))
        such_as = f", such as {inside[0].parent}" if inside else ""
        cause = "it has no config.json" if Path(folder).exists() else "it does not exist"
        raise FileNotFoundError(
            f"{folder} is not a run: {cause}. Give a folder that `batchers train` made{such_as}."
        )
    return read_settings(file)


def read_settings(file: Path) -> dict[str, Any]:
    """Read a `config.json`, which may be hand-edited. It must name an `algorithm` and an `env`."""

    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).most_common(1):
            if count > 1:
                raise ValueError(f'{file} gives "{key}" more than once. Keep one of the lines.')
        return dict(pairs)

    try:  # from bytes, json finds the encoding and skips a byte-order mark
        settings = json.loads(file.read_bytes(), object_pairs_hook=reject_duplicates)
    except RecursionError:
        raise ValueError(
            f"{file} is nested too deeply. Nest no setting more than 32 deep."
        ) from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(
            f"{file} is damaged, or is not valid JSON: {error}. Save it as UTF-8, with straight "
            "double quotes, without comments, and with no comma after the last setting."
        ) from None
    if not isinstance(settings, dict):
        raise ValueError(f'{file} holds no settings. Write them as {{"algorithm": "ppo", ...}}.')
    version = settings.pop("format_version", CONFIG_VERSION)
    if not (isinstance(version, int | float) and 1 <= version < math.inf):
        raise ValueError(f"format_version is {version!r} in {file}. Give {CONFIG_VERSION}.")
    check_version(file, version, CONFIG_VERSION)
    for key in ("algorithm", "env"):
        if not isinstance(settings.get(key), str):
            near = difflib.get_close_matches(key, set(settings) - {key, "n_envs"}, 1)
            fix = f'Is "{near[0]}" misspelt?' if near else "Add its name, in double quotes."
            raise ValueError(f'{file} has no "{key}". {fix}')
    return settings


def as_python(settings: dict[str, Any]) -> dict[str, Any]:
    """Decode the keyword arguments in the `settings` of a file into Python values."""
    decode = {"env_kwargs": from_json} | dict.fromkeys(LISTS_OF_PARTS, wrappers_from_json)
    return {key: decode[key](value) if key in decode else value for key, value in settings.items()}


def last_checkpoint(folder: Path, config: TrainingConfig) -> dict[str, Any]:
    """Load `last.pt`, and raise unless `config` can resume it. Empty if the run never saved."""
    metrics = folder / "metrics.csv"  # a run logs only after its first checkpoint
    has_rows = metrics.exists() and len(metrics.read_bytes().splitlines()) > 1
    if not (has_rows or (folder / "last.pt").exists() or (folder / "best.pt").exists()):
        return {}
    saved, current = load_checkpoint(folder / "last.pt"), config.to_dict()
    total, done = config.steps, saved["step"]
    if total < done and total != read_config(folder).get("steps"):
        raise ValueError(
            f"steps is {total:,}, but the run has taken {done:,} already. Give the new total, "
            f"such as {done + total} for {total:,} more."
        )
    for key, value in saved.get("settings", {}).items():
        unnamed = key in PARTS and "<" in str(value)
        may_change = key in INCIDENTAL or key in ("steps", "algorithm") or unnamed
        # Compare the reprs too, because NaN is not equal to itself.
        if not may_change and current.get(key) != value and repr(current.get(key)) != repr(value):
            raise ValueError(
                f"{key} is {current.get(key)!r}, but the run in {folder} was trained with "
                f"{value!r}. Change it back to resume, or start a new run: batchers train --config "
                "FILE."
            )
    return saved


def load_state(part: Any, state: dict[str, Any], file: Path) -> None:
    """Call `part.load_state_dict(state)`. Raises a short error about `file` if it does not fit."""
    try:
        part.load_state_dict(state)
    except KeyError as error:
        raise ValueError(
            f"{file} has no {error} to resume from. Restore the run's original checkpoint."
        ) from None
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {file} do not fit: {str(error).splitlines()[:2][-1].strip()} Restore "
            "the environment, or the config.json, that they were trained with. To use spaces of "
            "other sizes, train a network whose weights do not depend on the sizes."
        ) from None


def _claim(folder: Path, settings: dict[str, Any]) -> bool:
    """Claim `folder` for a new run, unless it is in use. If two runs try at once, one succeeds."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / "config.json").open("xb") as file:
            file.write(_json(settings))
    except FileExistsError:
        return False
    return True


def _json(settings: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": CONFIG_VERSION, **settings}, indent=2).encode() + b"\n"
