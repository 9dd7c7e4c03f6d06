"""Lesson 05's A2C as an answer to H2, with a switch for each mistake that learns all the same."""

import torch
from torch import nn

from batchers import Agent, SegmentBatcher, env_spaces, replay
from batchers.distributions import Categorical
from batchers.losses import entropy_loss, masked_normalize


class ActorCritic(Agent):
    def __init__(self, frame_size, n_actions):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(frame_size, 32), nn.Tanh(), nn.Linear(32, n_out))
            for n_out in (n_actions, 1)
        )

    def forward(self, state, observation, agent_info):
        logits = self.actor(observation["frame"])
        value = self.critic(observation["frame"]).squeeze(-1)
        action = Categorical(logits=logits).sample()
        return {"action": action, "logits": logits, "value": value}, state


def returns_of(batch, out, gamma, bug):
    future = {"no bootstrap": 0, "last frame": out["value"][:, -1]}.get(bug, out["_value"][:, -1])
    returns = []
    for t in reversed(range(batch.n_timesteps())):
        future = torch.where(batch["_truncated"][:, t], out["_value"][:, t], future)
        future = batch["_reward"][:, t] + gamma * torch.where(batch["_terminated"][:, t], 0, future)
        returns.append(future)
    return torch.stack(returns[::-1], 1)


def log_prob_of(logits, action, bug):
    if bug == "sampled again":
        action = Categorical(logits=logits.detach()).sample()
    scores = {
        "probability": logits.softmax(-1),
        "logit": logits,
        "softmax twice": logits.softmax(-1).log_softmax(-1),
        "wrong axis": logits.log_softmax(0),
    }.get(bug, logits.log_softmax(-1))
    return scores.gather(-1, action[..., None]).squeeze(-1)


def lesson_a2c(
    make_env, total_steps, gamma, seed, bug=None, decays=True, normalizes=False, **settings
):
    torch.manual_seed(seed)
    frames, actions = env_spaces(make_env)
    agent = ActorCritic(frames.shape[0], actions.n)
    rates = {agent.actor: 0.005, agent.critic: 0.03}
    optimizer = torch.optim.Adam([{"params": n.parameters(), "lr": r} for n, r in rates.items()])
    settings = {"n_envs": 32, "n_timesteps": 10, "n_workers": 0, "seed": seed} | settings
    n_updates = -(-total_steps // (settings["n_envs"] * settings["n_timesteps"]))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - decays * n / n_updates)
    with SegmentBatcher(agent, make_env, **settings) as batcher:
        for _ in range(n_updates):
            batch = batcher.collect()
            out, mask = replay(agent, batch, bootstrap=True), batch.mask()
            if bug == "moving target":
                out = {**out, "_value": agent.critic(batch["_frame"]).squeeze(-1)}
            target = returns_of(batch, out, gamma, bug)
            target = target if bug == "moving target" else target.detach()
            advantage = target if bug == "no baseline" else target - out["value"]
            advantage = advantage if bug == "moving advantage" else advantage.detach()
            advantage = masked_normalize(advantage, mask) if normalizes else advantage

            loss = -(advantage * log_prob_of(out["logits"], batch["action"], bug)).mean()
            loss += (out["value"] - target).square().mean()
            bonus = -0.01 if bug == "entropy sign" else 0.01
            loss += bonus * entropy_loss(Categorical(logits=out["logits"]).entropy(), mask)

            if bug != "no zero_grad":
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if bug != "stale weights":
                batcher.update(agent.state_dict())
    return agent.actor, agent.critic
