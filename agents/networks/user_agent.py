"""Adapters that give a user's `Agent` the interface of a ready-made one, for the `agent` setting.

Checkpoints, `learner.agent` and `load_agent` all hold the user's agent itself. The workers and the
losses call the adapter around it.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from gymnasium import Space
from torch import Tensor

from batchers import Agent, DictTensor, TemporalDictTensor, replay

from .heads import Heads
from .masks import mask_of, require_discrete
from .user_encoder import LayerModes

Tensors = Mapping[str, Tensor]


class UserAgent(Agent):
    """Calls a user's `agent` with the `keys` of its observation, and a complete `agent_info`.

    The `agent_info` always holds `stochastic`, which defaults to true, and `epsilon`, which
    defaults to 0 and is also 0 wherever `stochastic` is false.

    Attributes:
        unregistered: the trainable weights that the agent uses, but that are not among its
            `parameters`. `agent_contract.py` finds them, and a run then refuses the agent.
    """

    true: Tensor  # a constant, which as a buffer follows the module to its device

    def __init__(self, agent: Agent, keys: list[str]) -> None:
        super().__init__()
        self.agent, self.keys, self.modes = agent, keys, LayerModes(agent)
        self.unregistered: list[Any] = []
        self.register_buffer("true", torch.ones(1, dtype=torch.bool), persistent=False)
        # An inherited `forward_sequence` no longer matches a `forward` that a subclass overrides.
        kinds = (vars(kind) for kind in type(agent).__mro__)
        most_derived = next(each for each in kinds if each.keys() & {"forward", "forward_sequence"})
        self._has_sequence = "forward_sequence" in most_derived

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.modes.apply(self.agent, mode)
        return self

    def initial_state(self, agent_info: DictTensor, n: int) -> Tensors:
        return self.agent.initial_state(self.completed(agent_info, n), n)

    def forward(
        self, state: DictTensor, observation: Tensors, agent_info: Tensors
    ) -> tuple[dict[str, Tensor], Tensors]:
        n = observation["reward"].shape[0]  # every observation holds the previous step's reward
        agent_info = self.completed(agent_info, n)
        output, next_state = self.agent(state, self._visible(observation), agent_info)
        return self.interpreted(output, observation), next_state

    def forward_sequence(
        self, state: DictTensor, observation: DictTensor, agent_info: DictTensor
    ) -> dict[str, Tensor]:
        n, length = observation["reward"].shape
        if not self._has_sequence:
            outputs = []
            for t in range(length):
                step = {key: values[:, t] for key, values in observation.items()}
                output, next_state = self(state, step, agent_info)
                outputs.append(output)
                state = DictTensor(next_state).clone()
            return {key: torch.stack([output[key] for output in outputs], 1) for key in outputs[0]}
        agent_info = self.completed(agent_info, n)
        output_sequence = self.agent.forward_sequence(state, self._visible(observation), agent_info)
        steps = {key: values.flatten(0, 1) for key, values in observation.items()}
        # An output with fewer axes, such as a `log_std` that all steps share, stays as it is.
        flat = {
            k: v.flatten(0, 1) if v.shape[:2] == (n, length) else v
            for k, v in output_sequence.items()
        }
        return {k: v.unflatten(0, (n, length)) for k, v in self.interpreted(flat, steps).items()}

    def observe(self, batch: TemporalDictTensor) -> None:
        """Update the statistics of layers like BatchNorm, and call the agent's own `observe`."""
        if self.training and self.modes.on_policy:
            self.modes.update_statistics(self.agent, lambda: replay(self, batch), batch)
        if callable(observe := getattr(self.agent, "observe", None)):
            observe(batch)

    def interpreted(self, output: Tensors, observation: Tensors) -> dict[str, Tensor]:
        """Convert the agent's `output` `[n, ...]` to the form that a ready-made agent returns."""
        # A `log_std` may be one vector for all rows, which a batcher could not store. Only training
        # needs it, and there `UserActorCritic` expands it.
        return {key: values for key, values in output.items() if not key.startswith("log_std")}

    def completed(self, agent_info: Tensors, n: int) -> DictTensor:
        """`agent_info` for n rows, with `stochastic` and `epsilon` filled in."""
        stochastic = agent_info.get("stochastic", self.true.expand(n)).bool().clone()
        epsilon = agent_info.get("epsilon", 0.0) * stochastic.float()
        return DictTensor({**agent_info, "stochastic": stochastic, "epsilon": epsilon})

    def stateless_outputs(self, observation: Tensors) -> dict[str, Tensor]:
        """The outputs `[n, ...]` for independent steps. The agent must not be recurrent."""
        return self(DictTensor({}), observation, {})[0]

    def _visible(self, observation: Tensors) -> DictTensor:
        """The keys that the agent may read, as copies that it may edit in place.

        A learner's batch also holds next observations and targets, which must stay hidden.
        """
        return DictTensor({key: observation[key].clone() for key in self.keys})


class UserActorCritic(UserAgent):
    """Gives a user's agent the interface of `ActorCritic`, and masks its illegal actions' logits.

    The agent stays in eval mode for learning, as it is when it acts, so that both sides of a
    probability ratio come from the same function.
    """

    def __init__(self, agent: Agent, keys: list[str], action_space: Space[Any]) -> None:
        super().__init__(agent, keys)
        self.heads, self.modes.on_policy = Heads(action_space, n_features=None), True
        self.train()  # with `on_policy` set, this puts the user's agent into eval mode

    def interpreted(self, output: Tensors, observation: Tensors) -> dict[str, Tensor]:
        result = dict(output)
        for head, action_mask in self.heads.with_masks(observation, self):
            result |= head.read(output, action_mask)
        return result | ({"value": output["value"].reshape(-1)} if "value" in output else {})

    def for_acting(self) -> Self:
        """The workers run the user's whole agent, including any critic."""
        return self

    def policy_and_values(self, observation: Tensors) -> dict[str, Tensor]:
        """The distribution's parameters and the values, for an agent that is not recurrent."""
        return self.stateless_outputs(observation)

    def log_prob(self, output: Tensors, actions: Tensors) -> Tensor:
        """log π(a|s) of the joint action, one per step."""
        return self.heads.log_prob(output, actions)

    def entropy(self, output: Tensors) -> Tensor:
        """The entropy of the joint action, one per step."""
        return self.heads.entropy(output)


class UserQAgent(UserAgent):
    """Gives a user's agent the interface of `QAgent`."""

    def __init__(self, agent: Agent, keys: list[str], action_space: Space[Any]) -> None:
        super().__init__(agent, keys)
        self.start, self.n_actions = require_discrete(action_space)

    def q(self, observation: Tensors) -> Tensor:
        """The Q-values `[n, A]`, for an agent that is not recurrent."""
        return self.stateless_outputs(observation)["q"]

    def action_mask(self, observation: Tensors) -> Tensor | None:
        """The mask `[n, A]` of legal actions, or `None` if the observation has no mask."""
        return mask_of(observation, self.n_actions, self)
