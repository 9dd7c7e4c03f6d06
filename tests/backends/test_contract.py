"""What every back end promises, with eager and with compiled agents."""

import contextlib
import os
import random
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, TemporalDictTensor, WorkerError
from tests.helpers import (
    Counter,
    Counting,
    Does,
    Recurrent,
    Versioned,
    close,
    counter,
    eventually,
    fails_at,
    posix,
)

RAY = pytest.param("ray", marks=pytest.mark.ray)
workers = pytest.mark.parametrize("backend", ["process", "thread", RAY], indirect=True)


def test_a_request_uses_the_last_update_in_full_and_its_batch_is_never_overwritten(backend):
    agent, expected, version = Versioned(500_000), [], 0
    with SegmentBatcher(
        agent, Counter, n_envs=3, n_timesteps=20, max_pending=3, **backend
    ) as batcher:
        first = batcher.collect()
        copy = first.clone()
        for turn in range(40):
            for _ in range(turn % 4):
                version += 1
                with torch.inference_mode(version == 1):
                    batcher.update(agent.holding(version))
            agent.holding(-1)
            batcher.execute()
            expected.append(version)
            if len(expected) == 3:
                batch, wanted = batcher.get(), expected.pop(0)
                assert (batch["ends"] == wanted).all()
                assert (batch.info["policy_version"] == wanted).all()
    assert first == copy and not first["ends"].any()


def test_a_seed_gives_the_same_episodes_as_with_processes_whatever_the_timing(backend, mode):
    def play(**settings):
        env = counter(
            on_step=lambda self, action: time.sleep(random.SystemRandom().random() / 2000),
            frame=lambda self: self.np_random.random(2, np.float32),
        )
        with SegmentBatcher(agent, env, n_envs=5, n_timesteps=7, **settings) as batcher:
            pieces = TemporalDictTensor.cat([batcher.collect(), batcher.collect()])
        with EpisodeBatcher(agent, env, n_envs=5, **settings) as batcher:
            return pieces, batcher.collect(9, env_info={"length": [5, 1, 9] * 3})

    agent = Recurrent(2)
    ours, expected = play(seed=0, **backend), play(seed=0, backend="process", **mode)
    # With n_workers=0 the batch size differs, so floats are rounded differently.
    assert ours == expected or "n_workers" in backend
    for one, other, other_seed in zip(ours, expected, play(seed=1, n_workers=0), strict=True):
        for key in other:
            close(one[key], other[key])
        assert not torch.isin(one["frame"][one.mask()], other_seed["frame"]).any()


def test_without_autoreset_finished_environments_leave(backend):
    settings = {"n_envs": 3, "n_timesteps": 4, "autoreset": False, "max_pending": 2}
    with SegmentBatcher(Counting(), Counter, **settings, **backend) as batcher:
        for _ in range(2):
            batcher.reset(env_info={"length": [2, 9, 4]})
            assert batcher.n_running == 3
            batch = batcher.collect()
            assert (batch.lengths.tolist(), batcher.n_running) == ([2, 4, 4], 1)
            assert not any(tensor[0, 2:].any() for tensor in batch.values())
            batch = batcher.collect()
            assert batch.info["env_index"].tolist() == [1]
            assert batch.info["agent_state/count"].tolist() == [4]
            batcher.execute()
            batcher.execute()
            last, empty = batcher.get(), batcher.get()
            assert (last["frame"].shape, empty["frame"].shape) == ((1, 1, 2), (0, 0, 2))
            with pytest.raises(RuntimeError, match="Call reset"):
                batcher.execute()


def test_exactly_the_episodes_asked_for_in_order_however_large_and_without_blocking(backend):
    agent, lengths = Versioned(), [300, 1, 2, 70, 3]
    space = gym.spaces.Box(0, 255, (100, 100), np.uint8)
    env = counter(observation_space=space, frame=lambda s: np.full((100, 100), s.t % 256, np.uint8))
    with EpisodeBatcher(agent, env, n_envs=4, **backend) as batcher:
        for version in range(2):
            batcher.execute(5, env_info={"length": lengths})
            while (batch := batcher.get(blocking=False)) is None:
                time.sleep(0.01)
            assert batch.mask().sum(1).tolist() == batch["_reward"].sum(1).tolist() == lengths
            assert (batch["_frame"] == batch["_episode_length"][..., None, None] % 256).all()
            assert batch.info["policy_version"].tolist() == [version] * 5
            batcher.update(agent.state_dict())
        assert batcher.collect(2, env_info={"length": [1, 100]})["_reward"].sum(1).mean() == 50.5
        assert batcher.collect(1).lengths.tolist() == [3]


