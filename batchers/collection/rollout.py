"""The rollout loop. Both batchers and every back end play their steps here."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..agent import Agent, reset_rows
from ..data.dict_tensor import DictTensor, unchecked
from ..environments.envs import Envs
from ..environments.spaces import Array, Arrays
from ..streams import Streams
from .checks import AgentChecks
from .messages import Layout, Reply, Request
from .slot import Slot

_ONE = np.array(1)  # NumPy adds an array faster than it does a Python int


class Rollout:
    """Plays requests in one worker's environments, and remembers where their episodes stand.

    Each *live* environment fills one row of the request. When its episode ends, it stays on that
    row (`autoreset`), or takes the next row that waits, or leaves. Arrays and the agent's state
    hold one entry per live environment, so an agent never sees a finished one.

    A vector environment steps all its members or none. Those that would leave stay live as
    *spares*: the agent plays on in them, and their steps are not kept.
    """

    def __init__(self, agent: Agent, envs: Envs, episode_limit: int, device: torch.device) -> None:
        self._agent, self._envs, self._episode_limit = agent, envs, episode_limit
        self._tensor: Callable[[Array], Tensor] = torch.from_numpy
        if device.type != "cpu":
            self._tensor = lambda values: torch.from_numpy(values).to(device)
        self._device = device
        self._checks = AgentChecks(envs.actions.leaves, envs.infos.keys)
        self._streams = Streams(envs.n, device)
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
        self._request, n_rows = request, len(request.seeds)
        self._first_state: Arrays = {}
        self._unstarted = np.ones(n_rows, bool)  # rows without a first state yet
        slot.clear(n_rows * (request.n_timesteps or 1))
        if request.id != self._asked:  # else it comes again, and what it played was never seen
            self._asked, self._running = request.id, self._unfinished
        else:
            self._can_go_on = False
        go_on, self._can_go_on = self._can_go_on and not request.reset, False
        if not go_on:
            self._begin()
        self._lockstep = len(self._live) == n_rows
        self._starting |= bool(self._state)

        t = 0
        with self._streams:
            while t != request.n_timesteps and self._live and not cancelled():
                t += self._step(slot)
                if request.n_timesteps is None and t % 256 == 0:
                    self._check_lengths()

        running = self._rows if self._needed is None else self._rows[self._needed]
        self._can_go_on, self._unfinished = True, running.tolist()
        self._layout = slot.layout or self._layout  # an empty batch has the usual keys
        infos = self._envs.infos
        keys = (infos.seen, infos.filled, infos.unreadable) if infos.keys else None
        return Reply(
            request.id, self._layout, slot.n_steps, self._lockstep, self._first_state,
            self._unfinished, keys,
        )  # fmt: skip

    def _step(self, slot: Slot) -> bool:
        """One step in every live environment. Returns whether any of them was kept."""
        n, resetting, kept = len(self._live), self._envs.resetting, self._needed
        if resetting is not None:
            kept = np.ones(n, bool) if kept is None else kept.copy()
            kept[resetting] = False
        if self._starting:
            self._reset_state(kept)

        slot.add(n)
        slot.put(self._observation)
        # Once stored, these arrays are the agent's: it may edit them or keep them.
        observation = {}
        for key, values in self._observation.items():
            observation[key] = self._tensor(values)
        self._streams.begin_draws()
        result = self._agent(unchecked(self._state), unchecked(observation), self._agent_info())
        self._streams.advance()
        step, self._state = self._checks.step(result, n)

        self._observation, terminated, truncated, ended = self._envs.step(self._live, step)
        self._returns += self._observation["reward"]
        self._lengths += _ONE
        for key, after in self._produced:
            step[after] = self._observation[key]
        step["_row"], step["_terminated"], step["_truncated"] = self._rows, terminated, truncated
        step["_episode_return"], step["_episode_length"] = self._returns, self._lengths
        slot.put(step)

        if resetting is not None:  # these episodes start only now
            self._lengths[resetting] = 0
            self._starting = bool(self._state)
        if kept is not None:
            self._lockstep, n = False, slot.keep(kept)
        if ended is not None:
            self._turn_over(ended)
        return n > 0

    def _begin(self) -> None:
        """Start a new episode in every environment that there is a row for."""
        request, envs = self._request, self._envs
        listed = list(range(len(request.seeds)))
        if not request.reset:  # after a restart or an interrupt, finished rows stay finished
            listed = next(r for r in (self._running, request.running, listed) if r is not None)
        rows, self._waiting = np.split(np.array(listed, np.int32), [envs.n])
        self._seeds = np.array(request.seeds, np.uint64)
        self._live = rows.tolist() if envs.can_pause else list(range(envs.n))
        n = len(self._live)
        self._rows = np.zeros(n, np.int32)
        self._needed: Array | None = None  # bool [n], false for spares, once there are any
        self._returns, self._lengths = np.zeros(n, np.float64), np.zeros(n, np.int64)
        self._observation, self._state = envs.begin(n, request.seeds[0]), {}
        places = np.arange(n) if envs.can_pause else rows
        self._start_episodes(places, rows)
        self._leave(np.setdiff1d(np.arange(n), places, assume_unique=True))
        if n:
            envs.infos.settle(self._observation, n)
        self._starting = True

    def _turn_over(self, ended: Array) -> None:
        """Find the next thing to do for each environment whose episode has ended."""
        if self._request.autoreset:
            self._start_episodes(ended)
            return
        self._lockstep = False
        rows, self._waiting = self._waiting[: len(ended)], self._waiting[len(ended) :]
        self._start_episodes(ended[: len(rows)], rows)
        self._leave(ended[len(rows) :])

    def _start_episodes(self, places: Array, rows: Array | None = None) -> None:
        """Reset some of the live environments: for new `rows`, or to go on with their streams."""
        if not len(places):
            return
        seeds = None
        if rows is not None:
            self._rows[places], seeds = rows, self._seeds[rows]
            self._streams.seed([self._live[i] for i in places.tolist()], seeds)
            self._streams.select(self._live)
        options = {k: values[self._rows[places]] for k, values in self._request.env_info.items()}
        self._envs.reset(self._live, places, seeds, options, self._observation)
        self._returns[places] = self._lengths[places] = 0
        self._starting = bool(self._state)

    def _leave(self, places: Array) -> None:
        """Take some of the live environments out of the batch, since no row needs them."""
        if not len(places):
            return
        needed = np.ones(len(self._live), bool) if self._needed is None else self._needed
        needed[places] = False
        stays = needed.nonzero()[0]
        if len(stays) and not self._envs.can_pause:
            self._needed = needed
            self._start_episodes(places)
            return
        self._live, self._needed = [self._live[i] for i in stays.tolist()], None
        self._rows, self._returns = self._rows[stays], self._returns[stays]
        self._lengths = self._lengths[stays]
        self._observation = {key: values[stays] for key, values in self._observation.items()}
        self._state = {key: tensor[self._tensor(stays)] for key, tensor in self._state.items()}
        self._streams.select(self._live)

    def _reset_state(self, kept: Array | None) -> None:
        """Give new episodes their initial state, and note the state that new rows start from.

        This waits for the episode's first step, so that it uses that step's weights and agent_info.
        """
        self._starting = False
        n, starts = len(self._live), self._observation["episode_start"]
        if np.count_nonzero(starts):
            self._streams.begin_draws(first=2**16)  # apart, so that no other row's noise shifts
            initial = self._agent.initial_state(self._agent_info(), n)
            initial = self._checks.initial_state(initial, n)
            initial = {key: tensor.to(self._device) for key, tensor in initial.items()}
            self._state = reset_rows(self._state or initial, initial, self._tensor(starts))
        if self._state and np.count_nonzero(self._unstarted):
            new = self._unstarted[self._rows]
            self._note_first_state(new if kept is None else new & kept)

    def _note_first_state(self, new: Array) -> None:
        """Keep the state of the live environments that start a row now: `new`, bool `[n]`."""
        rows = self._rows[new]
        self._unstarted[rows] = False
        for key, tensor in self._state.items():
            values = tensor.numpy(force=True)
            if key not in self._first_state:
                shape = (len(self._unstarted), *values.shape[1:])
                self._first_state[key] = np.zeros(shape, values.dtype)
            self._first_state[key][rows] = values[new]

    def _agent_info(self) -> DictTensor:
        """A new copy of the live rows' `agent_info`."""
        info = {}
        for key, values in self._request.agent_info.items():
            info[key] = self._tensor(values[self._rows])
        return unchecked(info)

    def _check_lengths(self) -> None:
        lengths = self._lengths if self._needed is None else self._lengths * self._needed
        if self._live and lengths.max() > self._episode_limit:
            self._envs.busy = self._live[lengths.argmax()]
            raise RuntimeError(
                f"An episode has not ended after {self._episode_limit:,} steps. Set "
                "max_episode_steps, which may also be higher than that, or use a SegmentBatcher."
            )
