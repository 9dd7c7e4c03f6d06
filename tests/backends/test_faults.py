"""Workers that raise, die or hang, and callers that are interrupted or killed."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from batchers.backends import launching
from batchers.collection import dispatcher
from tests.helpers import (
    Counter,
    Counting,
    Does,
    Versioned,
    alive,
    counter,
    eventually,
    linux,
    nothing_left,
    pids,
    posix,
    script,
)  # fmt: skip


def boom():
    raise ValueError("boom")


FAULTS = {
    "raise": (boom, r"(?s)ValueError: boom.*Traceback.*in boom"),
    "exit": (lambda: os._exit(3), "exited with code 3"),
    "signal": (
        lambda: os.kill(os.getpid(), signal.SIGTERM),
        "SIGTERM" if os.name == "posix" else "15",
    ),
    "sys.exit": (lambda: sys.exit(0), "SystemExit"),
}


@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        *[(kind, moment) for kind in ("raise", "signal") for moment in ("start", "reset", "step")],
        ("exit", "start"),
        ("exit", "step"),
        ("sys.exit", "reset"),
    ],
)
def test_a_fault_in_a_worker_is_reported_and_leaves_nothing(kind, moment):
    fault, message = FAULTS[kind]

    def maybe(self, now):
        if now and self.options["doomed"]:
            fault()

    env = {
        "start": fault,
        "reset": counter(on_reset=lambda self: maybe(self, self.episode == 2)),
        "step": counter(on_step=lambda self, action: maybe(self, self.t == 3)),
    }[moment]
    with nothing_left():
        with pytest.raises(WorkerError, match=message) as caught:
            batcher = SegmentBatcher(Does(), env, n_envs=4, n_timesteps=5)
            batcher.reset(env_info={"doomed": [0, 0, 0, 1]})
            batcher.collect(timeout=30)
        if moment != "start":
            assert str(caught.value).startswith("worker 1 (environments 2-3")
            assert ("in environment 3" in str(caught.value)) == (kind in ("raise", "sys.exit"))
            with pytest.raises(RuntimeError, match="closed by an earlier WorkerError"):
                batcher.execute()
        del caught


@posix
@pytest.mark.parametrize("victim", ["worker", pytest.param("server", marks=linux)])
def test_a_process_killed_while_idle_is_reported(victim):
    with nothing_left(), SegmentBatcher(Does(), Counter, n_envs=2, n_timesteps=2) as batcher:
        batcher.collect()
        worker = psutil.Process(pids(batcher)[1])
        (worker if victim == "worker" else worker.parent()).kill()
        assert eventually(lambda: not alive([worker]))
        with pytest.raises(WorkerError, match=r"worker . .*SIGKILL"):
            batcher.collect(timeout=30)


@posix
@pytest.mark.parametrize("how", ["sleeping", "holding the GIL", "stopped"])
def test_a_stuck_worker_times_out_and_close_ends_it_with_its_simulator(how, tmp_path):
    def stick(self, action):
        if self.options["stuck"]:
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
            if how == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(300) if how == "sleeping" else sum(range(10**12))

    with nothing_left(), EpisodeBatcher(Does(), counter(on_step=stick)) as batcher:
        batcher.execute(2, env_info={"stuck": [0, 1]})
        assert eventually(lambda: (tmp_path / "pid").exists())
        with pytest.raises(TimeoutError, match=r"worker 1 \(environments 8-15"):
            batcher.get(timeout=0.3)
        simulator = psutil.Process(int((tmp_path / "pid").read_text()))
    assert eventually(lambda: not alive([simulator]))


def test_an_environment_that_never_starts(monkeypatch):
    monkeypatch.setattr(dispatcher, "START_LIMIT", 0.5)
    with nothing_left(), pytest.raises(WorkerError, match="did not start"):
        EpisodeBatcher(Does(), lambda: time.sleep(300), n_workers=1)


@posix
def test_a_death_is_seen_although_a_fork_of_the_worker_holds_its_pipe():
    def die(self, action):
        time.sleep(300) if os.fork() == 0 else os._exit(5)

    batcher = EpisodeBatcher(Does(), counter(on_step=die), n_workers=1)
    with pytest.raises(WorkerError, match="code 5"):
        batcher.collect(1, timeout=30)


def test_close_abandons_pending_requests_and_closes_the_environments(tmp_path):
    env = counter(10**9, close=lambda self: (tmp_path / f"{os.getpid()}-{id(self)}").touch())
    with nothing_left():
        batcher = EpisodeBatcher(Does(), env, n_envs=3, max_pending=2)
        batcher.execute(3)
        batcher.execute(3)
        del batcher  # which closes it, as `close` does
    assert len(list(tmp_path.iterdir())) == 3


def test_a_collect_that_times_out_is_dropped():
    with EpisodeBatcher(Does(), Counter, n_workers=1) as batcher:
        with pytest.raises(TimeoutError):
            batcher.collect(1, env_info={"length": 10**9}, timeout=0.05)
        assert batcher.collect(2, timeout=30).lengths.tolist() == [3, 3]


@posix
@pytest.mark.parametrize("n_workers", [0, 2])
def test_ctrl_c_at_any_moment_never_gives_a_wrong_step(n_workers):
    agent, rng = Versioned(), random.Random(0)
    with SegmentBatcher(agent, counter(7), n_envs=3, n_timesteps=3, n_workers=n_workers) as batcher:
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


def test_an_interrupted_get_can_be_called_again_and_starts_new_episodes():
    interrupts = [KeyboardInterrupt]

    def interrupt(self, action):
        if self.t == 3 and interrupts:
            raise interrupts.pop()

    env = counter(9, on_step=interrupt)
    with SegmentBatcher(Counting(), env, n_envs=2, n_timesteps=2, n_workers=0) as batcher:
        batcher.collect()
        batcher.execute()
        with pytest.raises(KeyboardInterrupt):
            batcher.get()
        batch = batcher.get()
    assert batch["frame"].tolist() == [[[2, 0], [2, 1]]] * 2 and batch["count"][0].tolist() == [
        0,
        1,
    ]


BUSY = """
    import psutil
    from batchers.backends import launching
    launching.FORK = {fork}
    env = counter(on_step=lambda self, action: time.sleep(0.2))
    batcher = SegmentBatcher(Does(), env, n_envs=2, n_timesteps=10**4)
    print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""


