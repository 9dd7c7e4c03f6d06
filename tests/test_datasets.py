import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from batchers import EpisodeBatcher, NStep, SegmentBatcher, TemporalDictTensor, env_spaces, replay
from batchers.agents import ActorCritic
from batchers.datasets import from_minari, to_minari
from batchers.returns import discounted_returns
from tests.helpers import ROOT, Counter, Counting, Does

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def local_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))


class Rich(Counter):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,), np.float64)]),
    )
    action_space = spaces.Dict(aim=spaces.Box(0, 0.1, (2,)), keys=spaces.MultiBinary(2))

    def frame(self):
        return self.observation_space.sample()

    def info(self):
        return {"stats": {"t": self.t / 2}}


def test_a_round_trip_changes_nothing():
    agent = ActorCritic(*env_spaces(Rich), cell="gru")
    with EpisodeBatcher(agent, Rich, n_workers=0, seed=0, info_keys=["stats/t"]) as batcher:
        ends = {"length": [1, 4, 2], "terminates": [True, False, True]}
        batches = [batcher.collect(3, {"stochastic": True}, ends) for _ in range(2)]
    to_minari(iter(batches), "tests/rich-v0", Rich, author="A. Uthor")
    assert list(from_minari("tests/rich-v0", 3)) == batches
    for found, batch in zip(from_minari("tests/rich-v0", 3), batches, strict=True):
        assert all(found[key].dtype == value.dtype for key, value in batch.items())

    data = minari.load_dataset("tests/rich-v0")
    assert (data.observation_space, data.action_space) == env_spaces(Rich)
    assert (data.total_episodes, data.total_steps) == (6, 14)
    assert data[1].truncations.tolist() == [False] * 3 + [True] and data[0].terminations.all()
    assert np.array_equal(data[1].observations["image"][1:], batches[0]["_frame/image"][1])
    assert 0 <= data[1].actions["aim"].min() <= data[1].actions["aim"].max() <= np.float32(0.1)
    assert next(iter(data.storage.get_episode_metadata([4])))["seed"] == batches[1].info["seed"][1]


def test_what_minaris_own_collector_wrote_is_what_a_batcher_gives():
    pytest.importorskip("jax")
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=9), record_infos=True)
    for seed in (3, 4, 5, 6, 7, 2**64 - 1):
        done = env.reset(seed=seed) is None
        while not done:
            done = any(env.step(0)[2:4])
    env.create_dataset("tests/poles-v0")
    parts = list(from_minari("tests/poles-v0", 5))
    assert [part.info["seed"].tolist() for part in parts] == [[3, 4, 5, 6, 7], [-1]]
    with EpisodeBatcher(Does(), "CartPole-v1", n_workers=0, max_episode_steps=9) as batcher:
        expected, batch = batcher.collect(5, seeds=range(3, 8)), parts[0]
    assert TemporalDictTensor(batch, batch.lengths) == TemporalDictTensor(expected, batch.lengths)
    agent = ActorCritic(*env_spaces("CartPole-v1"))
    assert replay(agent, batch, bootstrap=True)["_value"].shape == batch["_reward"].shape
    assert discounted_returns(batch, 1.0)[:, 0].equal(batch.lengths.float())
    assert NStep(3, 0.9).push(batch).n_elems() == batch.lengths.sum()


