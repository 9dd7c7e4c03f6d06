import torch
from torch import nn

from batchers import Agent, EpisodeBatcher
from batchers.distributions import Categorical


class Policy(Agent):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, state, observation, agent_info):
        logits = self.layer(observation["frame"])
        return {"action": Categorical(logits=logits).sample(), "logits": logits}, state


torch.manual_seed(0)
agent = Policy()
with EpisodeBatcher(agent, "CartPole-v1", seed=0) as batcher:
    batch = batcher.collect(3)
print(batch)  # every key, with its shape
assert batch["frame"].shape == (3, batch.lengths.max(), 4)

from batchers import replay
from batchers.losses import masked_normalize, policy_gradient_loss
from batchers.returns import discounted_returns

torch.set_num_threads(1)  # leave the cores to the workers
optimizer = torch.optim.Adam(agent.parameters(), lr=0.1)
with EpisodeBatcher(agent, "CartPole-v1", seed=0) as batcher:
    for _ in range(30):
        batch = batcher.collect(16)
        mask, logits = batch.mask(), replay(agent, batch)["logits"]
        advantage = masked_normalize(discounted_returns(batch, gamma=0.99), mask)
        log_prob = Categorical(logits=logits).log_prob(batch["action"])
        optimizer.zero_grad()
        policy_gradient_loss(log_prob, advantage, mask).backward()
        optimizer.step()
        batcher.update(agent.state_dict())
print("mean return", batch["_reward"].sum(1).mean().item())  # a random policy gets about 22
