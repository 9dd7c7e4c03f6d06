"""What the trainers compile: by default, and with `--compile`."""

import json
import shutil
from unittest import mock

import pytest
import torch

from batchers.agents import load_agent, load_config, ppo, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.cli import main
from batchers.agents.runs import Task, compilable, compiling
from batchers.compile.graph import Session
from batchers.compile.update.plan import Plan
from tests.agents.probes import SMALL, train
from tests.agents.test_resume import assert_same_run, interrupt_at, saved
from tests.helpers import ROOT, close, posix, script

pytestmark = pytest.mark.usefixtures("elsewhere")
WITH_COMPILED_UPDATE = "ppo", "a2c", "dqn", "ddpg", "td3", "sac"


def env_for(algorithm):
    return "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac") else "CartPole-v1"


def compiled_in(folder):
    return json.loads((folder / "run.json").read_bytes())["compiled"]


class Encoder(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(4, 8)

    def forward(self, observation):
        return super().forward(observation["frame"])


@pytest.mark.parametrize(
    ("algorithm", "settings", "agent", "update"),
    [
        *((name, {}, None, None) for name in WITH_COMPILED_UPDATE),
        *((name, {}, None, "no compilable") for name in SMALL if name not in WITH_COMPILED_UPDATE),
        ("ppo", {"steps": 50_000}, "steps per environment", None),
        ("ppo", {"steps": 10_000}, "steps per environment", "gradient steps"),
        ("ppo", {"steps": 1, "compile": True}, None, None),
        ("ppo", {"compile": False}, "is false", "is false"),
        ("ppo", {"encoder": Encoder}, "own code", "own code"),
        ("ppo", {"encoder": Encoder, "compile": True}, None, None),
        ("ppo", {"callbacks": [print]}, None, "callback"),
        ("ppo", {"recurrent": True, "compile": True}, None, "recurrent"),
        ("ppo", {"vector": True}, None, "vary in size"),
        ("ppo", {"hidden_size": 1024}, None, "weights"),
        ("ppo", {"n_threads": 2}, None, "one thread"),
        ("ppo", {"worker_device": "cuda"}, "not on the CPU", None),
        ("ddpg", {"noise": "ornstein-uhlenbeck"}, None, None),
    ],
)
def test_the_settings_decide(algorithm, settings, agent, update):
    module = ALGORITHMS[algorithm]
    chosen = module.Config(env_for(algorithm), **settings)
    task = Task(chosen)
    learner = module.Learner(chosen, task)
    found = compiling.Compiling(chosen, task, learner, vars(chosen), True, {}).description()
    for part, words in {"agent": agent, "update": update}.items():
        assert found[part] == (words is None)
        assert words in found["why_not"][part] if words else part not in found["why_not"]


@pytest.mark.parametrize(("flags", "value"), [([], None), (["--no-compile"], False)])
def test_the_flag_has_three_values(flags, value, tmp_path):
    quick = "--steps 1 --n-workers 0 --eval-episodes 0 --logdir run"
    assert not main(["train", "a2c", "CartPole-v1", *quick.split(), *flags])
    assert load_config(tmp_path / "run/config.json").compile is value


def test_an_old_run_stays_eager_however_long_it_becomes(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "MIN_AGENT_CALLS", 0)
    monkeypatch.setattr(compiling, "MIN_UPDATES", 0)
    folder = shutil.copytree(ROOT / "tests/samples/run-v1", tmp_path / "run")
    resume(folder, steps=saved(folder)["step"] + 1)
    assert compiled_in(folder)["why_not"].keys() == {"agent", "update"}


@pytest.mark.compiled
def test_in_an_old_run_true_means_the_agent_alone():
    folder = train("a2c", "CartPole-v1", steps=28, compile=True)
    torch.save({k: v for k, v in saved(folder).items() if k != "compiled"}, folder / "last.pt")
    for steps in (56, 84):
        resume(folder, steps=steps)
        assert (compiled_in(folder)["agent"], compiled_in(folder)["update"]) == (True, False)


@pytest.mark.compiled
@pytest.mark.parametrize("algorithm", SMALL)
def test_a_compiled_run_learns_what_an_eager_one_does(algorithm, monkeypatch):
    for kind in (Session, Plan):
        monkeypatch.setattr(kind, "run", mock.create_autospec(kind.run, side_effect=kind.run))
    eager = load_agent(train(algorithm, env_for(algorithm), steps=200)).state_dict()
    assert not (Session.run.called or Plan.run.called)
    folder = train(algorithm, env_for(algorithm), steps=200, compile=True)
    assert Session.run.call_count > 20
    assert compiled_in(folder)["update"] == Plan.run.called == (algorithm in WITH_COMPILED_UPDATE)
    for name, weights in eager.items():
        close(load_agent(folder).state_dict()[name], weights, 1e-3)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "Taxi-v4", {"action_mask": True, "ent_coef": 0.1, "anneal": "both"}),
        ("dqn", "Taxi-v4", {"action_mask": True, "prioritized": True, "loss": "huber"}),
        ("a2c", "Pendulum-v1", {"normalize_advantage": True}),
        ("td3", "Pendulum-v1", {}),
        ("ppo", "CartPole-v1", {"encoder": Encoder, "compile": True}),
    ],
)
def test_a_resume_keeps_the_choice_and_the_bits(algorithm, env, settings, tmp_path, monkeypatch):
    settings |= {"steps": 400, "eval_every": 48}
    with mock.patch.multiple(compiling, MIN_AGENT_CALLS=0, MIN_UPDATES=0):
        whole = train(algorithm, env, **settings)
        with pytest.raises(KeyboardInterrupt):
            train(algorithm, env, interrupt_at(200), logdir="stopped", **settings)
    resume("stopped")
    assert compiled_in(tmp_path / "stopped") == {"agent": True, "update": True, "why_not": {}}
    assert_same_run(tmp_path / "stopped", whole)


