"""Two learners on `torch.distributed`, as real processes."""

import os
import subprocess
import sys

import pytest
import torch

from batchers import read_runs
from batchers.agents import evaluate, resume
from batchers.agents.runs.distributed import device_of_rank
from tests.agents.test_resume import assert_same_run, saved
from tests.helpers import ROOT, linux


@linux
@pytest.mark.course
def test_two_ranks_learn_as_one_resume_exactly_and_end_when_one_dies(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.agents.ranks_job", str(tmp_path / "meeting")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, n], cwd=tmp_path, env=env, **pipes) for n in "01"]
    try:
        outputs = [each.communicate(timeout=200) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    for out, _ in outputs:
        assert "updates agree" in out and "2 ranks, but dqn has one learner" in out, outputs
    assert [each.returncode for each in ranks] == [1, -9]

    assert len(list((tmp_path / "runs").iterdir())) == 2
    for algorithm, size in {"ppo": 48, "impala": 21}.items():
        folder = tmp_path / f"runs/{algorithm}-CartPole-v1-seed0"
        assert_same_run(tmp_path / f"{algorithm}-stopped", folder)
        assert read_runs(folder).query("name == 'train/policy_lag'")["step"].iloc[0] == size
        assert evaluate(folder, 2, n_workers=0)["mean_return"] > 8
        first, (second,) = saved(folder), saved(folder)["other_ranks"]
        torch.testing.assert_close(first["agent"], second["agent"], atol=0, rtol=0)
        episodes = [r["batcher"]["workers"][0]["simulator"]["episodes"] for r in (first, second)]
        assert len({each["seed"] for own in episodes for each in own}) == 3

    unseeded = saved(tmp_path / "unseeded")
    torch.testing.assert_close(
        unseeded["agent"], unseeded["other_ranks"][0]["agent"], atol=0, rtol=0
    )

    assert saved(tmp_path / "died")["step"] == 112
    with pytest.warns(RuntimeWarning, match="saved by 2 ranks, and this job has 1"):
        assert saved(resume(tmp_path / "died", 200))["step"] >= 200


def test_each_rank_takes_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert [*map(device_of_rank, ["cuda", "cuda:1", "cpu"])] == ["cuda:2", "cuda:1", "cpu"]
