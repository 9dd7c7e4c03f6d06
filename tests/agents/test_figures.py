"""A figure is what it says: what `compare` and `plot` pool, and the scores of a game."""

import json
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv

from batchers import Logger, read_runs
from batchers.agents import compare_runs, evaluate, plot_runs, resume
from batchers.agents.cli import main
from tests.agents.probes import train
from tests.agents.test_own_parts import last
from tests.agents.test_resume import saved
from tests.helpers import Counter

pytestmark = pytest.mark.usefixtures("elsewhere")


def stored_run(name, rows, **settings):
    """A run as batchers 0.1 left it, without its checkpoints."""
    with Logger(f"runs/{name}") as logger:
        for row in rows:
            logger.add_scalar(*row)
    own = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 100} | settings
    Path(f"runs/{name}/config.json").write_text(json.dumps(own))


def test_only_finished_runs_on_different_seeds_are_pooled_by_one_metric(capsys):
    for name, seed in [("a", 0), ("b", 1), ("repeat", 1)]:
        stored_run(name, [("eval/return", 1, 100)], seed=seed)
    stored_run("died", [("eval/return", 0, 0), ("train/return", 0, 3)], seed=2)
    stored_run("stale", [("eval/return", 0, 0), ("train/return", 0.5, 100)], seed=3)
    pooled, by_training = compare_runs("runs")
    assert (pooled["scores"], pooled["metric"]) == ([1, 1], "eval/return")
    assert {Path(run).name: reason for run, reason in pooled["left_out"].items()} == {
        "died": "unfinished, at step 3 of 100",
        "repeat": f"same seed as {Path('runs/b')}",
    }
    assert (by_training["label"], by_training["iqm"]) == ("ppo CartPole-v1 (by train/return)", 0.5)
    assert main(["compare", "runs"]) == 0
    assert f"Left out: {Path('runs/died')} (unfinished" in capsys.readouterr().out
    styles = [line.get_linestyle() for line in plot_runs("runs").axes[0].lines]
    assert styles == ["-", "--", "--"]


def test_a_plots_memory_does_not_grow_with_runs_times_steps():
    for seed in range(50):
        rows = [("eval/return", step, 50 * step + seed) for step in range(200)]
        stored_run(seed, rows, seed=seed)
    plot_runs("runs/0")  # which imports what it needs
    tracemalloc.start()
    plot_runs("runs")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 80e6


class FailsInEvaluation(Counter):
    failures_left = 0

    def step(self, action):
        if not getattr(self, "trains", False) and FailsInEvaluation.failures_left:
            FailsInEvaluation.failures_left -= 1
            raise RuntimeError("the simulator's licence has expired")
        return super().step(action)


def for_training(env):
    env.unwrapped.trains = True
    return env


@pytest.mark.filterwarnings("ignore:The batcher starts new")
def test_evaluation_goes_on_after_a_failure_and_ends_the_run_after_several(capsys):
    own = {"steps": 280, "eval_every": 28, "eval_episodes": 1, "train_wrappers": [for_training]}
    FailsInEvaluation.failures_left = 2
    with pytest.warns(RuntimeWarning, match="licence has expired"):
        folder = train("a2c", FailsInEvaluation, **own)
    assert torch.load(folder / "best.pt")["step"] == 280 and compare_runs(folder)[0]["iqm"] == 3

    FailsInEvaluation.failures_left = 99
    with pytest.warns(RuntimeWarning, match="licence has expired"):
        assert main(["resume", str(folder), "--steps", "2800"]) == 1
    assert "3 evaluations in a row" in capsys.readouterr().err
    assert 280 < saved(folder)["step"] == read_runs(folder)["step"].max() < 2800
    FailsInEvaluation.failures_left = 0
    assert compare_runs(resume(folder, 560))[0]["iqm"] == 3


class HigherCard(ParallelEnv):
    """Each player picks 1, 2 or 3. Both get the sum, or else the difference to the other's."""

    possible_agents = ["left", "right"]  # noqa: RUF012

    def __init__(self, cooperative=False):
        self.cooperative = cooperative

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {name: np.ones(1, np.float32) for name in self.agents}, {}

    def step(self, actions):
        left, right = (float(actions[name]) for name in self.agents)
        rewards = [left + right] * 2 if self.cooperative else [left - right + 9, right - left - 9]
        frames, names, self.agents = self.reset()[0], self.possible_agents, []
        ends = (dict.fromkeys(names, end) for end in (True, False))
        return frames, dict(zip(names, rewards, strict=True)), *ends, {}


def test_opposed_players_are_scored_one_by_one_and_against_random_play():
    folder = train("ppo", HigherCard, steps=1500, eval_episodes=200, eval_every=750)
    scores = [last(folder, f"eval/return{name}") for name in ("", "/left", "/right")]
    assert scores == [0, 9, -9]
    assert last(folder, "eval/return_against_random") == pytest.approx(1, abs=0.2)  # 3 against 2
    assert torch.load(folder / "best.pt")["mean_return"] == pytest.approx(1, abs=0.2)
    assert compare_runs(folder)[0]["metric"] == "eval/return_against_random"
    result = evaluate(folder, 200, n_workers=0)
    assert (result["mean_return/left"], result["mean_return/right"]) == (9, -9)
    assert result["return_against_random"] == pytest.approx(1, abs=0.2)


def test_a_team_is_scored_by_its_own_play():
    folder = train("ppo", HigherCard, steps=1500, eval_episodes=2, env_kwargs={"cooperative": True})
    assert torch.load(folder / "best.pt")["mean_return"] == compare_runs(folder)[0]["iqm"] == 6
