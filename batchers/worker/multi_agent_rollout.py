"""The step loop for multi-agent games, in which a row of the batch holds one player's moves.

The schedule starts and ends whole games, as it does single-agent environments. The agent is called
only for the players whose turn it is. A move is stored once its outcome is known, which is at that
player's next turn or at the end of the game. Until then the move stays in the record of the
players, if necessary from one request to the next.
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

_GAME_SCHEMA = Schema((("episode_start", "?", ()),), (), ())  # a game itself has no observation


class GameRollout:
    """The multi-agent counterpart of `Rollout`.

    A request has one seed and one `env_info` per game, but one `agent_info` per player.

    Attributes:
        record: has one entry per game, and only tracks which games are running and which end.
        players: has one entry per player of each game, at `game * n_players + player`. It holds the
            observations and outputs. The simulator and the saved state call it `seats`.
    """

    def __init__(self, setup: Setup, simulator: GameSimulator) -> None:
        self.simulator, total_players = simulator, simulator.n * simulator.n_players
        self.record = Record(_GAME_SCHEMA)
        self.players = simulator.seats = Record(simulator.schema)
        self.players.clear(list(range(total_players)))
        self.streams = Streams(total_players, setup.device)
        by_game = _StreamsByGame(self.streams, simulator.n_players)
        self.schedule = Schedule(simulator, by_game, setup.episode_limit)
        checks = AgentChecks(simulator.actions.leaves, (*simulator.infos.columns, "player"))
        self.policy = (CompiledPolicy if setup.compile else Policy)(setup, checks, self.streams)
        self._acting = Record(simulator.schema)  # a copy of the entries of the players who move
        self._state_before_move: dict[str, Tensor] = {}  # the agent's state, per player

    def begin(self, request: Request, slot: Slot, cancelled: Callable[[], bool]) -> None:
        """Prepare the schedule, the policy and the slot for `request`."""
        self.schedule.begin(request, self.record, cancelled)
        self.policy.begin(request)
        self._options = OptionTracker(self.simulator, self.record, request.env_info)
        n_rows = len(request.seeds) * self.simulator.n_players
        self._first_state: Arrays = {}
        self._unstarted, self._lockstep = np.ones(n_rows, bool), self.schedule.lockstep
        slot.clear(self.players.schema, n_rows * (request.n_timesteps or 1))

    def play(self, request: Request, slot: Slot) -> Reply:
        """Play the request that `begin` prepared, and write its moves into `slot`."""
        record, schedule = self.record, self.schedule
        with self.streams:
            while schedule.wants_steps():
                self._act(self.simulator.movers(record))
                self.simulator.step(record)
                self._store_moves(slot)
                self._options.track_episode_ends(record, slot)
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
        """The state of the games between two requests, including moves that await their outcome."""
        state = {"schedule": self.schedule.state_dict(), "streams": self.streams.state_dict()}
        if self.schedule.can_continue and self.record.envs:
            state["simulator"] = self.simulator.state_dict(self.record, None)
            state["record"], state["seats"] = self.record.state_dict(), self.players.state_dict()
            state["waiting"] = {
                "output": self.players.output,
                "next": self.players.next_observation,
            }
            state["before"] = {
                key: rows.numpy(force=True) for key, rows in self._state_before_move.items()
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Resume from `state`. If the games cannot be restored, return the reason."""
        problem, device = None, self.streams.device
        self.streams.load_state_dict(state["streams"])
        self._acting.clear([])
        self.record.clear([])
        if "record" in state:
            players = self.players = self.simulator.seats = Record.from_state_dict(state["seats"])
            players.write_output(state["waiting"]["output"])
            for key, values in state["waiting"]["next"].items():
                players.next_observation[key][...] = values
            self.policy.restore_state(players)
            self._state_before_move = {
                k: torch.from_numpy(v).to(device) for k, v in state["before"].items()
            }
            try:
                games = Record.from_state_dict(state["record"])
                self.simulator.load_state_dict(state["simulator"], games, state["environments"])
                self.record = games
            except NotRestored as error:
                problem = str(error)
        self.schedule.load_state_dict(state["schedule"], restored=problem is None)
        return problem

    def _act(self, movers: list[int]) -> None:
        """Run the agent for the players in `movers`, each on its latest observation."""
        players, acting, indices = self.players, self._acting, np.array(movers)
        if acting.schema is not players.schema or len(movers) != len(acting.envs):
            acting.schema = players.schema
            acting.clear([-1] * len(movers))
        if movers != acting.envs:
            self.streams.select(movers)
        acting.envs, acting.bytes[...] = movers, players.bytes[indices]
        acting.carry_over()
        tensor_indices = torch.from_numpy(indices)
        acting.state = players.state and {
            key: rows[tensor_indices] for key, rows in players.state.items()
        }
        self.policy.start_episodes(acting)
        before = {key: rows.clone() for key, rows in (acting.state or {}).items()}
        self.policy.act(acting)

        if acting.schema is not players.schema:  # the first outputs have added their columns
            players.change_schema(acting.schema)
        players.bytes[indices] = acting.bytes
        if players.state is None:
            zeros = {k: v.new_zeros(len(players.envs), *v.shape[1:]) for k, v in before.items()}
            players.state = zeros
            self._state_before_move = {key: rows.clone() for key, rows in zeros.items()}
        for key, rows in (acting.state or {}).items():
            players.state[key][tensor_indices] = rows
            self._state_before_move[key][tensor_indices] = before[key]

    def _store_moves(self, slot: Slot) -> None:
        """Store the moves whose outcome is now known, and the state that each row starts from."""
        players = self.players
        assert players.kept is not None
        slot.append(players)
        self._lockstep = self._lockstep and bool(players.kept.all())
        if self._state_before_move:
            kept = np.flatnonzero(players.kept)
            new = kept[self._unstarted[players.row[kept]]]
            self._unstarted[players.row[new]] = False
            for key, rows in self._state_before_move.items():
                if key in self.policy.left_out:
                    continue
                values = rows[torch.from_numpy(new)].numpy(force=True)
                if key not in self._first_state:
                    shape = (len(self._unstarted), *values.shape[1:])
                    self._first_state[key] = np.zeros(shape, values.dtype)
                self._first_state[key][players.row[new]] = values


class _StreamsByGame:
    """Lets the schedule seed a game, by deriving a seed for each of its players' random streams."""

    def __init__(self, streams: Streams, n_players: int) -> None:
        self._streams, self._player_indices = streams, np.arange(n_players)

    def seed(self, games: list[int], seeds: Array) -> None:
        indices = np.add.outer(len(self._player_indices) * np.array(games), self._player_indices)
        player_seeds = np.add.outer(seeds, self._player_indices.astype(np.uint64) << np.uint64(40))
        self._streams.seed(indices.ravel().tolist(), player_seeds.ravel())

    def select(self, games: list[int]) -> None:
        self._streams.select(self._streams.live)  # this discards the precomputed random numbers
