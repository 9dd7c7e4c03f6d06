"""What a learner must do to be saved and resumed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from batchers import Agent, NStep
from batchers.normalization import RewardNormalizer

from .attributes import TORCH_ATTRIBUTES


class BaseLearner:
    """Holds all that an algorithm learns and remembers, each part as an attribute.

    Every attribute that has a `state_dict` is saved under its name: networks, optimizers, a buffer.
    A run also saves the other attributes: tensors, arrays, numbers, random generators, and
    containers or objects of your own that hold any of these.

    Attributes:
        agent: is saved, and is what `load_agent` gives.
    """

    agent: Agent

    @property
    def actor(self) -> Agent:
        """Plays in training and evaluation: `agent`, or a part of it that shares its weights."""
        actor: Agent = vars(self)["actor"]
        if actor is not self.agent and type(actor) is type(self.agent):  # from `for_acting`
            attributes = vars(self.agent).items()
            vars(actor).update((k, v) for k, v in attributes if k not in TORCH_ATTRIBUTES)
        return actor

    @actor.setter
    def actor(self, actor: Agent) -> None:
        vars(self)["actor"] = actor

    def state_dict(self) -> dict[str, Any]:
        """Every part's state, by its name."""
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return state | {"running_sums": [dict(each.running) for each in self._normalizers()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load every part. Raises `KeyError` with the name of one that `state` lacks."""
        for name, part in self._parts().items():
            if isinstance(part, NStep) and name not in state:
                continue  # checkpoints before format 3 have no waiting steps
            # An optimizer keeps the tensors that it is given, which would hold their file open.
            keeps = isinstance(part, torch.optim.Optimizer)
            part.load_state_dict(copy.deepcopy(state[name]) if keeps else state[name])
        for each, sums in zip(self._normalizers(), state.get("running_sums", ()), strict=False):
            each.running = dict(sums)

    def learned_parts(self) -> list[str]:
        """The names of the networks and the optimizers."""
        kinds = nn.Module | torch.optim.Optimizer
        return [name for name, part in self._parts().items() if isinstance(part, kinds)]

    def _parts(self) -> dict[str, Any]:
        attributes = vars(self).items()
        return {k: v for k, v in attributes if hasattr(v, "state_dict") and k != "actor"}

    def _normalizers(self) -> list[RewardNormalizer]:
        networks = (part for part in self._parts().values() if isinstance(part, nn.Module))
        return [m for net in networks for m in net.modules() if isinstance(m, RewardNormalizer)]
