"""Agents, learners and callbacks as users write them, and environments that they need."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from batchers import Agent
from batchers.distributions import Categorical, Gaussian
from batchers.exploration import epsilon_greedy
from tests.helpers import Counter


class Plain(Agent):
    """Fits every trainer that takes an agent. Its raw logits ignore the mask that it samples by."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.is_box = isinstance(action_space, spaces.Box)
        self.start = 0 if self.is_box else int(action_space.start)
        size = action_space.shape[0] if self.is_box else int(action_space.n)
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.Dropout(0.1))
        self.head, self.value = nn.Linear(16, size), nn.Linear(16, 1)
        self.log_std, self.temperature = nn.Parameter(torch.zeros(size)), 1.0
        self.register_buffer("n_observed", torch.zeros(()))

    def observe(self, batch):
        self.n_observed += batch.lengths.sum()

    def forward(self, state, observation, agent_info):
        assert not any(key.startswith(("_", "advantage", "episode_success")) for key in observation)
        features = self.body(observation["frame"].float()).tanh()
        return self.act(features, observation, agent_info), state

    def act(self, features, observation, agent_info):
        scores, stochastic = self.head(features) / self.temperature, agent_info["stochastic"]
        output = {"value": self.value(features)}  # [n, 1]
        if self.is_box:
            sample = Gaussian(mean=scores, std=self.log_std.exp().expand_as(scores)).sample()
            action = torch.where(stochastic[:, None], sample, scores)
            return output | {"action": action, "mean": scores, "log_std": self.log_std}
        policy = Categorical(logits=scores, action_mask=observation.get("action_mask"))
        action = torch.where(stochastic, policy.sample(), policy.mode)
        return output | {"action": action + self.start, "logits": scores}


class WithQ(Plain):
    def act(self, features, observation, agent_info):
        q = self.head(features)
        action = epsilon_greedy(q, agent_info["epsilon"], observation.get("action_mask"))
        return {"action": action + self.start, "q": q}


class Recurrent(Plain):
    """Its state does not start at zero, and the critic has a state of its own."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.cell = nn.GRUCell(16, 16)

    def initial_state(self, agent_info, n):
        return {"h": torch.full((n, 16), 0.1), "critic": torch.zeros(n, 1)}

    def forward(self, state, observation, agent_info):
        h = self.cell(self.body(observation["frame"].float()), state["h"])
        output = self.act(h, observation, agent_info)
        if "value" in output:
            output["value"] = output["value"] + 0 * state["critic"]
        return output, {"h": h, "critic": state["critic"] + 1}


class RecurrentWithQ(Recurrent, WithQ):
    pass


class Sized(gym.Env):
    """The frame has n numbers, and choosing the largest pays 1."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, n=3, pays=1.0, render_mode=None):
        self.observation_space, self.action_space = spaces.Box(0, 1, (n,)), spaces.Discrete(n)
        self.pays, self.render_mode = pays, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = self.np_random.random(self.action_space.n, np.float32)
        return self.frame, {}

    def step(self, action):
        found = action == self.frame.argmax()
        info = {"is_success": np.array([True])} if found else {}
        return self.frame, self.pays * found, True, False, info

    def render(self):
        return np.zeros((4, len(self.frame), 3), np.uint8)


class Pointer(Agent):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.weight, self.n = nn.Parameter(torch.zeros(())), int(action_space.n)
        self.zeros, self.changed = torch.zeros(self.n), 0

    def forward(self, state, observation, agent_info):
        logits = (self.weight * observation["frame"]).reshape(-1, self.n) + self.zeros
        policy = Categorical(logits=logits)
        action = torch.where(agent_info["stochastic"], policy.sample(), policy.mode)
        return {"action": action, "logits": logits, "value": 0 * logits[:, 0]}, state


class Secret(Counter):
    """One step. The part `secret` and the info entry `hint` tell the reward, whatever is done."""

    observation_space = spaces.Dict(seen=spaces.Box(0, 1), secret=spaces.Box(-1, 1))

    def on_reset(self):
        self.secret = self.np_random.choice([-1.0, 1.0])

    def frame(self):
        return {"seen": np.float32([0.5]), "secret": np.float32([self.secret])}

    def info(self):
        return {"hint": np.float32([self.secret, 0])}

    def step(self, action):
        return self.frame(), self.secret, True, False, self.info()


class SecretBox(Secret):
    action_space = spaces.Box(-1, 1)


class Curriculum:
    """Lengthens the episodes of `Counter`, and cools the agent down."""

    def __init__(self, every=1):
        self.every, self.calls = every, 0

    def __call__(self, step, batch, batcher, learner):
        self.calls += 1
        if self.calls % self.every == 0:
            batcher.set_attr("bonus", float(self.calls) + torch.rand(()).item())
            learner.agent.temperature = 1 / self.calls


class Bonus(Counter):
    bonus = 0.0

    def frame(self):
        return np.float32([0, self.t])

    def step(self, action):
        frame, reward, *rest = super().step(action)
        return frame, reward + self.bonus * (action == 0), *rest


def stop_at(step, batch, batcher, learner, limit=50):
    return step < limit
