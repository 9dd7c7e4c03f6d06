import os

import psutil
import pytest

from batchers import EpisodeBatcher, SegmentBatcher, WorkerError
from tests.helpers import Counting, Recurrent, Versioned, counter, nothing_left, pids


def dies_once(flag, fault=lambda: os._exit(1)):
    """An env whose worker fails at the third step of a `doomed` episode, if `flag` exists."""

    def on_step(self, action):
        if self.t == 3 and self.options["doomed"] and flag.exists():
            flag.unlink()
            fault()

    return counter(20, on_step=on_step, frame=lambda s: [s.np_random_seed % 2**20, s.t])


def test_lost_episodes_are_played_again_as_they_would_have_been(tmp_path):
    env, agent = dies_once(tmp_path / "flag", lambda: 1 / 0), Recurrent(2)
    with nothing_left(), EpisodeBatcher(agent, env, n_envs=4, max_restarts=1) as batcher:
        undisturbed = batcher.collect(7, env_info={"doomed": [0] * 6 + [1]}, seeds=range(7))
        (tmp_path / "flag").touch()
        batcher.reexecute()
        with pytest.warns(RuntimeWarning, match="Restart 1 of 1.*worker 0.*ZeroDivisionError"):
            assert batcher.get() == undisturbed
        (tmp_path / "flag").touch()
        batcher.reexecute()
        with pytest.raises(WorkerError, match="max_restarts=1 is used up"):
            batcher.get()


def test_segments_start_anew_with_each_requests_own_weights(tmp_path):
    agent, makers = Versioned(), [dies_once(tmp_path / "flag")]
    (tmp_path / "flag").touch()
    settings = {"n_envs": 2, "n_timesteps": 2, "max_pending": 3, "max_restarts": 2}
    with SegmentBatcher(agent, lambda: makers[0](), **settings) as batcher:
        makers.clear()  # a replacement gets what the first worker got
        batcher.reset(env_info={"doomed": [0, 1]})
        for version in (1, 2, 3):
            batcher.update(agent.holding(version))
            batcher.execute()
        batcher.update(agent.holding(4))
        with pytest.warns(RuntimeWarning, match="worker 1.*code 1"):
            batches = [batcher.get() for _ in range(3)]
        psutil.Process(pids(batcher)[0]).kill()
        with pytest.warns(RuntimeWarning, match="Restart 2 of 2.*worker 0"):
            batches.append(batcher.collect())
    assert [batch["ends"].unique().tolist() for batch in batches] == [[1], [2], [3], [4]]
    assert [b["frame"][:, 0, 1].tolist() for b in batches] == [[0, 0], [2, 0], [4, 2], [0, 4]]
    for batch in batches:
        assert batch["episode_start"].equal(batch["frame"][..., 1] == 0)
    assert batches[0]["frame"][1, 0, 0] != batches[1]["frame"][1, 0, 0]  # a new seed


def test_without_autoreset_finished_rows_stay_finished(tmp_path):
    (tmp_path / "flag").touch()
    settings = {
        "n_envs": 2,
        "n_workers": 1,
        "autoreset": False,
        "max_pending": 2,
        "max_restarts": 1,
    }
    with SegmentBatcher(
        Counting(), dies_once(tmp_path / "flag"), n_timesteps=2, **settings
    ) as batcher:
        batcher.reset(env_info={"doomed": 1, "length": [1, 9]})
        batcher.execute()
        batcher.execute()
        batcher.get()
        with pytest.warns(RuntimeWarning):
            batch = batcher.get()
    assert batch.info["env_index"].tolist() == [1] and batch["count"].tolist() == [[0, 1]]
