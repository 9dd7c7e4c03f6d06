"""All of a learner's state: its `state_dict`, and the attributes that this leaves out."""

import enum
import functools
import inspect
import logging
import pickle
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from ..networks.own_encoder import OwnEncoder
from ..settings.config import TrainingConfig
from .attributes import (
    UNSAVED,
    Snapshot,
    load_module_attributes,
    module_attributes,
    path_to,
    restored,
    snapshot,
)
from .learner import BaseLearner
from .task import Task

_SETTINGS = (TrainingConfig, Task)
_CONSTANTS = (
    type, functools.partial, enum.Enum, range, slice, bytes, PurePath, logging.Logger,
    gym.Space, torch.device, torch.dtype, torch.distributions.Distribution,
)  # fmt: skip


class LearnerState:
    """Saves and restores a `learner` that has just been built.

    A plain attribute of the learner is saved only once it differs from what the constructor gave
    it. One that was computed from the settings thus follows them, as after `resume --steps`.
    """

    def __init__(self, learner: BaseLearner) -> None:
        self._learner = learner
        self._at_first = self._attributes()

    def state_dict(self) -> dict[str, Any]:
        """The learner's entries of a checkpoint."""
        changed = {
            name: state
            for name, state in self._attributes().items()
            if _has_tensors(state) or state != self._at_first.get(name)
        }
        for name, state in changed.items():
            if name not in self._at_first or self._at_first[name] == ("scalar", None):
                _require_plain(name, state)
        networks = {name: self.attributes_of(net) for name, net in self._networks().items()}
        own = {"learner_attributes": changed, "network_attributes": networks}
        return self._learner.state_dict() | own

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        learner = self._learner
        for name, state in saved.get("learner_attributes", {}).items():
            setattr(learner, name, restored(getattr(learner, name, None), state))
        learner.load_state_dict(saved)
        for name, network in self._networks().items():
            load_module_attributes(network, saved.get("network_attributes", {}).get(name, {}))

    def attributes_of(self, network: nn.Module) -> dict[str, Any]:
        """What one of the learner's networks holds outside its `state_dict`."""
        return module_attributes(network, self._saved_elsewhere())

    def require_saveable(self) -> None:
        """Refuse a part that would be left out of training or of the checkpoints."""
        learner, networks = self._learner, self._networks()
        for encoder in (layer for net in networks.values() for layer in net.modules()):
            for weight in encoder.unregistered if isinstance(encoder, OwnEncoder) else ():
                name = type(encoder.module).__name__
                where = path_to(weight, encoder.module, name) or f"a {list(weight.shape)} weight"
                raise ValueError(
                    f"The encoder {name} uses {where}, which is not among its parameters, so it "
                    "would never be trained. Make it an attribute, or keep it in an nn.ModuleDict, "
                    "nn.ModuleList or nn.ParameterList. To freeze it, call requires_grad_(False)."
                )
        known = {weight for network in networks.values() for weight in network.parameters()}
        if not known >= set(learner.actor.parameters()):
            raise ValueError(
                "The learner's actor has weights that its agent lacks, so they would not be "
                "saved. Make the actor the agent, or a part of it."
            )
        for name, state in self._at_first.items():
            if state is UNSAVED and _may_hold_state(value := getattr(learner, name)):
                raise ValueError(
                    f'The learner\'s "{name}" is a {type(value).__name__}, which a checkpoint '
                    "cannot hold. Keep it in an object that has state_dict and load_state_dict."
                )

    def _networks(self) -> dict[str, nn.Module]:
        attributes = vars(self._learner).items()
        return {k: v for k, v in attributes if isinstance(v, nn.Module) and k != "actor"}

    def _saved_elsewhere(self) -> set[int]:
        parts = vars(self._learner).values()
        named = (part for part in parts if _is_part(part) or isinstance(part, _SETTINGS))
        return {id(self._learner), *map(id, named)}

    def _attributes(self) -> dict[str, Snapshot]:
        seen, attributes = self._saved_elsewhere(), vars(self._learner).items()
        return {name: snapshot(part, seen) for name, part in attributes if id(part) not in seen}


def _is_part(value: Any) -> bool:
    return hasattr(value, "state_dict") and not inspect.isclass(value)


def _kinds(state: Any) -> set[str]:
    """The kinds of all the snapshots within one."""
    kind, contents = state
    if kind == "dict":
        contents = [part for pair in contents for part in pair]
    parts = contents.values() if kind == "object" else contents
    is_container = kind in ("list", "tuple", "set", "deque", "dict", "object")
    return {kind}.union(*map(_kinds, parts)) if is_container else {kind}


def _has_tensors(state: Snapshot) -> bool:
    return bool(_kinds(state) & {"tensor", "array", "number", "generator", "module", "state_dict"})


def _require_plain(name: str, state: Snapshot) -> None:
    if _kinds(state) & {"generator", "module", "state_dict", "object"}:
        raise ValueError(
            f'The learner made its "{name}" during training, so a resumed run would have nothing '
            "to load its state into. Make it in the learner's __init__."
        )


def _may_hold_state(value: Any) -> bool:
    """An object that cannot be pickled, such as an open file or a tracker, is only a handle."""
    if inspect.isroutine(value) or isinstance(value, _CONSTANTS):
        return False
    try:
        pickle.dumps(value)
    except Exception:  # each kind of handle fails in its own way
        return False
    return True
