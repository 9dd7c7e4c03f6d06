"""Evaluates the greedy policy, in the background during training or for a finished run."""

import copy
from typing import Any, NamedTuple

from torch import Tensor

from batchers import EpisodeBatcher, TemporalDictTensor

from ..runs.folder import Folder
from ..runs.global_rng import exclusive_rng
from ..runs.scoring import GREEDY, Scorer, returns_by_player, returns_by_team, success_rate
from .loading import Checkpoint, load_run, policy_of


class Score(NamedTuple):
    """The evaluation episodes of the weights from the training step `step`."""

    step: int
    weights: dict[str, Tensor]
    episodes: TemporalDictTensor


class Evaluator:
    """Runs one evaluation at a time in `batcher`, without blocking training."""

    def __init__(self, batcher: EpisodeBatcher, n_episodes: int) -> None:
        self._batcher, self._n_episodes = batcher, n_episodes
        self._pending: tuple[int, dict[str, Tensor]] | None = None
        self._started = False

    @property
    def busy(self) -> bool:
        """Whether an evaluation has been started, and `poll` has not yet returned its score."""
        return self._pending is not None

    def start(self, state_dict: dict[str, Tensor], step: int) -> None:
        """Begin to evaluate the weights that training has at `step`."""
        self._batcher.update(state_dict)
        if self._started:
            self._batcher.reexecute()
        else:
            self._batcher.execute(self._n_episodes, agent_info=GREEDY)
        self._started, self._pending = True, (step, copy.deepcopy(state_dict))

    def poll(self, blocking: bool = False) -> Score | None:
        """Return the evaluation's `step`, `weights` and `episodes` once it is done, else `None`.

        Each result is returned only once.
        """
        if self._pending is None or (episodes := self._batcher.get(blocking)) is None:
            return None
        score, self._pending = Score(*self._pending, episodes), None
        return score


def evaluate(
    folder: Folder,
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Checkpoint = "last",
    n_workers: int = 2,
    *,
    trust: bool = False,
    **parts: Any,
) -> dict[str, float]:
    """Evaluate a run's checkpoint greedily. `trust` and `parts` are as for `load_agent`.

    Returns:
        `mean_return`, `std_return`, `min_return`, `max_return`, `mean_length` and `episodes`. If
        any episode ends with `is_success` in its info, also `success_rate`: how often it is true.
        In a game of several players, returns and lengths are per player. There is then also
        `mean_return/NAME` for each player, and `return_against_random`: the mean return of the
        policy as each player in turn, while the other players act at random. With teams, each team
        takes that turn, and has its own `team_0/return` and `team_0/return_against_random`.
    """
    if episodes < 1:
        raise ValueError(f"episodes is {episodes}. Give 1 or more.")
    agent, task = load_run(folder, checkpoint, trust, parts)
    with exclusive_rng():
        scorer = Scorer(
            policy_of(agent, task), task, episodes, 100_000, n_workers=n_workers, seed=seed
        )
        with scorer.batcher:
            scorer.start(against_random=bool(task.n_players))
            result = scorer.poll(blocking=True)
    assert result is not None
    played, against_random = result
    returns = played["return"].double()
    scores = {
        "mean_return": returns.mean().item(),
        "std_return": returns.std(correction=0).item(),
        "min_return": returns.min().item(),
        "max_return": returns.max().item(),
        "mean_length": played["length"].double().mean().item(),
        "episodes": episodes,
    }
    if (rate := success_rate(played)) is not None:
        scores["success_rate"] = rate
    if against_random is not None:
        scores |= {
            f"mean_return/{k}": v for k, v in returns_by_player(played, task.players).items()
        }
        scores["return_against_random"] = against_random.nanmean().item()
    return scores | returns_by_team(played, against_random, task.teams)