def test_each_worker_acts_with_its_own_copy_in_eval_mode_and_the_caller_is_left_alone(backend):
    class Introspective(Recurrent):
        calls = 0

        def forward(self, state, observation, agent_info):
            assert not self.training and not torch.is_grad_enabled()
            self.calls += not backend["compile"]  # a compiled agent may not change
            output, state = super().forward(state, observation, agent_info)
            return output | {"calls": torch.full_like(output["action"], self.calls)}, state

    def caller_state():
        generators = torch.get_rng_state(), np.random.get_state()[1]
        return [
            *(state.tolist() for state in generators),
            random.getstate(),
            torch.get_num_threads(),
        ]

    agent = Introspective()
    agent.cached = torch.ones(1, requires_grad=True) * 2  # a plain deepcopy raises on this
    torch.set_num_threads(2)
    try:
        before = caller_state()
        with SegmentBatcher(agent, "CartPole-v1", n_envs=2, n_timesteps=3, **backend) as batcher:
            assert (
                batcher.collect()["calls"].tolist()
                == [[0, 0, 0] if backend["compile"] else [1, 2, 3]] * 2
            )
        assert caller_state() == before
    finally:
        torch.set_num_threads(1)
    assert agent.training and agent.calls == 0


@pytest.mark.parametrize(
    ("backend", "seed", "n_envs", "n_threads"),
    [("process", 0, 4, 1), ("process", None, 4, 2), pytest.param("ray", 0, 2, 1, marks=RAY.marks)],
    indirect=["backend"],
)
def test_every_rng_differs_between_processes_and_episodes(backend, seed, n_envs, n_threads):
    def draws(self):
        sources = self.np_random.random(), np.random.rand(), random.random(), torch.rand(()).item()
        return np.array([*sources, torch.get_num_threads(), os.getpid()])

    env = counter(1, frame=draws, observation_space=gym.spaces.Box(0, 2**32, (6,), np.float64))
    settings = {"n_envs": n_envs, "n_workers": 9, "seed": seed, "n_threads": n_threads}
    with SegmentBatcher(Does(), env, n_timesteps=3, **settings, **backend) as batcher:
        frames = batcher.collect()["frame"]
    assert frames[..., :4].unique().numel() == n_envs * 3 * 4
    assert (frames[..., 4] == n_threads).all() and frames[..., 5].unique().numel() == n_envs


def waits_for(file):
    def wait(self, action):
        file.with_name("waiting").touch()
        while not file.exists():
            time.sleep(0.005)

    return wait


@workers
def test_calls_return_while_a_worker_is_busy_and_a_late_collect_is_dropped(backend, tmp_path):
    agent, env = Versioned(), counter(1, on_step=waits_for(tmp_path / "go"))
    with EpisodeBatcher(agent, env, n_workers=1, max_pending=3, **backend) as batcher:
        for _ in range(3):
            batcher.execute(2, {"large": torch.ones(2, 10**6)})
            batcher.update(agent.state_dict())
        assert batcher.get(blocking=False) is None
        with pytest.raises(TimeoutError, match="worker 0"):
            batcher.get(timeout=0.05)
        (tmp_path / "go").touch()
        assert [batcher.get(timeout=60).info["policy_version"][0] for _ in range(3)] == [0, 1, 2]
        with pytest.raises(TimeoutError):
            batcher.collect(1, env_info={"length": 10**9}, timeout=0.05)
        assert batcher.collect(2, timeout=30).lengths.tolist() == [1, 1]


@workers
def test_close_returns_although_an_environment_is_stuck(backend, tmp_path):
    env = counter(on_step=waits_for(tmp_path / "go"))
    batcher = EpisodeBatcher(Does(), env, n_workers=1, **backend)
    batcher.execute(1)
    assert eventually(
        lambda: batcher.get(blocking=False) is None and (tmp_path / "waiting").exists()
    )
    threads = backend["backend"] == "thread"
    with pytest.warns(match=r"\[0\] are stuck") if threads else contextlib.nullcontext():
        batcher.close()
    if threads:
        (tmp_path / "go").touch()


def test_close_abandons_pending_requests_and_closes_the_environments(backend, tmp_path):
    env = counter(10**9, close=lambda self: (tmp_path / f"{os.getpid()}-{id(self)}").touch())
    batcher = EpisodeBatcher(Does(), env, n_envs=3, max_pending=2, **backend)
    batcher.execute(3)
    batcher.execute(3)
    del batcher  # this closes it, as `close` does
    assert len(list(tmp_path.iterdir())) == 3


