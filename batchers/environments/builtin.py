"""Small environments for the course and for testing algorithms, with ids under `batchers/`."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from ..data.arrays import Array

Step = tuple[Array, float, bool, bool, dict[str, Any]]


class CartPoleNoVelocity(CartPoleEnv):
    """CartPole that observes the cart's position and the pole's angle, but not their velocities."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        high = self.observation_space.high[::2]  # type: ignore[attr-defined]
        self.observation_space = gym.spaces.Box(-high, high, dtype=np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        frame, info = super().reset(seed=seed, options=options)
        return frame[::2], info

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = super().step(action)  # type: ignore[no-untyped-call]
        return frame[::2], reward, terminated, truncated, info


class OneState(gym.Env[Array, int]):
    """One observation, and a fixed reward for each action. Its true values are known exactly."""

    def __init__(self, rewards: tuple[float, ...], terminates: bool) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(len(rewards))  # type: ignore[assignment]
        self._rewards, self._terminates = rewards, terminates

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> Step:
        return np.ones(1, np.float32), self._rewards[action], self._terminates, False, {}


class TwoRoads(gym.Env[Array, int]):
    """The first action chooses a road: 0 pays 1 at once, and 1 pays 3 at the last of 16 steps.

    Later actions change nothing. The observation is one-hot: entry 0 is the fork, and entry
    `16 * road + n` is the position on a road after n steps.
    """

    LENGTH = 16

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (1 + 2 * self.LENGTH,), np.float32)
        self.action_space = gym.spaces.Discrete(2)  # type: ignore[assignment]
        self._road = self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._road = self._steps = 0
        return self._frame(), {}

    def step(self, action: int) -> Step:
        if self._steps == 0:
            self._road = int(action)
        self._steps += 1
        reward = {(0, 1): 1.0, (1, self.LENGTH): 3.0}.get((self._road, self._steps), 0.0)
        return self._frame(), reward, self._steps == self.LENGTH, False, {}

    def _frame(self) -> Array:
        frame = np.zeros(1 + 2 * self.LENGTH, np.float32)
        frame[self.LENGTH * self._road + self._steps] = 1
        return frame


class Puck(gym.Env[Array, Array]):
    """Push a puck to the centre of a rink, and stop it there. Each step costs its distance.

    The observation is (x, y, x velocity, y velocity), and the action a force along x and y. The
    puck starts at rest, anywhere at a distance of 1, and slides along walls at ±2.
    """

    def __init__(self) -> None:
        high = np.array([2, 2, 1, 1], np.float32)
        self.observation_space = gym.spaces.Box(-high, high, dtype=np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self._state = [0.0] * 4

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * math.pi)
        self._state = [math.cos(angle), math.sin(angle), 0.0, 0.0]
        return np.array(self._state, np.float32), {}

    def step(self, action: Array) -> Step:
        state = self._state
        for axis, force in enumerate(action.tolist()):
            state[axis + 2] = 0.9 * state[axis + 2] + 0.1 * force
            state[axis] = min(max(state[axis] + 0.3 * state[axis + 2], -2), 2)
        return np.array(state, np.float32), -math.hypot(*state[:2]), False, False, {}


def register() -> None:
    """Add the environments to Gymnasium's registry."""
    one_state = f"{__name__}:OneState"
    environments: dict[str, dict[str, Any]] = {
        "CartPoleNoVelocity": {
            "entry_point": f"{__name__}:CartPoleNoVelocity",
            "max_episode_steps": 500,
            "reward_threshold": 475.0,
        },
        # One step, whose two actions pay 1 and 2.
        "TwoArms": {
            "entry_point": one_state,
            "kwargs": {"rewards": (1.0, 2.0), "terminates": True},
        },
        # Pays 1 at every step. Only a time limit ends it, so its value is 1 / (1 - gamma).
        "Forever": {
            "entry_point": one_state,
            "kwargs": {"rewards": (1.0, 1.0), "terminates": False},
            "max_episode_steps": 5,
        },
        "TwoRoads": {"entry_point": f"{__name__}:TwoRoads"},
        "Puck": {"entry_point": f"{__name__}:Puck", "max_episode_steps": 32},
    }
    for name, settings in environments.items():
        if f"batchers/{name}-v0" not in gym.registry:
            gym.register(f"batchers/{name}-v0", **settings)
