"""DQN with a recurrent agent in games, where a player's rows have any length."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import SegmentBatcher, read_runs
from batchers.agents import dqn, resume
from batchers.agents.runs import Task
from tests.agents.probes import config, train
from tests.agents.test_resume import assert_same_run, interrupt_at, saved
from tests.helpers import ROOT

pettingzoo = pytest.importorskip("pettingzoo")


class Turns(pettingzoo.AECEnv):
    """The players move in the given `order`, which repeats. A frame is the number of the step."""

    metadata = {}  # noqa: RUF012

    def __init__(self, order="ab"):
        self.order, self.possible_agents = order, sorted(set(order))

    def observation_space(self, agent):
        return gym.spaces.Box(0, np.inf, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, self.possible_agents[:], self.order[0]
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        self.rewards = dict.fromkeys(self.agents, 0.0) | {self.agent_selection: float(action)}
        self._cumulative_rewards[self.agent_selection] = float(action)
        self.t += 1
        self.agent_selection = self.order[self.t % len(self.order)]


RARE, CROWD = "b" + "a" * 39, "abcdefghijklmnopqrst"  # a player of either sits whole segments out


@pytest.mark.parametrize(
    ("order", "burn_in"), [("ab", None), ("abcd", None), ("aab", 16), (RARE, None), (CROWD, 16)]
)
def test_every_move_is_learned_from(order, burn_in, monkeypatch):
    own = {"env_kwargs": {"order": order}, "n_envs": 1, "batch_size": 16 * 400, "burn_in": burn_in}
    settings = config("dqn", Turns, recurrent=True, **own)
    learner, moves = dqn.Learner(settings, task := Task(settings)), set()
    sizes = {"n_envs": 1, "n_timesteps": 16, "n_workers": 0, "seed": 0}
    with SegmentBatcher(learner.actor, task.env(training=True), **sizes) as batcher:
        for _ in range(8):
            learner.store(batch := batcher.collect())
            moves |= set(batch["frame"][batch.mask()].flatten().tolist() if batch else ())
    rows = learner.buffer.sample(400)
    monkeypatch.setattr(learner.buffer, "sample", lambda *_: rows)
    learner.loss_of = lambda q, y, mask, weight: mask
    learned = rows["frame"][learner.loss_on_rows(1.0)[0]]
    assert set(learned.flatten().tolist()) == moves and len(moves) > 100


@pytest.mark.parametrize("order", ["abcd", RARE, CROWD])
def test_the_buffer_holds_buffer_size_moves_and_the_run_resumes(order, tmp_path):
    own = {"env_kwargs": {"order": order}, "recurrent": True, "buffer_size": 200, "steps": 400}
    own |= {"updates_per_step": 0.02}
    with pytest.raises(KeyboardInterrupt):
        train("dqn", Turns, interrupt_at(300), logdir=tmp_path / "a", **own)
    assert_same_run(resume(tmp_path / "a"), train("dqn", Turns, logdir=tmp_path / "b", **own))
    last = saved(resume(tmp_path / "a", 600))
    assert last["step"] >= 600 and 2 * 200 <= last["buffer"]["items"]["lengths"].sum() < 2 * 250


def test_a_stored_run_whose_buffer_had_overflowed_goes_on_for_more_steps(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/recurrent-game", tmp_path / "run")
    before = saved(folder)["buffer"]
    after = saved(resume(folder, 150))["buffer"]
    n = len(before["items"]["lengths"])
    assert before["added"] > n and len(after["items"]["lengths"]) > n
    oldest_first = torch.roll(before["items"]["steps/frame"], -before["added"] % n, 0)
    assert after["items"]["steps/frame"][:n].equal(oldest_first)


def test_a_time_limit_may_end_a_game_while_a_player_has_no_legal_action():
    pytest.importorskip("pettingzoo")
    folder = train("dqn", "pettingzoo.classic.tictactoe_v3:env", steps=200, max_episode_steps=4)
    assert read_runs(folder).query("name == 'train/value_loss'")["value"].notna().sum() > 0
