"""What a recurrent agent costs in learning: `python -m benchmarks.learners`, on an idle machine.

It times `replay` by sequence against stepping through time, and whole runs of recurrent PPO against
sb3-contrib's, at equal settings.
"""

import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import torch
import tyro

import batchers.agents
from batchers import SegmentBatcher, env_spaces, replay
from batchers.agents import ActorCritic

from .peers import unvalidated
from .timing import interleaved, rates, ratio

ENV = "batchers/CartPoleNoVelocity-v0"
SETTINGS = {"steps": 10_240, "recurrent": True, "cell": "lstm", "eval_episodes": 0}


class Stepwise(ActorCritic):
    """It defines `forward` again, so `replay` leaves `forward_sequence` aside."""

    forward = ActorCritic.forward


def replay_turn(agent, batch, _round):
    start = time.perf_counter()
    out = replay(agent, batch, bootstrap=True)
    (out["logits"].sum() + out["value"].sum()).backward()
    return {"steps": int(batch.lengths.sum()), "seconds": time.perf_counter() - start}


def replays(cell, rounds):
    """Forward and backward on 16 rows of 128 steps of CartPole, whose episodes last about 22."""
    spaces = env_spaces("CartPole-v1")
    agents = {"ours": ActorCritic(*spaces, cell=cell), "theirs": Stepwise(*spaces, cell=cell)}
    sizes = {"n_envs": 16, "n_timesteps": 128, "n_workers": 0}
    with SegmentBatcher(agents["ours"], "CartPole-v1", seed=0, **sizes) as batcher:
        batch = batcher.collect()
    takers = {name: functools.partial(replay_turn, each, batch) for name, each in agents.items()}
    return interleaved(takers, rounds)


def config_of(seed):
    torch.set_num_threads(1)
    return batchers.agents.ppo.Config(ENV, seed=seed, **SETTINGS)


def ours(seed):
    config = config_of(seed)
    with tempfile.TemporaryDirectory() as folder:
        config.logdir, start = Path(folder, "run"), time.perf_counter()
        batchers.agents.ppo.train(config)
        return {"steps": config.steps, "seconds": time.perf_counter() - start}


def theirs(seed):
    """With no Monitor, no argument validation, no logs and no checkpoints, and with fused Adam."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    config = config_of(seed)
    names = "learning_rate", "batch_size", "gamma", "seed", "n_epochs"
    settings = {key: getattr(config, key) for key in names} | {"n_steps": config.n_timesteps}
    # Like ours, the policy and the critic each have an LSTM and a layer.
    network = {"net_arch": [config.hidden_size], "lstm_hidden_size": config.hidden_size}
    network["optimizer_kwargs"] = {"fused": True}
    with unvalidated():
        start = time.perf_counter()
        envs = DummyVecEnv([lambda: gym.make(config.env)] * config.n_envs)
        model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, **settings)
        model.learn(config.steps, log_interval=None)
        return {"steps": config.steps, "seconds": time.perf_counter() - start}


def in_a_new_process(function, seed):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, seed).result()


def report(name, turns):
    found = ratio(rates(turns["ours"]), rates(turns["theirs"]))
    seconds = {who: [round(turn["seconds"], 3) for turn in own[:3]] for who, own in turns.items()}
    print(f"{name}: {found.median:.2f} ({found.low:.2f} to {found.high:.2f}) {seconds}", flush=True)


def main(rounds: int = 3) -> None:
    """Print how many times as fast we are, with the quartiles, and the first turns' seconds."""
    torch.set_num_threads(1)
    for cell in ("gru", "lstm"):
        report(f"replay, {cell}", replays(cell, 21))
    takers = {f.__name__: functools.partial(in_a_new_process, f) for f in (ours, theirs)}
    report("ppo", interleaved(takers, rounds))


if __name__ == "__main__":
    tyro.cli(main)
