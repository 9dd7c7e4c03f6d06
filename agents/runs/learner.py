"""The base class of every algorithm's `Learner`: what the loops call, and what a run saves."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from batchers import Agent, TemporalDictTensor
from batchers.normalization import RewardNormalizer

from .attributes import TORCH_ATTRIBUTES


class BaseLearner:
    """Holds an algorithm's networks, optimizers and other training state, each as an attribute.

    A learner is made from the run's `Config` and `Task`. In each iteration, a training loop calls
    `agent_info`, `store` and `update`.

    Every attribute that has a `state_dict` is saved under its name: networks, optimizers, a buffer.
    A run also saves the other attributes: tensors, arrays, numbers, random generators, and
    containers or objects of your own that hold any of these.

    Attributes:
        agent: the agent that is trained and saved, and that `load_agent` returns.
        batch: the latest batch, if `store` keeps it. It is not saved.
    """

    agent: Agent
    batch: TemporalDictTensor

    def agent_info(self, step: int) -> Mapping[str, Any] | None:
        """The `agent_info` of the batch that starts at `step`, such as an exploration rate."""
        return None

    def store(self, batch: TemporalDictTensor) -> None:
        """Receive a new batch. An on-policy learner keeps it, and an off-policy one buffers it.

        A subclass can override this to change the training data, such as the rewards.
        """
        self.batch = batch

    def update(self, step: int, n_new: int) -> Mapping[str, Tensor | float]:
        """Learn from what has been stored, and return the numbers to log.

        Args:
            step: the environment steps of the run so far.
            n_new: how many of them the latest batch has added. In an offline run both count
                gradient steps, and include the `n_new` that this call is to take.
        """
        raise NotImplementedError(f"{type(self).__name__} has no update(step, n_new).")

    @property
    def actor(self) -> Agent:
        """The agent that the workers run: `agent`, or a module that shares its weights."""
        actor: Agent = vars(self)["actor"]
        # A view from `for_acting`, whose plain attributes may be out of date.
        if actor is not self.agent and type(actor) is type(self.agent):
            attributes = vars(self.agent).items()
            vars(actor).update((k, v) for k, v in attributes if k not in TORCH_ATTRIBUTES)
        return actor

    @actor.setter
    def actor(self, actor: Agent) -> None:
        vars(self)["actor"] = actor

    def state_dict(self) -> dict[str, Any]:
        """The `state_dict` of each attribute that has one, by the attribute's name."""
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return state | {"running_sums": [dict(each.running) for each in self._normalizers()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore every attribute. Raises `KeyError` with the name of one that `state` lacks."""
        for name, part in self._parts().items():
            # An optimizer keeps the tensors that it is given, and these would keep the
            # memory-mapped checkpoint file open.
            needs_copy = isinstance(part, torch.optim.Optimizer)
            part.load_state_dict(copy.deepcopy(state[name]) if needs_copy else state[name])
        for normalizer, sums in zip(self._normalizers(), state["running_sums"], strict=False):
            normalizer.running = dict(sums)

    def named_networks(self) -> dict[str, nn.Module]:
        """The networks and the normalisers, by name."""
        return {name: part for name, part in self._parts().items() if isinstance(part, nn.Module)}

    def learned_parts(self) -> list[str]:
        """The names of the networks and the optimizers."""
        kinds = nn.Module | torch.optim.Optimizer
        return [name for name, part in self._parts().items() if isinstance(part, kinds)]

    def _parts(self) -> dict[str, Any]:
        """The attributes that have a `state_dict`, except aliases of the agent or the actor."""
        aliases = id(self.agent), id(vars(self).get("actor"))
        attributes = ((k, v) for k, v in vars(self).items() if hasattr(v, "state_dict"))
        return {k: v for k, v in attributes if k == "agent" or id(v) not in aliases}

    def _normalizers(self) -> list[RewardNormalizer]:
        layers = (layer for net in self.named_networks().values() for layer in net.modules())
        return [layer for layer in layers if isinstance(layer, RewardNormalizer)]
