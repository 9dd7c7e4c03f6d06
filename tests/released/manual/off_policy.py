import torch
from torch import nn

from batchers import Agent, NStep, ReplayBuffer, SegmentBatcher
from batchers.exploration import epsilon_greedy, epsilon_ladder
from batchers.losses import value_loss
from batchers.returns import q_target


class Greedy(Agent):
    def __init__(self):
        super().__init__()
        self.q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, state, observation, agent_info):
        q = self.q(observation["frame"])
        return {"action": epsilon_greedy(q, agent_info["epsilon"])}, state


agent, n_step, buffer = Greedy(), NStep(3, gamma=0.99), ReplayBuffer(10_000, alpha=0.6, seed=0)
optimizer = torch.optim.Adam(agent.parameters())
with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=8, n_workers=0) as batcher:
    for _ in range(20):
        buffer.add(n_step.push(batcher.collect({"epsilon": epsilon_ladder(8)})))
        sample = buffer.sample(64, beta=0.4)
        q = agent.q(sample["frame"]).gather(1, sample["action"][:, None]).squeeze(1)
        target = q_target(sample, agent.q(sample["_frame"]))
        optimizer.zero_grad()
        value_loss(q, target, weight=sample["weight"]).backward()
        optimizer.step()
        buffer.update_priorities(sample["index"], q - target)
        batcher.update(agent.state_dict())

from batchers import SequenceBuffer, env_spaces, replay
from batchers.agents import QAgent

agent, buffer = QAgent(*env_spaces("CartPole-v1"), cell="gru"), SequenceBuffer(1000, alpha=0.6)
with SegmentBatcher(agent, "CartPole-v1", n_envs=8, n_timesteps=32, n_workers=0) as batcher:
    buffer.add(batcher.collect({"epsilon": 0.5}))
rows = buffer.sample(4, beta=0.4)  # [4, 32, ...], with "index" and "weight" in rows.info
out, learned = replay(agent, rows, bootstrap=True, burn_in=8), rows.mask()
learned[:, :8] = False  # the mask for your loss
