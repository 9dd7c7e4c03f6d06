from batchers import SegmentBatcher, env_spaces
from batchers.agents import ActorCritic

agent = ActorCritic(*env_spaces("CartPole-v1"))
with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=32) as batcher:
    batcher.execute()
    for _ in range(3):
        batch = batcher.get()
        batcher.execute()  # the workers play this while you learn from `batch`
        lag = batcher.policy_version - batch.info["policy_version"]
        batcher.update(agent.state_dict())
assert (lag == 1).all()

with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=32) as batcher:
    for _ in range(3):
        batch = batcher.collect()
        if batch["_episode_return"][batch["_done"]].mean() > 15:
            batcher.set_attr("length", [1.1 * length for length in batcher.get_attr("length")])

with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=32) as batcher:
    batcher.collect()
    state, expected = batcher.state_dict(), batcher.collect()
with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=32) as batcher:
    batcher.load_state_dict(state)
    assert batcher.collect() == expected