@posix
def test_ctrl_c_at_any_moment_never_gives_a_wrong_step(backend):
    agent, rng = Versioned(), random.Random(0)
    with SegmentBatcher(agent, counter(7), n_envs=3, n_timesteps=3, **backend) as batcher:
        for _ in range(150):
            timer = threading.Timer(rng.random() / 300, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while True:
                    batcher.update(agent.holding(batcher.policy_version + 1))
                    batcher.collect()
            batch = batcher.collect()
            assert (batch["_frame"] - batch["frame"] == torch.tensor([0, 1])).all()
            assert batch["_episode_length"].equal(batch["_frame"][..., 1].long())
            assert (batch["ends"] == batcher.policy_version).all()


def boom():
    raise ValueError("boom")


@workers
@pytest.mark.parametrize(
    ("moment", "fault", "message"),
    [
        ("start", boom, r"(?s)ValueError: boom.*Traceback.*in boom"),
        ("reset", sys.exit, "SystemExit"),
        ("step", boom, r"(?s)ValueError: boom.*Traceback.*in boom"),
    ],
    ids=["start", "reset", "step"],
)
def test_an_exception_is_reported_and_closes_the_batcher(backend, moment, fault, message):
    with pytest.raises(WorkerError, match=message) as caught:
        env = fails_at(moment, fault)
        batcher = SegmentBatcher(Does(), env, n_envs=4, n_timesteps=5, **backend)
        batcher.reset(env_info={"doomed": [0, 0, 0, 1]})
        batcher.collect(timeout=30)
    if moment != "start":
        assert str(caught.value).startswith("worker 1 (environments 2-3")
        assert "in environment 3" in str(caught.value)
        with pytest.raises(RuntimeError, match="closed by an earlier WorkerError"):
            batcher.execute()


def fails_once(flag, fault=boom):
    """An env whose worker fails at the third step of a `doomed` episode, if `flag` exists."""

    def on_step(self, action):
        if self.t == 3 and self.options["doomed"] and flag.exists():
            flag.unlink()
            fault()

    return counter(20, on_step=on_step, frame=lambda s: [s.np_random_seed % 2**20, s.t])


@workers
def test_lost_episodes_are_played_again_as_they_would_have_been(backend, tmp_path):
    env, agent = fails_once(tmp_path / "flag"), Recurrent(2)
    with EpisodeBatcher(agent, env, n_envs=4, max_restarts=1, **backend) as batcher:
        undisturbed = batcher.collect(7, env_info={"doomed": [0] * 6 + [1]}, seeds=range(7))
        (tmp_path / "flag").touch()
        batcher.reexecute()
        with pytest.warns(RuntimeWarning, match="Restart 1 of 1.*worker 0.*boom"):
            assert batcher.get() == undisturbed
        (tmp_path / "flag").touch()
        batcher.reexecute()
        with pytest.raises(WorkerError, match="max_restarts=1 is used up"):
            batcher.get()


@workers
def test_lost_segments_restart_with_each_requests_own_weights(backend, tmp_path):
    threads = backend["backend"] == "thread"
    agent = Versioned()
    makers = [fails_once(tmp_path / "flag", boom if threads else lambda: os._exit(1))]
    (tmp_path / "flag").touch()
    settings = {"n_envs": 2, "n_timesteps": 2, "max_pending": 3, "max_restarts": 1}
    with SegmentBatcher(agent, lambda: makers[0](), **settings, **backend) as batcher:
        if not threads:
            makers.clear()  # a replacement gets what the first worker got
        batcher.reset(env_info={"doomed": [0, 1]})
        batcher.update(agent.holding(1))
        # Collect this batch first: on Ray, a reply that is still in transit is lost with its actor.
        batches = [batcher.collect()]
        for version in (2, 3):
            batcher.update(agent.holding(version))
            batcher.execute()
        batcher.update(agent.holding(4))
        with pytest.warns(RuntimeWarning, match="Restart 1 of 1.*worker 1"):
            batches += [batcher.get(), batcher.get()]
        batches.append(batcher.collect())
    assert [batch["ends"].unique().tolist() for batch in batches] == [[1], [2], [3], [4]]
    assert [b["frame"][:, 0, 1].tolist() for b in batches] == [[0, 0], [2, 0], [4, 2], [6, 4]]
    for batch in batches:
        assert batch["episode_start"].equal(batch["frame"][..., 1] == 0)
    assert batches[0]["frame"][1, 0, 0] != batches[1]["frame"][1, 0, 0]  # a new seed


@workers
def test_after_a_restart_without_autoreset_finished_rows_stay_finished(backend, tmp_path):
    (tmp_path / "flag").touch()
    settings = {"n_envs": 2, "n_timesteps": 2, "n_workers": 1, "max_pending": 2, "max_restarts": 1}
    env = fails_once(tmp_path / "flag")
    with SegmentBatcher(Counting(), env, autoreset=False, **settings, **backend) as batcher:
        batcher.reset(env_info={"doomed": 1, "length": [1, 9]})
        batcher.execute()
        batcher.execute()
        batcher.get()
        with pytest.warns(RuntimeWarning):
            batch = batcher.get()
    assert batch.info["env_index"].tolist() == [1] and batch["count"].tolist() == [[0, 1]]


def test_a_new_batcher_resumes_from_a_saved_state(backend):
    agent, settings = Recurrent(), {"n_envs": 3, "n_timesteps": 30}
    with SegmentBatcher(agent, "CartPole-v1", **settings, **backend) as batcher:
        batcher.collect()
        state, expected = batcher.state_dict(), batcher.collect()
    with SegmentBatcher(agent, "CartPole-v1", **settings, **backend) as batcher:
        batcher.load_state_dict(state)
        assert batcher.collect() == expected
