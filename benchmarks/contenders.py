"""Ways to collect the same workload. Each yields a function that collects k batches."""

import contextlib
import multiprocessing

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from batchers import Agent, SegmentBatcher
from batchers.distributions import Categorical

ENV, N_ENVS, N_TIMESTEPS, N_WORKERS = "CartPole-v1", 16, 128, 2


def network():
    """Its first policy is nearly uniform, so every contender meets episodes of the same length."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    with torch.no_grad():
        net[-1].weight *= 0.01
        net[-1].bias *= 0
    return net


def sample(logits):
    """Gumbel sampling, which is faster than `torch.distributions`."""
    return (logits - torch.empty_like(logits).exponential_().log_()).argmax(-1)


def sample_as_usual(logits):
    return torch.distributions.Categorical(logits=logits, validate_args=True).sample()


class Policy(Agent):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, state, observation, agent_info):
        return {"action": Categorical(logits=self.net(observation["frame"])).sample()}, state


@contextlib.contextmanager
def ours(n_workers=N_WORKERS):
    agent = Policy()
    size = {"n_envs": N_ENVS, "n_timesteps": N_TIMESTEPS}
    with SegmentBatcher(agent, ENV, **size, n_workers=n_workers, seed=0) as batcher:

        def collect(k):
            for _ in range(k):
                batcher.update(agent.state_dict())
                batcher.collect()

        yield collect


@contextlib.contextmanager
def ceiling():
    """Bare processes that only step and forward: they store nothing, and never wait."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(N_WORKERS)]
    for _, theirs in pipes:
        context.Process(target=_bare_process, args=(theirs,), daemon=True).start()

    def collect(k):
        for pipe, _ in pipes:
            pipe.send(k)
        for pipe, _ in pipes:
            pipe.recv()

    yield collect
    for pipe, _ in pipes:
        pipe.send(0)


@torch.inference_mode()
def _bare_process(pipe):
    torch.set_num_threads(1)
    net, envs = network(), [gym.make(ENV) for _ in range(N_ENVS // N_WORKERS)]
    frames = np.stack([env.reset()[0] for env in envs])
    tensor = torch.from_numpy(frames)
    while k := pipe.recv():
        for _ in range(k * N_TIMESTEPS):
            for i, action in enumerate(sample(net(tensor)).tolist()):
                frames[i], _, terminated, truncated, _ = envs[i].step(action)
                if terminated or truncated:
                    frames[i], _ = envs[i].reset()
        pipe.send(None)


def vector_env(n):
    mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP, "copy": False}
    return gym.make_vec(ENV, n, "sync", vector_kwargs=mode, disable_env_checker=True)


@contextlib.contextmanager
def sync_vector_env(sample=sample):
    """A plain loop that stores frames, actions, rewards, both flags and the true next frames."""
    net, envs = network(), vector_env(N_ENVS)
    frame, _ = envs.reset(seed=0)

    @torch.inference_mode()
    def collect(k):
        nonlocal frame
        for _ in range(k):
            size = (N_TIMESTEPS, N_ENVS)
            frames, next_frames = np.empty((2, *size, 4), np.float32)
            actions, rewards = np.empty(size, np.int64), np.empty(size, np.float32)
            terminated, truncated = np.empty((2, *size), bool)
            for t in range(N_TIMESTEPS):
                frames[t] = frame
                actions[t] = sample(net(torch.from_numpy(frame))).numpy()
                frame, rewards[t], terminated[t], truncated[t], info = envs.step(actions[t])
                next_frames[t] = frame
                if "final_obs" in info:
                    for i in info["_final_obs"].nonzero()[0]:
                        next_frames[t, i] = info["final_obs"][i]

    yield collect


@contextlib.contextmanager
def stable_baselines3(tuned=True):
    """On `DummyVecEnv`. Tuned, it has no Monitor, no argument validation and a linear critic."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv

    bare = [lambda: gym.make(ENV, disable_env_checker=True)] * N_ENVS
    envs = DummyVecEnv(bare) if tuned else make_vec_env(ENV, N_ENVS)
    layers = {"net_arch": {"pi": [64, 64], "vf": []}} if tuned else {}
    model = A2C("MlpPolicy", envs, n_steps=N_TIMESTEPS, policy_kwargs=layers, device="cpu", seed=0)
    _, callback = model._setup_learn(10**12)

    @torch.inference_mode(tuned)
    def collect(k):
        torch.distributions.Distribution.set_default_validate_args(not tuned)
        for _ in range(k):
            model.collect_rollouts(model.env, callback, model.rollout_buffer, N_TIMESTEPS)

    yield collect


class _SamplingPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, frame):
        return sample(self.net(frame))


def _torchrl_env():
    from torchrl.envs import GymWrapper

    return GymWrapper(vector_env(N_ENVS // N_WORKERS), categorical_action_encoding=True)


@contextlib.contextmanager
def torchrl():
    """Each worker wraps one Gymnasium vector environment, so it handles one tensordict a step."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector

    policy = TensorDictModule(_SamplingPolicy(), in_keys=["observation"], out_keys=["action"])
    collector = MultiSyncCollector(
        [_torchrl_env] * N_WORKERS, policy, frames_per_batch=N_ENVS * N_TIMESTEPS,
        total_frames=-1, num_threads=1, num_sub_threads=1, trust_policy=True, use_buffers=True,
    )  # fmt: skip
    batches = iter(collector)

    def collect(k):
        for _ in range(k):
            collector.update_policy_weights_()
            next(batches)

    yield collect
    collector.shutdown()