@posix
@pytest.mark.compiled
def test_a_killed_run_resumes_to_the_same_bits_whatever_the_cache_holds(tmp_path, empty_cache):
    code = """
        import signal
        from tests.agents.probes import train
        kill = lambda step, _: step > 250 and os.kill(os.getpid(), signal.SIGKILL)
        train("sac", "Pendulum-v1", kill, steps=400, eval_every=96, compile=True, logdir="killed")
        """
    with script(tmp_path, code) as process:
        assert process.wait() == -9
    whole = train("sac", "Pendulum-v1", steps=400, eval_every=96, compile=True)
    damages = {
        "warm": lambda file: None,
        "damaged": lambda file: file.write_bytes(file.read_bytes().replace(b"Gemm", b"Gemn")),
        "cold": lambda file: file.unlink(),
    }
    for name, damage in damages.items():
        assert len([damage(file) for file in list(empty_cache.iterdir())]) == 2
        resume(shutil.copytree(tmp_path / "killed", tmp_path / name))
        assert_same_run(tmp_path / name, whole)


class Counting(ppo.Learner):
    n_calls = 0

    @compilable
    def learn(self, minibatch, clip_range):
        self.n_calls += 1
        return super().learn(minibatch, clip_range)


@pytest.mark.compiled
def test_an_update_that_cannot_be_traced_stays_eager_and_the_run_says_why():
    folder = train("ppo", "CartPole-v1", steps=96, learner=Counting, compile=True)
    assert 'changes "self.n_calls"' in compiled_in(folder)["why_not"]["update"]
    assert saved(folder)["learner_attributes"]["n_calls"] == ("scalar", 12)


@pytest.mark.compiled
def test_in_threads_beside_an_evaluation_and_resumed():
    settings = {"backend": "thread", "n_workers": 2, "eval_episodes": 200, "compile": True}
    folder = train("a2c", "CartPole-v1", steps=100, **settings)
    resume(folder, steps=200)
    assert load_config(folder / "config.json").compile
