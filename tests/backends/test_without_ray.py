"""Tests the Ray back end against a fake Ray. No test here imports the real one."""

import importlib
import pickle
import socket
import sys
import types
from concurrent.futures import Future

import pytest

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from batchers.backends import pickling
from batchers.backends.inbox import Inbox
from batchers.backends.ray import backend as cluster
from batchers.environments.making import EnvMaker
from tests.helpers import Counter, Does, Versioned

from . import isolation


class Ref:
    def __init__(self, value=None, error=None):
        self.pickled, self.error = pickle.dumps(value), error

    def future(self):
        future = Future()
        if isinstance(self.error, Exception):
            future.set_exception(self.error)
        elif self.error is None:
            future.set_result(pickle.loads(self.pickled))
        return future


class Handle:
    """An actor whose calls run at once. If `error` is set they raise it, or hang for "never"."""

    def __init__(self, actor, error):
        self.actor, self.error = actor, error

    def __getattr__(self, name):
        def remote(*arguments):
            if self.error:
                return Ref(error=self.error)
            values = [pickle.loads(a.pickled) if isinstance(a, Ref) else a for a in arguments]
            return Ref(getattr(self.actor, name)(*values))

        method = types.SimpleNamespace(remote=remote, options=lambda **_: method)
        return method


class FakeRay:
    def __init__(self):
        self.address, self.actor_error, self.gpus = "somewhere", None, 0
        self.stored, self.actors = [], []

    def is_initialized(self):
        return self.address is not None

    def init(self, address):
        self.address = address

    def put(self, value):
        assert self.address, "this would start Ray"
        self.stored.append(value)
        return Ref(value)

    def remote(self, **options):
        def make(kind):
            self.actors.append(Handle(kind(), self.actor_error))
            return self.actors[-1]

        self.options = options
        return lambda kind: types.SimpleNamespace(remote=lambda: make(kind))

    def wait(self, refs, num_returns, timeout):
        assert self.address, "this would start Ray"

    def kill(self, actor):
        actor.error = RuntimeError("killed")

    def cluster_resources(self):
        return {"CPU": 4.0} | ({"GPU": float(self.gpus)} if self.gpus else {})

    available_resources = cluster_resources


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", FakeRay())
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return sys.modules["ray"]


def episodes(agent=None, env=Counter, **settings):
    return EpisodeBatcher(agent or Does(), env, backend="ray", **settings)


def test_the_error_when_ray_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match="pip install ray"):
        episodes()


def test_ray_is_joined_by_address_and_never_started(ray, monkeypatch):
    ray.address = None
    for _ in ("unset", "local"):
        with pytest.raises(RuntimeError, match=r"Call ray.init\(\) first.*ray start --head"):
            episodes()
        assert ray.address is None
        monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    with episodes(Versioned()) as batcher:
        assert ray.address == "head:6379"
        ray.address = None  # as after ray.shutdown()
        batcher.update(Versioned().state_dict())
        with pytest.raises(WorkerError, match="Ray was shut down"):
            batcher.collect(1)
    assert ray.address is None


def test_weights_are_stored_once_per_version_even_for_a_replacement(ray):
    agent, settings = Versioned(), {"n_envs": 3, "n_workers": 3, "max_pending": 2, "n_timesteps": 2}
    with SegmentBatcher(agent, Counter, max_restarts=1, backend="ray", **settings) as batcher:
        assert not batcher.collect()["ends"].any() and len(ray.stored) == 1  # the setup
        ray.actors[1].error = RuntimeError("the node is gone")
        for version in (1, 2):
            batcher.update(agent.holding(9))
            batcher.update(agent.holding(version))
            batcher.execute()
        with pytest.warns(RuntimeWarning, match="worker 1.*lost.*the node is gone"):
            batches = [batcher.get(), batcher.get(), batcher.collect()]
    assert [batch["ends"].unique().tolist() for batch in batches] == [[1], [2], [2]]
    assert len(ray.stored) == 3 and [str(actor.error) for actor in ray.actors] == ["killed"] * 4