def test_what_cannot_be_written_makes_nothing_and_overwrites_nothing(tmp_path):
    with SegmentBatcher(Does(), "CartPole-v1", n_envs=1, n_timesteps=3, n_workers=0) as batcher:
        segments = batcher.collect()
    with EpisodeBatcher(Does(), "CartPole-v1", n_workers=0) as batcher:
        episodes = batcher.collect(2)
    for arguments, message in [
        ((segments, "a-v0", "CartPole-v1"), "not one whole episode"),
        ((episodes, "a-v0", "Acrobot-v1"), "env that the batcher was given"),
        ((episodes, "../a-v0", "CartPole-v1"), "name with a version"),
        (([], "a-v0", "CartPole-v1"), "no episode"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_minari(*arguments)
    assert not [path for path in tmp_path.rglob("*") if path.name != "sets"]
    assert to_minari(episodes, "a-v0", "CartPole-v1").env_spec.id == "CartPole-v1"
    with pytest.raises(FileExistsError, match="never overwritten"):
        to_minari(episodes[:1], "a-v0", "CartPole-v1")
    assert torch.equal(next(from_minari("a-v0"))["frame"], episodes["frame"])


def counted(env=Counter, agent=None, **request):
    with EpisodeBatcher(agent or Counting(), env, n_workers=0, seed=0) as batcher:
        return batcher.collect(2, {"start": [10.0, 20.0]}, **request)


def test_a_data_set_that_a_release_wrote_loads(tmp_path):
    shutil.copytree(ROOT / "tests/samples/minari", tmp_path / "sets")
    (batch,) = from_minari("counted-v0")
    assert batch["count"].tolist() == [[10, 0], [20, 21]]
    assert batch.info["env_info/length"].tolist() == [1, 2]
    assert batch.info["agent_state/count"].tolist() == [10, 20]


def test_an_interrupted_call_leaves_no_data_set_and_can_be_repeated(tmp_path):
    batch, sets = counted(), tmp_path / "sets"

    def interrupted():
        yield batch
        assert not minari.list_local_datasets()
        shutil.copytree(sets, tmp_path / "killed")  # what a kill would leave
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        to_minari(interrupted(), "tests/a-v0", Counter)
    with pytest.raises(TypeError, match="autor"):
        to_minari(batch, "tests/a-v0", Counter, autor="A. Typo")
    with pytest.raises(ValueError, match="data_format is 'arrow'"):
        to_minari(batch, "tests/a-v0", Counter, data_format="arrow")
    assert not list(sets.iterdir())
    shutil.copytree(tmp_path / "killed", sets, dirs_exist_ok=True)
    assert to_minari([batch[:0], batch], "tests/a-v0", Counter).id == "tests/a-v0"
    assert list(minari.list_local_datasets()) == ["tests/a-v0"]
    assert [path.name for path in sets.iterdir()] == minari.namespace.list_local_namespaces()


@pytest.mark.parametrize(
    ("registration", "recovers"),
    [
        ({"entry_point": Counter, "vector_entry_point": lambda: None}, True),
        ({"entry_point": lambda: Counter()}, False),
        ({"entry_point": Counter, "kwargs": {"length": np.int64(2)}}, False),
    ],
)
def test_an_id_is_recorded_however_it_was_registered(monkeypatch, registration, recovers):
    env = "tests/Registered-v0"
    monkeypatch.setitem(gym.registry, env, gym.envs.registration.EnvSpec(env, **registration))
    batch = counted(env)
    data = to_minari(batch, "a-v0", env, eval_env=env if recovers else None, ref_min_score=-1.0)
    assert data.env_spec.id == env and list(from_minari(data)) == [batch]
    assert data.storage.metadata["ref_min_score"] == -1
    assert gym.spec(env).entry_point is registration["entry_point"]
    if recovers:
        assert type(data.recover_environment().unwrapped) is Counter


class LargeState(Counting):
    def initial_state(self, agent_info, n):
        return {"memory": torch.rand(n, 100, 200)}  # a batch keeps only a random one

    def forward(self, state, observation, agent_info):
        return {"action": torch.zeros(len(state["memory"]), dtype=torch.int64)}, state


def test_a_large_state_and_a_large_env_info_make_the_round_trip():
    batch = counted(agent=LargeState(), env_info={"maze": torch.arange(200_000).view(2, -1)})
    assert batch.info["agent_state/memory"].shape == (2, 100, 200)
    assert list(from_minari(to_minari(batch, "a-v0", Counter))) == [batch]


def test_minari_gets_the_seed_that_the_environment_got():
    batch = counted(env_seeds=[4, 4])
    dataset = to_minari(batch, "a-v0", Counter)
    assert [each["seed"] for each in dataset.storage.get_episode_metadata([0, 1])] == [4, 4]
    assert list(from_minari(dataset)) == [batch]


class WithText(Counter):
    observation_space = spaces.Dict(
        mission=spaces.Text(9), pair=spaces.Tuple([spaces.Text(9), spaces.Discrete(9)])
    )

    def frame(self):
        return {"mission": "go", "pair": ("left", self.t)}

    def info(self):
        return {"hint": "up"}


def test_reset_options_are_env_info_and_text_is_left_out():
    pytest.importorskip("jax")
    env = minari.DataCollector(WithText(), record_infos=True)
    goals = [{"length": 2, "goal": {"x": [0.5, i]}, "level": "hard"} for i in range(2)]
    for options in [*goals, {"minari_autoseed": False}, {"length": 1}]:
        done = env.reset(options=options) is None
        while not done:
            done = any(env.step(0)[2:4])
    first, bare, last = from_minari(env.create_dataset("told-v0"))
    assert set(first.info) == {"env_info/length", "env_info/goal/x", "seed"} and not bare.info
    assert first.info["env_info/goal/x"].tolist() == [[0.5, 0], [0.5, 1]]
    assert last.info["env_info/length"].tolist() == [1]
    assert [key for key in first if key.startswith("frame")] == ["frame/pair/1"]
    assert first["_frame/pair/1"].tolist() == [[1, 2], [1, 2]]
    with pytest.raises(ValueError, match='"hint", which holds no numbers'):
        list(from_minari("told-v0", info_keys=["hint"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((2, 2))}, "last observation is missing"),
        ({"observations": np.zeros(6)}, r"shape \[6\]"),
        ({"actions": [0, 0, 0]}, r'"action" of shape \[3\]'),
        ({"terminations": [True]}, "1 terminations"),
    ],
)
def test_an_incomplete_episode_is_named_and_can_be_left_out(change, message):
    whole = {"observations": np.zeros((3, 2)), "actions": [0, 1], "rewards": [1, 1]}
    whole |= {"terminations": [False, True], "truncations": [False, False]}
    episodes = [minari.data_collector.EpisodeBuffer(**whole | changes) for changes in ({}, change)]
    data = minari.create_dataset_from_buffers("a-v0", episodes, Counter())
    with pytest.raises(ValueError, match=f"Episode 1 has .*{message}"):
        list(from_minari(data))
    assert next(from_minari(data.filter_episodes(lambda episode: episode.id != 1))).n_elems() == 1
