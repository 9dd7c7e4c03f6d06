"""A user's file: an environment, wrappers and encoders."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Echo(gym.Env):
    """Observes its step, pays `pay` times that, and reports the step again in its info."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 99, (1,))

    def __init__(self, length=3, pay=1.0, box=False, render_mode=None):
        self.length, self.pay, self.render_mode = length, pay, render_mode
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {"t": 0}

    def step(self, action):
        self.t += 1
        frame = np.full(1, self.t, np.float32)
        return frame, self.pay * self.t, False, self.t == self.length, {"t": self.t}

    def render(self):
        return np.full((8, 8, 3), 20 * self.t, np.uint8)


def make():
    return Echo(length=2)


class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward


class Witness(nn.Module):
    """Fails unless all that it reads belongs to one step of an `Echo` that pays 1."""

    def __init__(self, observation_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))

    def forward(self, observation):
        t, reward, action = (
            observation["frame"][:, 0],
            observation["reward"],
            observation["last_action"],
        )
        assert set(observation) == {"frame", "reward", "last_action", "episode_start", "t"}
        assert reward.equal(t) and observation["t"].equal(t.long())
        assert observation["episode_start"].equal(t == 0)
        x = torch.stack([t, reward, action.reshape(-1).float()], 1)
        return self.layers[0](x) if len(x) == 1 else self.layers(x)


class Remembers(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer = nn.LazyLinear(6)

    def forward(self, observation):
        extra = torch.stack([observation["reward"], observation["last_action"].float()], 1)
        return self.layer(torch.cat([observation["frame"], extra], 1))


class NotFlat(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        return observation["frame"][:, None]
