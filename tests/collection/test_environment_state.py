"""State that environments and wrappers keep across episodes is saved, or saving raises."""

import collections
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchers import EpisodeBatcher, SegmentBatcher, VectorEnvs
from batchers.collection.state_format import pack_state, unpack_state
from batchers.data.encoding import decode, encode
from batchers.worker import history
from tests.collection.test_state import resumed_and_uninterrupted, save_and_load
from tests.helpers import ROOT, Counter, Does, counter, linux

pytestmark = pytest.mark.filterwarnings("error:The batcher starts new")
NEW_EPISODES = "starts new episodes"


class Unsaved(gym.Wrapper):
    """A count-based exploration bonus."""

    def __init__(self, env):
        super().__init__(env)
        self.counts = collections.defaultdict(int)

    def step(self, action):
        frame, reward, *rest = self.env.step(action)
        self.counts[cell := (round(float(frame[2]), 1), action)] += 1
        return frame, reward + self.counts[cell] ** -0.5, *rest


class Bonus(Unsaved):
    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def cartpole():
    return gym.make("CartPole-v1")


def stacked():
    return NormalizeReward(Bonus(NormalizeObservation(Bonus(cartpole()))))


def segments(env, **settings):
    settings = {"n_envs": 2, "n_timesteps": 7, "n_workers": 0, "seed": 0} | settings
    return SegmentBatcher(Does(), env, **settings)


def saved(env, n_batches=2, **settings):
    with segments(env, **settings) as batcher:
        for _ in range(n_batches):
            batcher.collect()
        return save_and_load(batcher.state_dict())


@pytest.mark.parametrize("workers", [{}, {"n_workers": 2, "backend": "thread"}])
def test_wrappers_with_state_resume_bit_for_bit(workers):
    found, expected = resumed_and_uninterrupted(lambda: segments(stacked, **workers))
    assert found == expected


def test_an_episode_batcher_saves_them_too():
    with (
        EpisodeBatcher(Does(), stacked, n_envs=2, n_workers=0) as first,
        EpisodeBatcher(Does(), stacked, n_envs=2, n_workers=0) as second,
    ):
        first.collect(3)
        second.load_state_dict(save_and_load(first.state_dict()))
        assert first.collect(3) == second.collect(3)


class Walk(Counter):
    """Draws from a global generator, and has no state before its first reset."""

    def on_reset(self):
        self.position = np.random.rand(2)

    def on_step(self, action):
        self.position += np.random.rand(2)

    def frame(self):
        return self.position

    def state_dict(self):
        return {"position": self.position, "t": self.t, "episode": self.episode}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("limit", [2**25, 0])
def test_an_environment_that_saves_all_of_itself_needs_no_replay(limit, monkeypatch):
    monkeypatch.setattr(history, "_LIMIT", limit)
    saved(Walk, 0)
    found, expected = resumed_and_uninterrupted(
        lambda: segments(lambda: Walk(99), max_episode_steps=9)
    )
    assert found == expected


def hidden_goal(draw, reward_scale):
    def step(self, action):
        self.t += 1
        return (
            np.zeros(2),
            self.goal * reward_scale(self.t),
            False,
            False,
            {"goal": self.goal * (self.t == 2)},
        )

    def on_reset(self):
        self.goal = draw()

    return counter(step=step, on_reset=on_reset, frame=lambda self: np.zeros(2))


def unseeded():
    return np.random.default_rng().random()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: Unsaved(cartpole()), {}),
        (hidden_goal(unseeded, lambda t: t == 3), {}),
        (hidden_goal(unseeded, lambda t: 0), {"info_keys": ["goal"]}),
        (hidden_goal(lambda: np.random.rand(), lambda t: 0), {}),
        (hidden_goal(lambda: random.random(), lambda t: 0), {}),
        (counter(99, frame=lambda self: np.full(2, unseeded() * (self.t == 3))), {}),
    ],
)
def test_a_replay_that_differs_anywhere_is_not_accepted(env, settings):
    state = saved(env, **settings)
    with segments(env, seed=1, **settings) as batcher:
        with pytest.warns(RuntimeWarning, match="somewhere else.*state_dict and load_state_dict"):
            batcher.load_state_dict(state)
        assert batcher.collect()["episode_start"][:, 0].all()


