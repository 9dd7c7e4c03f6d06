"""A batcher that loads another's `state_dict` continues bit for bit."""

import io
import random

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, VectorEnvs, env_spaces
from batchers.agents import ActorCritic
from batchers.distributions import Categorical
from batchers.worker import history
from tests.helpers import ROOT, Counter, Counting, Does, Recurrent, counter

pytestmark = pytest.mark.filterwarnings("error:The batcher starts new")
TAXI = "Taxi-v4"


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed_and_uninterrupted(make, n_batchers=3, prepare=lambda batcher: None):
    """The batches of a chain of batchers that resume from each other, and of a single batcher.

    Each batcher in the chain collects two batches.
    """
    with make() as batcher:
        prepare(batcher)
        expected = [batcher.collect() for _ in range(2 * n_batchers)]
    found, state = [], None
    for _ in range(n_batchers):
        with make() as batcher:
            batcher.load_state_dict(state) if state else prepare(batcher)
            found += [batcher.collect(), batcher.collect()]
            state = save_and_load(batcher.state_dict())
    return found, expected


def minigrid():
    wrappers = pytest.importorskip("minigrid.wrappers")
    return wrappers.ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def minatar(game="breakout", sticky=0.5):
    return pytest.importorskip("minatar.gym").BaseEnv(game, sticky_action_prob=sticky)


def breakout():
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1, max_episode_steps=130)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


@pytest.mark.parametrize(
    ("needs", "env", "settings"),
    [
        ("gymnasium", "Pendulum-v1", {"max_episode_steps": 17}),
        ("gymnasium", TAXI, {"max_episode_steps": 17, "info_keys": ["action_mask"]}),
        ("gymnasium", "FrozenLake-v1", {"info_keys": ["prob"]}),
        ("Box2D", "LunarLander-v3", {"n_timesteps": 40}),
        ("mujoco", "Hopper-v5", {}),
        ("minigrid", minigrid, {"max_episode_steps": 17}),
        ("ale_py", breakout, {"n_envs": 1, "info_keys": ["lives", "episode_frame_number"]}),
        ("minatar", minatar, {}),
    ],
)
@pytest.mark.course
def test_real_simulators(needs, env, settings, elsewhere):
    pytest.importorskip(needs)
    agent = ActorCritic(*env_spaces(env), hidden_size=8, cell="lstm")
    settings = {"n_envs": 3, "n_timesteps": 12, "n_workers": 0, "seed": 0} | settings
    found, expected = resumed_and_uninterrupted(lambda: SegmentBatcher(agent, env, **settings))
    assert found == expected and sum(batch["_done"].sum() for batch in found) > 0


@pytest.mark.parametrize(("needs", "env"), [("minatar", minatar), ("Box2D", "BipedalWalker-v3")])
def test_a_seeded_episode_does_not_depend_on_the_one_before_it(needs, env):
    def play(n_envs):
        with EpisodeBatcher(
            agent, env, n_envs=n_envs, n_workers=0, max_episode_steps=40
        ) as batcher:
            return batcher.collect(6, seeds=range(6))

    def act(observation, _):
        choices = Categorical(logits=torch.zeros(observation.n_elems(), 4, 5)).sample()
        return {"action": choices / 2 - 1 if needs == "Box2D" else choices[:, 0]}

    pytest.importorskip(needs)
    agent = Does(act)
    assert play(1) == play(6)


def test_an_episode_in_a_reused_box2d_world_does_not_count_as_restored():
    pytest.importorskip("Box2D")
    agent = Does(lambda observation, _: {"action": torch.ones(1, 4)})
    settings = {"n_envs": 1, "n_timesteps": 4, "n_workers": 0, "max_episode_steps": 6}
    with SegmentBatcher(agent, "BipedalWalker-v3", **settings) as batcher:
        batcher.collect()
        state, expected = batcher.state_dict(), batcher.collect()
        batcher.load_state_dict(state)
        assert batcher.collect().time_slice(0, 2) == expected.time_slice(0, 2)
        with pytest.warns(RuntimeWarning, match="outlives its episodes"):
            batcher.load_state_dict(batcher.state_dict())


def test_options_agent_info_and_finished_rows_carry_over():
    def prepare(batcher):
        batcher.reset({"start": [10.0, 20.0, 30.0]}, {"length": [3, 99, 7]})

    settings = {"n_envs": 3, "n_timesteps": 2, "autoreset": False, "n_workers": 0, "seed": 0}
    found, expected = resumed_and_uninterrupted(
        lambda: SegmentBatcher(Counting(), Counter, **settings), prepare=prepare
    )
    assert found == expected and found[-1]["count"].tolist() == [[30, 31]]


def test_the_global_rngs_of_a_worker_carry_over():
    def draws(observation, _):
        return {"draws": (torch.rand(1) + np.random.rand() + random.random()).expand(1)}

    settings = {"n_envs": 2, "n_timesteps": 3, "seed": 0}
    found, expected = resumed_and_uninterrupted(
        lambda: SegmentBatcher(Does(draws), "CartPole-v1", **settings), 2
    )
    assert found == expected


