import itertools
import os
import signal
import tempfile
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import settings

from batchers.backends.process import launching
from batchers.collection.seeds import Seeds


class KeepsTheUsualServer(weakref.WeakValueDictionary):
    """So that torch is imported once for all the tests' worker processes."""

    def __setitem__(self, key, server):
        super().__setitem__(key, server)
        if key == (os.getpid(), 1):
            self.kept = server


launching._servers = KeepsTheUsualServer()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
torch.set_num_threads(1)
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # one slow test downloads a pretrained model
if "PYTEST_XDIST_WORKER" not in os.environ:  # the tests share a cache of graphs that starts empty
    CACHE = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = CACHE.name
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """No test is left to chance: a batcher without a seed gets the next of 1000, 1001 and so on."""
    torch.manual_seed(0)
    spare = itertools.count(1000)

    def seeds(seed):
        return Seeds(next(spare) if seed is None else seed)

    with mock.patch("batchers.collection.batcher.Seeds", seeds):
        yield


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a cache of graphs that only this test uses."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "batchers" / "graphs"


def pytest_sessionfinish():
    launching._servers.kept = None
