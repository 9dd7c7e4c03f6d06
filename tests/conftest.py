import itertools
import os
import signal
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


def pytest_sessionfinish():
    launching._servers.kept = None
