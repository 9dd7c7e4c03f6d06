"""An assignment's time limit counts CPU time, with the clock as a backstop."""

import signal
import subprocess
import sys
import time

import pytest

from batchers.tutorials import CheckFailed
from batchers.tutorials.checks.assignments import limits


@pytest.fixture(autouse=True)
def no_backstop(monkeypatch):
    monkeypatch.setattr(limits, "WALL_CLOCK_FACTOR", 1e6)
    monkeypatch.setattr(limits, "_POLL_SECONDS", 0.1)


def limited(seconds):
    return limits.limited(None, 100, seconds)


def test_time_without_the_cpu_does_not_count():
    with limited(0.5) as budget:
        time.sleep(1)  # as when other programs have the CPU
        budget.enforce()  # which raises if the time is up


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_an_endless_loop_that_takes_no_steps_is_stopped(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(CheckFailed, match=r"CPU time.*Look for an endless loop"), limited(0.01):
            while True:
                pass
        assert signal.getsignal(signal.SIGINT) == handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_cpu_time_of_other_processes_counts():
    burn = "import time\nwhile time.process_time() < 0.4: pass"
    with pytest.raises(CheckFailed, match="1 seconds of CPU time"), limited(1):
        for _ in range(8):  # no one of them reaches the limit, and most have ended by then
            subprocess.run([sys.executable, "-c", burn], check=True)


def test_an_answer_that_only_waits_is_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(limits, "WALL_CLOCK_FACTOR", 0.001)
    with pytest.raises(CheckFailed, match="on the clock"), limited(100):
        time.sleep(3600)
