"""One training run, for `training.py` to time. Each library is imported only by its own runs.

It takes a JSON object as its argument. It prints a line when training has ended, and then a JSON
result.
"""

import inspect
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

EPISODES = 16  # greedy ones, played after the clock has stopped
# What our trainers give Adam.
ADAM = {"a2c": {"betas": (0.0, 0.99), "amsgrad": True}}


def ours(config):
    import batchers.agents

    module = getattr(batchers.agents, config.pop("algorithm"))
    with tempfile.TemporaryDirectory() as folder:
        run = module.train(module.Config(**config, logdir=Path(folder, "run")))
        print(flush=True)
        compiled = json.loads((run / "run.json").read_bytes())["compiled"]
        assert compiled["agent"] and compiled["update"], compiled
        return {"score": batchers.agents.evaluate(run, EPISODES, n_workers=0)["mean_return"]}


def peer(config, library, n_threads=1):
    from stable_baselines3.common.evaluation import evaluate_policy

    model = peer_model(config, library, n_threads)
    model.learn(config["steps"], log_interval=None)
    print(flush=True)
    score, _ = evaluate_policy(model, environments(config, EPISODES), EPISODES, warn=False)
    return {"score": float(score), "threads": n_threads}


def best_threads(config):
    """Whether Stable-Baselines3 is faster on one thread or on two, from short interleaved turns."""
    import torch

    model, seconds = peer_model(config, "stable_baselines3", 1), {1: [], 2: []}
    model.learn(config.get("learning_starts", 1), log_interval=None)
    for n_threads in (1, 2, 2, 1, 1, 2, 2, 1):
        torch.set_num_threads(n_threads)
        start = time.perf_counter()
        model.learn(config["steps"] // 100, log_interval=None, reset_num_timesteps=False)
        seconds[n_threads].append(time.perf_counter() - start)
    print(flush=True)
    return {"threads": min(seconds, key=lambda n: statistics.median(seconds[n]))}


def peer_model(config, library, n_threads):
    """With no Monitor, no argument validation, no logs and no checkpoints, and with fused Adam."""
    import torch
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(n_threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    algorithm = config["algorithm"]
    kind = getattr(__import__(library), algorithm.upper())
    known = inspect.signature(kind).parameters.keys() - {"env", "target_entropy"}
    settings = {name: value for name, value in config.items() if name in known}
    if "updates_per_step" in config:
        n_steps = config["n_envs"] * config["n_timesteps"]
        settings["train_freq"] = config["n_timesteps"]
        settings["gradient_steps"] = round(n_steps * config["updates_per_step"])
    else:
        settings["n_steps"] = config["n_timesteps"]
    if algorithm != "sac":
        settings["learning_rate"] = lambda remaining: config["learning_rate"] * max(remaining, 0)
    network = {"net_arch": [config["hidden_size"]] * 2}
    if algorithm == "ppo":
        network["log_std_init"] = config["log_std_init"]
    if library == "stable_baselines3":
        network["optimizer_class"] = torch.optim.Adam
        network["optimizer_kwargs"] = ADAM.get(algorithm, {}) | {"fused": True}
    envs = environments(config, config["n_envs"], config.get("reward_scale", 1))
    if config.get("normalize_reward"):
        envs = VecNormalize(envs, norm_obs=False, gamma=config["gamma"])
    return kind("MlpPolicy", envs, policy_kwargs=network, **settings)


def environments(config, n, reward_scale=1):
    import gymnasium as gym
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Scaled(DummyVecEnv):
        def step_wait(self):
            frames, rewards, dones, infos = super().step_wait()
            return frames, reward_scale * rewards, dones, infos

    return (DummyVecEnv if reward_scale == 1 else Scaled)([lambda: gym.make(config["env"])] * n)


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[arguments.pop("function")](**arguments)))
