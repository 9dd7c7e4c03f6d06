"""Measures the time and memory that an answer uses, in all of its processes together."""

from contextlib import suppress

import psutil  # type: ignore[import-untyped]

from ..checks.assignments.limits import total_cpu_seconds

MAX_MEGABYTES = 2000  # on top of what the worker holds when it starts
MAX_PROCESSES = 100
POLL_SECONDS = 0.1
EXTRA_IDLE_SECONDS = 30


def wall_clock_limit(cpu_seconds: float) -> float:
    """The wall-clock limit, a last resort that is reached only with under 1% of a core."""
    return 100 * cpu_seconds + 600


class ResourceUsage:
    """Watches a process and its descendants.

    Waiting for a free core is not counted, so a busy machine changes no verdict. Time in which no
    process asks for a core is counted separately, which stops a deadlock or an endless `sleep`.
    """

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._max_bytes = _memory(self._processes(), exact=False) + MAX_MEGABYTES * 10**6

    def begin(self, cpu_seconds: float) -> None:
        """Reset the counters for the next answer."""
        self._limit = cpu_seconds
        self._cpu_at_start = self._cpu = total_cpu_seconds(self._processes())
        self._idle = self._elapsed = 0.0

    def exceeded_limit(self) -> str:
        """Describe the exceeded limit, or return "". Call this every `POLL_SECONDS`."""
        processes = self._processes()
        if len(processes) > MAX_PROCESSES:
            return f"Stopped at {MAX_PROCESSES} processes."
        cpu = total_cpu_seconds(processes)
        # Counting polls leaves out the time for which the grader itself was suspended.
        self._elapsed += POLL_SECONDS
        if cpu == self._cpu and not any(map(_is_runnable, processes)):
            self._idle += POLL_SECONDS
        self._cpu = cpu
        if cpu - self._cpu_at_start > self._limit:
            return f"Stopped after {self._limit:g} s of CPU time."
        if self._idle > self._limit + EXTRA_IDLE_SECONDS:
            return f"Stopped after it slept or waited for {self._idle:.0f} s."
        if self._elapsed > wall_clock_limit(self._limit):
            return f"Stopped after {self._elapsed:.0f} s."
        if all(_memory(processes, exact=exact) > self._max_bytes for exact in (False, True)):
            return f"Stopped at {MAX_MEGABYTES} MB of memory."
        return ""

    def _processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]


def _is_runnable(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_RUNNING)
    return False


def _memory(processes: list[psutil.Process], *, exact: bool) -> int:
    """Resident bytes. Only the slower, `exact` sum counts a page once if processes share it."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            size = process.memory_info().rss
            if exact and len(processes) > 1:
                with suppress(psutil.AccessDenied):
                    info = process.memory_full_info()
                    size = getattr(info, "pss", info.uss)  # only Linux has pss
            total += size
    return total
