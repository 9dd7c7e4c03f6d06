"""Whole training runs on CartPole: ours, and Stable-Baselines3's with the same `Config`."""

import dataclasses
import inspect
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import batchers.agents

from .peers import unvalidated
from .tasks import ENV, cartpole

STEPS = {"a2c": 1_000_000, "ppo": 100_000}
# What our trainers give Adam. Its step size falls linearly to 0 in both.
ADAM = {"a2c": {"betas": (0.0, 0.99), "amsgrad": True}, "ppo": {}}
EPISODES = 32  # greedy ones, played after the clock has stopped


def config_of(algorithm, seed):
    """Our defaults, without evaluation beside training."""
    torch.set_num_threads(1)
    module = getattr(batchers.agents, algorithm)
    return module.Config(ENV, steps=STEPS[algorithm], seed=seed, eval_episodes=0)


def in_a_new_process(function, *arguments):
    """So that every run pays for its own imports, those of the exporter among them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def train_ours(algorithm, seed, compile):
    return in_a_new_process(_train_ours, algorithm, seed, compile)


def train_stable_baselines3(algorithm, seed):
    return in_a_new_process(_train_stable_baselines3, algorithm, seed)


def _train_ours(algorithm, seed, compile):
    config = dataclasses.replace(config_of(algorithm, seed), compile=compile)
    with tempfile.TemporaryDirectory() as folder:
        config.logdir = Path(folder, "run")
        start = time.perf_counter()
        getattr(batchers.agents, algorithm).train(config)
        seconds = time.perf_counter() - start
        score = batchers.agents.evaluate(config.logdir, EPISODES, n_workers=0)["mean_return"]
    return {"steps": config.steps, "seconds": seconds, "score": score}


def _train_stable_baselines3(algorithm, seed):
    """With no Monitor, no argument validation, no logs and no checkpoints."""
    import stable_baselines3
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    config, kind = config_of(algorithm, seed), getattr(stable_baselines3, algorithm.upper())
    known = inspect.signature(kind).parameters.keys() - {"env"}
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name in known}
    settings |= {"n_steps": config.n_timesteps, "device": "cpu"}
    settings["learning_rate"] = lambda remaining: config.learning_rate * max(remaining, 0)
    settings["policy_kwargs"] = {
        "net_arch": [config.hidden_size] * 2,
        "optimizer_class": torch.optim.Adam,
        "optimizer_kwargs": ADAM[algorithm] | {"fused": True},
    }

    class Scaled(DummyVecEnv):
        def step_wait(self):
            frames, rewards, dones, infos = super().step_wait()
            return frames, config.reward_scale * rewards, dones, infos

    with unvalidated():
        start = time.perf_counter()
        if algorithm == "a2c":
            envs = Scaled([cartpole] * config.n_envs)
        else:
            envs = DummyVecEnv([cartpole] * config.n_envs)
            envs = VecNormalize(envs, norm_obs=False, gamma=config.gamma)
        model = kind("MlpPolicy", envs, **settings)
        model.learn(config.steps, log_interval=None)
        seconds = time.perf_counter() - start
        score, _ = evaluate_policy(model, DummyVecEnv([cartpole] * EPISODES), EPISODES, warn=False)
    return {"steps": config.steps, "seconds": seconds, "score": float(score)}
