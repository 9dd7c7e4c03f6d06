"""Seeds and random streams. Tests that depend on a back end are in backends/test_contract.py."""

import random

import numpy as np
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher
from batchers.collection.seeds import Seeds
from batchers.distributions import rand
from tests.helpers import Counting, Does, counter


def test_the_callers_rngs_are_left_alone_and_the_workers_are_seeded():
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


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpys_rng_keeps_its_cached_normal_with_any_bit_generator(kind):
    original, twin = np.random.get_bit_generator(), np.random.RandomState(kind(0))
    np.random.set_bit_generator(kind(0))
    try:
        first = np.random.randn()  # normals are made in pairs
        env = counter(on_step=lambda self, action: np.random.randn())
        with EpisodeBatcher(Does(), env, n_workers=0) as batcher:
            batcher.collect(1)
        assert [first, *np.random.randn(3)] == twin.randn(4).tolist()
    finally:
        np.random.set_bit_generator(original)


def test_an_environment_draws_from_torchs_generator_in_reset_and_in_step():
    # The random streams would raise for a draw that does not have a row for each environment.
    env = counter(frame=lambda self: rand(7)[:2].numpy())
    with SegmentBatcher(Counting(), env, n_envs=2, n_timesteps=6, n_workers=0) as batcher:
        frames = torch.cat([batcher.collect()["frame"] for _ in range(2)])
    assert frames.unique().numel() > 40


def test_a_batcher_never_repeats_a_seed():
    seeds = Seeds(0)
    taken = seeds.take(300_000) + seeds.take(300_000)
    assert len(set(taken)) == 600_000 and max(taken) < 2**32


def test_batchers_without_a_seed_play_different_episodes(monkeypatch):
    def play():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with EpisodeBatcher(Does(), counter(), n_workers=0) as batcher:
            return batcher.collect(3).info["seed"].tolist()

    monkeypatch.setattr("batchers.collection.batcher.Seeds", Seeds)  # conftest.py seeds them
    assert play() != play()


def test_an_episodes_noise_does_not_depend_on_other_draws():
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