def test_an_environment_that_seeds_the_global_generator_is_replayed():
    def on_reset(self):
        np.random.seed(self.np_random.integers(999))
        self.goal = np.random.rand()

    env = counter(5, on_reset=on_reset, frame=lambda self: np.full(2, self.goal))
    found, expected = resumed_and_uninterrupted(lambda: segments(env))
    assert found == expected


def sync(n):
    return SyncVectorEnv([stacked] * n)


@pytest.mark.parametrize(
    ("env", "later"),
    [
        (stacked, {"n_workers": 2, "backend": "thread"}),
        (lambda: NormalizeReward(Bonus(Unsaved(cartpole()))), {}),
        (VectorEnvs(sync), {}),
        (VectorEnvs(sync), {"n_workers": 2, "backend": "thread"}),
    ],
)
def test_the_state_is_restored_even_if_the_episodes_are_not(env, later):
    with segments(env) as first, segments(env, **later) as second:
        first.collect(), first.collect()
        with pytest.warns(RuntimeWarning, match=NEW_EPISODES):
            second.load_state_dict(save_and_load(first.state_dict()))
        first.reset()
        assert first.get_attr("counts") == second.get_attr("counts")
        statistics = [[vars(rms) for rms in b.get_attr("return_rms")] for b in (first, second)]
        assert statistics[0] == statistics[1] and statistics[0][0]["count"] > 14


def normalised(n):
    wrappers = gym.wrappers.vector
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gym.make_vec("CartPole-v1", n)))


def in_processes(env):
    return VectorEnvs(lambda n: AsyncVectorEnv([env] * n))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "env",
    [
        VectorEnvs(normalised),
        pytest.param(
            in_processes(lambda: NormalizeReward(NormalizeObservation(cartpole()))), marks=linux
        ),
    ],
)
def test_vector_environments_keep_their_statistics(env):
    with segments(env) as first, segments(env) as second:
        first.collect(), first.collect()
        with pytest.warns(RuntimeWarning, match=NEW_EPISODES):
            second.load_state_dict(save_and_load(first.state_dict()))
        first.reset()
        keys = ("frame", "_reward")
        assert first.collect().step(0).select(keys) == second.collect().step(0).select(keys)


def test_a_replacement_worker_gets_the_last_saved_state():
    def env():
        return NormalizeReward(counter(99, on_step=lambda self, _: 1 / (self.t - 9))())

    with segments(env, n_workers=1, backend="thread", max_restarts=1) as batcher:
        batcher.collect()
        batcher.state_dict()
        with pytest.warns(RuntimeWarning, match="Restart 1"):
            batcher.collect()
        assert [round(rms.count) for rms in batcher.get_attr("return_rms")] == [14, 14]


class Tasks(Counter):
    """Uses up the list that it is given."""

    tasks, budget = (), 0

    def on_reset(self):
        self.task = self.tasks.pop() if self.tasks else 0

    def frame(self):
        self.budget -= 1
        return np.array([self.task, self.budget], np.float32)


def test_attributes_are_saved_as_the_environment_has_left_them():
    def prepare(batcher):
        batcher.set_attr("tasks", [collections.deque(range(99))] * 2)
        batcher.set_attr("budget", 50)

    found, expected = resumed_and_uninterrupted(lambda: segments(Tasks), prepare=prepare)
    assert found == expected and found[0]["frame"][:, 0, 0].tolist() == [98, 98]


def test_loading_an_earlier_state_undoes_a_later_set_attr():
    with segments("CartPole-v1") as batcher:
        batcher.collect()
        state, expected = batcher.state_dict(), batcher.collect()
        batcher.set_attr("length", 2.0)
        batcher.load_state_dict(state)
        assert batcher.collect() == expected


def test_each_environment_gets_its_own_copy_of_a_calls_arguments():
    with segments(counter(take=lambda self, config: config.pop("price"))) as batcher:
        assert batcher.call("take", {"price": 3}) == (3, 3)


