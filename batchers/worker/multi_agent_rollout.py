"""The step loop for games of several players, in which a row is one player's own moves.

The schedule deals with whole games, as it does with environments. The agent is called for the seats
whose turn it is, and a move is stored when its outcome is known: at the player's next turn, or at
the game's end. Until then it waits in its seat, from one request to the next if need be.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.random_streams import Streams
from ..data.arrays import Array, Arrays
from ..data.schema import Schema
from ..environments.multi_agent import GameSimulator
from ..environments.simulator import NotRestored
from .agent_checks import AgentChecks
from .compiled_policy import CompiledPolicy
from .eager_policy import Policy
from .messages import Reply, Request, Setup
from .record import Record
from .reset_options import OptionTracker
from .schedule import Schedule
from .slot import Slot

_GAMES = Schema((("episode_start", "?", ()),), (), ())  # a record of games observes nothing


class GameRollout:
    """As `Rollout`. A request's seeds and `env_info` are per game, its `agent_info` per row."""

    def __init__(self, setup: Setup, simulator: GameSimulator) -> None:
        self.simulator, n_seats = simulator, simulator.n * simulator.n_players
        self.record = Record(_GAMES)
        self.seats = simulator.seats = Record(simulator.schema)
        self.seats.clear(list(range(n_seats)))
        self.streams = Streams(n_seats, setup.device)
        by_game = _StreamsByGame(self.streams, simulator.n_players)
        self.schedule = Schedule(simulator, by_game, setup.episode_limit)
        checks = AgentChecks(simulator.actions.leaves, (*simulator.infos.columns, "player"))
        self.policy = (CompiledPolicy if setup.compile else Policy)(setup, checks, self.streams)
        self._acting = Record(simulator.schema)  # copies of the seats that move
        self._before: dict[str, Tensor] = {}  # each seat's state before its last move

    def begin(self, request: Request, slot: Slot, cancelled: Callable[[], bool]) -> None:
        """Get every part ready for `request`."""
        self.schedule.begin(request, self.record, cancelled)
        self.policy.begin(request)
        self._options = OptionTracker(self.simulator, self.record, request.env_info)
        n_rows = len(request.seeds) * self.simulator.n_players
        self._first_state: Arrays = {}
        self._unstarted, self._lockstep = np.ones(n_rows, bool), self.schedule.lockstep
        slot.clear(self.seats.schema, n_rows * (request.n_timesteps or 1))

    def play(self, request: Request, slot: Slot) -> Reply:
        """Write the moves of the request that has begun into `slot`."""
        record, schedule = self.record, self.schedule
        with self.streams:
            while schedule.wants_steps():
                self._act(self.simulator.movers(record))
                self.simulator.step(record)
                self._store(slot)
                self._options.note_ends(record, slot)
                schedule.advance(record)
        return Reply(
            id=request.id,
            schema=slot.schema,
            n_steps=slot.n_steps,
            lockstep=self._lockstep and schedule.lockstep,
            first_state=self._first_state,
            running=schedule.finish(record),
            missing_keys=self.simulator.infos.report(),
            inherited=self._options.inherited(slot),
        )

    def state_dict(self) -> dict[str, Any]:
        """Where the games stand between two requests, with the moves that wait."""
        state = {"schedule": self.schedule.state_dict(), "streams": self.streams.state_dict()}
        if self.schedule.can_go_on and self.record.envs:
            state["simulator"] = self.simulator.state_dict(self.record, None)
            state["record"], state["seats"] = self.record.state_dict(), self.seats.state_dict()
            state["waiting"] = {"output": self.seats.output, "next": self.seats.next_observation}
            state["before"] = {key: rows.numpy(force=True) for key, rows in self._before.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Go on from `state`. Returns the reason, if the games have to start afresh instead."""
        problem, device = None, self.streams.device
        self.streams.load_state_dict(state["streams"])
        self._acting.clear([])
        self.record.clear([])
        if "record" in state:
            seats = self.seats = self.simulator.seats = Record.from_state_dict(state["seats"])
            seats.write_output(state["waiting"]["output"])
            for key, values in state["waiting"]["next"].items():
                seats.next_observation[key][...] = values
            self.policy.adopt_state(seats)
            self._before = {k: torch.from_numpy(v).to(device) for k, v in state["before"].items()}
            try:
                games = Record.from_state_dict(state["record"])
                self.simulator.load_state_dict(state["simulator"], games, state["environments"])
                self.record = games
            except NotRestored as error:
                problem = str(error)
        self.schedule.load_state_dict(state["schedule"], restored=problem is None)
        return problem

    def _act(self, movers: list[int]) -> None:
        """Have the agent move in these seats, from what their last turns showed them."""
        seats, acting, places = self.seats, self._acting, np.array(movers)
        if acting.schema is not seats.schema or len(movers) != len(acting.envs):
            acting.schema = seats.schema
            acting.clear([-1] * len(movers))
        if movers != acting.envs:
            self.streams.select(movers)
        acting.envs, acting.bytes[...] = movers, seats.bytes[places]
        acting.carry_over()
        index = torch.from_numpy(places)
        acting.state = seats.state and {key: rows[index] for key, rows in seats.state.items()}
        self.policy.start_episodes(acting)
        before = {key: rows.clone() for key, rows in (acting.state or {}).items()}
        self.policy.act(acting)

        if acting.schema is not seats.schema:  # the first outputs have added their columns
            seats.change(acting.schema)
        seats.bytes[places] = acting.bytes
        if seats.state is None:
            blank = {k: v.new_zeros(len(seats.envs), *v.shape[1:]) for k, v in before.items()}
            seats.state, self._before = blank, {key: rows.clone() for key, rows in blank.items()}
        for key, rows in (acting.state or {}).items():
            seats.state[key][index], self._before[key][index] = rows, before[key]

    def _store(self, slot: Slot) -> None:
        """Store the moves whose outcome has come, and the state that each row begins from."""
        seats = self.seats
        assert seats.kept is not None
        slot.append(seats)
        self._lockstep = self._lockstep and bool(seats.kept.all())
        if self._before:
            kept = np.flatnonzero(seats.kept)
            new = kept[self._unstarted[seats.row[kept]]]
            self._unstarted[seats.row[new]] = False
            for key, rows in self._before.items():
                values = rows[torch.from_numpy(new)].numpy(force=True)
                if key not in self._first_state:
                    shape = (len(self._unstarted), *values.shape[1:])
                    self._first_state[key] = np.zeros(shape, values.dtype)
                self._first_state[key][seats.row[new]] = values


class _StreamsByGame:
    """What the schedule takes for the streams: a game's seed gives one to each of its seats."""

    def __init__(self, streams: Streams, n_players: int) -> None:
        self._streams, self._players = streams, np.arange(n_players)

    def seed(self, games: list[int], seeds: Array) -> None:
        seats = np.add.outer(len(self._players) * np.array(games), self._players)
        own = np.add.outer(seeds, self._players.astype(np.uint64) << np.uint64(40))
        self._streams.seed(seats.ravel().tolist(), own.ravel())

    def select(self, games: list[int]) -> None:
        self._streams.select(self._streams.live)  # which forgets the numbers computed ahead
