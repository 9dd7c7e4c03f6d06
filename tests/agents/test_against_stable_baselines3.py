"""From the same weights and data, an update is that of Stable-Baselines3, where it is installed."""

import numpy as np
import pytest
import torch
from torch import nn

from batchers import SegmentBatcher
from batchers.agents import ddpg, dqn, ppo, sac, td3
from batchers.agents.runs import Task
from tests.helpers import close

sb3 = pytest.importorskip("stable_baselines3")
Samples = sb3.common.type_aliases.ReplayBufferSamples
RATE, SIZE = 0.1, {"n_envs": 2, "n_timesteps": 8}
SGD = {"optimizer_class": torch.optim.SGD, "net_arch": [8, 8]}  # Adam would hide a wrong scale


def layers(*modules):
    return [layer for module in modules for layer in module.modules() if type(layer) is nn.Linear]


def prepared(module, env, peer, **settings):
    """Our learner with plain gradient descent, and a batch. Neither side standardises frames."""
    config = module.Config(
        env, net_arch=[8, 8], learning_rate=RATE, encoder=Frame, **SIZE | settings
    )
    learner = module.Learner(config, Task(config))
    for name, optimizer in list(vars(learner).items()):
        if isinstance(optimizer, torch.optim.Optimizer):
            setattr(learner, name, torch.optim.SGD(optimizer.param_groups[0]["params"], RATE))
    peer.set_logger(sb3.common.logger.Logger(None, []))
    with SegmentBatcher(learner.actor, env, n_workers=0, max_episode_steps=99, **SIZE) as batcher:
        return learner, batcher.collect()


