"""Environments so small that their values can be worked out on paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Move:
    """What an action does. Of several states in `to`, one is drawn."""

    reward: float
    to: Sequence[int]
    terminates: bool = False


@dataclass(frozen=True)
class Probe:
    moves: Sequence[Sequence[Move]]  # by state and action
    gamma: float
    starts: Sequence[int] = (0,)
    limit: int | None = None  # the step that is truncated


class ProbeEnv(gym.Env[Any, Any]):
    """Plays a probe. It shows a state as its number, or as a row of zeros with one 1."""

    def __init__(self, probe: Probe, one_hot: bool) -> None:
        n_states = len(probe.moves)
        self._probe, self._one_hot = probe, one_hot
        self._rows = np.eye(n_states, dtype=np.float32)
        self._state = self._steps = 0
        self.action_space = gym.spaces.Discrete(len(probe.moves[0]))
        self.observation_space = (
            gym.spaces.Box(0, 1, (n_states,)) if one_hot else gym.spaces.Discrete(n_states)
        )

    def show(self, state: int) -> Any:
        return self._rows[state].copy() if self._one_hot else state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._state, self._steps = self._draw(self._probe.starts), 0
        return self.show(self._state), {}

    def step(self, action: int) -> Any:
        move = self._probe.moves[self._state][action]
        self._state, self._steps = self._draw(move.to), self._steps + 1
        truncated = self._steps == self._probe.limit
        return self.show(self._state), float(move.reward), move.terminates, truncated, {}

    def _draw(self, states: Sequence[int]) -> int:
        return states[int(self.np_random.random() * len(states))] if states[1:] else states[0]


def _end(reward: float, shows: int = 0) -> Move:
    """A last step. It shows a state that has a value, so that a bootstrap from it is noticed."""
    return Move(reward, [shows], terminates=True)


def _whatever_the_action(*moves: Move) -> list[list[Move]]:
    return [[move, move] for move in moves]


# No single number is right for a whole stage, so a constant passes none.
REWARD = Probe(_whatever_the_action(_end(2)), gamma=0.75)
OTHER_REWARD = Probe(_whatever_the_action(_end(1)), gamma=0.75)
OBSERVATION = Probe(_whatever_the_action(_end(-1, shows=1), _end(1)), gamma=0.75, starts=(0, 1))
DISCOUNT = Probe(_whatever_the_action(Move(0, [1]), Move(0, [2]), _end(2)), gamma=0.6)
NEGATIVE = Probe(_whatever_the_action(Move(0, [1]), Move(0, [2]), _end(-2)), gamma=0.6)
CHANCE = Probe(_whatever_the_action(Move(0, [1, 2]), _end(1), _end(-1)), gamma=0.9)
TRUNCATION = Probe(
    _whatever_the_action(Move(-2, [1]), Move(1, [1]), Move(-2, [3]), _end(1, shows=3)),
    gamma=0.5,
    starts=(0, 2),
    limit=2,
)
ACTION = Probe(
    [[_end(0), _end(-1), _end(1)], [_end(1), _end(0), _end(-1)]], gamma=0.9, starts=(0, 1)
)
OFF_POLICY = Probe([[Move(0, [1])] * 3, [_end(-4), _end(2), _end(-4)]], gamma=0.75)
CLIFF = Probe([[Move(0, [1])] * 3, [_end(-400), _end(2), _end(-400)]], gamma=0.75)
PATIENCE = Probe(
    [[_end(0.25), Move(0, [2])], [Move(0, [2]), _end(0.25)], [_end(2), _end(2)]],
    gamma=0.9,
    starts=(0, 1),
)