def test_a_module_that_the_nodes_lack_is_sent_along(ray, tmp_path, monkeypatch):
    def put(value):  # by now it is pickled, and the "node" is about to load it
        (tmp_path / "only_here.py").unlink()
        del sys.modules["only_here"]
        return Ref(value)

    (tmp_path / "only_here.py").write_text("from tests.helpers import *\nclass Env(Counter): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ray, "put", put)
    with episodes(env=importlib.import_module("only_here").Env) as batcher:
        assert batcher.collect(2).lengths.tolist() == [3, 3]


def test_workers_without_resources_are_not_waited_for_forever(ray, monkeypatch):
    ray.actor_error = "never"
    monkeypatch.setattr(cluster, "PLACEMENT_WARNING", -1)
    monkeypatch.setattr(cluster, "PLACEMENT_LIMIT", -1)
    with (
        pytest.warns(RuntimeWarning, match="4 CPUs and 0 GPUs are free"),
        pytest.raises(WorkerError, match=r"not started the workers \[0, 1\]"),
    ):
        episodes()


def test_workers_on_cuda_ask_for_a_share_of_a_gpu(ray):
    ray.actor_error = RuntimeError("not run")
    with pytest.raises(ValueError, match="has no GPU"):
        episodes(device="cuda")
    ray.gpus = 2
    with pytest.raises(ValueError, match="Ray chooses"):
        episodes(device="cuda:1")
    for device, n_workers, share in [("cpu", 2, 0), ("cuda", 2, 0.1), ("cuda", 16, 1 / 16)]:
        with pytest.raises(WorkerError, match="not run"):
            episodes(device=device, n_workers=n_workers)
        assert (ray.options["num_cpus"], ray.options["num_gpus"]) == (1, share)


def test_ray_client_is_refused_by_name_before_it_connects(ray, monkeypatch):
    ray.address = None
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(ValueError, match=r"Ray Client.*ray job submit"):
        episodes()
    assert ray.address is None


def test_an_ids_code_is_sent_to_a_node_that_cannot_import_it(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text(
        "import gymnasium\nfrom tests.helpers import Counter\nclass Mine(Counter): mark = 7\n"
        "gymnasium.register('OnlyHere-v0', 'only_here:Mine')"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        maker = EnvMaker("only_here:OnlyHere-v0", None)
        by_name, by_value = (pickling._dumps(maker, remote) for remote in (False, True))
    del sys.modules["only_here"]
    with pytest.raises(ImportError):  # the actor then tries the second pickle
        pickle.loads(by_name)
    assert pickle.loads(by_value)().unwrapped.mark == 7


def test_the_inbox_returns_answers_in_request_order():
    inbox = Inbox()
    first, second = inbox.expect(0), inbox.expect(0)
    second("small")
    assert inbox.wait([0], 0) == []
    first("large")
    assert [inbox.take(*inbox.wait([0], 0)) for _ in range(2)] == ["large", "small"]


def test_the_ray_tests_refuse_to_run_unless_fully_isolated(tmp_path, monkeypatch):
    home = dict.fromkeys(["HOME", "USERPROFILE", "RAY_TMPDIR"], str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    for key, value in (isolation.SETTINGS | home).items():
        monkeypatch.setenv(key, value)
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    counts = [len(isolation.isolation_problems())]
    for break_isolation in (
        lambda: monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")]),
        lambda: monkeypatch.setenv("RAY_ADDRESS", "auto"),
        lambda: monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1"),
        lambda: monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
        lambda: monkeypatch.delenv("RAY_TMPDIR"),
        (tmp_path / "ray_bootstrap_config.yaml").unlink,
    ):
        break_isolation()
        counts.append(len(isolation.isolation_problems()))
    assert counts == list(range(7))
