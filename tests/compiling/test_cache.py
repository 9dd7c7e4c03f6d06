"""The cache of graphs on disk."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from batchers import Agent, SegmentBatcher, compile_update
from batchers.compile import cache, translation
from tests.compiling.updates import Regression, assert_same, data, state_of

ENTRY = cache.Entry([b"first" * 20, b""], {"n": [1, 2]})


def test_an_entry_is_read_back_unless_any_byte_that_matters_is_damaged(empty_cache):
    assert cache.load("a") is None
    cache.store("a", ENTRY)
    assert cache.load("a") == ENTRY
    (file,) = empty_cache.iterdir()
    intact = file.read_bytes()
    for i in range(len(intact)):
        for damaged in (intact[:i], intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :]):
            file.write_bytes(damaged)
            assert cache.load("a") in (None, ENTRY)
    file.with_stem("b").write_bytes(intact)
    assert cache.load("b") is None


def test_the_entries_that_were_used_last_stay(empty_cache, monkeypatch):
    for age, key in enumerate("abc"):
        cache.store(key, ENTRY)
        os.utime(empty_cache / f"{key}.zip", (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", 3 * (empty_cache / "a.zip").stat().st_size)
    cache.load("a")
    cache.store("d", ENTRY)
    cache.store("huge", cache.Entry([bytes(cache.MAX_BYTES)], None))
    assert sorted(file.stem for file in empty_cache.iterdir()) == ["a", "c", "d"]


def test_writers_and_readers_at_once_see_whole_entries(empty_cache):
    def use(i):
        cache.store("a", ENTRY)
        return cache.load("a")

    with ThreadPoolExecutor(8) as pool:
        assert all(entry == ENTRY for entry in pool.map(use, range(200)))
    assert len(list(empty_cache.iterdir())) == 1


def test_a_folder_that_cannot_be_written_to_is_only_a_miss(empty_cache):
    empty_cache.parents[1].write_text("a file, which even root cannot make a folder in")
    cache.store("a", ENTRY)
    assert cache.load("a") is None


def learned():
    torch.manual_seed(0)
    learner = Regression()
    learn = compile_update(learner.learn)
    for seed in range(3):
        learn(*data(seed=seed))
    return state_of(learner)


@pytest.fixture
def exports(monkeypatch, empty_cache):
    monkeypatch.setattr(translation, "translate", mock.Mock(wraps=translation.translate))
    return translation.translate


@pytest.mark.compiled
def test_a_hit_gives_the_bits_of_a_miss_and_holds_no_source(exports, empty_cache):
    cold = learned()
    assert_same(learned(), cold, 0)
    assert exports.call_count == 1
    (file,) = empty_cache.iterdir()
    assert b".py" not in file.read_bytes()
    with zipfile.ZipFile(file, "r") as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:  # intact as a file, but no model
        for name, part in (contents | {"0.onnx": b"nonsense"}).items():
            archive.writestr(name, part)
    assert_same(learned(), cold, 0)
    assert exports.call_count == 2


class Scaled(Agent):
    def __init__(self, number=1.0, table=(1.0, 2.0), rows=None):
        super().__init__()
        self.layer, self.number, self.rows = torch.nn.Linear(4, 2), number, rows
        self.table = torch.tensor(table)

    def forward(self, state, observation, agent_info):
        x = self.layer(observation["frame"]) * self.number * self.table
        return {"action": x.argmax(1), "x": x / (self.rows or x.shape[0])}, state


@pytest.mark.compiled
def test_an_agents_key_covers_its_constants_but_not_its_weights(exports):
    cases = [({}, 1), ({}, 1), ({"number": 2.0}, 2), ({"table": (1.0, 3.0)}, 3), ({"rows": 4}, 4)]
    for settings, n_exports in cases:
        agent = Scaled(**settings)
        sizes = {"n_envs": 4, "n_timesteps": 1, "n_workers": 0}
        with SegmentBatcher(agent, "CartPole-v1", compile=True, **sizes) as batcher:
            step = batcher.collect().step(0)
        torch.testing.assert_close(step["x"], agent({}, step, {})[0]["x"].detach())
        assert exports.call_count == n_exports


@pytest.mark.compiled
def test_a_second_run_does_not_import_the_exporter(empty_cache, tmp_path):
    code = (
        "import sys; from batchers.agents import ppo\n"
        "ppo.train(ppo.Config('CartPole-v1', steps=1, n_epochs=1, eval_episodes=0, compile=True))\n"
        "print(sorted({'onnx', 'onnxscript'} & sys.modules.keys()))"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) for _ in range(2)]
    assert [run.strip() for run in runs] == [b"['onnx', 'onnxscript']", b"[]"]
    assert len(list(empty_cache.iterdir())) == 2
