"""Scores of the greedy policy: beside a training run, and of a finished one."""

import copy
import os
from typing import Literal, NamedTuple

import gymnasium as gym
from torch import Tensor

from batchers import DictTensor, EpisodeBatcher, SegmentBatcher, TemporalDictTensor

from .runs import load_agent, read_config

GREEDY = {"stochastic": False}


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

    def start(self, weights: dict[str, Tensor], step: int) -> None:
        """Begin to evaluate `weights`, the state_dict at `step`."""
        self._batcher.update(weights)
        if self._started:
            self._batcher.reexecute()
        else:
            self._batcher.execute(self._n_episodes, agent_info=GREEDY)
        self._started, self._playing = True, (step, copy.deepcopy(weights))

    def poll(self, blocking: bool = False) -> Score | None:
        """The score of the evaluation that was started last, once, if it has finished."""
        if self._playing is None or (episodes := self._batcher.get(blocking)) is None:
            return None
        score, self._playing = Score(*self._playing, episodes), None
        return score


def time_limit(env: str, configured: int | None, otherwise: int) -> int:
    """The limit to evaluate under. There must be one: a greedy policy can go in circles."""
    return configured or gym.spec(env.rpartition(":")[2]).max_episode_steps or otherwise


def evaluate(
    folder: str | os.PathLike[str],
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Literal["last", "best"] = "last",
    n_workers: int = 2,
) -> dict[str, float]:
    """Play a run's checkpoint greedily: `mean_return`, `std_return`, `mean_length`, `episodes`."""
    if episodes < 1:
        raise ValueError(f"episodes is {episodes}. Give 1 or more.")
    config, agent = read_config(folder), load_agent(folder, checkpoint)
    limit = time_limit(config["env"], config["max_episode_steps"], otherwise=100_000)
    n_envs, ends = min(episodes, 16), []
    # In segments, keeping only the totals: whole episodes of images would fill the memory.
    with SegmentBatcher(
        agent, config["env"], n_envs=n_envs, n_timesteps=100, autoreset=False, n_workers=n_workers,
        seed=seed, max_episode_steps=limit,
        info_keys=["action_mask"] if config["action_mask"] else [],
    ) as batcher:  # fmt: skip
        for played in range(0, episodes, n_envs):
            batcher.reset(GREEDY)
            while batcher.n_running:
                batch = batcher.collect()
                last = batch.select("_done", "_episode_return", "_episode_length").last_step()
                ends.append(last[last["_done"] & (batch.info["env_index"] < episodes - played)])
    returns, lengths = (
        DictTensor.cat(ends)[k].double() for k in ("_episode_return", "_episode_length")
    )
    return {
        "mean_return": returns.mean().item(),
        "std_return": returns.std(correction=0).item(),
        "mean_length": lengths.mean().item(),
        "episodes": len(returns),
    }
