"""Scores of the greedy policy: beside a training run, and of a finished one."""

import copy
import math
from typing import Any, NamedTuple

import gymnasium as gym
from torch import Tensor

from batchers import DictTensor, EpisodeBatcher, SegmentBatcher, TemporalDictTensor

from .folder import Folder
from .loading import Checkpoint, load_run

GREEDY = {"stochastic": False}
_TOTALS = ("_episode_return", "_episode_length")


class Score(NamedTuple):
    """How the weights that training had at `step` played."""

    step: int
    weights: dict[str, Tensor]
    episodes: TemporalDictTensor


class Evaluator:
    """Keeps one evaluation at a time going in `batcher`, without making training wait for it."""

    def __init__(self, batcher: EpisodeBatcher, n_episodes: int) -> None:
        self._batcher, self._n_episodes = batcher, n_episodes
        self._playing: tuple[int, dict[str, Tensor]] | None = None
        self._started = False

    @property
    def busy(self) -> bool:
        """Whether an evaluation has been started, and its score not yet taken."""
        return self._playing is not None

    def start(self, state_dict: dict[str, Tensor], step: int) -> None:
        """Begin to evaluate the weights that training has at `step`."""
        self._batcher.update(state_dict)
        if self._started:
            self._batcher.reexecute()
        else:
            self._batcher.execute(self._n_episodes, agent_info=GREEDY)
        self._started, self._playing = True, (step, copy.deepcopy(state_dict))

    def poll(self, blocking: bool = False) -> Score | None:
        """The last evaluation's `step`, `weights` and `episodes`, once, if it has finished."""
        if self._playing is None or (episodes := self._batcher.get(blocking)) is None:
            return None
        score, self._playing = Score(*self._playing, episodes), None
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
    """Play a run's checkpoint greedily. `trust` and `parts` are as for `load_agent`.

    Returns:
        `mean_return`, `std_return`, `min_return`, `max_return`, `mean_length` and `episodes`. If
        any episode ends with `is_success` in its info, also `success_rate`: how often it is true.
    """
    if episodes < 1:
        raise ValueError(f"episodes is {episodes}. Give 1 or more.")
    agent, task = load_run(folder, checkpoint, trust, parts)
    env, own_keys = task.env(training=False), []
    if not task.is_vector:
        env, own_keys = (lambda: _Outcome(task.single_env())), ["outcome"]
    n_envs, ends = min(episodes, 16), []
    # In segments, keeping only the totals: whole episodes of images would fill the memory. There
    # must be a time limit, since a greedy policy can go in circles.
    with SegmentBatcher(
        agent, env, n_envs=n_envs, n_timesteps=100, autoreset=False, n_workers=n_workers, seed=seed,
        max_episode_steps=task.time_limit(otherwise=100_000), info_keys=own_keys + task.info_keys,
    ) as batcher:  # fmt: skip
        for played in range(0, episodes, n_envs):
            batcher.reset(GREEDY)
            while batcher.n_running:
                batch = batcher.collect()
                last = batch.select("_done", *_TOTALS, *(f"_{k}" for k in own_keys)).last_step()
                ends.append(last[last["_done"] & (batch.info["env_index"] < episodes - played)])
    totals = DictTensor.cat(ends)
    returns, lengths = (totals[key].double() for key in _TOTALS)
    success = {}
    if own_keys and not totals["_outcome"].isnan().all():
        success["success_rate"] = totals["_outcome"].nansum().item() / episodes
    return {
        "mean_return": returns.mean().item(),
        "std_return": returns.std(correction=0).item(),
        "min_return": returns.min().item(),
        "max_return": returns.max().item(),
        "mean_length": lengths.mean().item(),
        "episodes": len(returns),
        **success,
    }


class _Outcome(gym.Wrapper[Any, Any, Any, Any]):
    """Gives `is_success` at every step as `outcome`: 1, 0, or NaN where there is none."""

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        success = info.get("is_success")
        return *result, {**info, "outcome": math.nan if success is None else float(bool(success))}