class Frame(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        return observation["frame"]


def require_same_step(ours, theirs, update):
    for own, other in zip(ours, theirs, strict=True):
        other.load_state_dict(own.state_dict())
    before = ours[-1].weight.clone()
    update()
    assert (ours[-1].weight - before).abs().max() > 1e-4
    for own, other in zip(ours, theirs, strict=True):
        close(own.weight, other.weight)
        close(own.bias, other.bias)


def replaying(learner, peer, action):
    """Have both sides draw the same sample, whenever ours is asked for one."""

    def sample(*_, draw=learner.buffer.sample):
        rows = draw(16)
        taken, done = rows[action].view(16, -1), (rows["_discount"] == 0).float()[:, None]
        theirs = Samples(rows["frame"], taken, rows["_frame"], done, rows["_reward"][:, None])
        peer.replay_buffer.sample = lambda *_, **__: theirs
        return rows

    learner.buffer.sample = sample


def test_ppo():
    shared = {"n_epochs": 3, "batch_size": 16, "normalize_advantage": False, "ent_coef": 0.01}
    peer = sb3.PPO("MlpPolicy", "Pendulum-v1", RATE, 16, policy_kwargs=SGD, **shared)
    own = {"normalize_reward": False, "anneal": "nothing"}
    learner, batch = prepared(ppo, "Pendulum-v1", peer, **shared, **own)
    agent, policy = learner.agent, peer.policy
    agent.heads[0].scale.fill_(1)  # ours is in half-widths of the Box
    policy.log_std.data.copy_(agent.heads[0].log_std)
    data = ppo.with_targets(agent, batch, batch["_reward"], learner.config)
    keys = {"observations": "frame", "actions": "action", "log_probs": "old_log_prob"}
    for name, key in (keys | {"advantages": "advantage", "returns": "target"}).items():
        stored = getattr(peer.rollout_buffer, name)
        stored[...] = np.reshape(data[key].numpy(), stored.shape)
    peer.rollout_buffer.full = True
    extractor = policy.mlp_extractor
    require_same_step(
        layers(agent.critic, agent.value, agent.actor, agent.heads),
        layers(extractor.value_net, policy.value_net, extractor.policy_net, policy.action_net),
        lambda: (learner.store(batch), learner.update(0, 0), peer.train()),
    )


def test_dqn():
    peer = sb3.DQN("MlpPolicy", "CartPole-v1", RATE, buffer_size=16, policy_kwargs=SGD)
    own = {"n_steps": 1, "double": False, "loss": "huber", "learning_starts": 0}
    learner, batch = prepared(dqn, "CartPole-v1", peer, updates_per_step=1 / 16, **own)
    replaying(learner, peer, "action")
    require_same_step(
        layers(learner.agent),
        layers(peer.q_net),
        lambda: (
            peer.q_net_target.load_state_dict(peer.q_net.state_dict()),
            learner.store(batch),
            learner.update(16, 16),
            peer.train(1),
        ),
    )


def test_ddpg():
    peer = sb3.DDPG("MlpPolicy", "Pendulum-v1", RATE, 16, tau=0.3, policy_kwargs=dict(SGD))
    own = {"n_steps": 1, "tau": 0.3, "learning_starts": 0, "updates_per_step": 1 / 16}
    learner, batch = prepared(ddpg, "Pendulum-v1", peer, **own)
    learner.store(batch)
    replaying(learner, peer, "unit_action")
    require_same_step(
        layers(learner.target_agent, learner.target_critic, learner.agent, learner.critic),
        layers(peer.actor_target, peer.critic_target, peer.actor, peer.critic),
        lambda: (learner.update(16, 16), peer.train(1)),
    )


def with_the_same_noise(monkeypatch):
    """Both sides draw `torch.randn` of a new generator, wherever they draw."""

    def noise(*shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr("batchers.distributions.randn", noise)
    monkeypatch.setattr("batchers.exploration.randn", noise)
    monkeypatch.setattr("torch.distributions.normal._standard_normal", lambda s, **_: noise(s))
    return noise


def test_td3(monkeypatch):
    shared = {"tau": 0.3, "policy_delay": 1, "target_policy_noise": 0.4}
    peer = sb3.TD3("MlpPolicy", "Pendulum-v1", RATE, 16, policy_kwargs=dict(SGD), **shared)
    own = {"n_steps": 1, "learning_starts": 0, "updates_per_step": 1 / 16}
    learner, batch = prepared(td3, "Pendulum-v1", peer, **own, **shared)
    learner.store(batch)
    replaying(learner, peer, "unit_action")
    noise = with_the_same_noise(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x, mean, std: std * noise(x.shape))
    require_same_step(
        layers(learner.target_agent, learner.target_critic, learner.agent, learner.critic),
        layers(peer.actor_target, peer.critic_target, peer.actor, peer.critic),
        lambda: (learner.update(16, 16), peer.train(1)),
    )


def test_sac(monkeypatch):
    peer = sb3.SAC(
        "MlpPolicy", "Pendulum-v1", RATE, 16, tau=0.3, ent_coef="auto_0.5", policy_kwargs=dict(SGD)
    )
    peer.ent_coef_optimizer = torch.optim.SGD([peer.log_ent_coef], RATE)
    own = {"tau": 0.3, "learning_starts": 0, "updates_per_step": 1 / 16, "initial_temperature": 0.5}
    learner, batch = prepared(sac, "Pendulum-v1", peer, **own)
    learner.store(batch)
    replaying(learner, peer, "unit_action")
    with_the_same_noise(monkeypatch)
    *hidden, last = layers(learner.agent)
    halves = [peer.actor.mu, peer.actor.log_std]  # which are one layer of ours
    for i, half in enumerate(halves):
        half.load_state_dict({key: value[i : i + 1] for key, value in last.state_dict().items()})
    require_same_step(
        layers(*hidden, learner.target_critic, learner.critic),
        layers(peer.actor.latent_pi, peer.critic_target, peer.critic),
        lambda: (learner.update(16, 16), peer.train(1)),
    )
    close(last.weight, torch.cat([half.weight for half in halves]))
    close(learner.log_temperature[0], peer.log_ent_coef)
