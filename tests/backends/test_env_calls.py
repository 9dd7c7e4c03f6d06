"""`call`, `get_attr`, `set_attr` and new `env_info`, on every back end."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from batchers import EpisodeBatcher, SegmentBatcher, VectorEnvs
from tests.helpers import Counter, Does


class Levels(Counter):
    """Observes the level at which its episode began, and the current level."""

    level = 0

    def on_reset(self):
        self.began = self.level

    def on_step(self, action):
        assert not self.options.get("doomed") or self.episode == 1

    def frame(self):
        return np.array([self.began, self.level], np.float32)

    def times(self, factor, *, then=int):
        return then(self.level * factor)


def wrapped():
    return gym.wrappers.TimeLimit(Levels(), 9)


def test_calls_reach_each_environment_in_order_and_an_error_changes_nothing(backend):
    with SegmentBatcher(Does(), wrapped, n_envs=3, n_timesteps=2, **backend) as batcher:
        batcher.set_attr("level", [1, 2, 3])
        assert batcher.get_attr("level") == (1, 2, 3)
        assert batcher.call("times", 2, then=lambda x: x + 1) == (3, 5, 7)
        assert batcher.collect()["frame"][:, 0, 0].tolist() == [1, 2, 3]
        with pytest.raises(ZeroDivisionError):
            batcher.call("times", 0, then=lambda x: 1 / x)
        with pytest.raises(AttributeError, match="levle"):
            batcher.get_attr("levle")
        with pytest.raises(ValueError, match="2 values, for 3 environments"):
            batcher.set_attr("level", [1, 2])
        batcher.set_attr("level", 7)
        batcher.execute()
        with pytest.raises(RuntimeError, match="pending"):
            batcher.get_attr("level")
        assert batcher.get()["frame"][2].tolist() == [[3, 3], [7, 7]]


def test_a_replacement_gets_the_latest_values(backend):
    if backend.get("n_workers") == 0:
        pytest.skip("the caller is never replaced")
    settings = {"n_envs": 2, "n_timesteps": 3, "max_restarts": 1}
    with SegmentBatcher(Does(), wrapped, **settings, **backend) as batcher:
        batcher.set_attr("level", 1)
        batcher.set_attr("level", (4, 5))
        batcher.collect(env_info={"doomed": [False, True]})
        with pytest.warns(RuntimeWarning, match="Restart 1"):
            assert batcher.collect()["frame"][:, 0, 0].tolist() == [4, 5]


def test_new_env_info_applies_from_the_next_reset_without_ending_episodes(backend):
    with SegmentBatcher(Does(), Counter, n_envs=2, n_timesteps=4, **backend) as batcher:
        batcher.collect()
        batch = batcher.collect(env_info={"length": [1, 2]})
        assert batch["_episode_length"].tolist() == [[2, 3, 1, 1], [2, 3, 1, 2]]
        assert batcher.collect()["_episode_length"].tolist() == [[1, 1, 1, 1], [1, 2, 1, 2]]


@pytest.mark.filterwarnings("error")
def test_resuming_replays_each_set_attr_at_its_original_step():
    settings = {"n_envs": 2, "n_timesteps": 2, "n_workers": 0}
    with SegmentBatcher(Does(), lambda: Levels(7), **settings) as first:
        for level in (1, np.float32(2)):
            first.set_attr("level", level)
            first.collect()
        first.set_attr("level", [3, 4])
        with SegmentBatcher(Does(), lambda: Levels(7), **settings) as second:
            second.load_state_dict(first.state_dict())
            assert all(first.collect() == second.collect() for _ in range(3))


def test_calls_reach_a_vector_environment_only_if_it_has_sub_environments():
    with EpisodeBatcher(Does(), VectorEnvs(lambda n: SyncVectorEnv([wrapped] * n)), n_envs=3) as b:
        b.set_attr("level", [1, 2, 3])
        assert b.call("times", 2) == (2, 4, 6)
    native = VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n))
    with EpisodeBatcher(Does(), native, n_workers=0) as batcher:
        with pytest.raises(TypeError, match="one by one"):
            batcher.get_attr("length")
        with pytest.raises(ValueError, match="own reset"):
            batcher.call("reset")


@pytest.mark.parametrize("vector", [False, True])
def test_a_slash_reaches_into_a_nested_info_dict(vector):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(Counter())

    env = VectorEnvs(lambda n: SyncVectorEnv([make] * n)) if vector else make
    with EpisodeBatcher(Does(), env, n_envs=2, n_workers=0, info_keys=["episode/r"]) as batcher:
        assert batcher.collect(2)["_episode/r"].tolist() == [[0, 0, 3]] * 2
