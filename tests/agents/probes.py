"""Environments whose right answers are known, and settings that learn them in a second."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from batchers import EpisodeBatcher
from batchers.agents.algorithms import ALGORITHMS
from tests.helpers import Counter, counter

BOX = spaces.Box(2, 5, (2,))
QUICK = {"n_workers": 0, "eval_episodes": 0, "hidden_size": 16, "learning_rate": 0.01}
_SEGMENTS = {"n_envs": 3, "n_timesteps": 16}
_REPLAY = {**_SEGMENTS, "batch_size": 16, "updates_per_step": 0.25}
SMALL = {  # for each algorithm that collects its own data
    "reinforce": {"n_episodes": 4, "reward_scale": 1.0},
    "a2c": {"n_envs": 4, "n_timesteps": 7, "reward_scale": 1.0},
    "ppo": {**_SEGMENTS, "n_epochs": 3, "batch_size": 24},
    "trpo": {**_SEGMENTS, "target_kl": 0.05},
    "impala": {"n_envs": 4, "n_timesteps": 7, "reward_scale": 1.0},
    "dqn": {**_REPLAY, "learning_starts": 48, "target_update_interval": 16},
    "ddpg": {**_REPLAY, "learning_starts": 96, "tau": 0.3},
    "td3": {**_REPLAY, "learning_starts": 96, "tau": 0.3},
    "sac": {**_REPLAY, "learning_starts": 96, "tau": 0.3, "initial_temperature": 0.1},
    "dpo": {**_REPLAY, "tau": 0.3, "n_epochs": 2, "n_minibatches": 1, "n_baseline_updates": 1}
    | {"n_particles": 2, "n_actions": 3},
}


def config(algorithm, env, **settings):
    return ALGORITHMS[algorithm].Config(env, **QUICK | SMALL[algorithm] | settings)


def train(algorithm, env, progress=None, **settings):
    return ALGORITHMS[algorithm].train(config(algorithm, env, **settings), progress)


def play(agent, env, n=3, info_keys=(), **request):
    with EpisodeBatcher(agent, env, n_envs=2, n_workers=0, seed=0, info_keys=info_keys) as batcher:
        return batcher.collect(n, **request)


class Aim(Counter):
    """One step, which pays most, 3, for the action [5, 2]."""

    action_space = BOX

    def step(self, action):
        assert action in self.action_space
        return self.frame(), action[0] - action[1], True, False, {}

    def frame(self):
        return [0, 1]


class Recall(Counter):
    """Shows a cue, and pays two steps later for the action that repeats it."""

    def on_reset(self):
        self.cue = self.np_random.integers(2)

    def frame(self):
        return [(2 * self.cue - 1) * (self.t == 0), 0]

    def step(self, action):
        frame, _, terminated, truncated, info = super().step(action)
        return frame, float(terminated and action == self.cue), terminated, truncated, info


class Forbidden(Counter):
    """Two steps that look alike, and pay 0, 1 or 2. The best return is 3.

    Only the first step allows the last action, and after the end nothing is legal.
    """

    action_space = spaces.Discrete(3, start=5)

    def frame(self):
        return np.ones(2, np.float32)

    def info(self):
        return {"action_mask": np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]][self.t], np.int8)}

    def step(self, action):
        assert self.info()["action_mask"][action - 5]
        self.t += 1
        return self.frame(), action - 5.0, self.t == 2, False, self.info()


class Lamp(Counter):
    """One step, with an image that is dark or bright. The action that says which pays 1."""

    observation_space = spaces.Box(0, 255, (4, 36, 36), np.uint8)

    def on_reset(self):
        self.on = self.np_random.integers(2)

    def frame(self):
        return np.full((4, 36, 36), 255 * self.on, np.uint8)

    def step(self, action):
        return self.frame(), float(action == self.on), True, False, {}


for env in (Aim, Recall, Forbidden, Lamp):
    gym.register(f"tests/{env.__name__}-v0", env)
for name, space in {"": Counter.action_space, "Box": BOX}.items():
    still = {"frame": lambda self: [0, 1], "action_space": space}
    gym.register(f"tests/Once{name}-v0", counter(1, **still))  # its value is 1
    gym.register(f"tests/Forever{name}-v0", counter(5, False, **still))  # 1 / (1 - gamma)
