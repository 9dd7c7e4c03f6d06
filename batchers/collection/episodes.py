"""Batches of whole episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._utils.interrupts import uninterrupted
from .._utils.validation import whole_number
from ..core.agent import Agent
from ..data.arrays import Arrays
from ..data.temporal import TemporalDictTensor
from ..environments.making import EnvSource
from ..worker.messages import Request
from .arguments import Info, validate_seeds
from .batcher import Batcher


class EpisodeBatcher(Batcher):
    """Plays exactly the episodes that a request asks for, each to its end, one per row.

    `n_envs` is the number of episodes that are played at once. The other arguments are the same as
    for `SegmentBatcher`.
    """

    _KIND = "episodes"

    def __init__(
        self,
        agent: Agent,
        env: EnvSource,
        *,
        n_envs: int = 16,
        n_workers: int = 2,
        backend: str = "process",
        seed: int | None = None,
        max_episode_steps: int | None = None,
        info_keys: Iterable[str] = (),
        max_pending: int = 1,
        max_restarts: int = 0,
        n_threads: int = 1,
        device: str | torch.device = "cpu",
        compile: bool = False,
    ) -> None:
        super().__init__(
            agent, env, n_envs=n_envs, n_workers=n_workers, backend=backend, seed=seed,
            max_episode_steps=max_episode_steps, info_keys=info_keys, max_pending=max_pending,
            max_restarts=max_restarts, n_threads=n_threads, device=device, compile=compile,
        )  # fmt: skip
        self._last: tuple[Any, ...] | None = None  # the arguments of the last `_send`

    def execute(
        self,
        n_episodes: int,
        agent_info: Info | None = None,
        env_info: Info | None = None,
        seeds: Iterable[int] | None = None,
        *,
        env_seeds: Iterable[int] | None = None,
    ) -> None:
        """Request `n_episodes` episodes, and return at once. Row i of the batch is episode i.

        Args:
            n_episodes: any number; it may be more or fewer than `n_envs`.
            agent_info: values for the agent. Each key has one value per episode, or a scalar for
                all of them.
            env_info: values for `env.reset(options=...)`, in the same form as `agent_info`. Text
                and sequences of unequal lengths reach `reset` too, but are left out of the batch.
            seeds: one per episode, for `env.reset` and for `batchers.distributions`.
            env_seeds: one per episode, for `env.reset` alone. Episodes with equal `env_seeds` play
                the same instance of the environment, each with its own random actions.
        """
        self._require_free_slot()
        if seeds is not None or (isinstance(env_info, Mapping) and env_info):
            self._require_single_envs("env_info" if seeds is None else "seeds")
        if env_seeds is not None:
            self._require_single_envs("env_seeds")
        n = whole_number("n_episodes", n_episodes, 1)
        self._require_memory(
            2 * n,  # an episode's seed and bookkeeping take about as much as a step
            f"Collecting {n:,} episodes, even of one step each,",
            "Ask for fewer episodes at a time.",
        )
        self._send(
            n,
            self._per_row("agent_info", {} if agent_info is None else agent_info, n, "episode"),
            self._per_row("env_info", {} if env_info is None else env_info, n, "episode"),
            None if seeds is None else validate_seeds("seeds", seeds, n),
            None if env_seeds is None else validate_seeds("env_seeds", env_seeds, n),
        )

    def reexecute(self) -> None:
        """Repeat the last request with the latest weights, and new seeds unless it gave any."""
        self._require_free_slot()
        if self._last is None:
            raise RuntimeError("reexecute has no request to repeat. Call execute first.")
        self._send(*self._last)

    def collect(
        self,
        n_episodes: int,
        agent_info: Info | None = None,
        env_info: Info | None = None,
        seeds: Iterable[int] | None = None,
        *,
        env_seeds: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> TemporalDictTensor:
        """`execute`, then `get`. If it is interrupted or times out, its request is dropped."""
        return self._collect(
            lambda: self.execute(n_episodes, agent_info, env_info, seeds, env_seeds=env_seeds),
            timeout,
        )

    def _request_state(self) -> dict[str, Any]:
        return {"last": self._last}

    def _load_request_state(self, state: dict[str, Any]) -> None:
        self._last = state["last"]

    def _send(
        self,
        n: int,
        agent_info: Arrays,
        env_info: Arrays,
        seeds: list[int] | None,
        env_seeds: list[int] | None = None,
    ) -> None:
        used = seeds or self._seeds.take(n)
        request = Request(used, agent_info, env_info, n_timesteps=None, autoreset=False, reset=True)
        # Episodes are assigned to workers in advance. If workers took them on demand, timing would
        # decide which episodes share a forward pass, and hence how their floats are rounded.
        n_workers = len(self._env_indices)
        rows = [np.arange(worker, n, n_workers) for worker in range(n_workers)]
        # A vector environment never receives these seeds, so they could not reproduce an episode.
        info = {} if self._is_vector else {"seed": np.array(used, np.int64)}
        if env_seeds is not None:
            info["env_seed"] = np.array(env_seeds, np.int64)
            request = request._replace(env_seeds=info["env_seed"])
        # Rows alone do not identify the game: a player who never moves has none.
        if self._n_players:
            info["game"] = np.arange(n, dtype=np.int64)
        with uninterrupted():
            self._submit(request, rows, info)
            self._last = n, agent_info, env_info, seeds, env_seeds
