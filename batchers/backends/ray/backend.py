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

from ...worker.messages import Call, Failure, Message, Order, Setup, WorkerError
from ..inbox import Inbox
from ..local_memory import LocalMemory
from ..pickling import own_part, pickle_setup
from .actor import Answer, RolloutActor

PLACEMENT_WARNING = 20.0  # seconds that an actor may wait for room on the cluster, before a warning
PLACEMENT_LIMIT = 500.0  # and before an error. An autoscaler takes minutes to add a node.
_NO_CLIENT = (
    'backend="ray" does not work through Ray Client, which a ray:// address uses: it cannot cancel '
    'a request. Run this program on a node of the cluster, such as by "ray job submit".'
)


class RayBackend:
    """Weights travel through the object store, and each reply brings its slot's contents along."""

    def __init__(self, n_workers: int, n_weights: int, n_slots: int) -> None:
        self.weights = [LocalMemory() for _ in range(n_weights)]
        self.slots = [[LocalMemory() for _ in range(n_slots)] for _ in range(n_workers)]
        self._module, self._owner = _connected_ray(), os.getpid()
        self._actors: dict[int, Any] = {}
        self._inbox: Inbox[Future[Answer]] = Inbox()
        self._stored: dict[int, tuple[int, Any]] = {}  # per weight memory: a version, and its ref
        self._unplaced: dict[int, tuple[float, Future[None]]] = {}  # since when, and until what
        self._warned = False

    @property
    def _ray(self) -> ModuleType:
        """Go through this for every call: without a connection, Ray would start a cluster."""
        if not self._module.is_initialized():
            raise WorkerError(
                "Ray was shut down, and the workers with it. Close a batcher before ray.shutdown()."
            )
        return self._module

    def start(self, setups: Sequence[Setup]) -> None:
        if not self._actors:
            self._prepare(setups[0])
        self._end([setup.worker for setup in setups if setup.worker in self._actors], patience=1.0)
        for setup in setups:
            actor = self._actors[setup.worker] = self._actor_class.remote()
            self._unplaced[setup.worker] = time.monotonic(), _cancel(actor, -1).future()
            self._expect(setup.worker, actor.start.remote(self._pickles, own_part(setup)))

    def send(self, worker: int, request: Order) -> None:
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
        if os.getpid() == self._owner and self._module.is_initialized():
            self._end(list(self._actors), patience=2.0)
        self.weights, self.slots, self._stored, self._pickles = [], [], {}, None

    def _prepare(self, setup: Setup) -> None:
        """Pickle only once: a replacement must not see what the caller's variables hold later."""
        self._needs = {"num_cpus": setup.n_threads, "num_gpus": self._gpu_share(setup)}
        pickles = [pickle_setup(setup)]
        with contextlib.suppress(TypeError):  # the nodes may well be able to import it all
            pickles.append(pickle_setup(setup, elsewhere=True))
        self._pickles = self._ray.put(pickles)
        self._layout = setup.weight_layout
        remote = self._ray.remote(**self._needs, concurrency_groups={"cancel": 1})
        self._actor_class = remote(RolloutActor)

    def _gpu_share(self, setup: Setup) -> float:
        """A tenth of a GPU, or less, so that half of them stay free for other workers."""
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
        # A future fetches its steps as soon as they exist, while the caller does something else.
        answer.future().add_done_callback(self._inbox.expect(worker))

    def _end(self, workers: list[int], patience: float) -> None:
        """Give these workers `patience` seconds to close their environments, then kill them."""
        ray, actors = self._ray, [self._actors.pop(worker) for worker in workers]
        for worker in workers:
            self._inbox.forget(worker)
        try:
            for actor in actors:
                _cancel(actor)
            if closed := [actor.close.remote() for actor in actors]:
                ray.wait(closed, num_returns=len(closed), timeout=patience)
        finally:
            for actor in actors:
                with contextlib.suppress(ValueError):  # it belongs to an earlier ray.init()
                    ray.kill(actor)

    def _check_placement(self) -> None:
        """Ray keeps an actor that has no room waiting for ever."""
        ray = self._ray
        self._unplaced = {w: entry for w, entry in self._unplaced.items() if not entry[1].done()}
        now = time.monotonic()
        waited = max((now - since for since, _ in self._unplaced.values()), default=0)
        if waited > (PLACEMENT_LIMIT if self._warned else PLACEMENT_WARNING):
            free = ray.available_resources()
            problem = (
                f"Ray has not started the workers {sorted(self._unplaced)} after {waited:.0f} s. "
                f"Each needs {self._needs}, and {free.get('CPU', 0):g} CPUs and "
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
        if address in ("", "local"):  # with either, ray.init would start a cluster
            raise RuntimeError(
                'backend="ray" needs a Ray cluster, and this program is connected to none. Call '
                'ray.init() first, or start one with "ray start --head" and set RAY_ADDRESS=auto '
                '(or to its address). On one machine, backend="process" is faster.'
            )
        ray.init(address=address)
    return ray
