"""Our batchers, as the benchmark drives them.

A contender is a context manager. It yields `collect(k)`, which collects k batches, leaves no work
going on, and returns the number of transitions.
"""

import contextlib

import torch

import batchers
from batchers.distributions import Categorical, Gaussian

from .tasks import GRU, GaussianMLP, mlp


class Policy(batchers.Agent):
    def __init__(self, network=mlp):
        super().__init__()
        self.net = network()

    def forward(self, state, observation, agent_info):
        return {"action": Categorical(logits=self.net(observation["frame"])).sample()}, state


class RecurrentPolicy(Policy):
    def initial_state(self, agent_info, n):
        return {"hidden": torch.zeros(n, self.net.size)}

    def forward(self, state, observation, agent_info):
        logits, hidden = self.net(observation["frame"], state["hidden"])
        return {"action": Categorical(logits=logits).sample()}, {"hidden": hidden}


class GaussianPolicy(Policy):
    def forward(self, state, observation, agent_info):
        mean = self.net(observation["frame"])
        return {"action": Gaussian(mean=mean, std=self.net.std).sample()}, state


def agent_and_batcher(task, **settings):
    agent = {GRU: RecurrentPolicy, GaussianMLP: GaussianPolicy}.get(task.network, Policy)(
        task.network
    )
    env = batchers.VectorEnvs(task.make_env) if task.native else task.make_env
    settings |= {"n_envs": task.n_envs, "seed": 0}
    if task.n_episodes:
        return agent, batchers.EpisodeBatcher(agent, env, **settings)
    return agent, batchers.SegmentBatcher(agent, env, n_timesteps=task.n_timesteps, **settings)


@contextlib.contextmanager
def ours(task, **settings):
    """An `update` before every request, which is blocking."""
    agent, batcher = agent_and_batcher(task, **settings)
    request = [task.n_episodes] if task.n_episodes else []

    def collect(k):
        steps = 0
        for _ in range(k):
            batcher.update(agent.state_dict())
            steps += int(batcher.collect(*request).lengths.sum())
        return steps

    with batcher:
        yield collect
