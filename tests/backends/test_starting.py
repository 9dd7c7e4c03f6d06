"""Starting workers from scripts, notebooks and threads, and with each platform's method."""

import gc
import importlib.util
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
import pytest
import torch
from nbclient import NotebookClient

from batchers import EpisodeBatcher, WorkerError
from batchers.backends.process import launching
from tests.helpers import Counter, Does, Versioned, linux, nothing_left, output_of, pids, posix


@pytest.mark.course
def test_a_script_with_no_main_guard_and_its_own_env_ids_threads_and_start_method(tmp_path):
    code = """
        import multiprocessing, socket
        multiprocessing.set_start_method("spawn")
        socket.setdefaulttimeout(0.01)
        torch.set_num_threads(2)
        torch.ones(500, 500) @ torch.ones(500, 500)
        class Mine(Counter):
            pass
        class Busy(Does):
            def forward(self, *inputs):
                torch.ones(300, 300) @ torch.ones(300, 300)
                return super().forward(*inputs)
        gym.register("Mine-v0", "__main__:Mine", kwargs={"length": 2}, disable_env_checker=True)
        for env in ("Mine-v0", lambda: gym.make("Mine-v0", length=4)):
            print(EpisodeBatcher(Busy(), env).collect(2).lengths.tolist(), torch.get_num_threads())
    """
    assert output_of(tmp_path, code) == "[2, 2] 2\n[4, 4] 2\n"


@pytest.mark.course
def test_a_class_redefined_in_a_notebook_is_used(tmp_path):
    cell = """
class Mine(Agent):
    def forward(self, state, observation, agent_info):
        return {"action": torch.full((observation.n_elems(),), %d)}, state
with EpisodeBatcher(Mine(), lambda: gym.make("CartPole-v1")) as batcher:
    print(batcher.collect(2).valid_steps()["action"].unique().item())
"""
    imports = "import torch, gymnasium as gym\nfrom batchers import Agent, EpisodeBatcher"
    cells = [nbformat.v4.new_code_cell(source) for source in (imports, cell % 0, cell % 1)]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute(cwd=tmp_path)
    assert [[out["text"] for out in c.outputs] for c in notebook.cells[1:]] == [["0\n"], ["1\n"]]


def test_a_module_loaded_from_a_path_by_a_thread_that_then_ends(tmp_path, monkeypatch):
    (tmp_path / "far.py").write_text("from tests.helpers import *\nclass Far(Counter): pass")
    spec = importlib.util.spec_from_file_location("far_away", tmp_path / "far.py")
    monkeypatch.setitem(sys.modules, "far_away", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with ThreadPoolExecutor(1) as pool:
        batcher = pool.submit(EpisodeBatcher, Does(), module.Far).result()
    with batcher:
        assert batcher.collect(1).lengths.tolist() == [3]


@linux
@pytest.mark.course
def test_open_batchers_share_a_fork_server_but_not_variables_directory_or_path(
    tmp_path, monkeypatch
):
    def env():
        import beside

        return Counter(int(os.environ["LENGTH"]) + int(Path("length").read_text()) + beside.LENGTH)

    def play(_):
        with EpisodeBatcher(Does(), env) as batcher:
            return psutil.Process(pids(batcher)[0]).ppid(), batcher.collect(1).lengths.item()

    monkeypatch.setattr(launching, "_servers", weakref.WeakValueDictionary())
    with EpisodeBatcher(Does(), Counter) as first:
        server = psutil.Process(pids(first)[0]).parent()
        (tmp_path / "length").write_text("20")
        (tmp_path / "beside.py").write_text("LENGTH = 100")
        monkeypatch.setenv("LENGTH", "3")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(play, range(8))) == {(server.pid, 123)}
        last = EpisodeBatcher(Does(), Counter)
    with last:
        assert last.collect(1).lengths == 3
    assert not server.is_running()


@linux
def test_a_worker_collects_its_garbage_and_does_not_push_the_caller_off_its_core():
    policy = os.sched_getscheduler(0)
    agent = Does(lambda *_: {"collects": torch.tensor([gc.isenabled()])})
    with EpisodeBatcher(agent, Counter) as batcher:
        assert batcher.collect(1)["collects"].all()
        expected = os.SCHED_BATCH if policy == os.SCHED_OTHER else policy
        assert [os.sched_getscheduler(pid) for pid in pids(batcher)] == [expected] * 2
    assert os.sched_getscheduler(0) == policy


@posix
@pytest.mark.course
def test_the_macos_method_with_an_interpreter_per_worker_and_a_temporary_file(monkeypatch):
    monkeypatch.setattr(launching, "FORK", False)
    for name in ("memfd_create", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    agent = Versioned()
    agent.layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 2))
    with nothing_left(), EpisodeBatcher(agent, Counter, max_restarts=1) as batcher:
        assert psutil.Process(pids(batcher)[0]).ppid() == os.getpid()
        batcher.update(agent.holding(5))
        psutil.Process(pids(batcher)[0]).kill()
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            batch = batcher.collect(3, env_info={"length": 500})
        assert batch["ends"].shape == (3, 500, 4) and (batch["ends"] == 5).all()
        psutil.Process(pids(batcher)[1]).kill()
        with pytest.raises(WorkerError, match="worker 1"):
            batcher.collect(2)
