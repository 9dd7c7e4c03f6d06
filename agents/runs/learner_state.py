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

from batchers import TemporalDictTensor

from ..networks.own_agent import OwnAgent
from ..networks.own_encoder import OwnEncoder
from ..settings.config import TrainingConfig
from .attributes import (
    UNSAVED,
    Snapshot,
    has_tensors,
    kinds_in,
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
        self._layers_at_first = {name: self._layers_of(name) for name in learner.named_networks()}

    def state_dict(self) -> dict[str, Any]:
        """The learner's entries of a checkpoint."""
        changed = {
            name: state
            for name, state in self._attributes().items()
            if has_tensors(state) or state != self._at_first.get(name)
        }
        for name, state in changed.items():
            if name not in self._at_first or self._at_first[name] == ("scalar", None):
                _require_plain(name, state)
        networks = {name: self.attributes_of(name) for name in self._learner.named_networks()}
        own = {"learner_attributes": changed, "network_attributes": networks}
        return self._learner.state_dict() | own

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        learner = self._learner
        for name, state in saved["learner_attributes"].items():
            setattr(learner, name, restored(getattr(learner, name, None), state))
        learner.load_state_dict(saved)
        for name, network in learner.named_networks().items():
            load_module_attributes(network, saved["network_attributes"].get(name, {}))

    def attributes_of(self, name: str) -> dict[str, Any]:
        """What the learner's network `name` holds outside its `state_dict`.

        A plain value that is still the constructor's is marked as "initial". It may depend on the
        spaces, so it is not restored where the network is built for another environment.
        """
        layers = self._layers_of(name)
        for path, states in layers.items():
            at_first = self._layers_at_first.get(name, {}).get(path, {})
            for key, state in states.items():
                if not has_tensors(state) and state == at_first.get(key):
                    states[key] = "initial", state
        return layers

    def require_saveable(self) -> None:
        """Refuse a part that would be left out of training or of the checkpoints."""
        learner, networks = self._learner, self._learner.named_networks()
        for layer in (
            each for net in (learner.actor, *networks.values()) for each in net.modules()
        ):
            if isinstance(layer, OwnEncoder | OwnAgent) and layer.unregistered:
                is_agent, weight = isinstance(layer, OwnAgent), layer.unregistered[0]
                kind, module = ("agent", layer.agent) if is_agent else ("encoder", layer.module)
                name = type(module).__name__
                where = path_to(weight, module, name) or f"a {list(weight.shape)} weight"
                raise ValueError(
                    f"The {kind} {name} uses {where}, which is not among its parameters, so it "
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

    def _layers_of(self, name: str) -> dict[str, dict[str, Snapshot]]:
        return module_attributes(getattr(self._learner, name), self._saved_elsewhere())

    def _saved_elsewhere(self) -> set[int]:
        parts = vars(self._learner).values()
        named = (part for part in parts if _is_part(part) or isinstance(part, _SETTINGS))
        batch = getattr(self._learner, "batch", None)
        latest = [batch] if isinstance(batch, TemporalDictTensor) else []
        return {id(self._learner), *map(id, named), *map(id, latest)}

    def _attributes(self) -> dict[str, Snapshot]:
        seen, attributes = self._saved_elsewhere(), vars(self._learner).items()
        return {name: snapshot(part, seen) for name, part in attributes if id(part) not in seen}


def _is_part(value: Any) -> bool:
    return hasattr(value, "state_dict") and not inspect.isclass(value)


def _require_plain(name: str, state: Snapshot) -> None:
    if kinds_in(state) & {"generator", "module", "state_dict", "object"}:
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
