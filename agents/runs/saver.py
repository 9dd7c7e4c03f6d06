"""Writes a run's checkpoints, unless training has diverged."""

import time
from pathlib import Path
from typing import Any

from batchers import Logger

from ..settings.names import is_ready_made
from .checkpoints import save_checkpoint
from .learner import BaseLearner
from .learner_state import LearnerState
from .nan_checks import not_finite
from .task import Task

_LARGE = 2**25  # a checkpoint above this many bytes is large, as with a buffer of images
_PAUSE = 30  # after a large checkpoint, wait this many times its write time before the next


class Saver:
    """Writes checkpoints beside the files of `logger`.

    If a write fails, as on a full disk or a locked file, the earlier checkpoint and all rows up to
    it stay intact, so the run can be resumed with the same result.
    """

    def __init__(
        self, learner: BaseLearner, state: LearnerState, task: Task, logger: Logger
    ) -> None:
        self._learner, self._state, self._task, self._logger = learner, state, task, logger
        self._next_save = 0.0
        # Some tensors, such as masks, are infinite by design, and do not indicate divergence.
        self._constants = set(not_finite(self._learned(learner.state_dict())))

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return self._logger.logdir

    def agent_state(self) -> dict[str, Any]:
        """The entries of a checkpoint from which the agent can be rebuilt."""
        attributes = {"agent": self._state.attributes_of("agent")}
        return {"agent": self._learner.agent.state_dict(), "network_attributes": attributes}

    def save(self, name: str, **contents: Any) -> None:
        """Write the checkpoint `name`."""
        start, file, agent = time.monotonic(), self.folder / name, self._learner.agent
        for key in sorted(set(not_finite(self._learned(contents))) - self._constants):
            raise ValueError(
                f'By step {contents["step"]:,}, "{key}" holds NaN or infinity: training has '
                f"diverged, so {name} was not overwritten. Lower the learning rate, or scale the "
                "rewards down."
            )
        description = {
            "agent_class": type(agent).__name__,
            "agent_arguments": getattr(agent, "arguments", {}) if is_ready_made(agent) else {},
            **self._task.description(),
        }
        self._logger.update_csv()  # first, so that no row before a checkpoint is ever missing
        save_checkpoint(file, description | contents)
        if name == "last.pt" and file.stat().st_size > _LARGE:
            self._next_save = time.monotonic() + _PAUSE * (time.monotonic() - start)

    def may_save(self) -> bool:
        """Whether the pause after the last large checkpoint is over."""
        return time.monotonic() >= self._next_save

    def _learned(self, contents: dict[str, Any]) -> dict[str, Any]:
        """The networks and optimizers in `contents`, without any data from the environment."""
        return {name: contents.get(name) for name in self._learner.learned_parts()}
