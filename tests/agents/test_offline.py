"""`bc` and `iql`: their mathematics on data whose answers are known, and their runs."""

import json
import math
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from batchers import DictTensor, read_runs
from batchers.agents import (
    ActorCritic,
    bc,
    evaluate,
    export_policy,
    iql,
    load_agent,
    plot_runs,
    ppo,
    resume,
)
from batchers.agents.cli import main
from batchers.agents.runs import Task
from batchers.datasets import from_minari, to_minari
from tests.agents import probes
from tests.agents.test_resume import assert_same_run, interrupt_at
from tests.helpers import ROOT, Counter, Does, close, counter

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.usefixtures("datasets")
each_algorithm = pytest.mark.parametrize("algorithm", [bc, iql], ids=["bc", "iql"])
DATA = "tests/data-v0"


@pytest.fixture
def datasets(elsewhere, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def record(env, agent=None, n=8, dataset=DATA, info_keys=(), **request):
    """Write n episodes of `agent`, by default one that acts at random."""
    agent = agent or ActorCritic(*Task(bc.Config(env)).spaces)
    to_minari(probes.play(agent, env, n, info_keys, **request), dataset, env)


def config(algorithm, env, **settings):
    return algorithm.Config(env, **probes.QUICK | {"dataset": DATA, "batch_size": 32} | settings)


def train(algorithm, env, progress=None, **settings):
    return algorithm.train(config(algorithm, env, **settings), progress)


class Fork(Counter):
    """Two steps. The second pays 1 if both actions are 1, and 0.25 if the first is 0."""

    def on_reset(self):
        self.first = 0

    def frame(self):
        return np.array([self.t, self.first], np.float32)

    def step(self, action):
        self.t, choice = self.t + 1, float(np.mean(action) > 0.5)
        self.first = choice if self.t == 1 else self.first
        reward = (choice if self.first else 0.25) * (self.t == 2)
        return self.frame(), reward, self.t == 2, False, {}


class BoxFork(Fork):
    action_space = spaces.Box(0, 1, (1,))


def record_fork(env):
    """The episodes 00, 01, 10 and 11 come 5, 1, 3 and 1 times, so 0 is the commonest action."""

    def act(observation, agent_info):
        action = agent_info["plan"].gather(1, observation["frame"][:, :1].long())
        return {"action": action.float() if env is BoxFork else action[:, 0]}

    plan = torch.tensor([[0, 0]] * 5 + [[0, 1]] + [[1, 0]] * 3 + [[1, 1]])
    record(env, Does(act), len(plan), agent_info={"plan": plan})


FORK_STATES = DictTensor({"frame": torch.tensor([[0.0, 0], [1, 0], [1, 1]])})


def test_cloning_learns_how_often_each_action_was_taken():
    record_fork(Fork)
    agent = load_agent(train(bc, Fork, steps=300, batch_size=256))
    probability = agent.policy(FORK_STATES)["logits"].softmax(1)[:, 1]
    assert probability.tolist() == pytest.approx([4 / 10, 1 / 6, 1 / 4], abs=0.03)


@pytest.mark.parametrize("env", [Fork, BoxFork])
def test_iql_finds_the_best_episode_where_cloning_follows_the_majority(env):
    record_fork(env)
    cloned, improved = train(bc, env, steps=150), train(iql, env, steps=300, tau=0.1, expectile=0.9)
    assert [evaluate(f, 1, n_workers=0)["mean_return"] for f in (cloned, improved)] == [0.25, 1]


def test_iqls_values_are_expectiles_and_its_policy_is_weighted_by_advantage():
    record_fork(Fork)
    settings = {"gamma": 0.8, "expectile": 0.9, "beta": 0.5, "tau": 0.1, "learning_rate": 3e-3}
    folder = train(iql, Fork, steps=600, batch_size=512, **settings)
    agent, scale = load_agent(folder), torch.load(folder / "last.pt")["rewards"]["sums.std"]
    # After a first 1, the reward is 1 once and 0 three times: 0.9 (1 - V) = 0.1 * 3 V, so V = 0.75.
    # At the start, Q is 0.8 * 0.75 four times, and 0.8 * 0.25 six times.
    start = (0.9 * 4 * 0.6 + 0.1 * 6 * 0.2) / (0.9 * 4 + 0.1 * 6)
    assert (agent.values(FORK_STATES) * scale).tolist() == pytest.approx(
        [start, 0.25, 0.75], abs=0.04
    )
    # Returns differ by 1 in two steps, so rewards count double: the weights are exp(0.5 * 2 Q).
    odds = [4 / 6 * math.exp(0.6 - 0.2), 1 / 5, 1 / 3 * math.exp(1)]
    probability = agent.policy(FORK_STATES)["logits"].softmax(1)[:, 1]
    assert probability.tolist() == pytest.approx([x / (1 + x) for x in odds], abs=0.03)


@pytest.mark.parametrize(("env", "value"), [("tests/Once-v0", 1), ("tests/Forever-v0", 2)])
def test_iql_bootstraps_at_a_time_limit_and_not_at_a_termination(env, value):
    record(env)
    folder = train(iql, env, steps=200, gamma=0.5, tau=0.3)
    learner = iql.Learner(chosen := config(iql, env), Task(chosen))
    learner.rewards.load_state_dict(torch.load(folder / "last.pt")["rewards"])
    learned = load_agent(folder).values({"frame": torch.tensor([[0.0, 1]])}) * learner.rewards.scale
    assert learned.item() == pytest.approx(value, rel=0.05)


class Reads(torch.nn.Linear):
    """An encoder of everything that an agent observes."""

    def __init__(self, space):
        super().__init__(5, 4)

    def forward(self, observation):
        more = [observation[key].float()[:, None] for key in ("reward", "last_action")]
        first = observation["episode_start"].float()[:, None]
        return super().forward(torch.cat([observation["frame"], *more, first], 1))


@each_algorithm
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"n_workers": 1, "eval_episodes": 1, "max_episode_steps": 5}),
        ("Blackjack-v1", {"share_encoder": True}),
        ("tests/Forbidden-v0", {"action_mask": True, "encoder": Reads}),
    ],
)
def test_a_run_resumes_as_if_it_had_never_stopped(algorithm, env, settings):
    record(env, n=2, info_keys=["action_mask"] * ("action_mask" in settings))
    settings |= {"steps": 130, "batch_size": 4}
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, env, interrupt_at(100), logdir="stopped", **settings)
    assert torch.load("stopped/last.pt")["step"] == 100
    assert_same_run(resume("stopped"), train(algorithm, env, **settings))


