"""Evaluates the agent in the background during training, and writes `best.pt`."""

import copy
import math
import warnings
from typing import Any

from batchers import read_runs

from ..settings.config import TrainingConfig, seed_for
from .checkpoints import load_checkpoint
from .global_rng import exclusive_rng
from .learner import BaseLearner
from .saver import Saver
from .scoring import Scorer, is_cooperative, returns_by_player, returns_by_team, success_rate
from .task import Task

_ATTEMPTS = 3  # failures in a row, after which the run ends
_TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own


class EvaluationError(RuntimeError):
    """Raised, after the run has been saved, when its evaluations keep failing."""


class PeriodicEvaluation:
    """Evaluates one set of weights at a time while training continues, and saves the best.

    Attributes:
        failure: the error that ended evaluation permanently, or `None`.
    """

    def __init__(
        self, config: TrainingConfig, task: Task, learner: BaseLearner, settings: dict[str, Any]
    ) -> None:
        self._config, self._task, self._learner, self._settings = config, task, learner, settings
        self._scorer: Scorer | None = self._new_scorer(settings["seed"])
        self._pending: dict[str, Any] | None = None  # what best.pt would hold
        self._best, self._evaluated_step, self._n_failures = -math.inf, -1, 0
        # In a competitive game, the score in self-play does not measure the policy's strength.
        self._is_cooperative = None if task.n_players else True
        self.failure: EvaluationError | None = None

    def open(self, saver: Saver) -> None:
        """Read the best score and the last evaluation's step from the run's folder."""
        self._saver = saver
        if (saver.folder / "best.pt").exists():
            best = load_checkpoint(saver.folder / "best.pt")
            self._is_cooperative = best.get("is_cooperative", self._is_cooperative)
            self._best = best["mean_return"] if self._is_cooperative is not None else -math.inf
            scored = read_runs(saver.folder).query("name == 'eval/return'")["step"]
            self._evaluated_step = max(scored, default=-1)

    def start(self, step: int) -> None:
        """Start to evaluate the weights of this `step`, unless an evaluation is still running."""
        if self._pending or self.failure or step <= self._evaluated_step:
            return
        try:
            seed = seed_for(self._config, f"evaluation {self._n_failures} at {step}")
            self._scorer = self._scorer or self._new_scorer(seed)
        except Exception as error:
            return self._record_failure(error)
        self._learner.actor  # noqa: B018 - reading it brings its attributes up to date
        self._scorer.start(against_random=not self._is_cooperative)
        self._pending = {"step": step, **copy.deepcopy(self._saver.agent_state())}

    def poll(self, blocking: bool = False) -> tuple[int, dict[str, float]] | None:
        """The step and the metrics of the evaluation that has finished, if one has."""
        if self._pending is None or self._scorer is None:
            return None
        try:
            result = self._scorer.poll(blocking)
        except Exception as error:  # without workers, the environment's own error arrives here
            self._record_failure(error)
            return None
        if result is None:
            return None
        (episodes, against_random), weights = result, self._pending
        self._pending, self._evaluated_step, self._n_failures = None, weights["step"], 0
        score = episodes["return"].mean().item()
        row = {"eval/return": score, "eval/length": episodes["length"].float().mean().item()}
        if (rate := success_rate(episodes)) is not None:
            row["eval/success_rate"] = rate
        by_player = returns_by_player(episodes, self._task.players)
        row |= {f"eval/return/{name}": value for name, value in by_player.items()}
        if self._is_cooperative is None and (found := is_cooperative(episodes)) is not None:
            self._is_cooperative, self._best = found, -math.inf
        against_random = None if self._is_cooperative else against_random
        if against_random is not None:
            score = row["eval/return_against_random"] = against_random.nanmean().item()
        by_team = returns_by_team(episodes, against_random, self._task.teams)
        row |= {f"eval/{name}": value for name, value in by_team.items()}
        if self._best <= score < math.inf:
            self._best = score
            result_entries = {"mean_return": score, "is_cooperative": self._is_cooperative}
            self._saver.save("best.pt", **weights, **result_entries)
        return weights["step"], row

    def is_behind(self, step: int) -> bool:
        """Whether the weights of this `step` have no score yet, and can still be evaluated."""
        return self._evaluated_step < step and not self.failure

    def close(self) -> None:
        """Stop the evaluation's worker."""
        if self._scorer:
            self._scorer.batcher.close()

    def _new_scorer(self, seed: int) -> Scorer:
        settings = self._settings | {"seed": seed}
        with exclusive_rng():
            n_episodes = self._config.eval_episodes
            return Scorer(self._learner.actor, self._task, n_episodes, _TIME_LIMIT, **settings)

    def _record_failure(self, error: Exception) -> None:
        self.close()
        self._scorer = self._pending = None
        self._n_failures += 1
        if self._n_failures < _ATTEMPTS:
            message = f"An evaluation failed, and the next one gets a new worker: {error}"
            return warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.failure = EvaluationError(
            f"{_ATTEMPTS} evaluations in a row have failed, the last with: {error}\nThe run is "
            "saved. Fix the cause, or set eval_episodes to 0 in its config.json, and resume it."
        )
        self.failure.__cause__ = error
