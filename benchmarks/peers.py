"""Other libraries' collectors, as contenders."""

import contextlib
import functools

import gymnasium as gym
import torch
from torch import nn

from .loops import vector_env


@contextlib.contextmanager
def unvalidated():
    """Spare `torch.distributions`, which Stable-Baselines3 uses, its checks of arguments."""
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(True)


@contextlib.contextmanager
def stable_baselines3(task):
    """On `DummyVecEnv`, with no Monitor, no argument validation and a linear critic."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs = DummyVecEnv([task.make_env] * task.n_envs)
    layers = {"net_arch": {"pi": [64, 64], "vf": []}}
    model = A2C("MlpPolicy", envs, n_steps=task.n_timesteps, policy_kwargs=layers, device="cpu")
    _, callback = model._setup_learn(10**12)

    def collect(k):
        with torch.inference_mode(), unvalidated():
            for _ in range(k):
                model.collect_rollouts(model.env, callback, model.rollout_buffer, task.n_timesteps)
        return k * task.n_envs * task.n_timesteps

    yield collect


class _SamplingPolicy(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.net = network()

    def forward(self, frame):
        logits = self.net(frame)
        return (logits - torch.empty_like(logits).exponential_().log_()).argmax(-1)


def _torchrl_env(task):
    """One tensordict a step for all environments. TorchRL is fastest when it resets them itself."""
    from torchrl.envs import GymWrapper

    envs = vector_env(task, gym.vector.AutoresetMode.DISABLED)
    return GymWrapper(envs, categorical_action_encoding=True)


@contextlib.contextmanager
def torchrl(task, n_workers=2):
    """`MultiSyncCollector`, or with no workers, a `Collector` in the caller."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector, MultiSyncCollector

    policy = TensorDictModule(_SamplingPolicy(task.network), ["observation"], ["action"])
    settings = {"frames_per_batch": task.n_envs * task.n_timesteps, "use_buffers": True}
    settings |= {"trust_policy": True, "auto_register_policy_transforms": False}
    if n_workers:
        make = functools.partial(_torchrl_env, task._replace(n_envs=task.n_envs // n_workers))
        collector = MultiSyncCollector([make] * n_workers, policy, num_threads=1, **settings)
    else:
        settings |= {"track_traj_ids": False, "return_same_td": True}
        collector = Collector(_torchrl_env(task), policy, **settings)
    batches = iter(collector)

    def collect(k):
        steps = 0
        for _ in range(k):
            if n_workers:
                collector.update_policy_weights_()
            steps += next(batches).numel()
        return steps

    try:
        yield collect
    finally:
        collector.shutdown()
