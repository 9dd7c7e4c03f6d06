"""Training on a GPU. `make test-cuda` runs these, and without a GPU they are skipped."""

import pytest
import torch

from batchers.agents import evaluate, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.runs.distributed import device_of_rank
from tests.agents.encoder_zoo import Everything
from tests.agents.probes import SMALL, config, train
from tests.agents.test_encoders import env_of
from tests.agents.test_resume import assert_same_run, saved

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize("algorithm", SMALL)
def test_a_run_on_the_gpu_is_seeded_and_resumes_exactly(algorithm):
    env = env_of(algorithm)
    own = {"steps": 200, "device": "cuda", "encoder": Everything}  # its dropout draws on the GPU
    stopped = ALGORITHMS[algorithm].train(
        config(algorithm, env, **own), on_log=lambda step, *_: step < 120
    )
    assert "cuda" in saved(stopped)["random"]
    assert_same_run(resume(stopped), train(algorithm, env, **own))
    assert evaluate(stopped, 1, n_workers=0)["mean_length"] > 5


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_images_and_memory_train_with_the_workers_on_the_gpu(algorithm):
    own = {"steps": 200, "recurrent": True, "n_workers": 1, "eval_episodes": 1}
    own |= {"device": "cuda", "worker_device": "cuda"}
    assert_same_run(*(train(algorithm, "tests/Lamp-v0", **own) for _ in range(2)))


def test_a_run_leaves_the_callers_generator_alone():
    before = torch.cuda.get_rng_state()
    train("dqn", "CartPole-v1", steps=96, device="cuda", encoder=Everything)
    assert torch.cuda.get_rng_state().equal(before)


def test_the_first_rank_takes_the_first_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert device_of_rank("cuda") == "cuda:0"