@posix
@pytest.mark.parametrize(
    ("ending", "fork"),
    [
        ("raise", launching.FORK),
        ("SIGTERM", launching.FORK),
        ("SIGKILL", launching.FORK),
        ("SIGKILL", False),
        ("SIGKILL with a fork alive", launching.FORK),
        ("SIGKILL all", launching.FORK),
    ],
)
def test_no_worker_outlives_the_parent(tmp_path, ending, fork):
    shm = set(Path("/dev/shm").glob("*"))
    code = BUSY.format(fork=fork) + "    batcher.execute()\n"
    if "fork" in ending:
        code += "    if os.fork() == 0: time.sleep(30); os._exit(0)\n"
    code += (
        "    print('ready'); time.sleep(0.5); raise OSError"
        if ending == "raise"
        else "    print('ready'); batcher.get()"
    )
    with script(tmp_path, code) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(workers) >= 2 and parent.stdout.readline() == "ready\n"
        if ending != "raise":
            parent.send_signal(getattr(signal, ending.split()[0]))
        if "all" in ending:
            for worker in alive(workers[::-1]):
                launching.kill(worker.pid)
        parent.wait(30)
        assert eventually(lambda: not alive(workers), 10)
        if "fork" in ending:
            os.killpg(parent.pid, signal.SIGKILL)
    for file in set(Path("/dev/shm").glob("*")) - shm:  # OpenMP marks other processes there too
        assert file.name.startswith("__KMP") and not any(f"_{w.pid}_" in file.name for w in workers)


@posix
def test_ctrl_c_to_the_process_group_is_one_quiet_interrupt(tmp_path):
    code = (
        BUSY.format(fork=launching.FORK)
        + """
    try:
        print("ready")
        with batcher:
            batcher.collect()
    except KeyboardInterrupt:
        print("interrupted")
    try:
        print("starting")
        EpisodeBatcher(Does(), lambda: time.sleep(300))
    except KeyboardInterrupt:
        print(psutil.Process().children(), EpisodeBatcher(Does(), Counter).collect(1).lengths)
    """
    )
    with script(tmp_path, code) as parent:
        parent.stdout.readline()
        for expected in ("ready\n", "starting\n"):
            while (line := parent.stdout.readline()) != expected:
                assert line == "interrupted\n"
            time.sleep(0.3)
            os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=60) == ("[] tensor([3])\n", "")


def test_a_segment_that_was_played_but_never_seen_is_not_gone_on_from(monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    with SegmentBatcher(Does(), counter(9), n_envs=1, n_timesteps=2, n_workers=0) as batcher:
        batcher.collect()
        batcher.execute()
        monkeypatch.setattr("batchers.backends.caller.uninterrupted", interrupt)
        with pytest.raises(KeyboardInterrupt):
            batcher.get()
        assert batcher.get()["frame"].tolist() == [[[2, 0], [2, 1]]]
