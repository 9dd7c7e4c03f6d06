from batchers import SegmentBatcher, env_spaces, replay
from batchers.agents import ActorCritic
from batchers.distributions import Categorical
from batchers.losses import policy_gradient_loss, value_loss
from batchers.returns import gae

agent = ActorCritic(*env_spaces("CartPole-v1"), cell="gru")
with SegmentBatcher(agent, "CartPole-v1", n_envs=4, n_timesteps=32, n_workers=0) as batcher:
    batch = batcher.collect()

out, mask = replay(agent, batch, bootstrap=True), batch.mask()
advantage = gae(batch, out["value"], out["_value"], gamma=0.99, gae_lambda=0.95)
log_prob = Categorical(logits=out["logits"]).log_prob(batch["action"])
loss = policy_gradient_loss(log_prob, advantage, mask)
loss = loss + value_loss(out["value"], advantage + out["value"].detach(), mask)
loss.backward()

from batchers.normalization import ObservationNormalizer, RewardNormalizer

frames, rewards = ObservationNormalizer(4), RewardNormalizer(gamma=0.99)
frames.observe(batch["frame"][mask])  # a running mean and deviation
rewards.observe(batch)  # the running deviation of the discounted sum
standardised, scaled = frames(batch["frame"]), rewards(batch["_reward"])
