"""Back ends start workers, and carry requests, weights and results. None of them plays a step."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..data.arrays import Memory
from ..worker.messages import Message, Order, Setup
from .caller import CallerBackend
from .process.backend import ProcessBackend
from .ray.backend import RayBackend
from .thread import ThreadBackend


class Backend(Protocol):
    """What a dispatcher needs of a back end. Each worker takes its requests in order."""

    @property
    def weights(self) -> Sequence[Memory]:
        """Memory that the caller writes, and whose contents reach every worker."""

    @property
    def slots(self) -> Sequence[Sequence[Memory]]:
        """For each worker, memory that holds what it wrote once `receive` gives its reply."""

    def start(self, setups: Sequence[Setup]) -> None:
        """Start these workers, or replace them. Each then sends `Ready` or `Failure`."""

    def send(self, worker: int, request: Order) -> None:
        """Pass a request on, without waiting for the worker. If it is dead, `receive` says so."""

    def cancel(self, worker: int, request_id: int) -> None:
        """Have a worker abandon its requests up to this one. It may still reply to them."""

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        """Those of `workers` that have a message or have died; none after `timeout` seconds."""

    def receive(self, worker: int) -> Message:
        """The message that `wait` announced."""

    def close(self) -> None:
        """End every worker and free the memory, within five seconds."""


_BACKENDS: dict[str, Callable[[int, int, int], Backend]] = {
    "process": ProcessBackend,
    "thread": ThreadBackend,
    "ray": RayBackend,
}


def open_backend(name: str, n_workers: int, max_pending: int) -> Backend:
    """A back end whose workers are yet to be started."""
    if not isinstance(name, str) or name not in _BACKENDS:
        raise ValueError(
            f'backend is {name!r}, which does not exist. Use "process", "thread" or "ray".'
        )
    # Each pending request holds one set of weights; one more is the latest, and one is written.
    n_weights = max_pending + 2
    if n_workers == 0:
        return CallerBackend(n_weights, max_pending)
    return _BACKENDS[name](n_workers, n_weights, max_pending)