def test_an_episode_batcher_resumes_its_seeds_and_its_last_request():
    agent = Recurrent()
    with EpisodeBatcher(agent, "CartPole-v1", n_workers=0, seed=0) as batcher:
        batcher.collect(3, {"x": 1.5})
        state = save_and_load(batcher.state_dict())
        batcher.reexecute()
        expected = batcher.get()
    with EpisodeBatcher(agent, "CartPole-v1", n_workers=0) as batcher:
        batcher.load_state_dict(state)
        batcher.reexecute()
        assert batcher.get() == expected


@pytest.mark.parametrize(("before", "after"), [("k", "k?"), ("k?", "k")])
def test_an_info_key_may_become_optional_or_required(before, after):
    def make(key):
        env = counter(info=lambda self: {"k": 7} if self.t == 2 else {})
        return SegmentBatcher(Does(), env, n_envs=2, n_timesteps=2, n_workers=0, info_keys=[key])

    with make(before) as first, make(after) as second, make(after) as uninterrupted:
        first.collect(), uninterrupted.collect()
        second.load_state_dict(save_and_load(first.state_dict()))
        assert second.collect()[after].equal(uninterrupted.collect()[after])


def test_a_batcher_can_go_back_to_its_own_earlier_state():
    with SegmentBatcher(Recurrent(), "CartPole-v1", n_envs=3, n_timesteps=30) as batcher:
        batcher.collect()
        state = batcher.state_dict()
        expected = [batcher.collect(), batcher.collect()]
        for _ in range(2):
            batcher.load_state_dict(state)
            assert [batcher.collect(), batcher.collect()] == expected


@pytest.mark.parametrize(
    ("env", "later", "message"),
    [
        (counter(frame=lambda self: np.random.rand(2)), {}, "took <Custom instance> somewhere"),
        (VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n)), {}, "CartPoleVectorEnv.* cannot"),
        (counter(10**9), {}, "too long"),
        ("CartPole-v1", {"n_workers": 2}, "has 2 workers, and was saved with 1"),
    ],
)
def test_episodes_that_cannot_be_restored_warn_and_are_reset(env, later, message, monkeypatch):
    monkeypatch.setattr(history, "_LIMIT", 1000 if message == "too long" else 2**25)
    settings = {"n_envs": 2, "n_timesteps": 1, "n_workers": 0}
    with SegmentBatcher(Does(), env, **settings) as batcher:
        for _ in range(4):
            batcher.collect()
        state = save_and_load(batcher.state_dict())
    with SegmentBatcher(Does(), env, **settings | later) as batcher:
        with pytest.warns(RuntimeWarning, match=message):
            batcher.load_state_dict(state)
        assert batcher.collect()["episode_start"].tolist() == [[True], [True]]


def test_only_the_running_episodes_actions_are_kept():
    with SegmentBatcher(Does(), counter(5), n_envs=2, n_timesteps=2, n_workers=0) as batcher:
        for _ in range(102):
            batcher.collect()
        assert len(batcher._dispatcher.backend._worker._rollout.history._requests) == 2


def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost():
    with SegmentBatcher(Does(), Counter, n_envs=3, n_timesteps=1, n_workers=0) as other:
        foreign = other.state_dict()
    with SegmentBatcher(Does(), Counter, n_envs=2, n_timesteps=1, n_workers=0) as batcher:
        batcher.execute()
        with pytest.raises(RuntimeError, match="state_dict was called while a request is pending"):
            batcher.state_dict()
        batcher.get()
        for state, message in [
            (foreign, "n_envs is 2, but the state was saved with 3"),
            (foreign | {"format_version": 3}, "newer"),
            (Recurrent().state_dict(), "weights go to update"),
        ]:
            with pytest.raises(ValueError, match=message):
                batcher.load_state_dict(state)
        assert batcher.collect()["frame"].tolist() == [[[1, 1]]] * 2


def test_the_stored_sample_resumes():
    state = torch.load(ROOT / "tests/samples/batcher-v1.pt", weights_only=True)
    with SegmentBatcher(
        Counting(), "CartPole-v1", n_envs=2, n_timesteps=13, n_workers=0
    ) as batcher:
        batcher.load_state_dict(state)
        batch = batcher.collect()
    saved = state["workers"][0]["record"]
    assert batch["frame"][:, 0].equal(saved["observation"]["frame"])
    assert batch["count"][:, 0].tolist() == saved["episode_length"].tolist() != [0, 0]


def test_each_worker_gives_a_vector_environment_a_seed_of_its_own():
    def make(n, seed):
        tagged = counter(frame=lambda self: np.array([seed % 2**16, seed // 2**16], np.float32))
        return gym.vector.SyncVectorEnv([tagged] * n)

    def seeds(seed):
        with SegmentBatcher(
            Does(), VectorEnvs(make), n_envs=2, n_timesteps=1, seed=seed
        ) as batcher:
            return [*map(tuple, batcher.collect()["frame"][:, 0].tolist())]

    assert seeds(0) == seeds(0) and len({*seeds(0), *seeds(1)}) == 4
    assert env_spaces(VectorEnvs(make))[1] == Counter.action_space
