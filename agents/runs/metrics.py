"""The numbers that a run gathers between two rows of its log."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from torch import Tensor

from batchers import Agent, TemporalDictTensor

from ..networks.collectives import gathered
from .wrappers import SUCCESS

Progress = Callable[[int, dict[str, float]], None]  # gets the step and the latest returns
OnLog = Callable[[int, dict[str, float], Agent], bool | None]  # a logged row; False ends the run


class Metrics:
    """Gathers values, and gives their means as a row.

    Attributes:
        logged: the step of the last row.
        recent: the returns of the last 20 episodes.
        recent_successes: whether each was a success, once the environment has given `is_success`.
    """

    def __init__(self, step: int, info_keys: Iterable[str]) -> None:
        self.logged, self._info_keys = step, list(info_keys)
        self.recent: deque[float] = deque(maxlen=20)
        self.recent_successes: deque[float] = deque(maxlen=20)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._timed = step, time.monotonic()

    def add(self, batch: TemporalDictTensor, metrics: Mapping[str, Tensor | float]) -> None:
        """Take the episodes that end in `batch`, and an algorithm's own `metrics`, of all ranks."""
        done = batch["_done"]
        own = {name: batch[f"_episode_{name}"][done].tolist() for name in ("return", "length")}
        for key in self._info_keys:
            name = key.removesuffix("?")
            if batch[name].ndim == 2:  # one number per step
                came = batch[f"_{key}"] if key != name else done
                own[f"info/{name}"] = batch[f"_{name}"][done & came].double().tolist()
        # An episode that does not say counts as a failure, once any episode has said.
        if SUCCESS in batch and (self.recent_successes or batch[f"_{SUCCESS}?"][done].any()):
            own["success_rate"] = batch[f"_{SUCCESS}"][done].double().tolist()
        for name, value in metrics.items():
            own[name] = [value.item() if isinstance(value, Tensor) else value]
        for each in gathered(own):
            self.recent += each["return"]
            self.recent_successes += each.get("success_rate", ())
            for name, values in each.items():
                self._values[name] += values

    def row(self, step: int) -> dict[str, float]:
        """The mean of each metric since the last row."""
        row = {f"train/{name}": fmean(values) for name, values in self._values.items() if values}
        (before, then), now = self._timed, time.monotonic()
        if step > before and now > then:
            row["time/steps_per_second"] = (step - before) / (now - then)
        self._values.clear()
        self.logged, self._timed = step, (step, now)
        return row

    def state_dict(self) -> dict[str, Any]:
        """What the next row is made of."""
        recent = {"recent": list(self.recent), "recent_successes": list(self.recent_successes)}
        return {"logged": self.logged, "values": dict(self._values), **recent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`."""
        self.logged = state["logged"]
        self.recent += state["recent"]
        self.recent_successes += state["recent_successes"]
        self._values.update(state["values"])
