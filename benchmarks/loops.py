"""Contenders without a library: plain loops that store what a learner needs."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import torch

from .tasks import GRU, GaussianMLP


def noises(task, space):
    """Noise for step after step, drawn in bulk. Gumbel noise makes an argmax of logits a sample."""
    rng = np.random.default_rng()
    while True:
        if task.network is GaussianMLP:
            size = (128, task.n_envs, *space.shape)
            yield from GaussianMLP.std * rng.standard_normal(size, np.float32)
        else:
            yield from -np.log(
                rng.standard_exponential((128, task.n_envs, space.n), np.float32) + 1e-20
            )


def sample_categorical(logits, noise):
    return (logits.numpy() + noise).argmax(1)


def sample_gaussian(mean, noise):
    return (mean.numpy() + noise).clip(-1, 1)


def vector_env(task, mode=gym.vector.AutoresetMode.NEXT_STEP):
    if task.native:
        return task.make_env(task.n_envs)
    return gym.vector.SyncVectorEnv([task.make_env] * task.n_envs, copy=False, autoreset_mode=mode)


def transitions(terminated, truncated):
    """With next-step autoreset, each episode's end is followed by a step that is only a reset."""
    return terminated.size - int(np.count_nonzero(terminated | truncated))


@contextlib.contextmanager
def segment_loop(task, n_threads=1):
    """Stores frames (the final ones too), actions, rewards, flags and infos, in reused arrays."""
    net, envs, size = task.network(), vector_env(task), (task.n_timesteps, task.n_envs)
    frame, _ = envs.reset(seed=0)
    frames = np.empty((task.n_timesteps + 1, *frame.shape), frame.dtype)
    space = envs.single_action_space
    actions, rewards = np.empty((*size, *space.shape), space.dtype), np.empty(size, np.float32)
    terminated, truncated = np.empty((2, *size), bool)
    infos = [None] * task.n_timesteps  # in an asynchronous loop, they name each step's environments
    hidden = torch.zeros(task.n_envs, GRU.size) if task.network is GRU else None
    frames[-1], resetting = frame, np.zeros(task.n_envs, bool)
    noise = noises(task, space)
    sample = sample_gaussian if task.network is GaussianMLP else sample_categorical

    def play():
        nonlocal hidden, resetting
        frames[0] = frames[-1]
        for t in range(task.n_timesteps):
            if hidden is None:
                logits = net(torch.from_numpy(frames[t]))
            else:
                logits, hidden = net(torch.from_numpy(frames[t]), hidden)
            actions[t] = action = sample(logits, next(noise))
            frames[t + 1], rewards[t], terminated[t], truncated[t], infos[t] = envs.step(action)
            if hidden is not None:
                hidden.numpy()[resetting] = 0
                resetting = terminated[t] | truncated[t]
        return transitions(terminated, truncated)

    with contextlib.closing(envs):
        yield functools.partial(_repeat, play, n_threads)


@contextlib.contextmanager
def episode_loop(task, n_threads=1):
    """Each environment takes the next episode as soon as it is free, so that no step is wasted."""
    net, envs = task.network(), [task.make_env() for _ in range(task.n_envs)]
    current = np.stack([env.reset(seed=i)[0] for i, env in enumerate(envs)])
    noise = noises(task, envs[0].action_space)

    def play():
        episodes = [[] for _ in range(task.n_episodes)]
        waiting = iter(episodes)
        live = {i: next(waiting) for i in range(task.n_envs)}
        while live:
            frames = current[list(live)]
            logits = net(torch.from_numpy(frames))
            actions = sample_categorical(logits, next(noise)[: len(live)]).tolist()
            for i, frame, action in zip(list(live), frames, actions, strict=True):
                current[i], reward, terminated, truncated, _ = envs[i].step(action)
                live[i].append((frame, action, reward, terminated, truncated))
                if terminated or truncated:
                    current[i], live[i] = envs[i].reset()[0], next(waiting, None)
                    if live[i] is None:
                        del live[i]
        return sum(map(len, episodes))

    yield functools.partial(_repeat, play, n_threads)


@torch.inference_mode()
def _repeat(play, n_threads, k):
    torch.set_num_threads(n_threads)
    steps = sum(play() for _ in range(k))
    torch.set_num_threads(1)
    return steps
