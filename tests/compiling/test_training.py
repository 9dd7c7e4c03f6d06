"""`--compile` on the trainers."""

import pytest

from batchers.agents import load_agent, load_config, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.compile.graph import Session
from tests.agents.probes import train
from tests.helpers import close

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("elsewhere")]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_compiled_run_learns_what_an_eager_one_does(algorithm, monkeypatch):
    steps, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: steps.append(0) or run(*arguments))
    env = "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac") else "CartPole-v1"
    eager = load_agent(train(algorithm, env, steps=200)).state_dict()
    assert not steps
    compiled = load_agent(train(algorithm, env, steps=200, compile=True)).state_dict()
    assert len(steps) > 20
    for name, weights in eager.items():
        close(compiled[name], weights, 1e-3)


def test_in_threads_beside_an_evaluation_and_resumed():
    settings = {"backend": "thread", "n_workers": 2, "eval_episodes": 200, "compile": True}
    folder = train("a2c", "CartPole-v1", steps=100, **settings)
    resume(folder, steps=200)
    assert load_config(folder / "config.json").compile
