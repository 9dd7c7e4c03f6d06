"""Defers Ctrl-C during short critical sections."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer a Ctrl-C until the block has finished. A second Ctrl-C interrupts it at once."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread is ever interrupted
        return
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous):
        yield
        return
    pending = False

    def defer(*_: object) -> None:
        nonlocal pending
        pending = not pending
        if not pending:
            previous(signal.SIGINT, None)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pending:
            previous(signal.SIGINT, None)
