"""The stored format of a batcher's `state_dict`, and upgrades from older versions.

Arrays are stored as tensors, which `torch.load` accepts with `weights_only=True`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import object_array
from ..data.encoding import decode, encode
from ..data.schema import info_names
from ..environments.env_state import is_statistics

VERSION = 2
_OBJECTS = "encoded Python objects"


def pack_state(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` in the stored format, with tensors in place of arrays."""
    copy = _map_arrays(state, lambda array: torch.from_numpy(np.array(array)))
    return {"format_version": VERSION, **copy}


def unpack_state(state: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of a stored `state` with arrays in place of tensors. Raises if `settings` differ."""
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
                "Create the batcher with the same arguments as the one that saved the state."
            )
    copy: dict[str, Any] = _map_arrays(state, np.array)
    if copy["format_version"] == 1:
        _upgrade_version_1(copy)
    _adapt_optional_info_keys(copy, settings["info_keys"])
    return copy


def worker_states(
    saved: list[dict[str, Any]], current: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The state that each worker should load, given the workers' `saved` and `current` states.

    If the number of workers has changed, the running episodes are lost, but each environment still
    gets its saved state.
    """
    owners = [
        worker_state["environments"]
        for worker_state in saved
        for _ in worker_state["environments"]["members"]
    ]
    members = [env for worker_state in saved for env in worker_state["environments"]["members"]]
    states, first = [], 0
    for worker, worker_state in enumerate(current):
        now = worker_state["environments"]
        environments = owners[first] | {"members": members[first : first + len(now["members"])]}
        first += len(now["members"])
        for before, after in zip(environments["members"], now["members"], strict=True):
            _require_layers(before, after)
        if vector := environments.get("vector"):
            _require_layers(vector, now.get("vector", {"layers": {}}))
            for label, layer in vector["layers"].items():
                if len(saved) != len(current) and layer and not is_statistics(layer):
                    raise ValueError(
                        f"The state holds a {label}.state_dict() for each of {len(saved)} workers, "
                        f"which cannot be shared among {len(current)}. Use n_workers={len(saved)}."
                    )
        rest = saved[worker] if len(saved) == len(current) else {"generators": None}
        states.append(rest | {"environments": environments})
    return states


def _require_layers(saved: dict[str, Any], current: dict[str, Any]) -> None:
    for label in saved["layers"].keys() - current["layers"].keys():
        raise ValueError(
            f"The state includes the state of a {label}, but this batcher's environments have no "
            "such wrapper or environment to load it. Use the same environment and wrappers as the "
            "batcher that saved it."
        )


def _upgrade_version_1(state: dict[str, Any]) -> None:
    """Version 1 saved only the plain values of `set_attr`, and only the actions of an episode."""

    def env_state(attributes: dict[str, Any]) -> dict[str, Any]:
        return {"layers": {}, "attributes": {k: encode(v, k) for k, v in attributes.items()}}

    # Version 1 silently left out what it could not save. A run that resumes from it must still be
    # able to save, so such state is not an error later either.
    state |= {"saves_all": False, "missing_info_keys": []}
    attributes, workers = state.get("attributes", {}), state["workers"]
    shares = np.array_split(np.arange(state["settings"]["n_envs"]), len(workers))
    for worker, share in zip(workers, shares, strict=True):
        members = [env_state({k: values[i] for k, values in attributes.items()}) for i in share]
        worker["environments"] = {"members": members}
        simulator = worker.get("simulator", {})
        for episode in simulator.get("episodes") or ():
            episode["steps"] = episode.pop("actions")
            episode["state"] = env_state(episode.pop("attributes", {}))
            episode["changes"] = [(t, k, encode(v, k)) for t, k, v in episode.get("changes", ())]
        for game in simulator.get("games", ()):
            game |= {"state": env_state({}), "changes": []}


def _adapt_optional_info_keys(state: dict[str, Any], info_keys: list[str]) -> None:
    """Add or remove the "name?" column of each info key that has become optional or required."""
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
                elif key not in saved:  # a missing value was stored as zero
                    values = observation[key[:-1]]
                    observation[key] = values.reshape(len(values), -1).any(1)


def _map_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert every array or tensor. An array of Python objects is encoded, or decoded again."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        objects = encode(value.ravel().tolist(), "env_info")
        return {_OBJECTS: _map_arrays(objects, convert), "shape": value.shape}
    if isinstance(value, Mapping) and _OBJECTS in value:
        return object_array(decode(_map_arrays(value[_OBJECTS], convert))).reshape(value["shape"])
    if isinstance(value, Mapping):
        return {key: _map_arrays(part, convert) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_map_arrays(part, convert) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.generic):
        return value.item()
    return convert(value) if isinstance(value, np.ndarray) else value
