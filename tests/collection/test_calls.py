"""The methods of the two batchers, and the errors that they raise."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher
from tests.helpers import Counter, Counting, Does, Recurrent, Versioned, close, counter


def segments(agent=None, env=Counter, **settings):
    settings = {"n_envs": 3, "n_timesteps": 4, "n_workers": 0} | settings
    return SegmentBatcher(agent or Does(), env, **settings)


def episodes(agent=None, env=Counter, **settings):
    return EpisodeBatcher(agent or Does(), env, **{"n_envs": 2, "n_workers": 0} | settings)


@pytest.mark.parametrize("terminates", [True, False])
def test_every_key_of_a_segment_by_hand(terminates):
    agent = Does(lambda o, _: {"action": torch.ones(o.n_elems()).long(), "echo": o["frame"]})
    with segments(agent, counter(3, terminates)) as batcher:
        first, second = batcher.collect(), batcher.collect()
    frames, ends = [[1, 0], [1, 1], [1, 2], [2, 0]], [False, False, True, False]
    assert {key: tensor[0].tolist() for key, tensor in first.items()} == {
        "frame": frames,
        "echo": frames,
        "reward": [0, 1, 1, 0],
        "last_action": [0, 1, 1, 0],
        "episode_start": [True, False, False, True],
        "action": [1, 1, 1, 1],
        "_frame": [[1, 1], [1, 2], [1, 3], [2, 1]],
        "_reward": [1, 1, 1, 1],
        "_terminated": ends if terminates else [False] * 4,
        "_truncated": [False] * 4 if terminates else ends,
        "_done": ends,
        "_episode_return": [1, 2, 3, 1],
        "_episode_length": [1, 2, 3, 1],
    }
    assert second["_episode_return"][second["_done"]].tolist() == [3, 3, 3]
    assert {k: v.tolist() for k, v in first.info.items()} == {
        "env_index": [0, 1, 2],
        "policy_version": [0, 0, 0],
    }
    assert first["_reward"].dtype == first["_episode_return"].dtype == torch.float32


def test_agent_info_applies_from_a_requests_first_step_and_env_info_at_every_reset():
    with segments(Counting()) as batcher:
        given = torch.tensor([10.0, 20, 30])
        batcher.reset({"start": given}, {"length": 2})
        given.zero_()
        assert batcher.collect()["count"][1].tolist() == [20, 21, 20, 21]
        assert batcher.collect({"start": 5.0})["count"][1].tolist() == [5, 6, 5, 6]
        batcher.reset()
        batch = batcher.collect()
    assert batch.info["agent_info/start"].tolist() == [5, 5, 5]
    assert batch["count"][1].tolist() == [5, 6, 5, 6] and batch["count"].dtype == torch.float32


def test_each_step_has_the_env_info_of_its_own_episode():
    env = counter(frame=lambda self: np.full(2, self.options["goal"]))
    with segments(env=env, n_envs=2, n_timesteps=2, n_workers=2, backend="thread") as batcher:
        goals = [1, 2, 3, [4, 3], 5.5]
        batches = [batcher.collect(env_info={"goal": goal, "length": [3, 5]}) for goal in goals]
    assert [batch["env_info/goal"].tolist() for batch in batches] == [
        [[1, 1], [1, 1]],
        [[1, 2], [1, 1]],
        [[2, 2], [1, 3]],
        [[3, 3], [3, 3]],  # the first row was reset at the end of the request before
        [[3, 5.5], [3, 3]],
    ]
    for batch in batches:
        assert batch["env_info/goal"].float().equal(batch["frame"][..., 0])
        assert batch.info["env_info/goal"].equal(batch["env_info/goal"][:, 0])


def test_env_info_may_gain_and_lose_keys_but_keeps_its_shapes():
    with segments(n_envs=1) as batcher:
        batcher.collect(env_info={"old": [[1, 2]]})
        with pytest.raises(ValueError, match=r"shape \[3\].*begun with \[2\].*reset"):
            batcher.execute(env_info={"old": [[1, 2, 3]]})
        batch = batcher.collect(env_info={"new": 7})
        assert batch["env_info/old"][0].tolist() == [[1, 2], [1, 2], [0, 0], [0, 0]]
        assert batch["env_info/new"][0].tolist() == [0, 0, 7, 7]
        assert batch["env_info/new?"][0].tolist() == [False, False, True, True]
        assert batch["env_info/old?"].equal(~batch["env_info/new?"])
        batcher.reset(env_info={"old": [[1, 2, 3]]})
        assert [key for key in batcher.collect() if "env_info" in key] == ["env_info/old"]


def test_env_info_arrives_exactly():
    seen = []
    with episodes(env=counter(on_reset=lambda self: seen.append(self.options))) as batcher:
        batcher.collect(1, env_info={"rate": 0.1, "goal": [[1, 2]]})
    assert seen[0]["rate"] == 0.1 and seen[0]["goal"].tolist() == [1, 2]


def test_reexecute_gives_new_episodes_unless_seeds_were_given():
    with episodes(Recurrent(), "CartPole-v1", seed=0) as batcher:
        first = batcher.collect(3, {"tag": [1, 2, 3]})
        batcher.reexecute()
        second = batcher.get()
        assert second.info["agent_info/tag"].tolist() == [1, 2, 3]
        assert not set(first.info["seed"].tolist()) & set(second.info["seed"].tolist())
        named = batcher.collect(3, seeds=first.info["seed"])
        batcher.reexecute()
        assert batcher.get() == named and named["action"].equal(first["action"])
    env = gym.make("CartPole-v1")
    env.reset(seed=first.info["seed"][2].item())
    stepped = [env.step(action)[0] for action in first["action"][2, : first.lengths[2]].tolist()]
    close(first["_frame"][2, : first.lengths[2]], np.stack(stepped), 0)


@pytest.mark.parametrize(
    ("env", "limit"), [("Pendulum-v1", 250), (lambda: gym.make("Pendulum-v1"), 7)]
)
def test_max_episode_steps(env, limit):
    agent = Does(lambda o, _: {"action": torch.zeros(o.n_elems(), 1)})
    with episodes(agent, env, max_episode_steps=np.int64(limit)) as batcher:
        batch = batcher.collect(1)
    assert batch.lengths == limit and batch.last_step()["_truncated"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPol-v1"}, "Unknown environment id.*CartPole"),
        ({"env": "nowhere:Env-v0"}, "No module named 'nowhere'"),
        ({"env": Counter()}, "function that makes one"),
        ({"agent": Does}, r"MyAgent\(\), not MyAgent"),
        ({"n_envs": 0}, "n_envs is 0"),
        ({"n_timesteps": 2.5}, "n_timesteps is 2.5"),
        ({"n_workers": -1}, "n_workers is -1"),
        ({"seed": -1}, "seed is -1"),
        ({"backend": "mpi"}, "'mpi'"),
        ({"info_keys": ["reward"]}, '"reward".*reserves'),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        segments(**settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.get(), "Call execute first"),
        (lambda b: b.reexecute(), "no request to repeat"),
        (lambda b: b.execute(0), "n_episodes is 0"),
        (lambda b: b.execute(16, {"epsilon": [0.1] * 8}), r'\["epsilon"\] has 8 rows, but 16 ep'),
        (lambda b: b.collect(2, {"level": "hard"}), "Only env_info may hold text"),
        (lambda b: b.execute(2, seeds=[1]), "seeds has 1 values"),
        (lambda b: b.execute(1, seeds=[-1]), r"seeds\[0\] is -1"),
        (lambda b: b.collect(1, timeout=-1), "timeout is -1"),
        (lambda b: b.update([1.0]), "state_dict"),
        (lambda b: b.update({"weight": torch.ones(1)}), r"missing \['buffer'\]"),
        (lambda b: b.update(Versioned(2).holding(1)), r'"weight" has shape \[2\].*\[1\]'),
    ],
)
def test_a_bad_call_loses_nothing(call, message):
    with episodes(Versioned()) as batcher:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call(batcher)
        batch = batcher.collect(1)
    assert not batch["ends"].any() and batch.info["policy_version"] == 0


def test_calls_in_the_wrong_order_raise():
    with segments() as batcher:
        batcher.execute()
        for call in (batcher.execute, batcher.collect, batcher.reset):
            with pytest.raises(RuntimeError, match="Call get first"):
                call()
        assert batcher.get(blocking=False).n_elems() == 3
    batcher.close()
    for call in (batcher.execute, batcher.get, batcher.collect, batcher.reset):
        with pytest.raises(RuntimeError, match="was closed"):
            call()
