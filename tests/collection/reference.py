"""The simplest possible collector: one environment, one step at a time, and a dict per step."""

import copy

import numpy as np
import torch
from gymnasium import spaces

from batchers import DictTensor


def flat(space, value, key):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        names = space.spaces if isinstance(space, spaces.Dict) else range(len(space))
        parts = [flat(space[name], value[name], f"{key}/{name}") for name in names]
        return {k: v for part in parts for k, v in part.items()}
    return {key: torch.from_numpy(np.array(value, space.dtype))}


def received(space, output, key):
    if isinstance(space, spaces.Dict):
        return {name: received(part, output, f"{key}/{name}") for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(received(part, output, f"{key}/{i}") for i, part in enumerate(space))
    value = output[key].numpy()
    return np.clip(value, space.low, space.high) if isinstance(space, spaces.Box) else value


class Player:
    """One environment, and the episode that it is in."""

    def __init__(self, env):
        self.env, self.done = env, False

    def reset(self, seed, options):
        frame, info = self.env.reset(seed=seed, options=options)
        action = flat(self.env.action_space, self.env.action_space.sample(), "last_action")
        self.observation = self.observe(frame, 0, info, start=True)
        self.observation |= {key: torch.zeros_like(value) for key, value in action.items()}
        self.state, self.total, self.length, self.done = None, 0.0, 0, False

    def observe(self, frame, reward, info, start):
        return flat(self.env.observation_space, frame, "frame") | {
            "reward": torch.tensor(float(reward)),
            "episode_start": torch.tensor(start),
            "note": torch.tensor(float(info.get("note", 0))),
            "note?": torch.tensor("note" in info),
        }

    def step(self, agent, agent_info):
        """Take a step. Returns its values by key, and the agent's state before it."""
        if self.state is None:
            self.state = agent.initial_state(agent_info, 1)
        before, seen = copy.deepcopy(self.state), self.observation
        inputs = DictTensor({key: value[None].clone() for key, value in seen.items()})
        output, self.state = agent(DictTensor(self.state), inputs, agent_info.clone())
        output = {key: value[0].clone() for key, value in output.items()}

        action = received(self.env.action_space, output, "action")
        last_action = flat(self.env.action_space, action, "last_action")
        frame, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
        after = self.observe(frame, reward, info, start=False)
        self.observation = after | last_action
        self.total, self.length = self.total + reward, self.length + 1
        self.done = terminated or truncated
        step = seen | output | {f"_{k}": v for k, v in self.observation.items()}
        del step["_episode_start"]
        totals = {"_episode_return": float(self.total), "_episode_length": self.length}
        flags = {"_terminated": terminated, "_truncated": truncated, "_done": self.done}
        return step | {key: torch.tensor(value) for key, value in (totals | flags).items()}, before
