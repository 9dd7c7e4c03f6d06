import os

from batchers import EpisodeBatcher, NStep, env_spaces
from batchers.agents import ActorCritic
from batchers.datasets import from_minari, to_minari

os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("datasets")  # or else ~/.minari/datasets
with EpisodeBatcher(ActorCritic(*env_spaces("CartPole-v1")), "CartPole-v1") as batcher:
    to_minari((batcher.collect(10) for _ in range(3)), "cartpole/random-v0", "CartPole-v1")

for batch in from_minari("cartpole/random-v0", n_episodes=8):  # one part in memory at a time
    transitions = NStep(3, gamma=0.99).push(batch)
