"""The rollout loop. Both batchers and every back end play their steps here."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..agent import Agent, reset_rows
from ..data.dict_tensor import DictTensor, unchecked
from ..environments.env_list import EnvList
from ..environments.spaces import Arrays
from ..streams import Streams
from .checks import AgentChecks
from .messages import Layout, Reply, Request
from .slot import Slot


class Rollout:
    """Plays requests in one worker's environments, and remembers where their episodes stand.

    Each *live* environment fills one row of the request. When its episode ends, it stays on that
    row (`autoreset`), or takes the next row that waits, or leaves. Arrays and the agent's state
    hold one entry per live environment, so an agent never sees a finished one.
    """

    def __init__(self, agent: Agent, envs: EnvList, episode_limit: int) -> None:
        self._agent, self._envs, self._episode_limit = agent, envs, episode_limit
        self._checks = AgentChecks(envs.actions.leaves, envs.infos.keys)
        self._streams = Streams(len(envs.envs))
        self._layout: Layout = ()
        self._observation: Arrays = {}
        self._state: dict[str, Tensor] = {}
        self._asked = -1  # the id of the last request
        self._running: list[int] | None = None  # the rows that had not finished before it
        self._unfinished: list[int] | None = None  # and after it
        self._can_go_on = False  # false at first, and after a request that was interrupted
        self._starting = False  # whether the state needs attention before the next step

        # An observation is stored twice: as it is seen, and with "_" after the step that made it.
        clipped = [f"last_{a.key}" for a in envs.actions.leaves if hasattr(a.space, "low")]
        produced = [*(leaf.key for leaf in envs.frames), "reward", *clipped, *envs.infos.keys]
        self._produced = [(key, f"_{key}") for key in produced]

    def play(self, request: Request, slot: Slot, cancelled: Callable[[], bool]) -> Reply:
        """Write the steps of `request` into `slot`."""
        self._request = request
        self._first_state: Arrays = {}
        self._unstarted = np.ones(len(request.seeds), bool)  # rows without a first state yet
        slot.clear(len(request.seeds) * (request.n_timesteps or 1))
        if request.id != self._asked:  # else it comes again, and what it played was never seen
            self._asked, self._running = request.id, self._unfinished
        else:
            self._can_go_on = False
        go_on, self._can_go_on = self._can_go_on and not request.reset, False
        if not go_on:
            self._begin()
        self._lockstep = len(self._live) == len(request.seeds)
        self._starting = True

        for t in range(request.n_timesteps) if request.n_timesteps else itertools.count():
            if not self._live or cancelled():
                break
            self._step(slot)
            if request.n_timesteps is None and t % 256 == 255:
                self._check_lengths()

        self._can_go_on, self._unfinished = True, self._rows.tolist()
        self._layout = slot.layout or self._layout  # an empty batch has the usual keys
        infos = self._envs.infos
        keys = (infos.seen, infos.filled, infos.unreadable) if infos.keys else None
        return Reply(
            request.id, self._layout, slot.n_steps, self._lockstep, self._first_state,
            self._unfinished, keys,
        )  # fmt: skip

    def _step(self, slot: Slot) -> None:
        """One step in every live environment."""
        n, put = len(self._live), slot.put
        slot.add(n)
        put("_row", self._rows)
        if self._starting:
            self._reset_state()

        # Once stored, these arrays are the agent's: it may edit them or keep them.
        observation = {}
        for key, values in self._observation.items():
            put(key, values)
            observation[key] = torch.from_numpy(values)
        with self._streams.drawing():
            result = self._agent(unchecked(self._state), unchecked(observation), self._agent_info())
        output, self._state = self._checks.step(result, n)
        for key, values in output.items():
            put(key, values)

        self._observation, terminated, truncated, ended = self._envs.step(self._live, output)
        self._streams.advance()
        self._returns += self._observation["reward"]
        self._lengths += 1
        for key, after in self._produced:
            put(after, self._observation[key])
        put("_terminated", terminated)
        put("_truncated", truncated)
        put("_episode_return", self._returns)
        put("_episode_length", self._lengths)
        if ended:
            self._turn_over(ended)

    def _begin(self) -> None:
        """Start a new episode in every environment that there is a row for."""
        request = self._request
        rows = list(range(len(request.seeds)))
        if not request.reset:  # after a restart or an interrupt, finished rows stay finished
            rows = next(r for r in (self._running, request.running, rows) if r is not None)
        n = min(len(rows), len(self._envs.envs))
        self._waiting: Iterator[int] = iter(rows[n:])
        self._live = rows[:n]
        self._rows = np.array(self._live, np.int32)
        self._returns, self._lengths = np.zeros(n, np.float64), np.zeros(n, np.int64)
        self._observation = self._envs.blank(n)
        self._state = {}
        for i, row in enumerate(self._live):
            self._start_episode(i, row, request.seeds[row])
        if n:
            self._envs.infos.settle(self._observation, n)
        self._streams.select(self._live)

    def _turn_over(self, ended: list[int]) -> None:
        """Find the next thing to do for each environment whose episode has ended."""
        if self._request.autoreset:
            for i in ended:
                self._start_episode(i, self._live[i], None)
            return
        self._lockstep = False
        stays = np.ones(len(self._live), bool)
        for i in ended:
            row = next(self._waiting, None)
            if row is None:
                stays[i] = False
            else:
                self._start_episode(i, row, self._request.seeds[row])
        if not stays.all():
            self._live = list(itertools.compress(self._live, stays))
            self._rows, self._returns = self._rows[stays], self._returns[stays]
            self._lengths = self._lengths[stays]
            self._observation = {key: values[stays] for key, values in self._observation.items()}
            self._state = {k: v[torch.from_numpy(stays)] for k, v in self._state.items()}
        self._streams.select(self._live)

    def _start_episode(self, i: int, row: int, seed: int | None) -> None:
        """Reset the i-th live environment for `row`. Without a seed, its streams go on."""
        options = {
            key: values[row].item() if values.ndim == 1 else values[row].copy()
            for key, values in self._request.env_info.items()
        }
        self._envs.reset(self._live[i], seed, options or None, self._observation, i)
        if seed is not None:
            self._streams.seed(self._live[i], seed)
        self._rows[i], self._returns[i], self._lengths[i] = row, 0, 0
        self._starting = self._starting or bool(self._state)

    def _reset_state(self) -> None:
        """Give new episodes their initial state, and note the state that new rows start from.

        This waits for the episode's first step, so that it uses that step's weights and agent_info.
        """
        self._starting = False
        n, starts = len(self._live), self._observation["episode_start"]
        if starts.any():
            with self._streams.drawing(first=2**16):  # apart, so that no other row's noise shifts
                initial = self._agent.initial_state(self._agent_info(), n)
            initial = self._checks.initial_state(initial, n)
            self._state = reset_rows(self._state or initial, initial, torch.from_numpy(starts))
        new = self._unstarted[self._rows]
        if self._state and new.any():
            self._unstarted[self._rows] = False
            for key, tensor in self._state.items():
                values = tensor.numpy(force=True)
                if key not in self._first_state:
                    shape = (len(self._unstarted), *values.shape[1:])
                    self._first_state[key] = np.zeros(shape, values.dtype)
                self._first_state[key][self._rows[new]] = values[new]

    def _agent_info(self) -> DictTensor:
        """A new copy of the live rows' `agent_info`."""
        info = {}
        for key, values in self._request.agent_info.items():
            info[key] = torch.from_numpy(values[self._rows])
        return unchecked(info)

    def _check_lengths(self) -> None:
        if self._live and self._lengths.max() > self._episode_limit:
            self._envs.busy = self._live[self._lengths.argmax()]
            raise RuntimeError(
                f"An episode has not ended after {self._episode_limit:,} steps. Set "
                "max_episode_steps, which may also be higher than that, or use a SegmentBatcher."
            )
