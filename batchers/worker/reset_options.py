"""Finds the steps of a request whose episode was reset with an earlier request's `env_info`."""

import numpy as np

from ..data.arrays import Arrays, numeric
from ..environments.simulator import Simulator
from .messages import Inherited
from .record import Record
from .slot import Slot


class OptionTracker:
    """Tracks the episodes that continue into a request with other reset options, until they end.

    Attributes:
        waiting: the rows (for multi-agent environments, the games) in which such an episode is
            still running.
    """

    def __init__(self, simulator: Simulator, record: Record, env_info: Arrays) -> None:
        self._n_players = max(simulator.n_players, 1)
        self._options: dict[int, Arrays] = {}
        self._ends: dict[int, int] = {}  # how many steps the slot held when each episode ended
        if simulator.options or env_info:
            env_info = numeric(env_info)  # a batch holds no other values
            for env, row in zip(record.envs, record.row.tolist(), strict=True):
                if not _same_options(options := simulator.options.get(env, {}), env_info, row):
                    self._options[row] = options
        self.waiting = set(self._options)

    def track_episode_ends(self, record: Record, slot: Slot) -> None:
        """Call this after a step has been stored, and before the next episodes start."""
        if record.ended is not None:
            for row in self.waiting.intersection(record.row[record.ended].tolist()):
                self.waiting.remove(row)
                self._ends[row] = slot.n_steps

    def inherited(self, slot: Slot) -> dict[int, Inherited]:
        """For each affected row of the slot, its number of such steps and their options."""
        found = {}
        for row, options in self._options.items():
            rows = slot.steps()["row"][: self._ends.get(row)]
            for player_row in range(row * self._n_players, (row + 1) * self._n_players):
                if n_steps := int(np.count_nonzero(rows == player_row)):
                    found[player_row] = Inherited(n_steps, options)
        return found


def _same_options(options: Arrays, env_info: Arrays, row: int) -> bool:
    return options.keys() == env_info.keys() and all(
        value.dtype == env_info[key].dtype and value.tobytes() == env_info[key][row].tobytes()
        for key, value in options.items()
    )
