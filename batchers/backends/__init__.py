"""Back ends start workers, and carry requests, weights and results. None of them plays a step."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..data.arrays import Memory
from ..worker.messages import Command, Message, Setup
from .caller import CallerBackend
from .process.backend import ProcessBackend
from .ray.backend import RayBackend
from .thread import ThreadBackend


class Backend(Protocol):
    """What a dispatcher needs from a back end. Each worker handles its requests in order."""

    @property
    def weights(self) -> Sequence[Memory]:
        """The memories that the caller writes weights into. Every worker can read them."""

    @property
    def slots(self) -> Sequence[Sequence[Memory]]:
        """Each worker's slots. A slot holds a request's steps once `receive` returns its reply."""

    def start(self, setups: Sequence[Setup]) -> None:
        """Start these workers, or replace them. Each then sends `Ready` or `Failure`."""

    def send(self, worker: int, request: Command) -> None:
        """Send a request without waiting. If the worker is dead, `receive` reports that."""

    def cancel(self, worker: int, request_id: int) -> None:
        """Tell a worker to abandon its requests up to this id. It may still reply to them."""

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        """Return the `workers` that have a message or have died; `[]` after `timeout` seconds."""

    def receive(self, worker: int) -> Message:
        """Return the message of a worker that `wait` has reported."""

    def close(self) -> None:
        """Stop every worker and free the memory, within five seconds."""


_BACKENDS: dict[str, Callable[[int, int, int], Backend]] = {
    "process": ProcessBackend,
    "thread": ThreadBackend,
    "ray": RayBackend,
}


def open_backend(name: str, n_workers: int, max_pending: int) -> Backend:
    """Create a back end, without starting its workers."""
    if not isinstance(name, str) or name not in _BACKENDS:
        raise ValueError(
            f'backend is {name!r}, which does not exist. Use "process", "thread" or "ray".'
        )
    # Each pending request may use different weights. One more memory holds the latest weights, and
    # another must be free for the next `update` to write.
    n_weights = max_pending + 2
    if n_workers == 0:
        return CallerBackend(n_weights, max_pending)
    return _BACKENDS[name](n_workers, n_weights, max_pending)
