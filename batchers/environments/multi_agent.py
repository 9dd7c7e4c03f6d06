"""A worker's multi-agent (PettingZoo) games, with one record entry for each player of each game."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..data.arrays import Array, Arrays
from .env_rng import is_repeatable
from .env_state import EnvState, EpisodeStart
from .making import check_same_spaces
from .pettingzoo_adapters import Game, Turn
from .simulator import (
    TOO_LONG,
    NotRestored,
    Record,
    Simulator,
    call_or_get,
    diverged,
    reset_options,
    scalar_reward,
)
from .spaces import write_frame

_MAX_LOGGED_STEPS = 100_000  # a longer game's actions are not kept, so it cannot be restored


class GameSimulator(Simulator):
    """Steps n multi-agent games. A *seat* is one player in one game.

    The `record` that the methods receive has one entry per game, and only tracks which games are
    running and which have ended. Observations, actions and rewards are in `seats`.

    Attributes:
        seats: a second record, with one entry per seat, at the index `game * n_players + player`. A
            seat holds its last observation and output until the outcome of that move is known. Only
            then is its step marked as `kept`, that is, to be stored.
    """

    seats: Record

    def __init__(self, n: int, info_keys: Sequence[str]) -> None:
        super().__init__(n, info_keys)
        self._games: list[Game] = []
        self._logs: dict[int, dict[str, Any]] = {}  # by game: everything needed to replay it
        self._starts: dict[int, EpisodeStart] = {}
        self._entries: Arrays = {}

    def open(self, make: Any, entropy: Sequence[int]) -> None:
        for number in range(self.n):
            self.busy = number
            self._games.append(make())
        self.busy, first = None, self._games[0]
        for game in self._games:
            check_same_spaces(*((g.observation_space, g.action_space) for g in (first, game)))
        self._set_spaces((first.observation_space, first.action_space))
        self.schema = self.schema._replace(observed=(*self.schema.observed, ("player", "i8", ())))
        self.core, self.n_players = first.unwrapped, first.n_players
        self.states = [EnvState(game.env) for game in self._games]

    def begin(self, seed: int) -> None:
        """Nothing to do: each game gets its own seed in `reset`."""

    def movers(self, record: Record) -> list[int]:
        """The indices in `seats` of the players that act in the next step."""
        size = self.n_players
        return [game * size + player for game in record.envs for player in self._games[game].movers]

    def reset(self, record: Record, indices: Array, seeds: Array | None, options: Arrays) -> None:
        size, turns = self.n_players, []
        for i, index in enumerate(indices.tolist()):
            game, record.episode_length[index] = record.envs[index], 0
            rows = record.row[index] * size + np.arange(size)
            self.seats.row[game * size : (game + 1) * size] = rows
            # PettingZoo has no standard generator that could be saved, so every reset gets a seed.
            seed = _next_seed(self._logs[game]["seed"]) if seeds is None else seeds.item(i)
            turns += self._write(
                game, self._start(game, seed, {k: v[i, ...] for k, v in options.items()})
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
        for index, number in enumerate(record.envs):
            game, log = self._games[number], self._logs[number]
            rows = slice(first, first := first + len(game.movers))
            if game.n_steps < _MAX_LOGGED_STEPS:
                log["actions"].append({key: values[rows] for key, values in output.items()})
            self.busy = number
            turns += self._write(number, game.step(actions[rows]))
            ended += [] if game.movers else [index]
        self._write_infos(turns)
        record.episode_length += 1
        record.ended = np.array(ended) if ended else None

    def state_dict(self, record: Record, steps: list[Arrays] | None) -> dict[str, Any]:
        games = [self._logs[game] | self._starts[game].state_dict() for game in record.envs]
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
            except Exception as error:  # for example, a move that is now illegal
                raise diverged(game.env) from error
            finally:
                self.busy = None
            same = (repeatable or self.states[number].has_state_dict) and all(
                rows.tobytes() == saved[key].tobytes() for key, rows in reached.items()
            )
            checksum = self._logs[number]["checksum"]  # format version 1 has none
            if not (same and game.movers and log.get("checksum", checksum) == checksum):
                raise diverged(game.env)
        self.infos.adopt_layout(saved)

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        holders = (
            game.env if hasattr(game.env, name) else state.holder_of(name)
            for game, state in zip(self._games, self.states, strict=True)
        )
        return [call_or_get(getattr(holder, name), arguments, keywords) for holder in holders]

    def set_attr(self, record: Record, name: str, values: list[Any]) -> None:
        for game, value in enumerate(values):
            self.states[game].set_attr(name, value)
            if game in self._starts:
                self._starts[game].note_set_attr(self._games[game].n_steps, name)

    def close(self) -> None:
        self.core, self.states, self._starts = None, [], {}
        while self._games:
            with contextlib.suppress(Exception):
                self._games.pop().close()

    def _start(self, game: int, seed: int, options: dict[str, Any]) -> Iterator[Turn]:
        self.busy, arrays = game, {key: np.asarray(value) for key, value in options.items()}
        self._logs[game] = {"seed": seed, "options": arrays, "actions": [], "checksum": 0}
        self._starts[game] = EpisodeStart(self.states[game], self.resumable)
        self._note_options(game, arrays)
        return self._games[game].reset(seed, reset_options(arrays))

    def _replay(self, number: int, log: dict[str, Any], reached: Arrays) -> None:
        """Replay a saved game, and write each seat's last frame into `reached`."""
        game = self._games[number]
        self.states[number].load_state_dict(log["state"])
        turns = self._start(number, log["seed"], log["options"])
        for output in [*log["actions"], None]:
            for turn in turns:
                self._read(number, turn, reached)
            self._starts[number].repeat_changes(log["changes"], game.n_steps)
            if output is not None:
                unused = {k: reached[k][: len(game.movers)].copy() for k in self._zero_at_start}
                turns = game.step(self.actions.convert(output, unused))
        self._logs[number]["actions"] = log["actions"]

    def _read(self, game: int, turn: Turn, after: Arrays) -> tuple[int, float]:
        """Write a turn's frame, and add it to the game's checksum. Returns its seat and reward."""
        seat, log = game * self.n_players + turn.player, self._logs[game]
        if turn.frame is not None:
            write_frame(turn.frame, self.frames, after, seat)
        reward = turn.reward if isinstance(turn.reward, float) else scalar_reward(turn.reward)
        if self.resumable:
            checksum = zlib.crc32(struct.pack("<id", turn.player, reward), log["checksum"])
            for leaf in self.frames if turn.frame is not None else ():
                checksum = zlib.crc32(after[leaf.key][seat].tobytes(), checksum)
            log["checksum"] = checksum
        return seat, reward

    def _write(self, game: int, turns: Iterator[Turn]) -> list[int]:
        """Write each turn into its seat's `next_observation`. Returns those seats' indices."""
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
            entries, self._entries = (
                self.infos.fill_columns(self._entries, len(self.seats.envs)),
                {},
            )
            self.seats.make_room(entries)
            for key, values in entries.items():
                self.seats.next_observation[key][written] = values[written]


def _next_seed(seed: int) -> int:
    """An invertible mix of 32 bits, so that no two games get the same next seed."""
    seed = (seed + 0x9E3779B9) * 0x85EBCA6B % 2**32
    return seed ^ (seed >> 15)
