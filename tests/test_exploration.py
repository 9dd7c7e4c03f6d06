import pytest
import torch

from batchers import SegmentBatcher, exploration
from batchers.exploration import epsilon_greedy, epsilon_ladder, linear_schedule
from tests.helpers import Counter, Does, close


def test_epsilon_is_shared_among_the_legal_actions():
    q, legal = torch.tensor([1e9, 1, 3, 2]).expand(30_000, 4), torch.tensor([0, 1, 1, 1])
    frequencies = epsilon_greedy(q, 0.3, legal.expand_as(q)).bincount() / len(q)
    assert frequencies[0] == 0
    close(frequencies, [0, 0.1, 0.8, 0.1], 0.01)


def test_each_row_has_its_own_rate():
    rates, q = torch.tensor([0.0, 1]).repeat(5000), torch.tensor([0.0, 1]).expand(10_000, 2)
    close(epsilon_greedy(q, rates).view(-1, 2).float().mean(0), [1, 0.5], 0.02)
    close(exploration.gaussian_noise(q, 3 * rates).view(-1, 4).std(0), [0, 0, 3, 3], 0.03)


def test_the_ladder_by_hand():
    expected = torch.tensor([0.4, 0.16, 0.064, 0.0256, 0.0102, 0.0041, 0.00164, 0.000655])
    close(epsilon_ladder(8) / expected, [1] * 8, 0.003)
    close(epsilon_ladder(1), [0.1])


def test_a_schedule_keeps_nothing_from_an_earlier_one():
    assert [linear_schedule(k, 1, 0.5, 4) for k in (0, 1, 4, 9)] == [1, 0.875, 0.5, 0.5]
    assert [linear_schedule(k, 0, 2, 2) for k in (0, 1, 4)] == [0, 1, 2]
    assert linear_schedule(0, 1, 0.5, 0) == 0.5


@pytest.mark.parametrize(("sigma", "dt", "expected_std"), [(0.2, 1, 0.38), (0.3, 0.01, 0.548)])
def test_ornstein_uhlenbeck_keeps_its_stationary_std(sigma, dt, expected_std):
    noise = expected_std * torch.randn(2000, 2)
    for _ in range(400):
        noise = exploration.ornstein_uhlenbeck(noise, sigma, dt=dt)
    assert noise.std().item() == pytest.approx(expected_std, rel=0.04)
    close(exploration.ornstein_uhlenbeck(torch.ones(1), 0, dt=dt), [1 - 0.15 * dt])


def test_exploration_is_seeded_and_the_same_for_any_number_of_workers():
    def explore(observation, agent_info):
        frame = observation["frame"]
        return {"action": epsilon_greedy(frame, 0.9), "x": exploration.gaussian_noise(frame, 1)}

    batches = []
    for n_workers in (0, 2):
        settings = {"n_envs": 3, "n_timesteps": 20, "seed": 0, "n_workers": n_workers}
        with SegmentBatcher(Does(explore), Counter, **settings) as batcher:
            batches.append(dict(batcher.collect()))
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert len(batches[0]["x"].unique()) == 3 * 20 * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: epsilon_greedy(torch.ones(3, 2), torch.ones(2)), "epsilon has shape"),
        (lambda: epsilon_ladder(0), "n is 0"),
        (lambda: linear_schedule(-1, 0, 1, 5), "step is -1"),
        (lambda: exploration.ornstein_uhlenbeck(torch.ones(1), 1, dt=99), "drift back"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
