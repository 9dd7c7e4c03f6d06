"""Tracks the requests that are in flight, and the weights and slots that each one uses."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._utils.interrupts import uninterrupted
from ..backends import Backend
from ..compile.compiler import Compiler
from ..compile.graph import Example
from ..data.arrays import Array, Arrays
from ..environments.making import check_same_spaces
from ..weights.layout import WeightMemory
from ..worker.messages import (
    Call,
    Failure,
    Message,
    NeedsGraph,
    Ready,
    Reply,
    Request,
    Result,
    Setup,
    WorkerError,
)

START_LIMIT = 600.0  # seconds that the workers may take to create their environments
PATIENCE = 60.0  # seconds after which a wait without a timeout gives a warning


@dataclass
class Job:
    """One call of a batcher's `execute`. All dicts but `info` are keyed by worker."""

    rows: dict[int, Array]  # which rows of the batch each worker plays
    requests: dict[int, Request]
    info: Arrays  # the part of the batch's `info` that is known in advance
    replies: dict[int, Reply] = field(default_factory=dict)
    paused: dict[int, Example] = field(default_factory=dict)  # waiting for a compiled policy

    def awaited(self) -> list[int]:
        """The workers that have not answered yet."""
        return [worker for worker in self.requests if worker not in self.replies]


