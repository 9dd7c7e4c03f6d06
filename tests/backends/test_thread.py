"""Tests specific to the thread back end."""

import threading

import pytest

from batchers import EpisodeBatcher, WorkerError
from tests.helpers import Counter, Does, counter, script


def test_nothing_is_pickled_and_workers_play_at_the_same_time():
    both = threading.Barrier(2, timeout=30)  # which cannot be pickled
    env = counter(on_step=lambda self, action: both.wait())
    with EpisodeBatcher(Does(), env, backend="thread") as batcher:
        assert batcher.collect(2).lengths.tolist() == [3, 3]


def test_two_workers_never_step_the_same_environment():
    shared = Counter()
    with pytest.raises(WorkerError, match="the same object"):
        EpisodeBatcher(Does(), lambda: shared, n_envs=2, backend="thread")


def test_a_thread_count_is_refused():
    with pytest.raises(ValueError, match=r"n_threads is 2.*torch.set_num_threads"):
        EpisodeBatcher(Does(), Counter, backend="thread", n_threads=2)


def test_the_interpreter_exits_with_batchers_open_busy_and_stuck(tmp_path):
    code = """
        env = counter(10**9, close=lambda self: os.write(1, b"closed "))
        busy = EpisodeBatcher(Recurrent(2), env, n_envs=2, backend="thread")
        busy.execute(2)
        env = counter(on_step=lambda *_: time.sleep(300))
        stuck = EpisodeBatcher(Does(), env, backend="thread")
        try:
            stuck.collect(1, timeout=0.5)
        except TimeoutError:
            pass
    """
    with script(tmp_path, code) as process:
        out, err = process.communicate(timeout=100)
    assert (process.returncode, out) == (0, "closed closed ") and "[0] are stuck" in err
