"""Accumulates a run's metrics between two rows of its log."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from torch import Tensor

from batchers import Agent, TemporalDictTensor

from ..networks.collectives import all_gather
from .wrappers import SUCCESS

Progress = Callable[[int, dict[str, float]], None]  # gets the step and the latest returns
OnLog = Callable[[int, dict[str, float], Agent], bool | None]  # a logged row; False ends the run


class Metrics:
    """Accumulates values, and returns their means as a row of the log.

    Attributes:
        logged: the step of the last row.
        recent: the returns of the last 20 episodes.
        recent_successes: whether each of them was a success, once the environment has reported
            `is_success`.
    """

    def __init__(self, step: int, info_keys: Iterable[str]) -> None:
        self.logged, self._info_keys = step, list(info_keys)
        self.recent: deque[float] = deque(maxlen=20)
        self.recent_successes: deque[float] = deque(maxlen=20)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._last_row = step, time.monotonic()

    def add(self, batch: TemporalDictTensor | None, metrics: Mapping[str, Tensor | float]) -> None:
        """Add the episodes that end in `batch`, and the algorithm's `metrics`, from all ranks."""
        local = {} if batch is None else self._episode_ends(batch)
        for name, value in metrics.items():
            local[name] = [value.item() if isinstance(value, Tensor) else value]
        for rank_values in all_gather(local):
            self.recent += rank_values.get("return", ())
            self.recent_successes += rank_values.get("success_rate", ())
            for name, values in rank_values.items():
                self._values[name] += values

    def row(self, step: int) -> dict[str, float]:
        """The mean of each metric since the last row."""
        row = {f"train/{name}": fmean(values) for name, values in self._values.items() if values}
        (last_step, last_time), now = self._last_row, time.monotonic()
        if step > last_step and now > last_time:
            row["time/steps_per_second"] = (step - last_step) / (now - last_time)
        self._values.clear()
        self.logged, self._last_row = step, (step, now)
        return row

    def state_dict(self) -> dict[str, Any]:
        """The values that have accumulated for the next row."""
        recent = {"recent": list(self.recent), "recent_successes": list(self.recent_successes)}
        return {"logged": self.logged, "values": dict(self._values), **recent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.logged = state["logged"]
        self.recent += state["recent"]
        self.recent_successes += state["recent_successes"]
        self._values.update(state["values"])

    def _episode_ends(self, batch: TemporalDictTensor) -> dict[str, list[float]]:
        """For each metric of an episode, its values in the episodes that end in `batch`."""
        done = batch["_done"].numpy(force=True)

        def at_ends(key: str, where: Any = done) -> list[Any]:
            return batch[key].numpy(force=True)[where].tolist()  # faster than torch, on few values

        local = {name: at_ends(f"_episode_{name}") for name in ("return", "length")}
        for key in self._info_keys:
            name = key.removesuffix("?")
            if batch[name].ndim == 2:  # one number per step
                is_present = batch[f"_{key}"].numpy(force=True) if key != name else done
                local[f"info/{name}"] = list(map(float, at_ends(f"_{name}", done & is_present)))
        # Once any episode has reported `is_success`, one that does not report it counts as a
        # failure.
        if SUCCESS in batch and (self.recent_successes or any(at_ends(f"_{SUCCESS}?"))):
            local["success_rate"] = list(map(float, at_ends(f"_{SUCCESS}")))
        return local
