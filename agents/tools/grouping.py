"""Groups the runs that can be pooled: finished runs that differ only in their seed."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runs.checkpoints import saved_step
from ..runs.folder import read_config
from ..runs.provenance import read_record
from ..settings.config import INCIDENTAL
from ..settings.names import BUILT_IN, algorithm_module


@dataclass
class Group:
    """The `runs` of one setting that may be pooled, and why any other is `left_out`."""

    runs: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def group_by_setting(last_steps: dict[str, int], suffixes: dict[str, str]) -> dict[str, Group]:
    """Group runs by a label: the algorithm, the environment, and the settings that differ.

    Args:
        last_steps: for each run's folder, the last step that it has logged.
        suffixes: for some runs, text to append to their label, which puts them in a separate group.
    """
    configs = {run: _settings(run) for run in last_steps if Path(run, "config.json").exists()}
    values: dict[tuple[str, str, str], set[str]] = {}
    for config in configs.values():
        for key, value in config.items():
            values.setdefault((config["algorithm"], config["env"], key), set()).add(
                _canonical_json(value)
            )
    groups: dict[str, Group] = {}
    first_of_seed: dict[tuple[str, Any], str] = {}
    for run in sorted(last_steps):
        if run not in configs:  # a log of the user's own loop
            groups[run] = Group([run])
            continue
        config = configs[run]
        name = config["algorithm"], config["env"]
        keys = [key for key in config if key not in INCIDENTAL and key != "seed"]
        differing = [f"{key}={config[key]}" for key in keys if len(values[*name, key]) > 1]
        label = " ".join([*name, *differing])
        if reason := _unfinished(Path(run), config, last_steps[run]):
            groups.setdefault(label, Group()).left_out[run] = reason
            continue
        label += suffixes.get(run, "")
        group = groups.setdefault(label, Group())
        if (first := first_of_seed.setdefault((label, config.get("seed")), run)) == run:
            group.runs.append(run)
        else:
            group.left_out[run] = f"same seed as {first}"
    return groups


def _unfinished(folder: Path, config: dict[str, Any], last_logged: int) -> str | None:
    """Describe how far an unfinished run got, or return `None` if it finished."""
    record, total = read_record(folder), config.get("steps", 0)
    if record and record["finished"]:
        return None
    step = saved_step(folder / "last.pt") if (folder / "last.pt").exists() else last_logged
    if record is None and step >= total:
        return None
    return f"unfinished, at step {max(step, last_logged):,} of {total:,}"


def _settings(run: str) -> dict[str, Any]:
    """A run's settings, with the default for any that its release did not have yet."""
    stored, record = read_config(run), read_record(Path(run)) or {}
    if stored["algorithm"] in BUILT_IN:
        stored = algorithm_module(stored["algorithm"]).Config("").to_dict() | stored
    return stored | {"code": "+".join(record.get("code", ())) or None}


def _canonical_json(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()  # an edited file may say 1e5
    return json.dumps(int(value) if is_whole else value, sort_keys=True)
