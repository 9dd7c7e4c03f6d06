"""Ctrl-C and SIGTERM wait for the end of an iteration, where a run can be saved exactly."""

import signal
import threading
from typing import Any

_USUAL: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Stopper:
    """Inside its block, the first signal is only noted. A second one stops the program at once.

    A program that handles a signal itself keeps doing so.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._handled: list[signal.Signals] = []

    def __enter__(self) -> "Stopper":
        if threading.current_thread() is threading.main_thread():
            self._handled = [each for each in _USUAL if signal.getsignal(each) == _USUAL[each]]
        for each in self._handled:
            signal.signal(each, self._note)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for each in self._handled:
            signal.signal(each, _USUAL[each])
        if error is None:
            self.check()

    def check(self) -> None:
        """Raise `KeyboardInterrupt` or `SystemExit`, if a signal has come."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)  # as a shell reports that signal

    def _note(self, number: int, _: Any) -> None:
        again, self.received = self.received is not None, number
        if again:
            self.check()
