"""Enforces an answer's limits on steps and CPU time, and stops it if it misuses an environment."""

import _thread
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from ..assertions import CheckFailed

Env = gym.Env[Any, Any]

# Limits count CPU time, which a busy machine does not add to. An answer that only waits uses none,
# so it is stopped when the clock has run for this many times its limit.
WALL_CLOCK_FACTOR = 20
_POLL_SECONDS = 0.5
_OVERRUN = 1.5  # the allowed multiple of the step budget, so that a last batch can finish
_STEPS_PER_BYTE = 100
_MAX_REPEATED_SEEDS = 20


class Budget:
    """Tracks the steps and the time that an answer has used.

    Each worker process gets a copy of this object, so the copies share their state through two
    files. Each copy appends one byte to the first file for every hundred steps. The second file is
    created when the time is up.
    """

    def __init__(self, make: Callable[[], Env], steps: int, folder: Path) -> None:
        self._make, self._steps = make, steps
        self._step_file, self._timeout_file = folder / "steps", folder / "time is up"
        self._local_steps = 0
        self._step_file.touch()

    def make_env(self) -> Env:
        """Create an environment that counts its steps. The answer receives this method."""
        return _GuardedEnv(self._make(), self)

    def played(self) -> int:
        """The steps so far, rounded down."""
        return self._step_file.stat().st_size * _STEPS_PER_BYTE

    def count_step(self) -> None:
        self._local_steps += 1
        if self._local_steps % _STEPS_PER_BYTE == 0:
            with self._step_file.open("ab") as file:
                file.write(b".")
            self.enforce()

    def record_timeout(self, limit: str) -> None:
        """Record that the answer has run for `limit`, such as "30 seconds of CPU time"."""
        draft = self._timeout_file.with_name("draft")  # renamed atomically, so no partial read
        draft.write_text(limit)
        draft.replace(self._timeout_file)

    def enforce(self) -> None:
        if self.played() > _OVERRUN * self._steps:
            raise CheckFailed(
                f"It was stopped after {_OVERRUN * self._steps:,.0f} steps, on a budget of "
                f"{self._steps:,}. `total_steps` counts the calls of `step` in all environments "
                "together, not episodes or batches. Does your loop count them, and end?"
            ) from None
        if self._timeout_file.exists():
            raise CheckFailed(
                f"It was stopped after {self._timeout_file.read_text()}, with about "
                f"{self.played():,} of its {self._steps:,} steps played. Look for an endless loop. "
                "If it is only slow, make fewer updates, or a smaller network."
            ) from None


@contextmanager
def limited(make: Callable[[], Env], steps: int, seconds: float) -> Iterator[Budget]:
    """Run a block on a budget of steps and CPU seconds. Taking more raises `CheckFailed`."""
    n_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        budget = Budget(make, steps, Path(folder))
        try:
            torch.set_num_threads(1)  # idle threads spin, which would count as the answer's time
            with _timed(budget, seconds):
                yield budget
        except (Exception, KeyboardInterrupt):
            budget.enforce()  # a worker's error, or our own interrupt, becomes the plain message
            raise
        finally:
            torch.set_num_threads(n_threads)
        budget.enforce()


@contextmanager
def _timed(budget: Budget, seconds: float) -> Iterator[None]:
    """Watch the time limits from a thread, and send SIGINT to stop a loop that takes no steps."""
    can_interrupt = threading.current_thread() is threading.main_thread()
    cpu_deadline = _process_tree_cpu_seconds() + seconds
    wall_deadline = time.monotonic() + WALL_CLOCK_FACTOR * seconds
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            if _process_tree_cpu_seconds() > cpu_deadline:
                budget.record_timeout(f"{seconds:g} seconds of CPU time")
            elif time.monotonic() > wall_deadline:
                budget.record_timeout(f"{WALL_CLOCK_FACTOR * seconds:g} seconds on the clock")
            else:
                continue
            if can_interrupt and not finished.wait(_POLL_SECONDS):  # a step may have raised
                _interrupt_main_thread()
            return

    watcher = threading.Thread(target=watch, daemon=True)
    with ExitStack() as cleanup:
        if can_interrupt:  # a background job ignores SIGINT
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            cleanup.callback(signal.signal, signal.SIGINT, handler)
        watcher.start()
        cleanup.callback(watcher.join)
        cleanup.callback(finished.set)
        yield


def _process_tree_cpu_seconds() -> float:
    """The CPU time of this process and of all that it has started, whether running or ended."""
    import psutil  # type: ignore[import-untyped]  # it comes with Jupyter, and not with the library

    root = psutil.Process()
    return total_cpu_seconds([root, *root.children(recursive=True)])


def total_cpu_seconds(processes: Iterable[Any]) -> float:
    """The CPU time of these `psutil.Process` objects, and of their children that have ended."""
    import psutil

    total = 0.0
    for process in processes:
        with suppress(psutil.Error):  # it has just ended
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # a real signal also ends a `sleep`, or a wait for a worker
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


class _GuardedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Counts steps, and raises on misuse that Gymnasium would silently accept."""

    def __init__(self, env: Env, budget: Budget) -> None:
        super().__init__(env)
        assert isinstance(env.action_space, gym.spaces.Discrete)
        self._n_actions = int(env.action_space.n)
        self._budget, self._is_running = budget, False
        self._last_seed: int | None = None
        self._repeats = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._repeats = self._repeats + 1 if seed is not None and seed == self._last_seed else 0
        if self._repeats > _MAX_REPEATED_SEEDS:
            raise CheckFailed(
                "Every `reset` gets the same seed, so every episode gets the same random numbers. "
                "Give the seed to the first `reset` only."
            )
        self._last_seed, self._is_running = seed, True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if not self._is_running:
            raise CheckFailed(
                "`step` was called with no episode running. Call `reset` at the start, and after "
                "every step that is terminated or truncated."
            )
        if not self.action_space.contains(action):
            raise CheckFailed(
                f"`step` got the action {action!r}. Give one `int` from 0 to "
                f"{self._n_actions - 1}: `env.action_space.n` is the number of actions."
            )
        self._budget.count_step()
        result = self.env.step(int(action))
        self._is_running = not (result[2] or result[3])
        return result
