"""Batches of segments: a fixed number of consecutive steps from each environment."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._utils.interrupts import uninterrupted
from .._utils.validation import whole_number
from ..core.agent import Agent
from ..data.arrays import Arrays, numeric
from ..data.temporal import TemporalDictTensor
from ..environments.making import EnvSource
from ..worker.messages import Request
from .arguments import Info
from .batcher import Batcher
from .dispatcher import Job


class SegmentBatcher(Batcher):
    """Plays the next `n_timesteps` of every environment per request: `[n_envs, n_timesteps, ...]`.

    Args:
        agent: the agent to play. The batcher copies it; `update` sends the copies new weights.
        env: a Gymnasium id, a function that creates one environment, or `VectorEnvs`. If the
            function creates a PettingZoo environment, `n_envs` counts games, and each row holds one
            player's moves.
        n_envs: the number of environments over all workers.
        n_timesteps: the number of steps per environment and request.
        autoreset: whether a new episode follows in the same row when one ends. If false, the row
            stops there, and its environment is left out of later batches until `reset`.
        n_workers: the number of workers, capped at `n_envs`. With 0, the steps are played in the
            calling thread, which is useful for debugging.
        backend: what each worker is: a `"process"`, a `"thread"`, or a `"ray"` actor.
        seed: determines every episode. With `None`, the episodes differ from run to run.
        max_episode_steps: truncates episodes at this length. It replaces the time limit of a
            Gymnasium id. For an environment from a function, it applies in addition to any limit
            that the environment has.
        info_keys: the entries of the environment's info dict to store and to show to the agent.
        max_pending: how many requests may be in flight at once.
        max_restarts: how many times, in total, a worker that raises or dies is replaced.
        n_threads: the number of threads that torch uses in each worker process.
        device: where the workers run the agent. Batches are always on the CPU.
        compile: whether to export the agent once and run it with ONNX Runtime. This adds seconds to
            the start, but makes the steps of a small network several times faster.

    Attributes:
        n_running: the number of environments that had not finished by the last batch.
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
        # The shape of each `env_info` key that has been given since the last reset.
        self._env_shapes: dict[str, tuple[int, ...]] = {}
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
        """Make the next request start a new episode in every environment.

        Args:
            agent_info: values for the agent. Each key has one value per environment, or a scalar
                for all of them. `None` keeps the previous values.
            env_info: values for `env.reset(options=...)`, in the same form as `agent_info`. They
                are used at every reset from now on.
        """
        self._require_idle("reset")
        self._set_infos(agent_info, env_info, resets=True)
        self._reset_on_next_request()

    def execute(self, agent_info: Info | None = None, env_info: Info | None = None) -> None:
        """Request the next segment, and return at once.

        New `agent_info` applies from the segment's first step, and new `env_info` from each row's
        next reset. The batch holds the `env_info` of each step's episode as `env_info/*`, and its
        `info` holds the values of each row's first step.
        """
        self._require_free_slot()
        if not self.n_running:
            raise RuntimeError(
                "Every episode has ended (n_running is 0), so there is no step left to play. "
                "Call reset, or make the batcher with autoreset=True."
            )
        self._set_infos(agent_info, env_info, resets=self._reset_next)
        seeds = self._seeds.take(self.n_envs)  # used at a reset, or by a replacement worker
        request = Request(
            seeds, self._agent_info, self._env_info, self._n_timesteps, self._autoreset,
            self._reset_next,
        )  # fmt: skip
        with uninterrupted():
            self._submit(
                request, self._env_indices, {"env_index": np.arange(self.n_envs, dtype=np.int64)}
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
        episodes, so that no row continues from steps that you never received.
        """
        return self._collect(lambda: self.execute(agent_info, env_info), timeout)

    def _set_infos(self, agent_info: Info | None, env_info: Info | None, resets: bool) -> None:
        if isinstance(env_info, Mapping) and env_info:
            self._require_single_envs("env_info")
        for_agent = self._per_env("agent_info", agent_info, self._agent_info)
        for_env = self._per_env("env_info", env_info, self._env_info)
        shapes = {} if resets else dict(self._env_shapes)
        for key, values in numeric(for_env).items():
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
        self._env_shapes = state.get("env_shapes", {})  # format version 1 lacks this
        self._reset_next, self.n_running = state["reset_next"], state["n_running"]

    def _on_batch_received(self, job: Job) -> None:
        self.n_running = sum(len(reply.running) for reply in job.replies.values())

    def _reset_on_next_request(self) -> None:
        self._reset_next, self.n_running = True, self.n_envs