def test_a_checkpoint_holds_no_data_and_notices_other_data():
    record("Pendulum-v1", n=40)
    folder = train(bc, "Pendulum-v1", steps=1)
    assert (folder / "last.pt").stat().st_size < 40 * 200 * 4 * 3 / 2
    minari.delete_dataset(DATA)
    assert math.isfinite(evaluate(folder, 1, n_workers=0)["mean_return"])
    record("Pendulum-v1", n=40)
    with pytest.raises(ValueError, match=f'"{DATA}" has changed since this run was saved'):
        resume(folder, steps=2)


@each_algorithm
@pytest.mark.parametrize("share_encoder", [False, True])
def test_ppo_starts_from_the_policy_and_from_iqls_critic(algorithm, share_encoder):
    record("CartPole-v1")
    source, agents = train(algorithm, "CartPole-v1", steps=5, share_encoder=share_encoder), []

    class First(ppo.Learner):
        def update(self, step, n_new):
            agents.append((self.agent.state_dict(), self.rewards.sums.count.item()))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        settings = {"init_from": source, "share_encoder": share_encoder, "learner": First}
        probes.train("ppo", "CartPole-v1", **settings)
    ((weights, n_rewards),), saved = agents, load_agent(source).state_dict()
    assert all(weights[key].equal(value) for key, value in saved.items())
    assert ("value.weight" in saved) == (n_rewards > 0) == (algorithm is iql)


