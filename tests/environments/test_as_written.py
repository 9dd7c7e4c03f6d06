"""Environments with the quirks of real user code, and seeding that must cover all of them."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from batchers import EpisodeBatcher, SegmentBatcher, VectorEnvs, WorkerError
from tests.helpers import Counter, Does, counter, eventually, linux, posix, script


def collect(env, n_workers=0, seed=0, n_timesteps=7, **settings):
    sizes = {"n_envs": 4, "n_timesteps": n_timesteps, "n_workers": n_workers}
    with SegmentBatcher(Does(), env, seed=seed, **sizes, **settings) as batcher:
        return batcher.collect()


class Samples(Counter):
    observation_space = gym.spaces.Dict(a=gym.spaces.Box(0, 1), b=gym.spaces.Discrete(10**6))

    def frame(self):
        return self.observation_space.sample()


@pytest.mark.parametrize("env", [Samples, VectorEnvs(lambda n: SyncVectorEnv([Samples] * n))])
def test_the_seed_decides_what_a_space_samples(env):
    first = collect(env)
    assert first == collect(env) != collect(env, seed=1)
    assert len(first["frame/b"].unique()) == 4 * 7
    assert isinstance(env, VectorEnvs) or first == collect(env, n_workers=2)


@pytest.mark.filterwarnings("error")
def test_a_saved_batcher_samples_its_spaces_as_it_would_have():
    settings = {"n_envs": 2, "n_timesteps": 7, "n_workers": 0}
    with SegmentBatcher(Does(), Samples, **settings) as first:
        first.collect()
        with SegmentBatcher(Does(), Samples, **settings) as second:
            second.load_state_dict(first.state_dict())
            assert first.collect() == second.collect()


def test_envpool_without_a_seed_is_refused():
    pool = type("Pool", (SyncVectorEnv,), {"__module__": "envpool.python"})
    with pytest.raises(
        ValueError, match=r"every worker would play the same episodes.*lambda n, seed"
    ):
        collect(VectorEnvs(lambda n: pool([Counter] * n)))


class NoOptions(Counter):
    def reset(self, seed=0):
        return super().reset(seed=seed)


class WrapperWithoutOptions(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset(seed=seed)


gym.register("tests/NoOptions-v0", NoOptions, max_episode_steps=9)


@pytest.mark.parametrize(
    "env", [NoOptions, "tests/NoOptions-v0", lambda: WrapperWithoutOptions(NoOptions())]
)
def test_a_reset_without_options_runs_until_it_is_given_some(env):
    assert collect(env, max_episode_steps=9) == collect(Counter)
    with (
        EpisodeBatcher(Does(), env, n_envs=1, n_workers=0) as batcher,
        pytest.raises(TypeError, match=r"env_info gives \['length'\].*options=None"),
    ):
        batcher.collect(1, env_info={"length": 2})


def test_a_scalar_fits_a_box_of_one_number():
    env = counter(observation_space=gym.spaces.Box(0, 9, (1,)), frame=lambda self: self.t)
    assert collect(env)["frame"][0].tolist() == [[0], [1], [2], [0], [1], [2], [0]]


class Reuses(Counter):
    def frame(self):
        array = self.__dict__.setdefault("array", np.zeros(2, np.float32))
        array[:] = 0, self.t
        return array


class ReusesInfo(Counter):
    def info(self):
        info = self.__dict__.setdefault("reused", {})
        info["t"] = self.t
        return info


def same_step(kind, env):
    return VectorEnvs(lambda n: kind([env] * n, autoreset_mode=AutoresetMode.SAME_STEP))


@pytest.mark.filterwarnings("error")
def test_a_reused_array_keeps_its_final_observation_under_same_step():
    assert collect(same_step(SyncVectorEnv, Reuses))["_frame"][0, :4, 1].tolist() == [1, 2, 3, 1]
    batch = collect(same_step(SyncVectorEnv, ReusesInfo), info_keys=["t"])
    assert batch["_t"][0, :4].tolist() == [1, 2, 3, 1]


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("env", "what"), [(Reuses, "observation"), (ReusesInfo, "info")])
def test_a_reused_array_raises_in_an_async_vector_env(env, what):
    with pytest.raises(ValueError, match=f"reuse the memory of their {what}.*return copies"):
        collect(same_step(AsyncVectorEnv, env), info_keys=["t"] * (what == "info"))


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_episode_may_end_where_the_next_one_starts():
    env = counter(frame=lambda self: np.array([0, self.t % 3], np.float32))
    for kind in (AsyncVectorEnv, ByHand):
        assert collect(same_step(kind, env))["_frame"][0, :4, 1].tolist() == [1, 2, 0, 1]


class ByHand(gym.vector.VectorEnv):
    def __init__(self, makers, autoreset_mode):
        self.envs, self.num_envs = [make() for make in makers], len(makers)
        self.single_observation_space = Counter.observation_space
        self.single_action_space = Counter.action_space
        self.metadata = {"autoreset_mode": autoreset_mode}

    def reset(self, seed=None):
        return np.stack([env.reset()[0] for env in self.envs]), {}

    def step(self, actions):
        frames, rewards, ends, cuts, _ = zip(*map(Counter.step, self.envs, actions), strict=True)
        if not ends[0]:
            return np.stack(frames), rewards, ends, cuts, {}
        return self.reset()[0], rewards, ends, cuts, {"final_obs": np.fromiter(frames, object)}


def test_a_reused_array_is_refused_in_any_other_vector_environment():
    with pytest.raises(ValueError, match="reuse the memory of their observation"):
        collect(same_step(ByHand, Reuses))


@posix
@pytest.mark.parametrize("how", ["exec", "fork"])
def test_an_environments_own_child_takes_sigint(how):
    def stop_a_child(self):
        if how == "exec":
            child = subprocess.Popen(["sleep", "5"])
            child.send_signal(signal.SIGINT)
            assert child.wait() == -signal.SIGINT
        else:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            child.start()
            time.sleep(0.2)
            os.kill(child.pid, signal.SIGINT)
            child.join()
            assert child.exitcode != 0

    with EpisodeBatcher(Does(), counter(on_reset=stop_a_child), n_envs=1) as batcher:
        assert batcher.collect(1).lengths.tolist() == [3]


@linux
@pytest.mark.course
def test_a_caller_that_is_terminated_has_its_environments_closed(tmp_path):
    code = """
        env = counter(close=lambda self: open("closed", "w").close())
        batcher = SegmentBatcher(Does(), env, n_envs=1, n_timesteps=1)
        print("ready")
        time.sleep(60)
        """
    with script(tmp_path, code) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert eventually((tmp_path / "closed").exists)


@linux
@pytest.mark.course
def test_an_async_vector_env_under_forkserver_leaves_no_semaphore():
    before = set(os.listdir("/dev/shm"))
    make = [lambda: gym.make("CartPole-v1")]
    collect(VectorEnvs(lambda n: AsyncVectorEnv(make * n, context="forkserver")), n_workers=1)
    assert eventually(lambda: not {n for n in set(os.listdir("/dev/shm")) - before if "sem." in n})


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, AsyncVectorEnv])
def test_a_worker_frees_its_vector_env_before_it_exits(kind, tmp_path):
    def make(n):
        env = kind([lambda: gym.make("CartPole-v1")] * n)
        weakref.finalize(env, (tmp_path / "freed").touch)  # as a named semaphore is removed
        return env

    collect(VectorEnvs(make), n_workers=1)
    assert (tmp_path / "freed").exists()


def test_a_long_wait_without_a_timeout_names_the_worker_once(monkeypatch):
    monkeypatch.setattr("batchers.collection.dispatcher.PATIENCE", 0.05)
    slow = counter(on_step=lambda self, action: time.sleep(0.2))
    with SegmentBatcher(Does(), slow, n_envs=1, n_timesteps=1) as batcher:
        with pytest.warns(RuntimeWarning, match="Still waiting for worker 0") as caught:
            frames = [batcher.collect()["frame"][0, 0, 1] for _ in range(2)]
        assert len(caught) == 1 and torch.stack(frames).tolist() == [0, 1]


@posix
def test_a_worker_that_is_terminated_alone_is_reported():
    dies = counter(on_step=lambda self, action: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(WorkerError, match="SIGTERM"):
        collect(dies, n_workers=1)
