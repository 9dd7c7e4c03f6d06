"""Back ends start workers, and carry requests, weights and results. None of them plays a step."""

from collections.abc import Sequence
from typing import Protocol

from ..collection.messages import Memory, Message, Request, Setup
from .caller import CallerBackend
from .process import ProcessBackend


class Backend(Protocol):
    """What a dispatcher needs of a back end. Each worker takes its requests in order."""

    @property
    def weights(self) -> Sequence[Memory]:
        """Memory that the caller writes and every worker reads."""

    @property
    def slots(self) -> Sequence[Sequence[Memory]]:
        """For each worker, memory that it writes and the caller reads."""

    def start(self, setups: Sequence[Setup]) -> None:
        """Start these workers, or replace them. Each then sends `Ready` or `Failure`."""

    def send(self, worker: int, request: Request) -> None:
        """Pass a request on, without waiting for the worker. If it is dead, `receive` says so."""

    def cancel(self, worker: int, request_id: int) -> None:
        """Have a worker abandon its requests up to this one. It may still reply to them."""

    def wait(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        """Those of `workers` that have a message or have died; none after `timeout` seconds."""

    def receive(self, worker: int) -> Message:
        """The message that `wait` announced."""

    def close(self) -> None:
        """End every worker and free the memory, within five seconds."""


def open_backend(name: str, n_workers: int, max_pending: int) -> Backend:
    """A back end whose workers are yet to be started."""
    if name != "process":
        raise ValueError(f'backend is {name!r}, which does not exist. Use "process".')
    # Each pending request holds one set of weights; one more is the latest, and one is written.
    n_weights = max_pending + 2
    if n_workers == 0:
        return CallerBackend(n_weights, max_pending)
    return ProcessBackend(n_workers, n_weights, max_pending)