class Dispatcher:
    """Sends jobs to a back end's workers, gathers their replies, and replaces workers that die."""

    def __init__(self, backend: Backend, setups: list[Setup], max_restarts: int) -> None:
        self.backend = backend
        self.pending: list[Job] = []
        self.policy_version = 0
        self._setups, self._max_restarts = setups, max_restarts
        self._restarts, self._warned = 0, False
        self._ids = itertools.count()
        self._latest = 0  # the weight memory that the last `update` wrote
        self._memories: dict[int, WeightMemory] = {}
        self.running: dict[int, list[int]] = {}  # each worker's unfinished rows, as last reported
        # A replacement worker needs the pickled arguments of the last `set_attr` of each name, and
        # the state of the environments as last saved or loaded. Both are kept per worker.
        self.attributes: dict[str, list[bytes]] = {}
        self.environments: list[dict[str, Any]] = []
        # Replacement workers that have not been sent `running` yet.
        self._replaced: set[int] = set()

    def start(self) -> Ready:
        """Start the workers, and wait until all have created their environments."""
        first = self._setups[0]
        self.backend.start(self._setups)
        deadline = time.monotonic() + START_LIMIT
        ready: dict[int, Ready] = {}
        while awaited := [setup.worker for setup in self._setups if setup.worker not in ready]:
            if not (senders := self.backend.wait(awaited, deadline - time.monotonic())):
                raise WorkerError(
                    f"{self._name(awaited[0])} did not start within {START_LIMIT:g} s. "
                    "Make the batcher with n_workers=0 to see where it is stuck."
                )
            for worker in senders:
                message = self.backend.receive(worker)
                if not isinstance(message, Ready):
                    raise WorkerError(self._explain(worker, message))
                ready[worker] = message
        for message in ready.values():
            check_same_spaces(ready[0].spaces, message.spaces)
            if message.n_players != ready[0].n_players:
                raise ValueError(
                    "The games differ in their possible_agents. Give every game the same players."
                )
        if first.compile:
            # The first worker has the most environments.
            self._compiler = Compiler(first.agent, len(first.envs) * max(ready[0].n_players, 1))
        return ready[0]

    @torch.inference_mode()
    def update(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy the weights into memory that no pending request reads, and make it the latest."""
        layout = self._setups[0].weight_layout
        # The latest weights stay intact too, in case this write fails or is interrupted.
        taken = {self._latest, *(r.weights for job in self.pending for r in job.requests.values())}
        free = min(set(range(len(self.backend.weights))) - taken)
        if free not in self._memories:
            self._memories[free] = WeightMemory(layout, self.backend.weights[free])
        self._memories[free].write(state_dict)
        self._latest, self.policy_version = free, self.policy_version + 1

    def submit(self, job: Job) -> None:
        """Send `job` with the latest weights, to be written into slots that are free."""
        taken = {request.slot for other in self.pending for request in other.requests.values()}
        slot, job_id = min(set(range(len(taken) + 1)) - taken), next(self._ids)
        for worker, request in job.requests.items():
            job.requests[worker] = request._replace(
                id=job_id, slot=slot, weights=self._latest, policy_version=self.policy_version
            )
        for worker in self._replaced & job.requests.keys():
            self._replaced.remove(worker)
            job.requests[worker] = job.requests[worker]._replace(running=self.running.get(worker))
        self.pending.append(job)
        for worker, request in job.requests.items():
            self.backend.send(worker, request)

    def wait(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for the oldest job. Returns whether it is complete."""
        deadline = None if timeout is None else time.monotonic() + timeout
        job = self.pending[0]
        while job.awaited():
            if playing := [worker for worker in job.awaited() if worker not in job.paused]:
                remaining = None if deadline is None else deadline - time.monotonic()
                if not (senders := self._wait_for_messages(playing, remaining)):
                    return False
                with uninterrupted():
                    for worker in senders:
                        self._handle_message(worker, self.backend.receive(worker))
            else:
                start = time.monotonic()
                with uninterrupted():  # an interrupted export corrupts torch's global state
                    self._send_graphs(job)
                if deadline is not None:  # time spent compiling does not count towards the timeout
                    deadline += time.monotonic() - start
        return True

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every worker, each with its own `arguments`. No job may be pending."""
        call_id, results = next(self._ids), {}
        with uninterrupted():
            for worker, worker_arguments in enumerate(arguments):
                self.backend.send(worker, Call(call_id, method, worker_arguments))
        while awaited := [worker for worker in range(len(arguments)) if worker not in results]:
            senders = self._wait_for_messages(awaited, None)
            with uninterrupted():
                for worker in senders:  # answers to abandoned requests are ignored
                    message = self.backend.receive(worker)
                    if isinstance(message, Failure):
                        retry = Call(call_id, method, arguments[worker])
                        self._restart_worker(worker, message, [], retry)
                    if isinstance(message, Result) and message.id == call_id:
                        results[worker] = message.value
        return [results[worker] for worker in range(len(arguments))]

    def describe_awaited(self) -> str:
        """Name the workers that the oldest job is waiting for, for an error message."""
        return " and ".join(self._name(worker) for worker in self.pending[0].awaited())

    def drop(self) -> None:
        """Abandon every pending job.

        Their slots can be reused at once: a worker handles requests in order, so it has stopped
        writing an abandoned request's steps before it starts on the next request.
        """
        jobs, self.pending = self.pending, []
        for job in jobs:
            for worker in job.awaited():
                self.backend.cancel(worker, job.requests[worker].id)

    def _wait_for_messages(self, workers: list[int], timeout: float | None) -> list[int]:
        """Like `Backend.wait`, but warns the first time that a wait without a timeout is long."""
        if timeout is None and not self._warned:
            if senders := self.backend.wait(workers, PATIENCE):
                return senders
            self._warned = True
            warnings.warn(
                f"Still waiting for {' and '.join(map(self._name, workers))} after {PATIENCE:g} s. "
                "If a batch should not take that long, an environment is stuck: with n_workers=0, "
                "Ctrl-C shows where.",
                RuntimeWarning,
                stacklevel=5,
            )
        return self.backend.wait(workers, timeout)

    def _handle_message(self, worker: int, message: Message) -> None:
        unanswered = self._unanswered_jobs(worker)
        if isinstance(message, Failure):
            self._restart_worker(worker, message, unanswered)
        elif isinstance(message, Reply) and message.id == unanswered[0].requests[worker].id:
            unanswered[0].replies[worker] = message
            self.running[worker] = message.running
        elif isinstance(message, NeedsGraph) and message.id == unanswered[0].requests[worker].id:
            unanswered[0].paused[worker] = message.example

    def _unanswered_jobs(self, worker: int) -> list[Job]:
        return [job for job in self.pending if worker in job.requests and worker not in job.replies]

    def _send_graphs(self, job: Job) -> None:
        """Send the paused workers their graphs, and resend the requests that they have dropped."""
        for worker, example in list(job.paused.items()):
            graph = self._compiler.graph_for(example)
            del job.paused[worker]
            for unanswered_job in self._unanswered_jobs(worker):
                self.backend.send(worker, unanswered_job.requests[worker]._replace(graph=graph))

    def _restart_worker(
        self, worker: int, failure: Failure, unanswered: list[Job], call: Call | None = None
    ) -> None:
        """Replace a failed worker, and have the new one play its unanswered requests again."""
        problem = self._explain(worker, failure)
        if self._restarts == self._max_restarts:
            spent = f"\nmax_restarts={self._max_restarts} is used up." if self._max_restarts else ""
            raise WorkerError(problem + spent)
        self._restarts += 1
        setup = self._setups[worker]
        self._setups[worker] = dataclasses.replace(setup, seed=(*setup.seed, self._restarts))
        self.backend.start([self._setups[worker]])
        if self.environments:
            state = {"environments": self.environments[worker], "generators": None}
            self.backend.send(worker, Call(-1, "load_state_dict", (state,)))
        for pickled in self.attributes.values():  # nobody waits for these calls' answers
            self.backend.send(worker, Call(-1, "set_attr", (pickled[worker],)))
        if call:
            self.backend.send(worker, call)
            self._replaced.add(worker)
        for job in unanswered:
            job.requests[worker] = job.requests[worker]._replace(running=self.running.get(worker))
            self.backend.send(worker, job.requests[worker])
        warnings.warn(
            f"Restart {self._restarts} of {self._max_restarts}, with new episodes: {problem}",
            RuntimeWarning,
            stacklevel=5,
        )

    def _explain(self, worker: int, message: Message) -> str:
        assert isinstance(message, Failure)
        return f"{self._name(worker)} {message.reason}"

    def _name(self, worker: int) -> str:
        setup = self._setups[worker]
        first, last = setup.envs[0], setup.envs[-1]
        envs = f"environment {first}" if first == last else f"environments {first}-{last}"
        return f"worker {worker} ({envs} of {setup.make_env.name})"
