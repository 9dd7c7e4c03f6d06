"""The user's environment gets what was given, and its wrappers see the run's time limit."""

import json
import math
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchers import SegmentBatcher, read_runs
from batchers.agents import evaluate, load_config, ppo, resume
from batchers.agents.cli import main
from batchers.agents.runs import Task
from tests.agents.probes import train
from tests.agents.test_own_parts import last
from tests.helpers import Counter, Versioned

pytestmark = pytest.mark.usefixtures("elsewhere")

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
KEYS = st.sampled_from(["a", "$tuple", "$list", "$dict", 1, None, (0, 1), 0.5])
VALUES = st.recursive(
    SCALARS,
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.lists(parts, max_size=3).map(tuple)
        | st.dictionaries(KEYS, parts, max_size=3)
    ),
    max_leaves=8,
)


class Receives(Counter):
    """Fails unless its `value` is written as `expected`, and then spoils it for the next one."""

    def __init__(self, value, expected):
        super().__init__()
        assert repr(value) == expected
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, list | dict):
                part.clear()


class Checks(gym.Wrapper):
    def __init__(self, env, value, expected):
        super().__init__(env)
        Receives(value, expected)


def with_value(value):
    keywords = {"value": value, "expected": repr(value)}
    return {"env_kwargs": keywords, "wrappers": [(Checks, keywords)]}


@given(VALUES)
@settings(max_examples=60)
def test_keyword_arguments_come_back_from_a_file_as_they_were_given(value):
    config = ppo.Config(Receives, **with_value(value))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config.to_dict()))
        loaded = load_config(Path(folder, "config.json"))
    for each in (config, loaded):
        make = Task(each).env(training=True)
        make(), make()
        assert repr(each.env_kwargs["value"]) == repr(value)


@given(st.lists(VALUES, min_size=20, max_size=20))
@settings(max_examples=2)
@pytest.mark.filterwarnings("ignore:The batcher starts new")  # a Counter counts its episodes
def test_keyword_arguments_reach_workers_and_a_resumed_run(values):
    value = ([(0, 1), (1, 0)], {"price": [1, 2], (0, 1): math.nan}, *values)
    with tempfile.TemporaryDirectory() as folder:
        train("a2c", Receives, steps=28, n_workers=1, logdir=folder, **with_value(value))
        assert evaluate(resume(folder, 56), 1, n_workers=0)["mean_return"] == 3


def test_a_flag_gives_a_list_of_numbers_as_a_tuple():
    for value, expected in [("[1, 2]", "(1, 2)"), ('[[1], {"$tuple": [2]}]', "[[1], (2,)]")]:
        keywords = f'{{"value": {value}, "expected": "{expected}"}}'
        words = ["train", "a2c", f"{__name__}:Receives", "--env-kwargs", keywords]
        assert main([*words, "--steps", "1", "--n-workers", "0", "--eval-episodes", "1"]) == 0


@pytest.mark.parametrize("value", [np.zeros(2), {1, 2}, [Path()], {"a": gym.VectorizeMode.SYNC}])
def test_a_value_that_would_come_back_as_another_is_refused(value):
    with pytest.raises(ValueError, match=r'env_kwargs has "x".*cannot hold'):
        ppo.Config("CartPole-v1", env_kwargs={"x": value})


class PaysAtTheLimit(gym.Wrapper):
    def step(self, action):
        frame, _, terminated, truncated, info = self.env.step(action)
        return frame, truncated * self.env.spec.max_episode_steps, terminated, truncated, info


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium.envs.classic_control:PendulumEnv"])
def test_wrappers_see_the_runs_time_limit(env):
    clock = "gymnasium.wrappers:TimeAwareObservation", {"normalize_time": True}
    own = {"wrappers": [clock, PaysAtTheLimit], "max_episode_steps": 20}
    folder = train("ppo", env, steps=96, eval_episodes=1, **own)
    assert last(folder, "train/return") == last(folder, "eval/return") == 20
    played = Task(load_config(folder)).single_env()
    played.reset(seed=0)
    assert played.step([0.0])[0][-1] == pytest.approx(1 / 20)


def test_the_time_limit_counts_the_steps_of_a_wrapper_that_repeats_actions():
    skip = "gymnasium.wrappers:MaxAndSkipObservation", {"skip": 4}
    own = {"env_kwargs": {"length": 999}, "wrappers": [skip], "max_episode_steps": 8}
    folder = train("ppo", Counter, steps=48, **own)
    assert (last(folder, "train/length"), last(folder, "train/return")) == (8, 32)


def test_atari_plays_by_one_protocol_with_and_without_vector():
    pytest.importorskip("ale_py")
    for vector in (False, True):
        task = Task(ppo.Config.tuned("ALE/Breakout-v5", vector=vector, max_episode_steps=60))
        own = {"n_envs": 1, "n_timesteps": 61, "n_workers": 0, "seed": 0}
        own["max_episode_steps"] = task.time_limit()
        with SegmentBatcher(Versioned(), task.env(training=True), **own) as batcher:
            batch = batcher.collect()
        assert batch["_truncated"][0].nonzero().tolist() == [[59]]
        # Nobody presses FIRE, so no ball ever appears below the wall.
        assert batch["frame"][0, :60, :, 40:72, 8:76].max() == 0


def test_evaluation_cuts_the_endless_episodes_of_a_vector_environment(monkeypatch):
    monkeypatch.setattr("batchers.agents.runs.periodic_evaluation._TIME_LIMIT", 150)

    def make(num_envs):
        return gym.vector.SyncVectorEnv([lambda: Counter(length=10**9)] * num_envs)

    gym.register("tests/Endless-v0", Counter, vector_entry_point=make)
    folder = train("a2c", "tests/Endless-v0", steps=28, vector=True, eval_episodes=2)
    assert read_runs(folder).query("name == 'eval/length'")["value"].tolist() == [150, 150]
