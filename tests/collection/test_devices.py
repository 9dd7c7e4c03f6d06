"""`device`, and learning on a GPU. The tests that need one skip without it."""

import copy

import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, replay
from batchers.agents import load_agent, resume
from batchers.distributions import Beta, Categorical, Gaussian, rand, randn
from batchers.returns import discounted_returns, gae
from tests.agents.probes import SMALL, train
from tests.environments.test_vector_envs import NATIVE
from tests.helpers import Counter, Counting, Does, Recurrent, Versioned, close, nothing_left

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "device is 'gpu', which torch does not know"),
        (None, "device is None"),
        ("cuda:99", r'device is "cuda:99", but torch .* finds \d+ cuda devices'),
        (torch.device("meta"), "finds 0 meta devices"),
    ],
)
def test_a_bad_device_is_refused_before_any_worker_starts(device, message):
    with nothing_left(), pytest.raises(ValueError, match=message):
        SegmentBatcher(Does(), Counter, n_envs=1, n_timesteps=1, device=device)
    with pytest.raises(ValueError, match=message):
        EpisodeBatcher(Does(), Counter, device=device)


@gpu
@pytest.mark.parametrize(
    ("env", "n_workers"), [("CartPole-v1", 0), (NATIVE, 0), ("CartPole-v1", 2)]
)
def test_a_gpu_plays_the_same_episodes_as_the_cpu(env, n_workers):
    def play(device):
        settings = {"n_envs": 3, "n_workers": n_workers, "seed": 0, "device": device}
        with EpisodeBatcher(Recurrent(), env, **settings) as batcher:
            batcher.update(weights)
            return batcher.collect(5)

    weights = Recurrent().cuda().state_dict()
    expected, batch = play("cpu"), play("cuda")
    assert all(tensor.is_cpu for tensor in (*batch.values(), *batch.info.values()))
    for key in expected:
        close(batch[key], expected[key], 1e-3)


@gpu
@pytest.mark.parametrize("worker_device", ["cpu", "cuda"])
@pytest.mark.parametrize("algorithm", SMALL)
def test_every_trainer_learns_on_a_gpu_and_its_run_opens_anywhere(
    tmp_path, algorithm, worker_device
):
    env = "Pendulum-v1" if algorithm in ("ddpg", "dpo") else "CartPole-v1"
    train(algorithm, env, steps=200, device="cuda", worker_device=worker_device, logdir=tmp_path)
    weights = load_agent(resume(tmp_path, 600)).state_dict().values()
    assert all(weight.is_cpu and weight.isfinite().all() for weight in weights)


@gpu
def test_every_input_of_an_agent_is_on_its_device():
    class Checking(Counting):  # Counting creates its initial state on the CPU
        def forward(self, *inputs):
            noise = rand(inputs[1].n_elems()), randn(inputs[1].n_elems())
            assert all(t.is_cuda for t in (*noise, *(t for part in inputs for t in part.values())))
            return super().forward(*inputs)

    settings = {"n_envs": 2, "n_timesteps": 4, "n_workers": 0, "device": "cuda"}
    with SegmentBatcher(Checking(), Counter, **settings) as batcher:
        batch = batcher.collect({"epsilon": 0.1})
    assert batch["count"].tolist() == [[0, 1, 2, 0]] * 2
    assert replay(Counting(), batch.to("cuda"))["count"].tolist() == [[0, 1, 2, 0]] * 2


@gpu
def test_cpu_workers_take_gpu_weights_and_open_no_context():
    class Reporting(Versioned):
        def forward(self, *inputs):
            output, state = super().forward(*inputs)
            return output | {"context": torch.tensor([torch.cuda.is_initialized()])}, state

    agent = Reporting().cuda()
    with SegmentBatcher(agent, Counter, n_envs=2, n_timesteps=2) as batcher:
        batcher.update(agent.holding(2))
        batch = batcher.collect()
    assert (batch["ends"] == 2).all() and not batch["context"].any() and agent.weight.is_cuda


@gpu
def test_the_seed_determines_each_workers_gpu_rng():
    def play():
        agent = Does(lambda *_: {"noise": torch.rand(1, device="cuda")})
        with SegmentBatcher(agent, Counter, n_envs=2, n_timesteps=2, seed=0, device="cuda") as b:
            return b.collect()["noise"]

    noise = play()
    assert noise.equal(play()) and noise.unique().numel() == 4


@gpu
def test_learning_on_a_gpu_gives_the_gradients_of_the_cpu():
    def gradient(agent, batch):
        out = replay(agent, batch, bootstrap=True)
        advantage = gae(batch, out["value"], out["_value"], 0.9, 0.8)
        advantage += discounted_returns(batch, 0.9, next_value=out["_value"])
        log_prob = Categorical(logits=out["logits"]).log_prob(batch["action"])
        (log_prob * advantage)[batch.mask()].mean().backward()
        return agent.cell.weight_ih.grad.cpu()

    agent = Recurrent()
    with EpisodeBatcher(agent, "CartPole-v1", n_envs=3, n_workers=0, seed=0) as batcher:
        batch = batcher.collect(3)
    close(gradient(copy.deepcopy(agent).cuda(), batch.to("cuda")), gradient(agent, batch), 1e-3)


@gpu
def test_distributions_stay_on_the_gpu():
    ones = torch.ones(3, 2, device="cuda")
    for policy in (
        Categorical(logits=ones, action_mask=ones),
        Gaussian(mean=ones, std=0.5),
        Beta(alpha=ones, beta=ones),
    ):
        action = policy.sample()
        assert action.is_cuda and policy.log_prob(action).is_cuda and policy.entropy().is_cuda
    assert rand(2, device="cuda").is_cuda and randn(2, device="cuda").is_cuda and rand(2).is_cpu
