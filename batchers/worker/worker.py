"""A worker, wherever it runs: an agent, some environments, and the memory that it shares."""

import functools
import itertools
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._utils.validation import require_device
from ..data.arrays import Memory
from ..environments.multi_agent import GameSimulator
from ..environments.pettingzoo_adapters import Game
from ..environments.simulator import Simulator
from ..environments.single import SingleSimulator
from ..environments.vector import VectorSimulator
from ..weights.layout import WeightMemory
from ..weights.user_modules import Sources
from .calls import Outcome, outcome_of
from .compiled_policy import CompiledPolicy, Paused
from .global_rng import global_generators, set_global_generators
from .messages import Call, Failure, NeedsGraph, Order, Ready, Reply, Request, Result, Setup
from .multi_agent_rollout import GameRollout
from .rollout import Rollout
from .slot import Slot


class Worker:
    """Loads the weights that a request names, and plays it."""

    def __init__(
        self,
        setup: Setup,
        weights: Sequence[Memory],
        slots: Sequence[Memory],
        own_generators: bool = True,
    ) -> None:
        self.cancelled = -1  # requests up to this id are abandoned; any thread may set it
        self._setup, self._own_generators = setup, own_generators
        kind = VectorSimulator if setup.make_env.is_vector else SingleSimulator
        self._simulator: Simulator = kind(len(setup.envs), setup.info_keys)
        self._slots = [Slot(memory, setup.n_neighbours) for memory in slots]
        self._weights = [WeightMemory(setup.weight_layout, memory) for memory in weights]
        self._policy_version = 0
        self._paused: NeedsGraph | None = None

    def start(self) -> Ready:
        """Make this worker's environments, and put its agent on its device."""
        setup = self._setup
        require_device(setup.device)
        make: Any = setup.make_env
        if not make.is_vector:  # the first environment shows whether they are games
            self._simulator.busy, made = 0, [make()]
            if isinstance(made[0], Game):
                self._simulator = GameSimulator(len(setup.envs), setup.info_keys)
            make = itertools.chain(made, iter(make, None)).__next__
        simulator = self._simulator
        simulator.open(make, setup.seed)
        setup.agent.to(setup.device)  # after the environments, which may fork
        self._rollout: Rollout | GameRollout
        if isinstance(simulator, GameSimulator):
            self._rollout = GameRollout(setup, simulator)
        else:
            self._rollout = Rollout(setup, simulator)
        return Ready(simulator.spaces, simulator.n_players, [])

    def start_apart(self, sources: Sources) -> Ready:
        """`start`, in a process other than the caller's."""
        ready = self.start()
        sources.require_same_code()
        classes = {type(env) for env in _environments_in(self._simulator, set())}
        names = {(kind.__module__, kind.__qualname__) for each in classes for kind in each.__mro__}
        return ready._replace(env_classes=sorted(names))

    def answer(self, order: Order) -> Reply | NeedsGraph | Result:
        """Play a request, or make a call."""
        if isinstance(order, Call):
            return Result(order.id, getattr(self, order.method)(*order.arguments))
        return self.play(order)

    @torch.inference_mode()
    def play(self, request: Request) -> Reply | NeedsGraph:
        """Play `request` into the slot that it names, or pause in it until a graph comes."""
        rollout, slot = self._rollout, self._slots[request.slot]
        if isinstance(rollout.policy, CompiledPolicy):
            if request.graph is not None:
                rollout.policy.add(request.graph)
            if self._paused and self._paused.example.signature not in rollout.policy.sessions:
                return self._paused._replace(id=request.id)

        paused, self._paused = self._paused, None
        if paused is None or paused.id != request.id:
            self._load_weights(request)
            rollout.begin(request, slot, lambda: request.id <= self.cancelled)
        try:
            return rollout.play(request, slot)
        except Paused as pause:
            self._paused = NeedsGraph(request.id, pause.example)
            return self._paused

    def state_dict(self) -> dict[str, Any]:
        """Where this worker's episodes and generators stand."""
        generators = global_generators() if self._own_generators else None
        environments = self._simulator.save_environments()
        return self._rollout.state_dict() | {"generators": generators, "environments": environments}

    @torch.inference_mode()
    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Go on from `state`. Returns the reason, if its episodes have to start afresh instead."""
        problem = self._rollout.load_state_dict(state) if "schedule" in state else None
        self._simulator.load_environments(state["environments"])
        if self._own_generators and state["generators"] is not None:
            set_global_generators(state["generators"])  # last, since replaying may draw from them
        return problem

    @torch.inference_mode()
    def call(self, pickled: bytes) -> Outcome:
        """Call a method of each environment."""
        return outcome_of(self._simulator.call, pickled)

    @torch.inference_mode()
    def set_attr(self, pickled: bytes) -> Outcome:
        """Set an attribute of each environment."""
        return outcome_of(
            functools.partial(self._simulator.set_attr, self._rollout.record), pickled
        )

    def failure(self, error: BaseException) -> Failure:
        """`error` in words, with the environment that was being called."""
        busy = self._simulator.busy
        place = "" if busy is None else f" in environment {self._setup.envs[busy]}"
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Failure(f"failed{place}: {summary}\n\n{''.join(traceback.format_exception(error))}")

    def close(self) -> None:
        """Close the environments."""
        self._simulator.close()

    def _load_weights(self, request: Request) -> None:
        if request.policy_version != self._policy_version:
            self._rollout.policy.load(self._weights[request.weights].read())
            self._policy_version = request.policy_version


def _environments_in(holder: Any, seen: set[int]) -> Iterator[Any]:
    """The environments and the wrappers within `holder`: all that have a `step` method."""
    for value in getattr(holder, "__dict__", {}).values():
        for part in value if isinstance(value, list) else [value]:
            if (
                hasattr(type(part), "step")
                and hasattr(type(part), "reset")
                and id(part) not in seen
            ):
                seen.add(id(part))
                yield part
                yield from _environments_in(part, seen)
