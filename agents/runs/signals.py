"""Defers Ctrl-C and SIGTERM to the end of an iteration, where a run can be saved exactly."""

import signal
import threading
from typing import Any

_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class DeferredSignals:
    """Inside its block, the first signal is only recorded. A second one stops the program.

    If the program has installed its own handler for a signal, that handler stays in place.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._handled: list[signal.Signals] = []

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            self._handled = [
                signum
                for signum in _DEFAULT_HANDLERS
                if signal.getsignal(signum) == _DEFAULT_HANDLERS[signum]
            ]
        for signum in self._handled:
            signal.signal(signum, self._record)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for signum in self._handled:
            signal.signal(signum, _DEFAULT_HANDLERS[signum])
        if error is None:
            self.check()

    def check(self) -> None:
        """Raise `KeyboardInterrupt` or `SystemExit`, if a signal has been received."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)  # the exit status that a shell reports for it

    def _record(self, number: int, _: Any) -> None:
        again, self.received = self.received is not None, number
        if again:
            self.check()
