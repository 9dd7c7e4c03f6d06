import torch
from torch import nn

from batchers import Agent, EpisodeBatcher, replay
from batchers.distributions import Categorical


class Driver(Agent):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(500, 32)
        self.cell, self.head = nn.GRUCell(32, 32), nn.Linear(32, 6)

    def initial_state(self, agent_info, n):
        return {"h": torch.zeros(n, 32)}

    def forward(self, state, observation, agent_info):
        h = self.cell(self.embedding(observation["frame"]), state["h"])
        logits = self.head(h) / agent_info["temperature"][:, None]
        policy = Categorical(logits=logits, action_mask=observation["action_mask"])
        return {"action": policy.sample(), "logits": policy.logits}, {"h": h}


agent = Driver()
with EpisodeBatcher(agent, "Taxi-v4", info_keys=["action_mask"]) as batcher:
    batch = batcher.collect(3, agent_info={"temperature": [0.5, 1.0, 2.0]})
torch.testing.assert_close(replay(agent, batch)["logits"], batch["logits"])

class Fast(Agent):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 32, batch_first=True), nn.Linear(32, 2)

    def initial_state(self, agent_info, n):
        return {"h": torch.zeros(n, 32)}

    def forward(self, state, observation, agent_info):
        h = self.gru(observation["frame"][:, None], state["h"][None])[1][0]
        logits = self.head(h)
        return {"action": Categorical(logits=logits).sample(), "logits": logits}, {"h": h}

    def forward_sequence(self, state, observation, agent_info):
        return {"logits": self.head(self.gru(observation["frame"], state["h"][None])[0])}


agent = Fast()
with EpisodeBatcher(agent, "CartPole-v1", n_workers=0) as batcher:
    batch = batcher.collect(3)
torch.testing.assert_close(replay(agent, batch)["logits"], batch["logits"])
