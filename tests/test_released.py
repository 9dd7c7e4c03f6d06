"""Programs that were written for a release keep working.

`public_names.txt` lists every public name. `released/` holds the programs of the manual of 0.1.0,
and copies of its algorithms, as that manual told users to make them. Never edit those.
"""

import importlib
import re
import shutil

import gymnasium as gym
import pytest
import torch

from batchers import tutorials
from batchers.agents import evaluate, load_agent, resume
from batchers.agents.runs.upgrades import CHECKPOINT_VERSION
from tests.agents.probes import QUICK, SMALL, train
from tests.helpers import ROOT, public_modules, script
from tests.test_docs import PAGES, code_of

RELEASED = ROOT / "tests/released"


def test_the_public_names_are_those_that_are_listed():
    present = {name: set(importlib.import_module(name).__all__) for name in public_modules()}
    present["environments"] = {name for name in gym.registry if name.startswith("batchers/")}
    present["exercises"] = set(tutorials.EXERCISES)
    sections = re.split(r"(?m)^(\S+):$", (ROOT / "tests/public_names.txt").read_text("utf-8"))[1:]
    listed = {k: set(v.split()) for k, v in zip(sections[::2], sections[1::2], strict=True)}
    assert present == listed, "Add a new name to tests/public_names.txt, and never remove one."


@pytest.mark.course
@pytest.mark.parametrize("file", sorted(RELEASED.glob("manual/*.py")), ids=lambda file: file.stem)
def test_a_program_of_the_released_manual_runs(file, tmp_path):
    if (code := file.read_text("utf-8")) in map(code_of, PAGES):
        pytest.skip("today's manual has the same program, which test_docs.py runs")
    pytest.importorskip({"players": "pettingzoo", "datasets": "minari"}.get(file.stem, "torch"))
    with script(tmp_path, code, header="") as process:
        _, err = process.communicate(timeout=200)
    assert process.returncode == 0, err


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_a_copy_of_a_released_algorithm_trains_and_resumes_as_the_original(name, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "copies")
    copy = importlib.import_module(f"released_{name}")
    config = copy.Config("Pendulum-v1", steps=192, **QUICK | SMALL[name])
    folder = resume(copy.train(config, on_log=lambda step, *_: step < 140))
    expected = load_agent(train(name, "Pendulum-v1", steps=192)).state_dict()
    torch.testing.assert_close(load_agent(folder).state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="takes no agent"):  # which its learner would ignore
        copy.Config("Pendulum-v1", agent="my_module:MyAgent")


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_that_a_copy_stored_with_the_release_resumes(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(RELEASED / "copies")
    folder = shutil.copytree(ROOT / f"tests/samples/copy-of-{name}", tmp_path / "run")
    best = torch.load(folder / "best.pt")
    assert evaluate(folder, 2, checkpoint="best", n_workers=0)["mean_return"] < 0
    assert load_agent(folder, "best").state_dict().keys() == best["agent"].keys()
    assert torch.load(resume(folder, 240) / "last.pt")["step"] == 240


def test_every_checkpoint_format_has_a_stored_run():
    stored = {int(re.sub(r"\D", "", run.name)) for run in ROOT.glob("tests/samples/run-v*")}
    assert stored == set(range(1, CHECKPOINT_VERSION + 1))
