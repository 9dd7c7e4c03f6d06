import gymnasium as gym

from batchers import SegmentBatcher, VectorEnvs, env_spaces
from batchers.agents import ActorCritic

env = VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n))
with SegmentBatcher(ActorCritic(*env_spaces(env)), env, n_envs=1024, n_timesteps=32) as batcher:
    batch = batcher.collect()
print(batch["_episode_return"][batch["_done"]].mean(), batch.lengths.min())
