"""Worker processes that die or hang, and callers that are interrupted or killed."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from batchers.backends.process import launching
from batchers.collection import dispatcher
from tests.helpers import (
    Counter,
    Counting,
    Does,
    alive,
    counter,
    eventually,
    fails_at,
    linux,
    nothing_left,
    pids,
    posix,
    script,
)  # fmt: skip

DEATHS = {
    "exited with code 3": lambda: os._exit(3),
    "SIGTERM" if os.name == "posix" else "15": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


@pytest.mark.parametrize("moment", ["start", "reset", "step"])
@pytest.mark.parametrize("message", DEATHS)
def test_a_workers_death_is_reported_and_leaves_nothing(message, moment):
    env = fails_at(moment, DEATHS[message])
    with nothing_left():
        with pytest.raises(WorkerError, match=message) as caught:
            batcher = SegmentBatcher(Does(), env, n_envs=4, n_timesteps=5)
            batcher.reset(env_info={"doomed": [0, 0, 0, 1]})
            batcher.collect(timeout=30)
        assert moment == "start" or str(caught.value).startswith("worker 1 (environments 2-3")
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
@pytest.mark.course
def test_a_stuck_worker_times_out_and_close_ends_it_with_its_simulator(how, tmp_path):
    def hang(self, action):
        if self.options["stuck"]:
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
            if how == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(300) if how == "sleeping" else sum(range(10**12))

    with nothing_left(), EpisodeBatcher(Does(), counter(on_step=hang)) as batcher:
        batcher.execute(2, env_info={"stuck": [0, 1]})
        assert eventually(lambda: (tmp_path / "pid").exists())
        with pytest.raises(TimeoutError, match=r"worker 1 \(environments 8-15"):
            batcher.get(timeout=0.3)
        simulator = psutil.Process(int((tmp_path / "pid").read_text()))
    assert eventually(lambda: not alive([simulator]))


def test_an_idle_worker_does_not_poll():
    with EpisodeBatcher(Does(), Counter, n_workers=1) as batcher:
        batcher.collect(1)
        worker = psutil.Process(pids(batcher)[0])
        before = worker.num_ctx_switches().voluntary
        time.sleep(0.3)
        assert worker.num_ctx_switches().voluntary - before < 20


def test_an_environment_that_never_starts(monkeypatch):
    with nothing_left(), pytest.raises(WorkerError, match="did not start"):
        monkeypatch.setattr(dispatcher, "START_LIMIT", 0.5)
        EpisodeBatcher(Does(), lambda: time.sleep(300), n_workers=1)


@posix
def test_a_death_is_seen_although_a_fork_of_the_worker_holds_its_pipe():
    def die(self, action):
        time.sleep(300) if os.fork() == 0 else os._exit(5)

    batcher = EpisodeBatcher(Does(), counter(on_step=die), n_workers=1)
    with pytest.raises(WorkerError, match="code 5"):
        batcher.collect(1, timeout=30)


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
    assert batch["frame"].tolist() == [[[2, 0], [2, 1]]] * 2
    assert batch["count"][0].tolist() == [0, 1]


BUSY = """
    import psutil
    from batchers.backends.process import launching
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
@pytest.mark.course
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
    # OpenMP creates files there for unrelated processes too.
    for file in set(Path("/dev/shm").glob("*")) - shm:
        assert file.name.startswith("__KMP") and not any(f"_{w.pid}_" in file.name for w in workers)


@posix
@pytest.mark.course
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


def test_a_segment_that_was_played_but_never_returned_is_not_continued(monkeypatch):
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
