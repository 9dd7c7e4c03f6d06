import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import SegmentBatcher
from batchers.normalization import ObservationNormalizer, RewardNormalizer
from tests.helpers import Counter, Does, close, counter, spoiled


class Normalizing(Does):
    def __init__(self):
        super().__init__()
        self.normalizer = ObservationNormalizer(2)

    def forward(self, state, observation, agent_info):
        output, state = super().forward(state, observation, agent_info)
        return output | {"seen": self.normalizer(observation["frame"])}, state


def test_workers_that_saw_different_values_get_the_same_statistics():
    agent, env = Normalizing(), counter(frame=lambda self: [self.options["x"], 100])
    with SegmentBatcher(agent, env, n_envs=2, n_timesteps=3) as batcher:
        batcher.reset(env_info={"x": [0, 10]})
        batch = batcher.collect()
        agent.normalizer.observe(batch["frame"][batch.mask()])
        close(agent.normalizer.mean, [5, 100])
        close(agent.normalizer.std, [5, 0])
        batcher.update(agent.state_dict())
        for _ in range(2):  # acting changes nothing
            close(batcher.collect()["seen"], [[[-1, 0]] * 3, [[1, 0]] * 3], 1e-4)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_the_statistics_are_those_of_all_values_however_they_came(sizes):
    values, normalizer = 1000 + torch.randn(sum(sizes) + 1, 3), ObservationNormalizer(3)
    for part in values.split([*sizes, 1]):
        normalizer.observe(part)
    close(normalizer.mean, values.mean(0))
    close(normalizer.std, values.std(0, correction=0), 1e-3)


def test_outliers_are_clipped_and_bad_values_leave_the_statistics_alone():
    normalizer = ObservationNormalizer()
    normalizer.observe(torch.tensor([-1.0, 1]))
    with pytest.raises(ValueError, match="NaN"):
        normalizer.observe(torch.tensor([math.nan]))
    with pytest.raises(ValueError, match="without their padding"):
        normalizer.observe(torch.zeros(2, 3))
    close(normalizer(torch.tensor([-99, 2, 99])), [-10, 2, 10], 1e-3)


@pytest.mark.parametrize("n_timesteps", [1, 2, 6])
def test_rewards_are_divided_by_the_std_of_sums_that_restart_with_the_episode(n_timesteps):
    normalizer = RewardNormalizer(gamma=0.5)
    with SegmentBatcher(Does(), Counter, n_envs=2, n_timesteps=n_timesteps, n_workers=0) as batcher:
        for _ in range(6 // n_timesteps):
            normalizer.observe(spoiled(batcher.collect(), math.nan))
    std = math.sqrt(7 / 72)  # of 1, 1.5 and 1.75
    close(normalizer(torch.tensor([0, 1, -99])), [0, 1 / std, -10])
    copy = RewardNormalizer(gamma=0.5)
    copy.load_state_dict(normalizer.state_dict())
    close(copy(torch.ones(1)), [1 / std])


def test_rewards_that_never_vary_keep_their_scale():
    normalizer = RewardNormalizer(gamma=0.5)
    with SegmentBatcher(Does(), counter(1), n_envs=2, n_timesteps=3, n_workers=0) as batcher:
        normalizer.observe(batcher.collect())
    assert normalizer(torch.ones(1)) == 1


def test_the_mean_follows_small_batches_after_ten_million_values():
    normalizer = ObservationNormalizer()
    old = {"count": torch.tensor(10**7), "mean": torch.tensor(100.0), "std": torch.tensor(1.0)}
    normalizer.load_state_dict(old, strict=False)
    for _ in range(1000):
        normalizer.observe(torch.full([16], 101.0))
    assert normalizer.mean.item() == pytest.approx(100 + 16_000 / 10_016_000, abs=1e-5)


def test_a_tiny_feature_is_normalised_and_a_constant_one_stays_small():
    normalizer, x = ObservationNormalizer(2), torch.tensor([[-1e-8, 0.1], [1e-8, 0.1]])
    normalizer.observe(x)
    assert normalizer(x).flatten().tolist() == pytest.approx([-1, 0, 1, 0], abs=0.011)


def test_a_value_whose_square_overflows_changes_nothing():
    normalizer = ObservationNormalizer()
    with pytest.raises(ValueError, match=r"3e\+38"):
        normalizer.observe(torch.tensor([1.0, 3e38]))
    assert (normalizer.count, normalizer.mean, normalizer.std) == (0, 0, 1)