def test_loading_reports_progress_and_normalises_by_all_the_data(monkeypatch):
    monkeypatch.setattr("batchers.agents.runs.dataset._MAX_EPISODES_PER_BATCH", 2)
    record("Pendulum-v1", n=4)
    seen, calls = [], []
    folder = train(
        bc, "Pendulum-v1", lambda *report: seen.append(report), steps=150,
        callbacks=[lambda *arguments: calls.append(arguments[:3])],
    )  # fmt: skip
    assert seen[:2] == [(0, {"loaded": 0.5}), (0, {"loaded": 1.0})]
    assert calls == [(100, None, None), (150, None, None)]
    frames = next(from_minari(DATA))["frame"].flatten(0, 1)
    agent = load_agent(folder, callbacks=[])
    close(agent.state_dict()["actor.encoders.0.mean"], frames.mean(0))


def test_a_data_set_that_minari_recorded_trains_from_the_command_line(capsys):
    env = minari.DataCollector(gym.make("CartPole-v1"))
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(seed % 2)[2:4]):
            pass
    with pytest.warns(UserWarning):
        env.create_dataset(DATA)
    flags = f"--dataset {DATA} --steps 200 --eval-episodes 1 --n-workers 0 --logdir run"
    assert main(["train", "iql", "CartPole-v1", *flags.split()]) == 0
    assert "of the data set loaded" in capsys.readouterr().err
    assert read_runs("run").query("name == 'eval/return'")["step"].tolist() == [0, 200]
    assert plot_runs("run").axes[0].get_xlabel() == "gradient steps"


def test_recorded_observations_may_have_more_parts_and_another_precision():
    def env(**parts):
        space = spaces.Dict(parts)
        return counter(
            observation_space=space, frame=lambda self: {key: [0, self.t] for key in parts}
        )

    record(env(kept=spaces.Box(-9, 9, (2,), np.float64), extra=spaces.Box(0, 9, (2,))))
    narrow = env(kept=spaces.Box(0, 5, (2,)))
    state = load_agent(train(iql, narrow, steps=1), env=narrow).state_dict()
    close(state["actor.encoders.0.mean"], [0.0, 1])


@pytest.mark.compiled
@each_algorithm
def test_the_update_compiles_and_the_policy_exports(algorithm):
    env = "CartPole-v1" if algorithm is bc else "Pendulum-v1"
    record(env, n=2)
    eager, compiled = (train(algorithm, env, steps=20, compile=on) for on in (False, True))
    assert json.loads((compiled / "run.json").read_text())["compiled"]["update"]
    weights = [load_agent(folder).state_dict() for folder in (eager, compiled)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    assert export_policy(compiled).is_file()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (
            "Acrobot-v1",
            {},
            rf'observation space of the data set "{DATA}" is Box.*Acrobot-v1 is Box',
        ),
        (
            "Pendulum-v1",
            {
                "wrappers": [
                    ["gymnasium.wrappers:RescaleAction", {"min_action": -1, "max_action": 1}]
                ]
            },
            r"action space of the data set .* is Box\(-2.0.* is Box\(-1.0",
        ),
        ("Pendulum-v1", {"dataset": None}, "dataset is not set"),
        ("Pendulum-v1", {"dataset": "tests/date-v0"}, rf"no data set .* has \['{DATA}'\]"),
        ("Pendulum-v1", {"train_wrappers": ["gymnasium.wrappers:NormalizeReward"]}, "is set"),
        ("Pendulum-v1", {"info_keys": ["speed?"]}, 'asks for "speed'),
    ],
)
def test_data_that_do_not_fit_are_refused_before_a_folder_is_made(tmp_path, env, settings, message):
    record("Pendulum-v1", n=1)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(iql, env, logdir="run", **settings)
    assert not (tmp_path / "run").exists()


def test_nan_in_the_data_is_named():
    env = counter(frame=lambda self: [0, math.nan if self.t == 1 else 0])
    record(env, Does())
    with pytest.raises(ValueError, match=f'"{DATA}", "frame" holds NaN'):
        train(bc, env)


def test_a_stored_run_plays_as_it_did_and_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/samples/minari", tmp_path / "datasets")
    folder = shutil.copytree(ROOT / "tests/samples/iql-v4", tmp_path / "run")
    close(load_agent(folder).values(FORK_STATES), [1.283626, 0.853396, 0.264531])
    assert torch.load(resume(folder, steps=12) / "last.pt")["step"] == 12
