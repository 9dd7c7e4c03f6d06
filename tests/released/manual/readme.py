import torch
from torch import nn

from batchers import Agent, SegmentBatcher, replay
from batchers.distributions import Categorical
from batchers.losses import policy_gradient_loss, value_loss
from batchers.returns import gae


class ActorCritic(Agent):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, state, observation, agent_info):
        logits, value = self.actor(observation["frame"]), self.critic(observation["frame"])
        action = Categorical(logits=logits).sample()
        return {"action": action, "logits": logits, "value": value.squeeze(-1)}, state


torch.manual_seed(0)
torch.set_num_threads(1)  # leave the cores to the workers
agent = ActorCritic()
optimizer = torch.optim.RMSprop(agent.parameters(), lr=3e-3)

with SegmentBatcher(agent, "CartPole-v1", n_envs=16, n_timesteps=32, seed=0) as batcher:
    for _ in range(300):
        batch = batcher.collect()  # [16, 32, ...], from two worker processes
        out, mask = replay(agent, batch, bootstrap=True), batch.mask()
        advantage = gae(batch, out["value"], out["_value"], gamma=0.98, gae_lambda=1.0)
        log_prob = Categorical(logits=out["logits"]).log_prob(batch["action"])
        loss = policy_gradient_loss(log_prob, advantage, mask)
        loss = loss + value_loss(out["value"], advantage + out["value"].detach(), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        batcher.update(agent.state_dict())

from batchers import EpisodeBatcher

with EpisodeBatcher(agent, "CartPole-v1", seed=1) as batcher:
    episodes = batcher.collect(100)
print("mean return", episodes["_reward"].sum(1).mean().item())
