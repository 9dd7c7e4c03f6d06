"""A run's writes to its folder, which neither a diverged learner nor a reader may spoil."""

import time
import warnings
from pathlib import Path
from typing import Any

from batchers import Logger

from .checkpoints import save_checkpoint
from .learner import BaseLearner
from .learner_state import LearnerState
from .nan_checks import not_finite
from .task import Task

_PATIENCE = 60.0  # seconds that the end of a run waits for a reader to let go of a file
_LARGE = 2**25  # bytes of a checkpoint, as with a replay buffer of images, whose time is rationed
_REST = 30  # after such a one, training goes on for so many times as long as it took


class Saver:
    """Writes checkpoints beside the files of `logger`.

    On Windows, a file that another program has open cannot be replaced. A new checkpoint then waits
    under another name, and rows wait in memory, until `catch_up` finds the file free.
    """

    def __init__(
        self, learner: BaseLearner, state: LearnerState, task: Task, logger: Logger
    ) -> None:
        self._learner, self._state, self._task, self._logger = learner, state, task, logger
        self._waiting: list[str] = []
        self._warned, self._rested = False, 0.0
        self._constants = set(not_finite(self._learned(learner.state_dict())))  # such as a mask

    @property
    def folder(self) -> Path:
        """The run's."""
        return self._logger.logdir

    def agent_state(self) -> dict[str, Any]:
        """The entries of a checkpoint from which the agent can be rebuilt."""
        agent = self._learner.agent
        attributes = {"agent": self._state.attributes_of(agent)}
        return {"agent": agent.state_dict(), "network_attributes": attributes}

    def save(self, name: str, **contents: Any) -> None:
        """Write the checkpoint `name`."""
        start, file = time.monotonic(), self._logger.logdir / f"{name}.new"
        for key in sorted(set(not_finite(self._learned(contents))) - self._constants):
            raise ValueError(
                f'By step {contents["step"]:,}, "{key}" holds NaN or infinity: the learning has '
                f"diverged, so {name} stays as it was. Lower the learning rate, or bring the "
                "rewards to a smaller scale."
            )
        agent = self._learner.agent
        own = {
            "agent_class": type(agent).__name__,
            "agent_arguments": getattr(agent, "arguments", {}),
            **self._task.description(),
        }
        save_checkpoint(file, own | contents)
        self._waiting += {name} - set(self._waiting)
        is_large = name == "last.pt" and file.stat().st_size > _LARGE
        self.catch_up()
        if is_large:
            self._rested = time.monotonic() + _REST * (time.monotonic() - start)

    def is_rested(self) -> bool:
        """Whether another `last.pt` would leave checkpoints a small share of the run's time."""
        return time.monotonic() >= self._rested

    def catch_up(self) -> bool:
        """Put the checkpoints that wait in their places. Returns whether all are there."""
        try:
            if self._waiting:
                self._logger.update_csv()  # so that no row before a checkpoint is ever missing
            while self._waiting:
                file = self._logger.logdir / self._waiting[0]
                file.with_name(f"{file.name}.new").replace(file)
                del self._waiting[0]
        except PermissionError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{error}. If another program has that file open, close it there. Training "
                    "goes on, and writes it later.",
                    stacklevel=4,
                )
        return not self._waiting

    def finish(self) -> None:
        """Wait until every checkpoint is in its place."""
        deadline = time.monotonic() + _PATIENCE
        while not self.catch_up():
            if time.monotonic() > deadline:
                raise PermissionError(
                    f"Another program keeps a file in {self._logger.logdir} open. Close it there, "
                    f'and take ".new" off the name of {" and ".join(self._waiting)}.new.'
                )
            time.sleep(0.1)

    def _learned(self, contents: dict[str, Any]) -> dict[str, Any]:
        """The networks and optimizers among `contents`, without what the environment gave."""
        return {name: contents.get(name) for name in self._learner.learned_parts()}
