"""Defers Ctrl-C during short critical sections."""

import _signal  # the `signal` module converts each handler to an enum, which takes far longer
import threading
from typing import Any


class uninterrupted:
    """Defer a Ctrl-C until the block has finished. A second Ctrl-C interrupts it at once."""

    def __enter__(self) -> None:
        self._pending = False
        self._previous: Any = None
        # Only the main thread is ever interrupted.
        if threading.current_thread() is threading.main_thread():
            self._previous = _signal.getsignal(_signal.SIGINT)
        if callable(self._previous):
            _signal.signal(_signal.SIGINT, self._defer)

    def __exit__(self, *exception: object) -> None:
        if callable(self._previous):
            _signal.signal(_signal.SIGINT, self._previous)
            if self._pending:
                self._previous(_signal.SIGINT, None)

    def _defer(self, *_: object) -> None:
        self._pending = not self._pending
        if not self._pending:
            self._previous(_signal.SIGINT, None)
