"""The settings `learner`, `callbacks`, `init_from` and `critic_keys`."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from gymnasium.wrappers import FilterObservation
from torch import nn

from batchers import EpisodeBatcher, read_runs, replay
from batchers.agents import (
    compare_runs,
    evaluate,
    export_policy,
    load_agent,
    load_policy,
    ppo,
    resume,
)
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.cli import main
from batchers.agents.runs import BaseLearner, Run
from tests.agents import own_agents as own
from tests.agents.probes import SMALL, config, play, train
from tests.agents.test_encoders import env_of
from tests.agents.test_own_agents import train as train_own
from tests.agents.test_recurrent_games import CROWD, Turns
from tests.agents.test_resume import assert_same_run, saved
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("elsewhere")
SHORT = ["--steps", "96", "--n-envs", "2", "--n-timesteps", "16", "--n-workers", "0"]


class Doubles(ppo.Learner):
    def __init__(self, config, task):
        super().__init__(config, task)
        self.n_updates = 0

    def update(self, step, n_new):
        self.n_updates += 1
        return super().update(step, n_new) | {"twice": 2 * self.n_updates}


@pytest.mark.parametrize("algorithm", SMALL)
@pytest.mark.course
def test_one_subclass_fits_every_learner_and_resumes(algorithm):
    module = ALGORITHMS[algorithm]
    for method in ("agent_info", "store", "update"):
        ours, base = (inspect.signature(getattr(k, method)) for k in (module.Learner, BaseLearner))
        assert list(ours.parameters) == list(base.parameters)

    class Noisy(module.Learner):
        def __init__(self, config, task):
            super().__init__(config, task)
            self.bonus = nn.Linear(1, 1)

        def store(self, batch):
            self.bonus.bias.data += torch.rand(1)
            super().store(batch | {"_reward": batch["_reward"] + self.bonus.bias.data})

    env, settings = env_of(algorithm), {"steps": 200, "learner": Noisy}
    stopped = module.train(config(algorithm, env, **settings), on_log=lambda step, *_: step < 100)
    with pytest.raises(ValueError, match=r"learner was <Noisy>.*Give it again"):
        resume(stopped)
    assert_same_run(resume(stopped, learner=Noisy), train(algorithm, env, **settings))
    assert evaluate(stopped, 1, n_workers=0)["episodes"] == 1
    last, plain = (saved(f)["agent"] for f in (stopped, train(algorithm, env, steps=200)))
    assert any(not last[key].equal(plain[key]) for key in last)


def test_parts_by_name_are_recorded_resumed_and_not_pooled_with_the_baseline():
    names = [
        "--learner",
        f"{__name__}:Doubles",
        "--callbacks",
        '["tests.agents.own_agents:stop_at", {"limit": 60}]',
    ]
    assert main(["train", "ppo", "CartPole-v1", *SHORT, *names, "--logdir", "runs/a"]) == 0
    assert saved(Path("runs/a"))["step"] == 64 and main(["resume", "runs/a"]) == 0
    assert read_runs("runs/a").query("name == 'train/twice'")["value"].tolist() == [2, 4, 6]
    assert main(["train", "ppo", "CartPole-v1", *SHORT, "--logdir", "runs/b"]) == 0
    assert [each["label"].split()[0] for each in compare_runs("runs")] == ["ppo", "ppo"]
    with open("runs/a/config.json") as file:
        settings = json.load(file)
    for key, name in [
        ("callbacks", ["os:system"]),
        ("learner", "subprocess:Popen"),
        ("agent", "os:system"),
    ]:
        with open("runs/a/config.json", "w") as file:
            json.dump(settings | {key: name}, file)
        with pytest.raises(ValueError, match=f"The {key} of these settings.*add --trust"):
            resume("runs/a")


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("a2c", {"learner": Doubles}, "not a subclass of this algorithm's Learner.*a2c.Learner"),
        ("a2c", {"learner": "trpo"}, 'learner has "trpo", which is not an importable name'),
        ("a2c", {"callbacks": [lambda step: None]}, r"\(step, batch, batcher, learner\)"),
        ("a2c", {"callbacks": [(own.Curriculum, {"evry": 2})]}, "Curriculum has the wrong.*evry"),
        ("a2c", {"init_from": "nowhere"}, "nowhere does not exist"),
        ("a2c", {"init_from": ROOT / "README.md"}, "holds no weights"),
        ("a2c", {"critic_keys": ["secrt"]}, 'neither a part.*Did you mean "secret"'),
        ("a2c", {"critic_keys": ["secret", "seen"]}, "nothing to observe"),
        ("a2c", {"critic_keys": ["secret"], "share_encoder": True}, "Leave one of the two out"),
        ("dqn", {"critic_keys": ["secret"]}, "no separate critic"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_training(
    algorithm, settings, message, tmp_path
):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(algorithm, own.Secret, steps=1, **settings)
    assert not list(tmp_path.glob("runs/*"))


def test_a_loop_that_builds_its_own_learner_refuses_the_setting():
    settings = config("ppo", "CartPole-v1", learner=Doubles)
    with Run(settings) as run, pytest.raises(ValueError, match=r"run\.make_learner"):
        run.start(ppo.Learner(settings, run.task), None)


@pytest.mark.parametrize(("algorithm", "lag"), [("reinforce", 0), ("a2c", 0), ("impala", 2)])
@pytest.mark.course
def test_a_callback_steers_the_workers_and_resumes_exactly(algorithm, lag):
    settings = {"agent": own.Plain, "steps": 280, "n_workers": 1, "eval_every": 84}
    settings["callbacks"] = [(own.Curriculum, {"every": 2})]
    stopped = train_own(algorithm, own.Bonus, lambda step, *_: step < 140, **settings)
    assert_same_run(resume(stopped), train_own(algorithm, own.Bonus, **settings))
    rows = read_runs(stopped).set_index("name")["value"]
    assert rows["train/return"].iloc[-1] > rows["train/return"].iloc[0] + 1
    assert rows["train/policy_lag"].iloc[-1] == lag and load_agent(stopped).temperature < 0.2


def test_what_a_callback_changes_on_the_agent_plays_the_next_batch():
    largest = []

    def sharpen(step, batch, batcher, learner):
        largest.append(batch["logits"].abs().max())
        learner.agent.temperature = 1e-3

    train_own("a2c", "CartPole-v1", agent=own.Plain, callbacks=[sharpen], steps=56)
    assert largest[0] < 1 < 10 < largest[1]


@pytest.mark.parametrize(
    ("first", "second"), [("a2c", "ppo"), ("ppo", "impala"), *((name, name) for name in SMALL)]
)
@pytest.mark.course
def test_a_run_starts_from_every_network_of_another(first, second):
    source = train(first, env_of(first), steps=150)
    before = saved(source)
    folder = ALGORITHMS[second].train(
        config(second, env_of(second), steps=1, seed=1, init_from=source, eval_episodes=1),
        on_log=lambda *_: shutil.rmtree(source, ignore_errors=True),
    )
    assert saved(resume(folder))["step"] < 1000  # the source is no longer needed
    with Run(settings := config(second, env_of(second), init_from=folder, seed=2)) as run:
        learner = run.make_learner(ALGORITHMS[second].Learner)
        run.start(learner, EpisodeBatcher, n_envs=1)
    for name, network in learner.named_networks().items():
        torch.testing.assert_close(network.state_dict(), saved(folder)[name], rtol=0, atol=0)
    assert not learner.optimizer.state and run.step == 0 and settings.seed == 2
    count = next(key for key in before["agent"] if key.endswith("count"))
    assert saved(folder)["agent"][count] > before["agent"][count] >= 150


def test_a_bare_state_dict_also_starts_the_target_and_a_misfit_is_named():
    weights = load_agent(train("ddpg", "Pendulum-v1", steps=150)).state_dict()
    torch.save(weights, "weights.pt")
    last = saved(train("td3", "Pendulum-v1", steps=1, seed=1, init_from="weights.pt"))
    assert last["target_agent"]["layers.0.weight"].equal(weights["layers.0.weight"])
    with pytest.raises(
        ValueError, match=r'"layers.0.weight" has shape \[16, 3\] there, and \[8, 3\]'
    ):
        train("td3", "Pendulum-v1", hidden_size=8, init_from="weights.pt")
    with pytest.raises(ValueError, match="of the class QAgent, not ActorCritic"):
        train("ppo", "batchers/TwoArms-v0", init_from=ROOT / "tests/samples/run-v2")


def test_networks_of_the_first_release_keep_their_scaling_in_a_new_run():
    import tests.agents.assorted  # noqa: F401

    source = ROOT / "tests/samples/first-encoders"
    size = json.loads((source / "config.json").read_text())["hidden_size"]
    folder = train(
        "a2c", "tests/Assorted-v0", steps=1, hidden_size=size, learning_rate=0, init_from=source
    )
    assert load_agent(folder).actor.first.weight.equal(load_agent(source).actor.first.weight)


class Flatten(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.keys = [f"frame/{name}" for name in space]

    def forward(self, observation):
        assert ("frame/secret" in observation) == ("frame/secret" in self.keys)
        hint = observation.get("hint", observation["frame/seen"])
        return torch.cat([hint, *(observation[key] for key in self.keys)], 1)


@pytest.mark.parametrize("key", ["secret", "hint"])
@pytest.mark.parametrize("settings", [{}, {"recurrent": True}, {"encoder": Flatten}], ids=str)
def test_the_critic_sees_its_keys_and_the_policy_does_not(key, settings):
    wrappers = [] if key == "secret" else [(FilterObservation, {"filter_keys": ["seen"]})]
    own_settings = {"critic_keys": [key], "wrappers": wrappers, "normalize_reward": False}
    folder = train("ppo", own.Secret, steps=480, **own_settings, **settings)
    agent = load_agent(folder)
    batch = play(agent, own.Secret, 8, ["hint"])
    out = replay(agent, batch)
    torch.testing.assert_close(out["value"], batch["_reward"], atol=0.3, rtol=0)
    assert len(batch["_reward"].unique()) == 2 and len(out["logits"].unique(dim=0)) == 1
    assert load_policy(folder).predict({"seen": np.float32([0.5])})[0] in own.Secret.action_space


@pytest.mark.parametrize("algorithm", sorted(SMALL.keys() - {"dqn", "ppo"}))
def test_every_critic_takes_critic_keys_and_resumes(algorithm):
    folder = train(algorithm, own.SecretBox, steps=120, critic_keys=["secret", "hint"])
    state = saved(resume(folder, 170))
    weights = {
        f"{k}.{n}": w for k in ("agent", "critic", "networks") for n, w in state.get(k, {}).items()
    }
    first_layers = {
        k: w.shape[1] for k, w in weights.items() if k.endswith(("first.weight", "layers.0.weight"))
    }
    takes_action = algorithm in ("ddpg", "td3", "sac", "dpo")
    assert set(first_layers.values()) == {1, 4 + takes_action}
    assert evaluate(folder, 1, n_workers=0)["mean_length"] == 1


@pytest.mark.compiled
def test_an_exported_recurrent_policy_holds_no_critic():
    folder = train(
        "ppo", own.Secret, steps=48, critic_keys=["secret", "hint"], recurrent=True, compile=True
    )
    graph = onnx.load(export_policy(folder)).graph
    assert {each.name for each in graph.input} == {"frame/seen", "state/actor"}
    assert not any("critic" in each.name or "value" in each.name for each in graph.initializer)


@pytest.mark.parametrize("algorithm", ["a2c", "ppo", "impala", "trpo", "dpo"])
def test_a_batch_in_which_no_player_has_an_outcome_yet_is_passed_over(algorithm):
    assert saved(train(algorithm, Turns, env_kwargs={"order": CROWD}, steps=100))["step"] >= 100
