"""Batches of fixed-length pieces of episodes."""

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
from .arguments import Info
from .batcher import Batcher
from .dispatcher import Job


class SegmentBatcher(Batcher):
    """Plays the next `n_timesteps` of every environment per request: `[n_envs, n_timesteps, ...]`.

    Args:
        agent: is copied; `update` sends it new weights.
        env: a Gymnasium id, a function that makes one environment, or `VectorEnvs`. If the function
            makes one of PettingZoo's, `n_envs` counts games, and a row is one player's moves.
        n_envs: the total over all workers.
        n_timesteps: the steps per environment and request.
        autoreset: whether a new episode follows in the same row when one ends. If false, the row
            stops there, and its environment is left out of later batches until `reset`.
        n_workers: at most `n_envs`. 0 plays in the caller, for a debugger.
        backend: what a worker is: a `"process"`, a `"thread"`, or an actor of `"ray"`.
        seed: decides every episode. `None` gives new ones each time.
        max_episode_steps: truncates episodes. It replaces the limit of an id, and adds to any that
            a function's environment has.
        info_keys: entries of the environment's info dict to store, and to show to the agent.
        max_pending: how many requests may be in flight.
        max_restarts: how many times in all a worker that raises or dies is replaced.
        n_threads: torch's threads in each worker process.
        device: where the workers run the agent. Batches are on the CPU whatever it is.
        compile: export the agent once, and have the workers run it with ONNX Runtime. It adds
            seconds to the start, and takes a small network's step in a fraction of the time.

    Attributes:
        n_running: the environments that had not finished by the last batch.
    """

    _KIND = "segments"

    def __init__(
        self,
        agent: Agent,
        env: EnvSource,
        *,
        n_envs: int,
        n_timesteps: int,
        autoreset: bool = True,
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
        self._n_timesteps = whole_number("n_timesteps", n_timesteps, 1)
        self._autoreset = bool(autoreset)
        super().__init__(
            agent, env, n_envs=n_envs, n_workers=n_workers, backend=backend, seed=seed,
            max_episode_steps=max_episode_steps, info_keys=info_keys, max_pending=max_pending,
            max_restarts=max_restarts, n_threads=n_threads, device=device, compile=compile,
        )  # fmt: skip
        self._agent_info: Arrays = {}
        self._env_info: Arrays = {}
        self._env_shapes: dict[str, tuple[int, ...]] = {}  # of all `env_info` since the last reset
        self._reset_next, self.n_running = True, self.n_envs
        try:
            self._require_memory(
                self.n_envs * self._n_timesteps,
                f"Collecting {self.n_envs:,} environments x {self._n_timesteps:,} steps",
                "Lower n_envs, n_timesteps or max_pending, or make the observations smaller.",
            )
        except MemoryError:
            self.close()
            raise

    def reset(self, agent_info: Info | None = None, env_info: Info | None = None) -> None:
        """Have the next request start new episodes everywhere.

        Args:
            agent_info: one value per environment, or a scalar for all. `None` keeps the last.
            env_info: likewise. It reaches `env.reset(options=...)` at every reset from now on.
        """
        self._require_idle("reset")
        self._take(agent_info, env_info, restarts=True)
        self._start_over()

    def execute(self, agent_info: Info | None = None, env_info: Info | None = None) -> None:
        """Ask for the next segment, and return at once.

        New `agent_info` holds from its start, and new `env_info` from each row's next reset. The
        batch has each step's own values as `env_info/*`, and its `info` has the first step's.
        """
        self._require_room()
        if not self.n_running:
            raise RuntimeError(
                "Every episode has ended (n_running is 0), so there is no step left to play. "
                "Call reset, or make the batcher with autoreset=True."
            )
        self._take(agent_info, env_info, restarts=self._reset_next)
        seeds = self._seeds.take(self.n_envs)  # used at a reset, or by a replacement worker
        request = Request(
            seeds, self._agent_info, self._env_info, self._n_timesteps, self._autoreset,
            self._reset_next,
        )  # fmt: skip
        with uninterrupted():
            self._submit(
                request, self._shares, {"env_index": np.arange(self.n_envs, dtype=np.int64)}
            )
            self._reset_next = False

    def collect(
        self,
        agent_info: Info | None = None,
        env_info: Info | None = None,
        *,
        timeout: float | None = None,
    ) -> TemporalDictTensor:
        """`execute`, then `get`.

        If it is interrupted or times out, its steps are lost. The next request then starts new
        episodes, so that no row goes on from steps that nobody saw.
        """
        return self._collect(lambda: self.execute(agent_info, env_info), timeout)

    def _take(self, agent_info: Info | None, env_info: Info | None, restarts: bool) -> None:
        if isinstance(env_info, Mapping) and env_info:
            self._require_single_envs("env_info")
        for_agent = self._per_env("agent_info", agent_info, self._agent_info)
        for_env = self._per_env("env_info", env_info, self._env_info)
        shapes = {} if restarts else dict(self._env_shapes)
        for key, values in for_env.items():
            if shapes.setdefault(key, values.shape[1:]) != values.shape[1:]:
                raise ValueError(
                    f'env_info["{key}"] has shape {list(values.shape[1:])} per environment, but '
                    f"running episodes may have begun with {list(shapes[key])}, and one batch "
                    "cannot hold both. Pad it to one shape, or give it to reset(env_info=...)."
                )
        self._agent_info, self._env_info, self._env_shapes = for_agent, for_env, shapes

    def _per_env(self, name: str, info: Info | None, previous: Arrays) -> Arrays:
        return previous if info is None else self._per_row(name, info, self.n_envs, "environment")

    def _request_state(self) -> dict[str, Any]:
        infos = {"agent_info": self._agent_info, "env_info": self._env_info}
        return infos | {
            "reset_next": self._reset_next,
            "n_running": self.n_running,
            "env_shapes": self._env_shapes,
        }

    def _load_request_state(self, state: dict[str, Any]) -> None:
        self._agent_info, self._env_info = state["agent_info"], state["env_info"]
        self._env_shapes = state.get("env_shapes", {})  # which format version 1 lacks
        self._reset_next, self.n_running = state["reset_next"], state["n_running"]

    def _received(self, job: Job) -> None:
        self.n_running = sum(len(reply.running) for reply in job.replies.values())

    def _start_over(self) -> None:
        self._reset_next, self.n_running = True, self.n_envs
