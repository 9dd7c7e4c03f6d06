"""An algorithm of the user's: all of its state is saved, and its runs are its own."""

import collections
import json
import random
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from batchers import SegmentBatcher
from batchers.agents import a2c, compare_runs, resume
from batchers.agents.cli import main
from batchers.agents.runs import Run
from tests.agents.probes import config, train
from tests.agents.test_resume import assert_same_run, saved
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("elsewhere")


class Average:
    def __init__(self):
        self.mean, self.count = np.zeros(2), 0


class Remembers(a2c.Learner):
    """Everything that it holds changes the rewards that it learns from."""

    def __init__(self, config, task):
        super().__init__(config, task)
        self.scale, self.updates, self.last = nn.Parameter(torch.ones(())), 0, None
        self.ensemble = [nn.Linear(1, 1), {"inner": nn.Linear(1, 1)}]
        weights = [self.scale, self.ensemble[0].bias, self.ensemble[1]["inner"].bias]
        self.other_optimizer = torch.optim.SGD(weights, 0.1)
        self.recent, self.counts = collections.deque(maxlen=3), collections.Counter()
        self.average, self.generator = Average(), np.random.default_rng(0)
        self.total, self.log = config.steps, sys.stderr

    def store(self, batch):
        loss = (self.scale + self.ensemble[0].bias + self.ensemble[1]["inner"].bias).square().sum()
        self.other_optimizer.zero_grad()
        loss.backward()
        self.other_optimizer.step()
        self.updates += 1
        self.recent.append(self.generator.random() + np.random.rand() + random.random())
        self.counts[self.updates % 2, "parity"] += 1
        self.average.mean += self.updates
        self.average.count += 1
        bonus = loss.item() + sum(self.recent) + self.counts[0, "parity"] + (self.last or 0)
        self.last = torch.tensor(self.average.mean[0] / self.average.count).float()
        super().store(batch | {"_reward": batch["_reward"] + bonus})


def train_with(kind, resume=False, on_log=None, **settings):
    with Run(config("a2c", "CartPole-v1", **settings), resume=resume, on_log=on_log) as run:
        learner = kind(config("a2c", "CartPole-v1", **settings), run.task)
        batcher = run.start(learner, SegmentBatcher, n_envs=4, n_timesteps=7)
        while run.remaining:
            batch = batcher.collect()
            learner.store(batch)
            learner.update(run.step + 28, 28)
            batcher.update(learner.actor.state_dict())
            run.record(batch)
    return run.folder, learner


def test_all_that_a_learner_holds_is_resumed():
    folder, _ = train_with(Remembers, on_log=lambda step, *_: step < 140, steps=280)
    assert saved(folder)["step"] == 140
    train_with(Remembers, resume=True, logdir=folder, steps=280)
    assert_same_run(folder, train_with(Remembers, steps=280)[0])
    _, learner = train_with(Remembers, resume=True, logdir=folder, steps=308)
    assert (learner.updates, learner.total) == (11, 308)
    with pytest.raises(ValueError, match="cannot be imported"):
        resume(folder)
    with pytest.raises(ValueError, match="but this is a2c"):
        a2c.train(config("a2c", "CartPole-v1", logdir=folder, steps=308), resume=True)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda: np.polynomial.Polynomial([1]), '"part" is a Polynomial'),
        (lambda: types.SimpleNamespace(state_dict=lambda: {"x": np.zeros(2)}), '"part/x" is a nd'),
    ],
)
def test_a_part_that_a_checkpoint_cannot_hold_is_refused_by_name(part, message):
    class Holds(a2c.Learner):
        def __init__(self, config, task):
            super().__init__(config, task)
            self.part = part()

    with pytest.raises(ValueError, match=message):
        train_with(Holds, steps=28)


def test_a_number_that_the_learner_sets_on_its_agent_reaches_the_actor():
    own = config("a2c", "CartPole-v1")
    with Run(own) as run:
        learner = a2c.Learner(own, run.task)
    learner.agent.temperature = 0.5
    assert learner.actor.temperature == 0.5 and learner.actor.critic is None


@pytest.mark.parametrize("name", ["my_a2c", "a2c"])
def test_an_edited_copy_that_runs_as_a_script_is_its_own_algorithm(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, name, raising=False)

    def run_as_script(weight, seed):
        source = (ROOT / "agents/a2c.py").read_text()
        source = source.replace("+ config.vf_coef *", f"+ {weight} * config.vf_coef *")
        call = f'train(Config("CartPole-v1", steps=512, n_workers=0, eval_episodes=1, seed={seed}))'
        Path(f"{name}.py").write_text(f'{source}\nif __name__ == "__main__":\n    {call}\n')
        runpy.run_path(f"{name}.py", run_name="__main__")

    for weight, seed in [(2, 0), (2, 1), (0, 2)]:
        run_as_script(weight, seed)
    a2c.train(a2c.Config("CartPole-v1", steps=512, n_workers=0, eval_episodes=1, seed=3))
    assert sorted(len(result["runs"]) for result in compare_runs("runs")) == [1, 1, 2]

    (folder,) = Path("runs").glob("*seed2")
    assert json.loads((folder / "config.json").read_text())["algorithm"] != "a2c"
    before = saved(folder)["agent"]["value.weight"]
    assert main(["resume", str(folder), "--steps", "1024"]) == 0
    assert saved(folder)["agent"]["value.weight"].equal(before)  # its critic's loss has no weight
    del sys.modules[name]


class Faulty(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        return observation["frame"] if len(observation["frame"]) <= 32 else 1 + "1"


def test_the_command_shows_where_the_users_code_failed(capsys):
    words = ["train", "a2c", "CartPole-v1", "--encoder", f"{__name__}:Faulty", "--n-workers", "0"]
    assert main([*words, "--eval-episodes", "0"]) == 1
    assert f'File "{__file__}"' in capsys.readouterr().err


def test_a_run_records_its_version_and_whether_it_finished():
    import batchers

    folder = train("a2c", "CartPole-v1", steps=28)
    expected = {"versions": [batchers.__version__], "code": [], "format_version": 1}
    expected["compiled"] = mock.ANY
    assert json.loads((folder / "run.json").read_text()) == expected | {"finished": True}
    resume(folder, 280, on_log=lambda *_: False)
    assert json.loads((folder / "run.json").read_text()) == expected | {"finished": False}
