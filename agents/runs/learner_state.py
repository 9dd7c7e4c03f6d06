"""Saves a learner's complete state: its `state_dict`, and the attributes that are not in it."""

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

from ..networks.user_agent import UserAgent
from ..networks.user_encoder import UserEncoder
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
    """Saves and restores a `learner`. Make this right after the learner has been built.

    A plain attribute of the learner is saved only once it differs from its initial value. An
    attribute that was computed from the settings therefore follows them when they change, as with
    `resume --steps`.
    """

    def __init__(self, learner: BaseLearner) -> None:
        self.learner = learner
        self._initial = self._attributes()
        self._initial_layers = {name: self._layers_of(name) for name in learner.named_networks()}

    def state_dict(self) -> dict[str, Any]:
        """The learner's entries of a checkpoint."""
        changed = {
            name: state
            for name, state in self._attributes().items()
            if has_tensors(state) or state != self._initial.get(name)
        }
        for name, state in changed.items():
            if name not in self._initial or self._initial[name] == ("scalar", None):
                _require_plain(name, state)
        networks = {name: self.attributes_of(name) for name in self.learner.named_networks()}
        attributes = {"learner_attributes": changed, "network_attributes": networks}
        return self.learner.state_dict() | attributes

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        learner = self.learner
        for name, state in saved["learner_attributes"].items():
            setattr(learner, name, restored(getattr(learner, name, None), state))
        learner.load_state_dict(saved)
        for name, network in learner.named_networks().items():
            load_module_attributes(network, saved["network_attributes"].get(name, {}))

    def attributes_of(self, name: str) -> dict[str, Any]:
        """What the learner's network `name` holds outside its `state_dict`.

        A plain value that has not changed since construction is marked as "initial". It may depend
        on the spaces, so it is not restored if the network is built for another environment.
        """
        layers = self._layers_of(name)
        for path, states in layers.items():
            initial = self._initial_layers.get(name, {}).get(path, {})
            for key, state in states.items():
                if not has_tensors(state) and state == initial.get(key):
                    states[key] = "initial", state
        return layers

    def require_saveable(self) -> None:
        """Raise if a weight would not be trained, or if some state would not be saved."""
        learner, networks = self.learner, self.learner.named_networks()
        for layer in (
            each for net in (learner.actor, *networks.values()) for each in net.modules()
        ):
            if isinstance(layer, UserEncoder | UserAgent) and layer.unregistered:
                is_agent, weight = isinstance(layer, UserAgent), layer.unregistered[0]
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
        for name, state in self._initial.items():
            if state is UNSAVED and _may_hold_state(value := getattr(learner, name)):
                raise ValueError(
                    f'The learner\'s "{name}" is a {type(value).__name__}, which a checkpoint '
                    "cannot hold. Keep it in an object that has state_dict and load_state_dict."
                )

    def _layers_of(self, name: str) -> dict[str, dict[str, Snapshot]]:
        return module_attributes(getattr(self.learner, name), self._saved_elsewhere())

    def _saved_elsewhere(self) -> set[int]:
        parts = vars(self.learner).values()
        named = (part for part in parts if _has_state_dict(part) or isinstance(part, _SETTINGS))
        batch = getattr(self.learner, "batch", None)
        latest = [batch] if isinstance(batch, TemporalDictTensor) else []
        return {id(self.learner), *map(id, named), *map(id, latest)}

    def _attributes(self) -> dict[str, Snapshot]:
        seen, attributes = self._saved_elsewhere(), vars(self.learner).items()
        return {name: snapshot(part, seen) for name, part in attributes if id(part) not in seen}


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and not inspect.isclass(value)


def _require_plain(name: str, state: Snapshot) -> None:
    if kinds_in(state) & {"generator", "module", "state_dict", "object"}:
        raise ValueError(
            f'The learner made its "{name}" during training, so a resumed run would have nothing '
            "to load its state into. Make it in the learner's __init__."
        )


def _may_hold_state(value: Any) -> bool:
    """False for constants, and for handles that cannot be pickled, such as files and trackers."""
    if inspect.isroutine(value) or isinstance(value, _CONSTANTS):
        return False
    try:
        pickle.dumps(value)
    except Exception:  # each kind of handle fails in its own way
        return False
    return True
