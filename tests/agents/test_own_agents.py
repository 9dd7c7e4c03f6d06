"""The `agent` setting, and playing a run on another environment."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from batchers import read_runs
from batchers.agents import evaluate, export_policy, load_agent, load_policy, record_video, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.cli import main
from batchers.compile import onnx_runtime
from batchers.distributions import Categorical
from tests.agents import own_agents as own
from tests.agents.probes import QUICK, SMALL, Aim, Forbidden, Recall
from tests.agents.test_resume import assert_same_run
from tests.helpers import counter

pytestmark = pytest.mark.usefixtures("elsewhere")


def train(algorithm, env, on_log=None, **settings):
    settings = {k: v for k, v in QUICK.items() if k != "hidden_size"} | SMALL[algorithm] | settings
    module = ALGORITHMS[algorithm]
    return module.train(module.Config(env, **settings), on_log=on_log)


def score(folder, **parts):
    return evaluate(folder, 8, n_workers=0, **parts)["mean_return"]


@pytest.mark.parametrize(
    ("algorithm", "agent", "env", "steps", "best"),
    [
        ("reinforce", own.Plain, Forbidden, 500, 3),
        ("a2c", own.Plain, Forbidden, 700, 3),
        ("impala", own.Plain, Forbidden, 700, 3),
        ("ppo", own.Plain, Forbidden, 400, 3),
        ("dqn", own.WithQ, Forbidden, 400, 3),
        ("ppo", own.Recurrent, Recall, 900, 1),
        ("dqn", own.RecurrentWithQ, Recall, 900, 1),
    ],
)
@pytest.mark.course
def test_an_agent_learns_under_a_mask_or_with_a_state(algorithm, agent, env, steps, best):
    folder = train(algorithm, env, agent=agent, steps=steps, action_mask=env is Forbidden)
    loaded = load_agent(folder)
    assert type(loaded) is agent and score(folder) == best
    assert loaded.n_observed == torch.load(folder / "last.pt")["step"]


def test_a_gaussian_is_in_the_environments_units():
    assert score(train("ppo", Aim, agent=own.Plain, steps=1500, learning_rate=0.05)) > 2.9


@pytest.mark.parametrize(
    ("algorithm", "agent"),
    [
        ("ppo", own.Recurrent),
        ("impala", own.Plain),
        ("dqn", own.WithQ),
        ("dqn", own.RecurrentWithQ),
    ],
)
@pytest.mark.course
def test_a_run_with_workers_and_evaluation_resumes_exactly(algorithm, agent):
    settings = {"agent": agent, "steps": 200, "n_workers": 1, "eval_episodes": 1}
    stopped = train(algorithm, "CartPole-v1", lambda step, *_: step < 120, **settings)
    assert_same_run(resume(stopped), train(algorithm, "CartPole-v1", **settings))


def test_logits_may_hold_one_choice_after_another():
    class Flat(own.Plain):
        def __init__(self, observation_space, _):
            super().__init__(observation_space, spaces.Discrete(5))

        def act(self, features, observation, agent_info):
            logits = self.head(features)
            parts = [Categorical(logits=part) for part in logits.split([2, 3], 1)]
            actions = [torch.where(agent_info["stochastic"], p.sample(), p.mode) for p in parts]
            return {"action": torch.stack(actions, 1), "logits": logits}

    def step(self, action):
        return self.frame(), float(action.sum()), True, False, {}

    env = counter(action_space=spaces.MultiDiscrete([2, 3]), step=step)
    assert score(train("reinforce", env, agent=Flat, steps=400), env=env, agent=Flat) == 3


def changed(base, change):
    def act(self, features, observation, agent_info):
        return change(self, base.act(self, features, observation, agent_info))

    return type("Mine", (base,), {"act": act})


def without(key):
    return lambda self, output: {k: v for k, v in output.items() if k != key}


def acting(choose):
    return lambda self, output: output | {"action": choose(output)}


class Unregistered(own.Plain):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.extra = [nn.Linear(16, 16)]

    def act(self, features, *rest):
        return super().act(self.extra[0](features), *rest)


@pytest.mark.parametrize(
    ("algorithm", "env", "agent", "message"),
    [
        ("ppo", Recall, changed(own.Plain, without("value")), r"also needs \['value'\]"),
        ("a2c", Aim, changed(own.Plain, without("log_std")), r"also needs \['log_std'\]"),
        ("dqn", Recall, own.Plain, r"also needs \['q'\]"),
        ("ppo", Recall, changed(own.Plain, lambda s, o: o | {"logits": o["value"]}), "the shape"),
        ("ppo", Recall, changed(own.Plain, acting(lambda o: o["logits"].argmax(1))), "not sample"),
        ("ppo", Recall, changed(own.Plain, acting(lambda o: o["logits"].argmin(1))), "most likely"),
        ("ppo", Forbidden, changed(own.Plain, acting(lambda o: o["action"] - 5)), "not legal"),
        ("ppo", Aim, changed(own.Plain, acting(lambda o: o["action"].tanh())), "Do not squash"),
        ("ppo", Aim, changed(own.Plain, acting(lambda o: o["action"].clamp(-1, 1))), "or clip"),
        ("dqn", Recall, changed(own.WithQ, acting(lambda o: o["q"].argmax(1))), "does not explore"),
        ("ppo", Recall, Unregistered, r"uses Unregistered.extra.0.*nn.ModuleDict"),
        ("ppo", Recall, nn.Identity, "Subclass batchers.Agent"),
        ("ppo", Recall, lambda: None, "from the observation space and the action space"),
        ("sac", Aim, own.Plain, "sac builds its own networks"),
    ],
)  # fmt: skip
def test_an_agent_that_does_not_fit_is_refused_before_training(
    algorithm, env, agent, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        train(algorithm, env, agent=agent, steps=1)
    assert not list(tmp_path.glob("runs/*"))


def test_network_settings_are_refused_beside_an_agent_and_left_out_of_a_preset():
    with pytest.raises(ValueError, match="hidden_size is 8, but it configures the ready-made"):
        train("ppo", Recall, agent=own.Plain, hidden_size=8)
    with pytest.raises(ValueError, match="recurrent is on, but the agent has no initial_state"):
        train("ppo", Recall, agent=own.Plain, recurrent=True)
    tuned = ALGORITHMS["ppo"].Config.tuned("HalfCheetah-v5", agent=own.Plain)
    assert (tuned.gamma, tuned.log_std_init) == (0.98, 0)
    assert ALGORITHMS["ppo"].Config.tuned("MiniGrid-Empty-5x5-v0", hidden_size=8).net_arch is None


def test_a_run_plays_another_size_and_reports_its_success_rate(capsys):
    def note(step, batch, batcher, learner):
        learner.agent.changed = 7

    names = ["tests.agents.own_agents:Sized", "--agent", "tests.agents.own_agents:Pointer"]
    flags = [
        "--env-kwargs",
        '{"pays": 2}',
        "--n-workers",
        "0",
        "--steps",
        "1024",
        "--logdir",
        "run",
    ]
    assert main(["train", "a2c", *names, *flags]) == 0
    assert "eval return 2.0, success 100%" in capsys.readouterr().err
    rows = read_runs("run").set_index(["name", "step"])["value"]
    assert rows["train/success_rate"].equals(rows["train/return"] / 2)
    assert rows["eval/success_rate", 1024] == 1 > rows["train/success_rate"].max()

    assert main(["eval", "run", "--n-workers", "0", "--env-kwargs", '{"n": 9}']) == 0
    assert "return 2.0 +/- 0.0" in capsys.readouterr().out
    assert score("run", env=own.Sized, env_kwargs={"n": 9}) == 1
    assert main(["video", "run", "--env-kwargs", '{"n": 9}']) == 0
    assert record_video("run", env_kwargs={"n": 5})[1] == [2]
    folder = train("a2c", own.Sized, agent=own.Pointer, callbacks=[note], steps=1)
    larger = load_agent(folder, env_kwargs={"n": 9})
    assert (larger.n, len(larger.zeros), larger.changed) == (9, 9, 7)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("algorithm", "agent", "env"),
    [("ppo", own.Recurrent, "Pendulum-v1"), ("dqn", own.RecurrentWithQ, "CartPole-v1")],
)
def test_an_agent_is_compiled_and_exported_without_its_critics_state(algorithm, agent, env):
    eager, compiled = (
        train(algorithm, env, agent=agent, steps=96, compile=c) for c in (False, True)
    )
    torch.testing.assert_close(
        *(load_agent(f).state_dict() for f in (eager, compiled)), atol=1e-3, rtol=0
    )
    session = onnx_runtime.load().InferenceSession(export_policy(compiled))
    inputs = {
        each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in session.get_inputs()
    }
    assert set(inputs) == {"frame", "state/h", "state/started"}
    policy, state = load_policy(compiled), None
    for frame in (
        np.random.default_rng(0).normal(size=(3, *inputs["frame"].shape)).astype(np.float32)
    ):
        expected, state = policy.predict(frame[0], state)
        names = ["action", "next_state/h", "next_state/started"]
        action, inputs["state/h"], inputs["state/started"] = session.run(
            names, inputs | {"frame": frame}
        )
        np.testing.assert_allclose(action[0], expected, atol=1e-5)
