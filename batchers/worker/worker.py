"""A worker holds an agent, some environments and shared memory. Every back end runs this class."""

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
from .calls import Outcome, capture_outcome
from .compiled_policy import CompiledPolicy, Paused
from .global_rng import get_global_rng_states, set_global_rng_states
from .messages import Call, Command, Failure, NeedsGraph, Ready, Reply, Request, Result, Setup
from .multi_agent_rollout import GameRollout
from .rollout import Rollout
from .slot import Slot


class Worker:
    """Loads the weights that each request specifies, and plays the request."""

    def __init__(
        self,
        setup: Setup,
        weights: Sequence[Memory],
        slots: Sequence[Memory],
        owns_global_rngs: bool = True,
    ) -> None:
        self.cancelled = -1  # requests up to this id are abandoned; any thread may set it
        self._setup, self._owns_global_rngs = setup, owns_global_rngs
        simulator_class = VectorSimulator if setup.make_env.is_vector else SingleSimulator
        self._simulator: Simulator = simulator_class(len(setup.envs), setup.info_keys)
        self._slots = [Slot(memory, setup.n_local_workers) for memory in slots]
        self._weights = [WeightMemory(setup.weight_layout, memory) for memory in weights]
        self._policy_version = 0
        self._paused: NeedsGraph | None = None

    def start(self) -> Ready:
        """Create this worker's environments, and move its agent to its device."""
        setup = self._setup
        require_device(setup.device)
        make: Any = setup.make_env
        # The first environment shows whether they are multi-agent games.
        if not make.is_vector:
            self._simulator.busy, made = 0, [make()]
            if isinstance(made[0], Game):
                self._simulator = GameSimulator(len(setup.envs), setup.info_keys)
            make = itertools.chain(made, iter(make, None)).__next__
        simulator = self._simulator
        simulator.open(make, setup.seed)
        setup.agent.to(setup.device)  # only now, because creating an environment may fork
        self._rollout: Rollout | GameRollout
        if isinstance(simulator, GameSimulator):
            self._rollout = GameRollout(setup, simulator)
        else:
            self._rollout = Rollout(setup, simulator)
        return Ready(simulator.spaces, simulator.n_players, [])

    def start_in_worker_process(self, sources: Sources) -> Ready:
        """Like `start`, but also checks that this process has imported the caller's code."""
        ready = self.start()
        sources.require_same_code()
        classes = {type(env) for env in _environments_in(self._simulator, set())}
        names = {(base.__module__, base.__qualname__) for cls in classes for base in cls.__mro__}
        return ready._replace(env_classes=sorted(names))

    def answer(self, command: Command) -> Reply | NeedsGraph | Result:
        """Play a `Request`, or run a `Call`."""
        if isinstance(command, Call):
            return Result(command.id, getattr(self, command.method)(*command.arguments))
        return self.play(command)

    @torch.inference_mode()
    def play(self, request: Request) -> Reply | NeedsGraph:
        """Play `request` into its slot, or pause partway if a compiled graph is needed."""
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
        """The state of this worker's episodes, environments and random number generators."""
        generators = get_global_rng_states() if self._owns_global_rngs else None
        environments = self._simulator.save_environments()
        return self._rollout.state_dict() | {"generators": generators, "environments": environments}

    @torch.inference_mode()
    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Resume from `state`. If the episodes cannot be restored, return the reason."""
        problem = self._rollout.load_state_dict(state) if "schedule" in state else None
        self._simulator.load_environments(state["environments"])
        if self._owns_global_rngs and state["generators"] is not None:
            # This comes last, because replaying the episodes may draw random numbers.
            set_global_rng_states(state["generators"])
        return problem

    @torch.inference_mode()
    def call(self, pickled: bytes) -> Outcome:
        """Call a method of each environment."""
        return capture_outcome(self._simulator.call, pickled)

    @torch.inference_mode()
    def set_attr(self, pickled: bytes) -> Outcome:
        """Set an attribute of each environment."""
        return capture_outcome(
            functools.partial(self._simulator.set_attr, self._rollout.record), pickled
        )

    def failure(self, error: BaseException) -> Failure:
        """Describe `error`, naming the environment that was being called."""
        busy = self._simulator.busy
        where = "" if busy is None else f" in environment {self._setup.envs[busy]}"
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Failure(f"failed{where}: {summary}\n\n{''.join(traceback.format_exception(error))}")

    def close(self) -> None:
        """Close the environments."""
        self._simulator.close()

    def _load_weights(self, request: Request) -> None:
        if request.policy_version != self._policy_version:
            self._rollout.policy.load(self._weights[request.weights].read())
            self._policy_version = request.policy_version


def _environments_in(container: Any, seen: set[int]) -> Iterator[Any]:
    """The environments and wrappers nested in `container`: objects with `step` and `reset`."""
    for value in getattr(container, "__dict__", {}).values():
        for item in value if isinstance(value, list) else [value]:
            if (
                hasattr(type(item), "step")
                and hasattr(type(item), "reset")
                and id(item) not in seen
            ):
                seen.add(id(item))
                yield item
                yield from _environments_in(item, seen)
