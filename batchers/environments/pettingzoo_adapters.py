"""Presents PettingZoo's Parallel and AEC APIs as one stream of turns, without importing it."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Turn(NamedTuple):
    """What a player observes when it is about to move, or when the game is over for it."""

    player: int  # its index in `possible_agents`
    first: bool  # whether the player has not moved yet, so this is not the outcome of a move
    frame: Any  # `None` if the player left the game without a final observation
    reward: Any  # the sum since its last move (since the reset, if that move was its first)
    terminated: bool
    truncated: bool
    info: Any


class Game:
    """One PettingZoo environment. Its arrays may be reused: read each `Turn` before the next.

    Attributes:
        movers: the indices of the players who act in the next step. Empty once the game is over.
        n_steps: the number of steps in the game so far.
    """

    def __init__(self, env: Any, limit: int | None) -> None:
        self.env, self.unwrapped, self._limit = env, env.unwrapped, limit
        self._names = list(env.possible_agents)
        self._players = {name: player for player, name in enumerate(self._names)}
        self.n_players = len(self._names)
        self.observation_space = self._common_space("observation", "pad_observations_v0")
        self.action_space = self._common_space("action", "pad_action_space_v0")
        self.movers: list[int] = []

    def reset(self, seed: int, options: dict[str, Any] | None) -> Iterator[Turn]:
        """Start a game. Yields the turns of the players who move first."""
        self.movers, self.n_steps = [], 0
        self._waiting: dict[Any, None] = {}  # the players whose last move has no outcome yet
        self._rewards: dict[Any, Any] = {}
        yield from self._begin(self.env.reset(seed=seed, **{"options": options} if options else {}))
        if not self.movers:
            raise ValueError(f"{self.env} has no agent to move after its reset. Give it one.")

    def step(self, actions: list[Any]) -> Iterator[Turn]:
        """Take an action for each of `movers`. Yields the turns that follow."""
        named = {self._names[player]: a for player, a in zip(self.movers, actions, strict=True)}
        self._waiting |= dict.fromkeys(named)
        self.movers, self.n_steps = [], self.n_steps + 1
        return self._play(named)

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _begin(self, result: Any) -> Iterator[Turn]:
        raise NotImplementedError

    def _play(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        raise NotImplementedError

    def _add_rewards(self, rewards: dict[Any, Any]) -> None:
        for name, reward in rewards.items():
            self._rewards[name] = self._rewards.get(name, 0.0) + reward

    def _turn(
        self, name: Any, frame: Any, terminated: bool, truncated: bool, info: Any
    ) -> Iterator[Turn]:
        player, truncated = self._players[name], truncated or self.n_steps == self._limit
        if not (terminated or truncated):
            self.movers.append(player)
        if name in self._waiting:
            del self._waiting[name]
            reward = self._rewards.pop(name, 0.0)
            yield Turn(player, False, frame, reward, bool(terminated), bool(truncated), info)
        elif not (terminated or truncated):
            yield Turn(player, True, frame, 0.0, False, False, info)

    def _common_space(self, kind: str, wrapper: str) -> Any:
        first, *others = (getattr(self.env, f"{kind}_space")(name) for name in self._names)
        for name, other in zip(self._names[1:], others, strict=True):
            if other != first:
                raise ValueError(
                    f"One agent controls every player, but the {kind} space of "
                    f'"{self._names[0]}" is {first}, and that of "{name}" is {other}. Pad them '
                    f"to a common space with SuperSuit, supersuit.{wrapper}(env), or train ppo "
                    "with teams."
                )
        return first


class ParallelGame(Game):
    """The Parallel API: all players who are still in the game move at every step."""

    def _begin(self, result: Any) -> Iterator[Turn]:
        return self._turns(result[0], {}, {}, result[1])

    def _play(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        frames, rewards, terminations, truncations, infos = self.env.step(actions)
        self._add_rewards(rewards)
        return self._turns(frames, terminations, truncations, infos)

    def _turns(
        self, frames: Any, terminations: Any, truncations: Any, infos: Any
    ) -> Iterator[Turn]:
        present = set(self.env.agents)
        for name in self._names:
            if name in present or name in self._waiting:
                truncated = truncations.get(name, False)
                terminated = terminations.get(name, False) or not (name in present or truncated)
                frame = frames.get(name) if terminated or truncated else frames[name]
                yield from self._turn(name, frame, terminated, truncated, infos.get(name, {}))


class TurnBasedGame(Game):
    """The AEC API: one player moves at each step, and the others observe on their own turns."""

    def _begin(self, result: Any) -> Iterator[Turn]:
        return self._turns()

    def _play(self, actions: dict[Any, Any]) -> Iterator[Turn]:
        self.env.step(*actions.values())
        self._add_rewards(self.env.rewards)
        return self._turns()

    def _turns(self) -> Iterator[Turn]:
        while self.env.agents and self.n_steps != self._limit:
            yield from self._turn_of(self.env.agent_selection)
            if self.movers:
                return
            self._remove_finished_player()
        for name in list(self._waiting):
            yield from self._turn_of(name)

    def _remove_finished_player(self) -> None:
        """Call `step(None)`, as PettingZoo requires. A wrapper may play other moves during it."""
        before = dict(getattr(self.env, "_cumulative_rewards", {}))  # what `last()` reports
        self.env.step(None)
        # Some games keep the last move's `rewards` unchanged, and they must not count twice.
        after = getattr(self.env, "_cumulative_rewards", {})
        paid = [name for name in after if np.any(after[name] != before.get(name, 0))]
        self._add_rewards({name: self.env.rewards.get(name, 0.0) for name in paid})

    def _turn_of(self, name: Any) -> Iterator[Turn]:
        env = self.env
        if name not in env.agents:
            return self._turn(name, None, True, False, {})
        ends = env.terminations[name], env.truncations[name]
        return self._turn(name, env.observe(name), *ends, env.infos[name])


def as_game(env: Any, limit: int | None) -> Game | None:
    """Wrap a PettingZoo `env` as a game of at most `limit` steps; `None` for any other `env`."""
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return None
    if isinstance(env, pettingzoo.ParallelEnv):
        return ParallelGame(env, limit)
    return TurnBasedGame(env, limit) if isinstance(env, pettingzoo.AECEnv) else None
