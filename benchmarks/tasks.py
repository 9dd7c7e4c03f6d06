"""What the benchmark plays: environments, networks and batch sizes, alike for every contender."""

import secrets
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import torch
from torch import nn

ENV = "CartPole-v1"


def cartpole():
    return gym.make(ENV, disable_env_checker=True)


def native_cartpole(n):
    return gym.make_vec(ENV, n, "vector_entry_point")


def pong():
    import cv2

    cv2.setNumThreads(1)
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, obs_type="grayscale")
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def native_pong(n, n_threads=1, n_groups=1):
    """ale-py's own vector environment, playing the same game as `pong`.

    With two groups there are 2n games: a step returns n of them while the others are emulated.
    """
    from ale_py.vector_env import AtariVectorEnv

    rules = {"repeat_action_probability": 0.25, "reward_clipping": False, "use_fire_reset": False}
    return AtariVectorEnv("pong", n_groups * n, batch_size=n, num_threads=n_threads, **rules)


def envpool_pong(n, n_threads=1, n_groups=1):
    rules = {"repeat_action_probability": 0.25, "use_fire_reset": False}
    return _envpool("Pong-v5", n, n_threads, n_groups, **rules)


def cheetah():
    import mujoco

    mujoco.set_mju_user_warning(lambda _: None)  # or it writes a log into the working directory
    return gym.make("HalfCheetah-v5", disable_env_checker=True)


def envpool_cheetah(n, n_threads=1, n_groups=1):
    return _envpool("HalfCheetah-v5", n, n_threads, n_groups)


def _envpool(name, n, n_threads, n_groups, **rules):
    import envpool

    warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
    size = {"num_envs": n_groups * n, "batch_size": n, "num_threads": n_threads}
    pool = envpool.make_gymnasium(name, seed=secrets.randbits(30), **size, **rules)
    return pool if n_groups == 1 else AsynchronousPool(pool)


class AsynchronousPool:
    """EnvPool's `send` and `recv` as a `step`, for whichever environments were ready first."""

    def __init__(self, pool):
        self.pool, self.single_action_space, self.close = pool, pool.single_action_space, pool.close

    def reset(self, seed):
        self.pool.async_reset()
        frames, *_, self.info = self.pool.recv()
        return frames, self.info

    def step(self, actions):
        self.pool.send(actions, self.info["env_id"])
        *results, self.info = self.pool.recv()
        return *results, self.info


class Sleepy(gym.Wrapper):
    """CartPole that sleeps at each step, like a simulator that runs somewhere else."""

    def __init__(self):
        super().__init__(cartpole())

    def step(self, action):
        time.sleep(0.001)
        return self.env.step(action)


def async_sleepy(n):
    return gym.vector.AsyncVectorEnv([Sleepy] * n, copy=False)


class Unequal(gym.Wrapper):
    """CartPole that gets up when it falls. Episodes last 10 to 1,000 steps, log-uniformly."""

    def __init__(self):
        super().__init__(cartpole())

    def reset(self, *, seed=None, options=None):
        first = self.env.reset(seed=seed)
        self.left = int(10 ** self.np_random.uniform(1, 3))
        return first

    def step(self, action):
        frame, reward, fell, _, info = self.env.step(action)
        if fell:
            frame, info = self.env.reset()
        self.left -= 1
        return frame, reward, False, not self.left, info


def head(n_features, n_actions):
    """A nearly uniform policy, so that every contender meets episodes of the same length."""
    layer = nn.Linear(n_features, n_actions)
    nn.init.orthogonal_(layer.weight, 0.01)
    nn.init.zeros_(layer.bias)
    return layer


def mlp():
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), head(64, 2))


class NatureCNN(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(),
            nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(),
            head(512, 6),
        )  # fmt: skip

    def forward(self, frame):
        return super().forward(frame.float().div_(255))


class GaussianMLP(nn.Sequential):
    """Gives the mean of HalfCheetah's six actions."""

    std = 0.5

    def __init__(self):
        super().__init__(
            nn.Linear(17, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), head(256, 6)
        )

    def forward(self, frame):
        return super().forward(frame.float())


class GRU(nn.Module):
    size = 64

    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(4, self.size), nn.GRUCell(self.size, self.size)
        self.last = head(self.size, 2)

    def forward(self, frame, hidden):
        hidden = self.cell(torch.tanh(self.first(frame)), hidden)
        return self.last(hidden), hidden


class Task(NamedTuple):
    """A batch is `n_timesteps` of each environment, or else `n_episodes` whole episodes."""

    make_env: Callable = cartpole
    network: Callable = mlp
    n_envs: int = 16
    n_timesteps: int = 128
    n_episodes: int = 0
    native: bool = False  # whether `make_env` takes a number, and makes a vector environment


CARTPOLE = Task()
PONG = Task(pong, NatureCNN, n_envs=8, n_timesteps=64)
NATIVE_PONG = PONG._replace(make_env=native_pong, native=True)
ENVPOOL_PONG = PONG._replace(make_env=envpool_pong, native=True)
CHEETAH = Task(cheetah, GaussianMLP, n_timesteps=64)
ENVPOOL_CHEETAH = CHEETAH._replace(make_env=envpool_cheetah, native=True)
NATIVE_CARTPOLE = Task(native_cartpole, n_envs=1024, native=True)
SHORT = Task(n_timesteps=5)
RECURRENT = Task(network=GRU)
EPISODES = Task(Unequal, n_episodes=64)
SLEEPY = Task(Sleepy, n_envs=8, n_timesteps=64)
ASYNC_SLEEPY = SLEEPY._replace(make_env=async_sleepy, native=True)
