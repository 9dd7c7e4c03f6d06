"""Batches, weights and seeds, with real processes."""

import random
import time

import numpy as np
import psutil
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, TemporalDictTensor
from batchers.collection.seeds import Seeds
from batchers.distributions import rand
from tests.helpers import Counter, Does, Recurrent, Versioned, close, counter, pids


def test_a_batch_is_never_overwritten_and_weights_are_those_of_the_last_update():
    agent = Versioned()
    with SegmentBatcher(agent, Counter, n_envs=3, n_timesteps=2) as batcher:
        first = batcher.collect()
        copy = first.clone()
        with torch.inference_mode():
            batcher.update(agent.holding(1))
        batcher.update(agent.holding(1))
        batcher.update(agent.holding(1))
        batcher.update(agent.holding(2))
        agent.holding(3)
        for _ in range(3):
            assert (batcher.collect()["ends"] == 2).all()
    assert first == copy and not first["ends"].any()


@pytest.mark.parametrize("n_workers", [0, 2])
def test_rapid_updates_never_tear_the_weights_of_a_request(n_workers):
    agent, expected, version = Versioned(500_000), [], 0
    settings = {"n_envs": 2, "n_timesteps": 20, "n_workers": n_workers, "max_pending": 3}
    with SegmentBatcher(agent, Counter, **settings) as batcher:
        for turn in range(60):
            for _ in range(turn % 4):
                version += 1
                batcher.update(agent.holding(version))
            batcher.execute()
            expected.append(version)
            if len(expected) == 3:
                batch, wanted = batcher.get(), expected.pop(0)
                assert (batch["ends"] == wanted).all()
                assert (batch.info["policy_version"] == wanted).all()


def test_the_same_seed_gives_the_same_episodes_for_any_workers_and_timing():
    def play(n_workers, seed=0):
        env = counter(
            on_step=lambda self, action: time.sleep(random.SystemRandom().random() / 2000),
            frame=lambda self: self.np_random.random(2, np.float32),
        )
        settings = {"n_envs": 5, "n_workers": n_workers, "seed": seed}
        with (
            SegmentBatcher(agent, env, n_timesteps=7, **settings) as segments,
            EpisodeBatcher(agent, env, **settings) as episodes,
        ):
            pieces = TemporalDictTensor.cat([segments.collect(), segments.collect()])
            return pieces, episodes.collect(9, env_info={"length": [5, 1, 9] * 3})

    agent = Recurrent(2)
    two = play(2)
    assert play(2) == two
    for one, other, stranger in zip(play(0), two, play(0, seed=1), strict=True):
        for key in one:
            close(one[key], other[key])
        assert not torch.isin(one["frame"][one.mask()], stranger["frame"]).any()


def draws(self):
    sources = self.np_random.random(), np.random.rand(), random.random(), torch.rand(()).item()
    return np.array([*sources, torch.get_num_threads()])


@pytest.mark.parametrize(("seed", "n_threads"), [(0, 1), (None, 2)])
def test_every_generator_differs_between_workers_and_episodes(seed, n_threads):
    space = type(Counter.observation_space)(0, 9, (5,), np.float64)
    env = counter(1, frame=draws, observation_space=space)
    settings = {"n_envs": 4, "n_workers": 9, "seed": seed, "n_threads": n_threads}
    with SegmentBatcher(Does(), env, n_timesteps=3, **settings) as batcher:
        frames = batcher.collect()["frame"]
        assert len(pids(batcher)) == 4
    assert frames[..., :4].unique().numel() == 4 * 3 * 4 and (frames[..., 4] == n_threads).all()
    assert torch.get_num_threads() == 1


def test_the_callers_generators_are_left_alone_and_the_workers_are_seeded():
    def play():
        env = counter(frame=lambda self: np.array([np.random.rand(), random.random()]))
        agent = Does(lambda o, _: {"noise": torch.randn(o.n_elems())})
        with SegmentBatcher(agent, env, n_envs=2, n_timesteps=3, n_workers=0, seed=1) as batcher:
            return batcher.collect(), batcher.collect()

    def after(seed, work):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        return work(), (torch.rand(()).item(), np.random.rand(), random.random())

    batches, numbers = after(0, play)
    assert numbers == after(0, lambda: None)[1] and batches == after(1, play)[0]
    assert not batches[0]["noise"].equal(batches[1]["noise"])


def test_a_batcher_never_repeats_a_seed():
    seeds = Seeds(0)
    taken = seeds.take(300_000) + seeds.take(300_000)
    assert len(set(taken)) == 600_000 and max(taken) < 2**32


def test_calls_return_while_a_worker_is_busy_however_large_the_request(tmp_path):
    def wait(self, action):
        while not (tmp_path / "go").exists():
            time.sleep(0.005)

    agent = Versioned()
    with EpisodeBatcher(agent, counter(1, on_step=wait), n_workers=1, max_pending=3) as batcher:
        for _ in range(3):
            batcher.execute(2, {"large": torch.ones(2, 10**6)})
            batcher.update(agent.state_dict())
        assert batcher.get(blocking=False) is None
        with pytest.raises(TimeoutError, match="worker 0"):
            batcher.get(timeout=0.05)
        (tmp_path / "go").touch()
        assert [batcher.get(timeout=60).info["policy_version"][0] for _ in range(3)] == [0, 1, 2]
        worker = psutil.Process(pids(batcher)[0])
        before = worker.num_ctx_switches().voluntary
        time.sleep(0.3)
        assert worker.num_ctx_switches().voluntary - before < 20  # an idle worker does not poll


def test_an_episodes_noise_is_its_own_whatever_else_draws():
    class Drawing(Does):
        def initial_state(self, agent_info, n):
            return {"latent": rand(n)}

    agent = Drawing(lambda observation, _: {"noise": rand(observation.n_elems())})
    env, batches = counter(on_step=lambda self, action: rand(1)), []
    for n_envs in (1, 3):
        with EpisodeBatcher(agent, env, n_envs=n_envs, n_workers=0, seed=0) as batcher:
            batches.append(batcher.collect(5, env_info={"length": [4, 1, 2, 5, 3]}))
    assert batches[0].select("noise") == batches[1].select("noise")
    assert not torch.isin(batches[0].info["agent_state/latent"], batches[0]["noise"]).any()
