import torch

from batchers import EpisodeBatcher, env_spaces
from batchers.agents import ActorCritic

torch.set_num_threads(1)
agent, batches = ActorCritic(*env_spaces("CartPole-v1")), []
for backend in ("process", "thread"):
    with EpisodeBatcher(agent, "CartPole-v1", backend=backend, seed=0) as batcher:
        batches.append(batcher.collect(8))
assert batches[0] == batches[1]
