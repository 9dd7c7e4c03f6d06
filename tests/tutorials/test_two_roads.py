"""The environment of lesson 04 is as the lesson describes it."""

import gymnasium as gym
import pytest

import batchers  # noqa: F401  (registers the environment)


@pytest.mark.parametrize(("road", "rewards"), [(0, [1] + [0] * 15), (1, [0] * 15 + [3])])
def test_only_the_first_action_matters(road, rewards):
    env = gym.make("batchers/TwoRoads-v0")
    for later in (0, 1):
        assert env.reset()[0].nonzero()[0].tolist() == [0]
        frames, paid, terminated, truncated, _ = zip(
            *(env.step(action) for action in [road] + [later] * 15), strict=True
        )
        assert [f.nonzero()[0].item() for f in frames] == [16 * road + n for n in range(1, 17)]
        assert list(paid) == rewards
        assert terminated == (False,) * 15 + (True,)
        assert not any(truncated)
