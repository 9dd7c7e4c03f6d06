"""A worker's games, whose players each have a *seat*: a place in a second record."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..data.arrays import Array, Arrays
from .env_rng import is_repeatable
from .env_state import Beginning, EnvState
from .making import check_same_spaces
from .pettingzoo_adapters import Game, Turn
from .simulator import TOO_LONG, NotRestored, Record, Simulator, called, diverged, one_number
from .spaces import write_frame

_MOST_STEPS = 100_000  # of a game whose actions are kept, so that it can be restored


class GameSimulator(Simulator):
    """The record that it is given has a place per game, and only says which are live, and end.

    Attributes:
        seats: has the place `game * n_players + player`. A seat keeps its last observation and
            output until that move's outcome is known, which is when its step is `kept`.
    """

    seats: Record

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        super().__init__(n, info_keys)
        self._games: list[Game] = []
        self._logs: dict[int, dict[str, Any]] = {}  # by game: all that it takes to play it again
        self._beginnings: dict[int, Beginning] = {}
        self._entries: Arrays = {}

    def open(self, make: Any, entropy: Sequence[int]) -> None:
        for number in range(self.n):
            self.busy = number
            self._games.append(make())
        self.busy, first = None, self._games[0]
        for game in self._games:
            check_same_spaces(*((g.observation_space, g.action_space) for g in (first, game)))
        self._describe((first.observation_space, first.action_space))
        self.schema = self.schema._replace(observed=(*self.schema.observed, ("player", "i8", ())))
        self.core, self.n_players = first.unwrapped, first.n_players
        self.states = [EnvState(game.env) for game in self._games]

    def begin(self, seed: int) -> None:
        """Nothing to do: each game gets a seed of its own in `reset`."""

    def movers(self, record: Record) -> list[int]:
        """The seats that act in the next step."""
        size = self.n_players
        return [game * size + player for game in record.envs for player in self._games[game].movers]

    def reset(self, record: Record, places: Array, seeds: Array | None, options: Arrays) -> None:
        size, turns = self.n_players, []
        for i, place in enumerate(places.tolist()):
            game, record.episode_length[place] = record.envs[place], 0
            self.seats.row[game * size : (game + 1) * size] = record.row[place] * size + np.arange(
                size
            )
            # A game has no generator that could be saved, so every reset gets a seed.
            seed = _next_seed(self._logs[game]["seed"]) if seeds is None else seeds.item(i)
            turns += self._write(
                game, self._start(game, seed, {k: v[i] for k, v in options.items()})
            )
        self._write_infos(turns)

    def step(self, record: Record) -> None:
        seats, movers = self.seats, self.movers(record)
        output = {leaf.key: seats.output[leaf.key][movers] for leaf in self.actions.leaves}
        taken = {key: seats.next_observation[key][movers] for key in self._zero_at_start[1:]}
        actions = self.actions.convert(output, taken)
        for key, values in taken.items():
            seats.next_observation[key][movers] = values
        seats.kept, turns, ended, first = np.zeros(len(seats.envs), bool), [], [], 0
        for place, number in enumerate(record.envs):
            game, log = self._games[number], self._logs[number]
            own = slice(first, first := first + len(game.movers))
            if game.n_steps < _MOST_STEPS:
                log["actions"].append({key: values[own] for key, values in output.items()})
            self.busy = number
            turns += self._write(number, game.step(actions[own]))
            ended += [] if game.movers else [place]
        self._write_infos(turns)
        record.episode_length += 1
        record.ended = np.array(ended) if ended else None

    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        games = [self._logs[game] | self._beginnings[game].state_dict() for game in record.envs]
        return {"games": games}

    def load_state_dict(
        self, state: dict[str, Any], record: Record, environments: dict[str, Any]
    ) -> None:
        saved, self.resumable = self.seats.next_observation, True
        reached = {key: rows.copy() for key, rows in saved.items()}
        for number, log, n_steps in zip(
            record.envs, state["games"], record.episode_length, strict=True
        ):
            if n_steps > len(log["actions"]):
                raise NotRestored(TOO_LONG)
            game = self._games[number]
            try:
                repeatable = is_repeatable(functools.partial(self._replay, number, log, reached))
            except Exception as error:  # such as for a move that is illegal this time
                raise diverged(game.env) from error
            finally:
                self.busy = None
            same = (repeatable or self.states[number].has_own) and all(
                rows.tobytes() == saved[key].tobytes() for key, rows in reached.items()
            )
            checksum = self._logs[number]["checksum"]  # which format version 1 did not have
            if not (same and game.movers and log.get("checksum", checksum) == checksum):
                raise diverged(game.env)
        self.infos.adopt(saved)

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        holders = (
            game.env if hasattr(game.env, name) else state.holder_of(name)
            for game, state in zip(self._games, self.states, strict=True)
        )
        return [called(getattr(holder, name), arguments, keywords) for holder in holders]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        for game, value in enumerate(values):
            self.states[game].set_attr(name, value)
            if game in self._beginnings:
                self._beginnings[game].note_set_attr(self._games[game].n_steps, name)

    def close(self) -> None:
        self.core, self.states, self._beginnings = None, [], {}
        while self._games:
            with contextlib.suppress(Exception):
                self._games.pop().close()

    def _start(self, game: int, seed: int, options: dict[str, Any]) -> Iterator[Turn]:
        self.busy, arrays = game, {key: np.asarray(value) for key, value in options.items()}
        self._logs[game] = {"seed": seed, "options": arrays, "actions": [], "checksum": 0}
        self._beginnings[game] = Beginning(self.states[game], self.resumable)
        self._note_options(game, arrays)
        own = {key: array.copy() if array.ndim else array.item() for key, array in arrays.items()}
        return self._games[game].reset(seed, own)

    def _replay(self, number: int, log: dict[str, Any], reached: Arrays) -> None:
        """Play a saved game again, and write each seat's last frame into `reached`."""
        game = self._games[number]
        self.states[number].load_state_dict(log["state"])
        turns = self._start(number, log["seed"], log["options"])
        for output in [*log["actions"], None]:
            for turn in turns:
                self._read(number, turn, reached)
            self._beginnings[number].repeat_changes(log["changes"], game.n_steps)
            if output is not None:
                unused = {k: reached[k][: len(game.movers)].copy() for k in self._zero_at_start}
                turns = game.step(self.actions.convert(output, unused))
        self._logs[number]["actions"] = log["actions"]

    def _read(self, game: int, turn: Turn, after: Arrays) -> tuple[int, float]:
        """Write a turn's frame, and add it to the game's checksum. Returns its seat and reward."""
        seat, log = game * self.n_players + turn.player, self._logs[game]
        if turn.frame is not None:
            write_frame(turn.frame, self.frames, after, seat)
        reward = turn.reward if isinstance(turn.reward, float) else one_number(turn.reward)
        if self.resumable:
            checksum = zlib.crc32(struct.pack("<id", turn.player, reward), log["checksum"])
            for leaf in self.frames if turn.frame is not None else ():
                checksum = zlib.crc32(after[leaf.key][seat].tobytes(), checksum)
            log["checksum"] = checksum
        return seat, reward

    def _write(self, game: int, turns: Iterator[Turn]) -> list[int]:
        """Put each turn into its seat's `next_observation`. Returns those seats."""
        seats, after, written = self.seats, self.seats.next_observation, []
        for turn in turns:
            seat, reward = self._read(game, turn, after)
            written.append(seat)
            if self.infos.keys:
                info = turn.info
                if "state" in self.infos.keys and "state" not in info:
                    info = {**info, "state": self._games[game].env.state()}
                self.infos.write(info, self._entries, seat, len(seats.envs))
            if turn.first:
                self._mark_start(seats, after, seat)
                after["player"][seat] = turn.player
                continue
            after["reward"][seat], after["episode_start"][seat] = reward, False
            seats.terminated[seat], seats.truncated[seat] = turn.terminated, turn.truncated
            seats.episode_return[seat] += after["reward"][seat]
            seats.episode_length[seat] += 1
            assert seats.kept is not None
            seats.kept[seat] = True
        self.busy = None
        return written

    def _write_infos(self, written: list[int]) -> None:
        if self.infos.keys:
            entries, self._entries = self.infos.settle(self._entries, len(self.seats.envs)), {}
            self.seats.make_room(entries)
            for key, values in entries.items():
                self.seats.next_observation[key][written] = values[written]


def _next_seed(seed: int) -> int:
    """Mixes 32 bits, with a step that can be undone, so that no two games share their next seed."""
    seed = (seed + 0x9E3779B9) * 0x85EBCA6B % 2**32
    return seed ^ (seed >> 15)
