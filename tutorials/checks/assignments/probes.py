"""Environments so small that their values can be worked out on paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Transition:
    """The outcome of an action. The next state is drawn uniformly from `to`."""

    reward: float
    to: Sequence[int]
    terminates: bool = False


@dataclass(frozen=True)
class Probe:
    transitions: Sequence[Sequence[Transition]]  # by state and action
    gamma: float
    starts: Sequence[int] = (0,)
    limit: int | None = None  # episodes are truncated after this many steps


class ProbeEnv(gym.Env[Any, Any]):
    """Runs a probe. The observation is the state's index, or its one-hot encoding."""

    def __init__(self, probe: Probe, one_hot: bool) -> None:
        n_states = len(probe.transitions)
        self._probe, self._one_hot = probe, one_hot
        self._rows = np.eye(n_states, dtype=np.float32)
        self._state = self._steps = 0
        self.action_space = gym.spaces.Discrete(len(probe.transitions[0]))
        self.observation_space = (
            gym.spaces.Box(0, 1, (n_states,)) if one_hot else gym.spaces.Discrete(n_states)
        )

    def observe(self, state: int) -> Any:
        return self._rows[state].copy() if self._one_hot else state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._state, self._steps = self._draw(self._probe.starts), 0
        return self.observe(self._state), {}

    def step(self, action: int) -> Any:
        transition = self._probe.transitions[self._state][action]
        self._state, self._steps = self._draw(transition.to), self._steps + 1
        truncated = self._steps == self._probe.limit
        return (
            self.observe(self._state),
            float(transition.reward),
            transition.terminates,
            truncated,
            {},
        )

    def _draw(self, states: Sequence[int]) -> int:
        return states[int(self.np_random.random() * len(states))] if states[1:] else states[0]


def _terminal(reward: float, next_state: int = 0) -> Transition:
    """A terminating step. Its next state has a value, so that a wrong bootstrap is noticed."""
    return Transition(reward, [next_state], terminates=True)


def _same_for_both_actions(*transitions: Transition) -> list[list[Transition]]:
    return [[transition, transition] for transition in transitions]


# No single number is right for a whole stage, so a constant passes none.
REWARD = Probe(_same_for_both_actions(_terminal(2)), gamma=0.75)
OTHER_REWARD = Probe(_same_for_both_actions(_terminal(1)), gamma=0.75)
OBSERVATION = Probe(
    _same_for_both_actions(_terminal(-1, next_state=1), _terminal(1)), gamma=0.75, starts=(0, 1)
)
DISCOUNT = Probe(
    _same_for_both_actions(Transition(0, [1]), Transition(0, [2]), _terminal(2)), gamma=0.6
)
NEGATIVE = Probe(
    _same_for_both_actions(Transition(0, [1]), Transition(0, [2]), _terminal(-2)), gamma=0.6
)
CHANCE = Probe(
    _same_for_both_actions(Transition(0, [1, 2]), _terminal(1), _terminal(-1)), gamma=0.9
)
TRUNCATION = Probe(
    _same_for_both_actions(
        Transition(-2, [1]), Transition(1, [1]), Transition(-2, [3]), _terminal(1, next_state=3)
    ),
    gamma=0.5,
    starts=(0, 2),
    limit=2,
)
ACTION = Probe(
    [[_terminal(0), _terminal(-1), _terminal(1)], [_terminal(1), _terminal(0), _terminal(-1)]],
    gamma=0.9,
    starts=(0, 1),
)
OFF_POLICY = Probe(
    [[Transition(0, [1])] * 3, [_terminal(-4), _terminal(2), _terminal(-4)]], gamma=0.75
)
CLIFF = Probe(
    [[Transition(0, [1])] * 3, [_terminal(-400), _terminal(2), _terminal(-400)]], gamma=0.75
)
PATIENCE = Probe(
    [
        [_terminal(0.25), Transition(0, [2])],
        [Transition(0, [2]), _terminal(0.25)],
        [_terminal(2), _terminal(2)],
    ],
    gamma=0.9,
    starts=(0, 1),
)
