"""Trains each team of a game with a learner of its own, on that team's rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..networks.collectives import all_gather
from .learner import BaseLearner
from .learner_state import LearnerState
from .task import Task


class TeamLearner(BaseLearner):
    """Holds one learner per team. The teams share no weights, statistics or advantages.

    Args:
        make_learner: the algorithm's `Learner`, or the user's subclass of it.
        config: the run's settings.
        task: a task that has teams.
    """

    def __init__(
        self, make_learner: Callable[[Any, Task], BaseLearner], config: Any, task: Task
    ) -> None:
        learners = [make_learner(config, team_task) for team_task in task.team_tasks]
        self.agent: Any = task.team_agent([learner.agent for learner in learners])
        self.actor = task.team_agent([learner.actor for learner in learners])
        # A run saves each attribute that has a `state_dict`, and `init_from` loads each network.
        for i, learner in enumerate(learners):
            state = LearnerState(learner)
            state.require_saveable()
            setattr(self, f"team_{i}", state)
            for name, network in learner.named_networks().items():
                if name != "agent":
                    setattr(self, f"team_{i}_{name}", network)

    @property
    def learners(self) -> list[BaseLearner]:
        """Each team's learner."""
        return [part.learner for part in vars(self).values() if isinstance(part, LearnerState)]

    def agent_info(self, step: int) -> Any:
        """The first team's `agent_info`, which all teams get."""
        return self.learners[0].agent_info(step)

    def update(self, step: int, n_new: int) -> dict[str, Tensor | float]:
        """Have each team learn from its rows of the latest batch, and name its metrics after it."""
        metrics: dict[str, Tensor | float] = {}
        for i, learner in enumerate(self.learners):
            rows = self.agent.rows_of(self.batch, i)
            if not all(all_gather(rows.n_elems())):  # in a turn-based game, a team may not move
                continue
            learner.store(rows)
            own = dict(learner.update(step, n_new))
            if len(returns := rows["_episode_return"][rows["_done"]]):
                own["return"] = returns.mean()
            metrics |= {f"team_{i}/{name}": value for name, value in own.items()}
        return metrics
