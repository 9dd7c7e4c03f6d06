"""Collect from real packages, and train briefly on them. The `envs` extra installs them."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

from batchers import EpisodeBatcher, env_spaces
from batchers.agents import a2c, evaluate, load_agent, ppo, record_video, reinforce, resume
from batchers.agents.cli import main
from tests.collection.reference import flat


def minigrid():
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0")
    return gym.wrappers.FilterObservation(env, ["image", "direction"])


def pong():
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


gym.register("tests/MiniGrid-v0", minigrid)
gym.register("tests/Pong-v0", pong)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("package", "env", "n_workers"),
    [
        ("gymnasium", "Acrobot-v1", 0),
        ("gymnasium", "Pendulum-v1", 0),
        ("gymnasium", "FrozenLake-v1", 0),
        ("gymnasium", "Blackjack-v1", 0),
        ("gymnasium", "Taxi-v4", 2),
        ("Box2D", "LunarLander-v3", 2),
        ("mujoco", "Hopper-v5", 2),
        ("ale_py", "ale_py:ALE/Breakout-v5", 0),
        ("ale_py", "tests/Pong-v0", 2),
        ("minigrid", "tests/MiniGrid-v0", 2),
        ("popgym", "popgym:popgym-RepeatPreviousEasy-v0", 2),
        ("popgym", "popgym:popgym-BattleshipEasy-v0", 0),
    ],
)
@pytest.mark.course
def test_training_runs_and_stored_actions_give_the_stored_steps(
    tmp_path, monkeypatch, package, env, n_workers
):
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    common = {
        "n_workers": 0,
        "max_episode_steps": 12,
        "action_mask": "Taxi" in env,
        "eval_episodes": 0,
    }
    config = a2c.Config(env, steps=48, n_envs=2, n_timesteps=8, recurrent="popgym" in env, **common)
    agent = load_agent(a2c.train(config))
    assert all(weight.isfinite().all() for weight in agent.parameters())
    folder = reinforce.train(reinforce.Config(env, steps=12, n_episodes=1, **common))
    assert np.isfinite(evaluate(folder, 1, n_workers=0)["mean_return"])

    settings = {"max_episode_steps": 12, "info_keys": ["action_mask"] * config.action_mask}
    with EpisodeBatcher(agent, env, n_envs=2, n_workers=n_workers, seed=0, **settings) as batcher:
        batch = batcher.collect(3)
    plain = gym.make(env)
    plain.reset(seed=batch.info["seed"][2].item())
    steps = batch[2].valid_steps()
    for t, action in enumerate(steps.get("_last_action", steps["action"]).numpy()):
        frame, reward, *_ = plain.step(action if action.ndim else action.item())
        assert steps["_reward"][t] == np.float32(reward)
        for key, value in flat(plain.observation_space, frame, "_frame").items():
            torch.testing.assert_close(steps[key][t], value, rtol=0, atol=0)
    if config.action_mask:
        assert steps["action_mask"].gather(1, steps["action"][:, None]).all()


def test_minigrids_mission_is_refused_with_the_wrapper_that_removes_it():
    pytest.importorskip("minigrid")
    with pytest.raises(ValueError, match=r'"frame/mission" is a MissionSpace.*FilterObservation'):
        env_spaces("minigrid:MiniGrid-Empty-5x5-v0")


@pytest.mark.course
@pytest.mark.parametrize(
    ("package", "env", "shape"),
    [
        ("ale_py", "ALE/Breakout-v5", (4, 84, 84)),
        ("minatar", "MinAtar/Breakout-v1", (10, 10, 4)),
        ("minigrid", "MiniGrid-DoorKey-5x5-v0", (7, 7, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:The batcher starts new")  # MinAtar has a generator of its own
def test_a_familys_stock_id_trains_resumes_and_is_filmed(tmp_path, package, env, shape):
    pytest.importorskip(package)
    flags = "--n-envs 2 --n-timesteps 8 --n-workers 0 --eval-episodes 1 --max-episode-steps 20"
    words = ["train", "ppo", env, *flags.split(), "--no-compile", "--anneal", "nothing"]
    for name, steps in {"whole": "64", "parts": "32"}.items():
        assert main([*words, "--steps", steps, "--logdir", str(tmp_path / name)]) == 0
    whole, parts = load_agent(tmp_path / "whole"), load_agent(resume(tmp_path / "parts", 64))
    assert whole.actor.encoders.spaces["frame"].shape == shape
    assert (whole.actor.encoders is whole.critic.encoders) == (package != "minatar")
    assert package == "minatar" or whole.value.weight.equal(parts.value.weight)
    with Image.open(record_video(tmp_path / "whole", max_steps=2)[0]) as gif:
        assert np.asarray(gif.convert("L")).max() > 100


def test_a_familys_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    assert main(["train", "ppo", "MiniGrid-Unknown-v0"]) == 1
    assert "pip install minigrid" in capsys.readouterr().err


def test_your_keywords_join_a_presets_and_your_wrappers_replace_its_preprocessing():
    tuned = ppo.Config.tuned("ALE/Pong-v5", env_kwargs={"mode": 1})
    assert tuned.env_kwargs == {"frameskip": 1, "mode": 1} and len(tuned.wrappers) == 2
    own = ppo.Config.tuned("ale_py:ALE/Pong-v5", wrappers=[])
    assert (own.env_kwargs, own.wrappers, own.clip_reward) == ({}, (), True)
