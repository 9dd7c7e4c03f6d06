import os
import signal
import weakref

import pytest
import torch
from hypothesis import settings

from batchers.backends.process import launching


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
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_sessionfinish():
    launching._servers.kept = None
