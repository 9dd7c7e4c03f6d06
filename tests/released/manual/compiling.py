import torch

from batchers import EpisodeBatcher, env_spaces
from batchers.agents import ActorCritic

torch.manual_seed(0)
agent, batches = ActorCritic(*env_spaces("CartPole-v1"), cell="gru"), []
for compile in (False, True):
    with EpisodeBatcher(agent, "CartPole-v1", seed=0, compile=compile) as batcher:
        batches.append(batcher.collect(8))
assert batches[0]["action"].equal(batches[1]["action"])
