"""Workers on a Ray cluster: the caller's side. `actor.py` is the workers' side."""

import contextlib
import importlib
import os
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from ...worker.messages import Call, Command, Failure, Message, Setup, WorkerError
from ..inbox import Inbox
from ..local_memory import LocalMemory
from ..pickling import per_worker_fields, pickle_setup
from .actor import Answer, RolloutActor

# The seconds that an actor may wait for cluster resources before a warning, and before an error.
# The second is long because an autoscaler takes minutes to add a node.
PLACEMENT_WARNING = 20.0
PLACEMENT_LIMIT = 500.0
_NO_CLIENT = (
    'backend="ray" does not work through Ray Client, which a ray:// address uses: it cannot cancel '
    'a request. Run this program on a node of the cluster, such as by "ray job submit".'
)


class RayBackend:
    """Weights are sent through Ray's object store, and each reply carries its slot's contents."""

    def __init__(self, n_workers: int, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)] for _ in range(n_workers)]
        self._module, self._owner_pid = _connected_ray(), os.getpid()
        self._actors: dict[int, Any] = {}
        self._inbox: Inbox[Future[Answer]] = Inbox()
        # For each weight memory, the policy version that was last stored and its object reference.
        self._stored: dict[int, tuple[int, Any]] = {}
        # For each actor that Ray has not scheduled yet: when it was created, and the future of a
        # call that does nothing, which completes as soon as the actor is running.
        self._unplaced: dict[int, tuple[float, Future[None]]] = {}
        self._warned = False

    @property
    def _ray(self) -> ModuleType:
        """The `ray` module. Use it for every call, or a disconnected Ray would start a cluster."""
        if not self._module.is_initialized():
            raise WorkerError(
                "Ray was shut down, and the workers with it. Close a batcher before ray.shutdown()."
            )
        return self._module

    def start(self, setups: Sequence[Setup]) -> None:
        if not self._actors:
            self._prepare(setups[0])
        replaced = [setup.worker for setup in setups if setup.worker in self._actors]
        self._stop_actors(replaced, timeout=1.0)
        for setup in setups:
            actor = self._actors[setup.worker] = self._actor_class.remote()
            self._unplaced[setup.worker] = time.monotonic(), _cancel(actor, -1).future()
            self._expect(setup.worker, actor.start.remote(self._pickles, per_worker_fields(setup)))

    def send(self, worker: int, request: Command) -> None:
        ray = self._ray
        if isinstance(request, Call):
            self._expect(worker, self._actors[worker].call.remote(request))
            return
        version, weights = self._stored.get(request.weights, (0, None))
        if version != request.policy_version:
            weights = ray.put(self._layout.written(self.weights[request.weights]))
            self._stored[request.weights] = request.policy_version, weights
        self._expect(worker, self._actors[worker].play.remote(request, weights))

    def cancel(self, worker: int, request_id: int) -> None:
        if self._module.is_initialized():
            _cancel(self._actors[worker], request_id)

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        return self._inbox.wait(workers, timeout, self._check_placement)

    def receive(self, worker: int) -> Message:
        answer = self._inbox.take(worker)
        if error := answer.exception():
            return Failure(f"was lost with its Ray actor or node: {error}")
        message, slots = answer.result()
        for slot, contents in slots.items():
            self.slots[worker][slot] = LocalMemory(contents)
        return message

    def close(self) -> None:
        if os.getpid() == self._owner_pid and self._module.is_initialized():
            self._stop_actors(list(self._actors), timeout=2.0)
        self.weights, self.slots, self._stored, self._pickles = [], [], {}, None

    def _prepare(self, setup: Setup) -> None:
        """Pickle the setup once, so that a replacement worker starts as the original did."""
        self._resources = {"num_cpus": setup.n_threads, "num_gpus": self._gpu_fraction(setup)}
        pickles = [pickle_setup(setup)]
        # The second pickle is only a fallback for nodes that cannot import the user's modules, so
        # failing to make it is not an error.
        with contextlib.suppress(TypeError):
            pickles.append(pickle_setup(setup, for_remote_node=True))
        self._pickles = self._ray.put(pickles)
        self._layout = setup.weight_layout
        remote = self._ray.remote(**self._resources, concurrency_groups={"cancel": 1})
        self._actor_class = remote(RolloutActor)

    def _gpu_fraction(self, setup: Setup) -> float:
        """Each worker's share of a GPU: a tenth at most, leaving half the cluster's GPUs free."""
        if setup.device.type != "cuda":
            return 0
        if setup.device.index:
            raise ValueError(
                f'device is "{setup.device}", but Ray chooses each worker\'s GPU. Give "cuda".'
            )
        gpus: float = self._ray.cluster_resources().get("GPU", 0)
        if not gpus:
            raise ValueError(
                f'device is "{setup.device}", but the Ray cluster has no GPU. Add a node that has '
                'one, or use device="cpu".'
            )
        return min(0.1, gpus / 2 / len(self.slots))

    def _expect(self, worker: int, answer: Any) -> None:
        # A future fetches the steps as soon as they exist, while the caller does other work.
        answer.future().add_done_callback(self._inbox.expect(worker))

    def _stop_actors(self, workers: list[int], timeout: float) -> None:
        """Give these workers `timeout` seconds to close their environments, then kill them."""
        ray, actors = self._ray, [self._actors.pop(worker) for worker in workers]
        for worker in workers:
            self._inbox.forget(worker)
        try:
            for actor in actors:
                _cancel(actor)
            if closed := [actor.close.remote() for actor in actors]:
                ray.wait(closed, num_returns=len(closed), timeout=timeout)
        finally:
            for actor in actors:
                with contextlib.suppress(ValueError):  # it belongs to an earlier ray.init()
                    ray.kill(actor)

    def _check_placement(self) -> None:
        """Warn, then raise, if actors lack resources to start. Ray itself would wait forever."""
        ray = self._ray
        self._unplaced = {w: entry for w, entry in self._unplaced.items() if not entry[1].done()}
        now = time.monotonic()
        waited = max((now - since for since, _ in self._unplaced.values()), default=0)
        if waited > (PLACEMENT_LIMIT if self._warned else PLACEMENT_WARNING):
            free = ray.available_resources()
            problem = (
                f"Ray has not started the workers {sorted(self._unplaced)} after {waited:.0f} s. "
                f"Each needs {self._resources}, and {free.get('CPU', 0):g} CPUs and "
                f"{free.get('GPU', 0):g} GPUs are free. Use fewer workers, close other batchers, "
                "or add nodes."
            )
            if self._warned:
                raise WorkerError(problem)
            self._warned = True
            warnings.warn(problem, RuntimeWarning, stacklevel=6)


def _cancel(actor: Any, *up_to: int) -> Any:
    return actor.cancel.options(concurrency_group="cancel").remote(*up_to)


def _connected_ray() -> ModuleType:
    try:
        ray = importlib.import_module("ray")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'backend="ray" needs Ray: {error}. Install it on every node: pip install ray',
            name=error.name,
        ) from None
    address, client = os.environ.get("RAY_ADDRESS", ""), sys.modules.get("ray.util.client")
    if client and client.ray.is_connected():
        raise ValueError(_NO_CLIENT)
    if not ray.is_initialized():
        if address.startswith("ray://"):
            raise ValueError(_NO_CLIENT)
        if address in ("", "local"):  # in both cases, `ray.init` would start a cluster
            raise RuntimeError(
                'backend="ray" needs a Ray cluster, and this program is connected to none. Call '
                'ray.init() first, or start one with "ray start --head" and set RAY_ADDRESS=auto '
                '(or to its address). On one machine, backend="process" is faster.'
            )
        ray.init(address=address)
    return ray
