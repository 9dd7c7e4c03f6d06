"""Hindsight experience replay in the off-policy trainers."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from batchers import SegmentBatcher
from batchers.agents import dqn, resume, sac
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.runs import Task, hindsight
from tests.agents.probes import BOX, config, train
from tests.agents.test_resume import assert_same_run, interrupt_at
from tests.helpers import close

pytestmark = pytest.mark.usefixtures("elsewhere")
OFF_POLICY = "dqn", "ddpg", "td3", "sac"


class Walk(gym.Env):
    """Achieves the goal [a number of its episode, t] at step t. It never reaches its own goal."""

    goals = spaces.Box(-1, 10**6, (2,))
    observation_space = spaces.Dict(achieved_goal=goals, desired_goal=goals)

    def __init__(self, length=5, continuous=False):
        self.length, self.action_space = length, BOX if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.array([self.np_random.integers(10**6), 0], np.float32)
        return self.observe(), {"cost": 1.0}

    def step(self, action):
        self.place[1] += 1
        return self.observe(), -1.0, False, self.place[1] == self.length, {"cost": 1.0}

    def observe(self):
        return {"achieved_goal": self.place, "desired_goal": -np.ones(2, np.float32)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal) - 1.0


class Ends(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


class ReadsInfo(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"] * super().compute_reward(achieved_goal, desired_goal, info)


class WithoutReward(gym.Env):
    observation_space, action_space = Walk.observation_space, spaces.Discrete(2)


class ReadsReward(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 4)

    def forward(self, observation):
        return super().forward(observation["reward"][:, None])


def stored(env, n_batches, algorithm="dqn", reset=False, **settings):
    """A learner that has stored segments of 3 steps from 2 environments, and its buffer's items."""
    chosen = config(algorithm, env, hindsight=4, gamma=0.5, **settings)
    learner = ALGORITHMS[algorithm].Learner(chosen, task := Task(chosen))
    sizes = {"n_envs": 2, "n_timesteps": 3, "n_workers": 0, "info_keys": task.info_keys}
    with SegmentBatcher(learner.actor, task.env(training=True), **sizes) as batcher:
        for _ in range(n_batches):
            learner.store(batcher.collect({"epsilon": 1.0, "sigma": 0.1, "uniform": True}))
            if reset:
                batcher.reset()
    return learner, learner.buffer.state_dict()["items"]


@pytest.mark.parametrize("algorithm", OFF_POLICY)
@pytest.mark.parametrize("env", [Walk, Ends])
def test_each_step_of_a_finished_episode_gets_goals_from_its_own_future(algorithm, env):
    _, items = stored(env, 4, algorithm, env_kwargs={"continuous": algorithm != "dqn"})
    goal, achieved = items["frame/desired_goal"], items["_frame/achieved_goal"]
    is_new, reached = goal[:, 0] >= 0, (goal == achieved).all(1)
    assert (~is_new).sum() == 2 * 12 and is_new.sum() == 4 * 2 * 10  # 2 steps each are waiting
    assert goal.equal(items["_frame/desired_goal"])
    assert (
        goal[is_new, 0].equal(achieved[is_new, 0]) and (goal[:, 1] >= achieved[:, 1])[is_new].all()
    )
    close(items["_reward"], reached.float() - 1)
    close(items["_discount"], torch.where(reached & (env is Ends), 0, 0.5))


def test_future_goals_are_drawn_uniformly():
    _, items = stored(Walk, 125)
    pairs = torch.stack([items["_frame/achieved_goal"][:, 1], items["frame/desired_goal"][:, 1]], 1)
    counts = collections.Counter(map(tuple, pairs[pairs[:, 1] > 0].int().tolist()))
    assert set(counts) == {(t, later) for t in range(1, 6) for later in range(t, 6)}
    for (t, _), count in counts.items():
        assert count == pytest.approx(600 / (6 - t), rel=0.25)


def test_an_abandoned_or_endless_episode_is_relabelled_too(monkeypatch):
    _, items = stored(Walk, 3, reset=True)
    goal, achieved = items["frame/desired_goal"], items["_frame/achieved_goal"]
    assert (goal[:, 0] == achieved[:, 0]).sum() == (goal[:, 0] >= 0).sum() == 4 * 2 * 6
    monkeypatch.setattr(hindsight, "MAX_WAITING", 6)
    learner, items = stored(Walk, 5, env_kwargs={"length": 1000})
    assert len(items["_reward"]) == 2 * 15 + 4 * 2 * 12
    assert len(learner.hindsight.state_dict()["waiting"]["_reward"]) == 2 * 3


def test_new_goals_are_not_clipped_although_the_real_one_is_constant():
    learner, items = stored(Walk, 4)
    assert learner.agent.encoders(items).abs().max() < 5


def test_a_users_network_observes_the_rewards_of_the_new_goal():
    _, items = stored(Walk, 2, encoder=ReadsReward)
    close(items["_last_reward"], items["_reward"])
    close(items["reward"], items["episode_start"].float() - 1)


def test_compute_reward_gets_the_info_keys():
    with pytest.raises(ValueError, match="Add --info-keys cost"):
        stored(ReadsInfo, 1)
    assert set(stored(ReadsInfo, 2, info_keys=["cost"])[1]["_reward"].tolist()) == {0, -1}


def test_hindsight_implies_one_step_targets():
    assert dqn.Config(Walk).n_steps == 3 and dqn.Config(Walk, hindsight=4).n_steps == 1
    assert sac.Config.tuned("Pendulum-v1", hindsight=4).n_steps == 1


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Walk, {"n_steps": 3}, "needs one-step targets"),
        (Walk, {"recurrent": True}, "a recurrent agent learns from sequences"),
        (Walk, {"hindsight": -1}, "hindsight is -1"),
        ("CartPole-v1", {}, '"achieved_goal" and "desired_goal"'),
        ("CartPole-v1", {"vector": True}, "single environment"),
        (WithoutReward, {}, "has no method compute_reward"),
    ],
)
def test_refusals_come_before_a_folder_is_made(env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train("dqn", env, **{"hindsight": 4, "steps": 100} | settings)
    assert not list(tmp_path.iterdir())


def test_rewards_that_a_wrapper_has_changed_are_refused():
    halved = [("gymnasium.wrappers:ClipReward", {"min_reward": -0.5, "max_reward": 0})]
    with pytest.raises(ValueError, match=r"paid -0\.5 where compute_reward gives -1"):
        train("dqn", Walk, hindsight=4, steps=100, train_wrappers=halved)


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_run_resumes_exactly(algorithm, tmp_path):
    own = {"hindsight": 2, "steps": 240, "env_kwargs": {"continuous": algorithm == "sac"}}
    whole = train(algorithm, Ends, logdir=tmp_path / "whole", **own)
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, Ends, interrupt_at(96), logdir=tmp_path / "cut", **own)
    assert_same_run(whole, resume(tmp_path / "cut", env=Ends))
