"""What is copied between the caller and the workers: steps one way, and weights the other."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher
from tests.helpers import Counter, Does, Versioned, counter


@pytest.mark.parametrize("whole_episodes", [False, True])
def test_get_copies_images_into_the_batch_and_nowhere_else(whole_episodes):
    space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    env = counter(observation_space=space, frame=lambda self: np.full(space.shape, self.t, "u1"))
    if whole_episodes:
        batcher = EpisodeBatcher(Does(), env, n_envs=2, n_workers=0)
        request = (3, None, {"length": [50, 48, 49]})
    else:
        batcher = SegmentBatcher(Does(), env, n_envs=2, n_timesteps=50, n_workers=0)
        request = ()
    with batcher:
        batcher.collect(*request)  # this grows the slot to its final size
        tracemalloc.start()
        batch = batcher.collect(*request)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 2 < peak / batch["frame"].nbytes < 2.3  # frame and _frame
    assert batch["_frame"][..., 3, 83, 83].equal(batch["_episode_length"].byte())


def test_rows_of_unequal_length_stay_in_order_across_many_small_records():
    lengths = torch.tensor([3000, 1, 4100, 2500])
    with EpisodeBatcher(Does(), Counter, n_envs=3, n_workers=0) as batcher:
        batch = batcher.collect(4, env_info={"length": lengths})
    steps = torch.arange(1, 4101)
    expected = torch.where(steps <= lengths[:, None], steps, 0)
    assert batch["_episode_length"].equal(expected)
    assert batch["_frame"][..., 1].equal(expected.float())


class Replacing(Versioned):
    def forward(self, *inputs):
        self.buffer = self.buffer + 0
        return super().forward(*inputs)


class Overriding(Versioned):
    def load_state_dict(self, state_dict):
        return super().load_state_dict({key: 2 * value for key, value in state_dict.items()})


def hooked():
    def negate(module, _):
        module.weight.neg_()

    agent = Versioned()
    agent.register_load_state_dict_post_hook(negate)
    return agent


@pytest.mark.parametrize(
    ("make", "ends"), [(Replacing, [3, 3]), (Overriding, [6, 6]), (hooked, [-3, 3])]
)
def test_weights_are_loaded_as_load_state_dict_would_load_them(make, ends):
    agent = make()
    with SegmentBatcher(agent, Counter, n_envs=1, n_timesteps=1, n_workers=0) as batcher:
        batcher.collect()
        batcher.update(agent.holding(3))
        assert batcher.collect()["ends"][0, 0, ::2].equal(torch.tensor(ends).float())
