"""A batcher's `state_dict`: its version, and its arrays as the tensors that `torch.load` takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.schema import info_names

VERSION = 1


def packed(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` with tensors for arrays."""
    copy = _converted(state, lambda array: torch.from_numpy(np.array(array)))
    return {"format_version": VERSION, **copy}


def unpacked(state: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` with arrays for tensors, if a batcher with these `settings` saved it."""
    if not isinstance(state, Mapping) or not {"format_version", "workers"} <= state.keys():
        raise ValueError(
            "This is not what a batcher's state_dict() returned. An agent's weights go to update."
        )
    if state["format_version"] > VERSION:
        raise ValueError(
            f"The state has format version {state['format_version']}, which is newer than the "
            f"{VERSION} that this release reads. Upgrade batchers."
        )
    for name, value in settings.items():
        saved = state["settings"].get(name)
        if saved != value and not (name == "info_keys" and info_names(saved) == info_names(value)):
            raise ValueError(
                f"This batcher's {name} is {value!r}, but the state was saved with {saved!r}. "
                "Make the batcher as the one that saved it was made."
            )
    copy: dict[str, Any] = _converted(state, np.array)
    _respell(copy, settings["info_keys"])
    return copy


def _respell(state: dict[str, Any], info_keys: list[str]) -> None:
    """Add or remove the column "name?" of each key that has become optional or required."""
    saved = state["settings"]["info_keys"]
    for worker in state["workers"]:
        if "seats" in worker:
            observations = [worker["seats"]["observation"], worker["waiting"]["next"]]
        else:
            observations = [worker["record"]["observation"]] if "record" in worker else []
        for observation in observations:
            for key in (key for key in [*saved, *info_keys] if key.endswith("?")):
                if key not in info_keys:
                    del observation[key]
                elif key not in saved:  # a value that had not come was stored as zero
                    values = observation[key[:-1]]
                    observation[key] = values.reshape(len(values), -1).any(1)


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _converted(part, convert) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_converted(part, convert) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.generic):
        return value.item()
    return convert(value) if isinstance(value, np.ndarray) else value