class Opaque(Bonus):
    def state_dict(self):
        return {"parts": [1, object()]}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("env", "value", "message"),
    [
        (lambda: Opaque(cartpole()), 1, r"Opaque.state_dict\(\)\['parts'\]\[1\] is a object"),
        (cartpole, lambda: 0, 'attribute "x".* is a function'),
        (counter(state_dict=lambda s: 1 / 0, load_state_dict=print), 1, "Custom.*ZeroDivision"),
        pytest.param(in_processes(stacked), 1, "has a state_dict.*SyncVectorEnv", marks=linux),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(env, value, message):
    with segments(env) as batcher:
        batcher.set_attr("x", value)
        batcher.collect()
        with pytest.raises(ValueError, match=message):
            batcher.state_dict()
        assert batcher.collect().n_elems() == 2


def test_a_state_with_no_wrapper_to_load_it_is_refused():
    with segments(cartpole) as batcher, pytest.raises(ValueError, match="state of a NormalizeRew"):
        batcher.load_state_dict(saved(lambda: NormalizeReward(cartpole())))


def test_a_vector_wrappers_own_state_needs_the_same_workers():
    methods = {"state_dict": lambda self: 1, "load_state_dict": lambda self, state: None}
    env = VectorEnvs(lambda n: type("Own", (gym.vector.VectorWrapper,), methods)(normalised(n)))
    with (
        segments(env, n_workers=2, backend="thread") as batcher,
        pytest.raises(ValueError, match=r"Own.state_dict.*Use n_workers=1"),
    ):
        batcher.load_state_dict(saved(env))


def test_the_stored_sample_of_version_2_resumes():
    state = torch.load(ROOT / "tests/samples/batcher-v2.pt", weights_only=True)
    with segments(lambda: NormalizeReward(Bonus(Shows(5))), info_keys=["t?"]) as batcher:
        batcher.load_state_dict(state)
        assert batcher.get_attr("counts")[0] == {(3, 0): 12, (4, 0): 2}
        assert [round(rms.count) for rms in batcher.get_attr("return_rms")] == [14, 14]
        assert batcher.collect()["frame"][0, :2].tolist() == [[2, 4, 4], [2, 0, 4]]


def test_a_stored_sample_of_version_1_resumes_and_saves_again():
    state = torch.load(ROOT / "tests/samples/batcher-v1-attributes.pt", weights_only=True)
    with segments(lambda: Opaque(Shows(5)), info_keys=["t?", "text?"]) as batcher:
        with pytest.warns(RuntimeWarning, match=NEW_EPISODES):  # the bonus changes the rewards
            batcher.load_state_dict(state)
        batcher.load_state_dict(save_and_load(batcher.state_dict()))
        assert batcher.state_dict()["format_version"] == 2
    with segments(lambda: Shows(5), info_keys=["t?", "text?"]) as batcher:
        batcher.load_state_dict(state)
        batch = batcher.collect()
    assert batch["frame"][0, :2].tolist() == [[2, 4, 4], [2, 0, 4]]
    assert batch["t?"].all() and not batch["text?"].any()


class Shows(Counter):
    """The samples' environment. Its `level` was set to 3, and after 12 of 14 steps to 4."""

    observation_space, level = gym.spaces.Box(0, 9, (3,)), 0

    def frame(self):
        return np.array([self.options["goal"], self.t, self.level], np.float32)

    def info(self):
        return {"t": self.t, "text": "hi"}


KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=2) | st.binary(max_size=2)
NUMERIC = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
VALUES = st.recursive(
    KEYS | st.floats() | NUMERIC | st.builds(np.float32, st.integers(0, 9)) | st.just(Path("a")),
    lambda parts: (
        st.lists(parts, max_size=2).flatmap(
            lambda items: st.sampled_from([items, tuple(items), collections.deque(items, 5)])
        )
        | st.dictionaries(KEYS | st.tuples(KEYS, KEYS), parts, max_size=2)
        | st.frozensets(st.integers(0, 5))
    ),
    max_leaves=4,
)


def stored(value):
    state = pack_state(
        {"workers": [], "settings": {"info_keys": []}, "value": encode(value, "value")}
    )
    return decode(unpack_state(save_and_load(state), {"info_keys": []})["value"])


@settings(max_examples=30)
@given(VALUES)
def test_values_keep_their_types_through_a_file(value):
    assert repr(stored(value)) == repr(value)


def test_tensors_and_generators_come_back_from_a_file():
    tensors = [torch.arange(6).view(2, 3).T, torch.tensor(1.5).bfloat16(), torch.zeros(0, 2) > 0]
    assert repr(stored(tensors)) == repr(tensors)
    for generator in (np.random.default_rng(1), np.random.RandomState(2), random.Random(3)):
        assert stored(generator).random() == generator.random()
