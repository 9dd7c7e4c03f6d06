"""Runs that meet bad numbers, other programs, other threads, and misleading environments."""

import errno
import functools
import io
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from batchers import Logger, VectorEnvs, read_runs
from batchers.agents import evaluate, record_video, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.networks import DeterministicAgent, DistillationAgent
from batchers.agents.networks.encoders import Encoders
from tests.agents.probes import BOX, SMALL, config, train
from tests.agents.test_resume import assert_no_row_doubled, assert_same, assert_same_run, saved
from tests.helpers import Counter, counter, eventually, linux, script, tensorboard_events

pytestmark = pytest.mark.usefixtures("elsewhere")


class Spoils(Counter):
    def __init__(self, continuous, reward=1.0, frame=0.0):
        super().__init__()
        self.action_space, self.bad = BOX if continuous else self.action_space, (reward, frame)

    def step(self, action):
        frame, reward, *rest = super().step(action)
        if (self.episode, self.t) == (14, 2):
            reward, frame[0] = self.bad[0], self.bad[1]
        return frame, reward, *rest


@pytest.mark.filterwarnings("ignore:The batcher starts new")  # it counts its episodes
@pytest.mark.parametrize(
    ("algorithm", "bad", "message"),
    [
        *((name, {"reward": math.nan}, "the reward is nan") for name in SMALL),
        ("ppo", {"reward": -1e20}, "the reward is -1e.20"),
        ("a2c", {"frame": 3e38}, 'the observation "frame" is 3e.38'),
        ("dqn", {"frame": math.inf}, 'the observation "frame" is inf'),
    ],
)
@pytest.mark.course
def test_a_bad_number_is_named_and_the_last_checkpoint_resumes(tmp_path, algorithm, bad, message):
    mended = functools.partial(Spoils, algorithm in ("ddpg", "sac", "td3"))
    with pytest.raises(ValueError, match=rf"In environment \d of .*{message} at step [23] of an"):
        train(algorithm, lambda: mended(**bad), steps=400, eval_every=1, logdir=tmp_path)
    assert saved(tmp_path)["step"] > 0
    weights = saved(resume(tmp_path, env=mended))["agent"].values()
    assert all(weight.isfinite().all() for weight in weights)


def test_weights_that_have_diverged_are_never_saved(tmp_path, monkeypatch):
    update = ALGORITHMS["a2c"].Learner.update

    def diverge(self, step, n_new):
        metrics = update(self, step, n_new)
        self.agent.value.bias.data[0] = math.nan if step > n_new else 0
        return metrics

    monkeypatch.setattr(ALGORITHMS["a2c"].Learner, "update", diverge)
    with pytest.raises(ValueError, match=r'step 56, "agent.value.bias" holds NaN.*diverged'):
        train("a2c", "CartPole-v1", steps=56, eval_every=28, logdir=tmp_path)
    assert saved(tmp_path)["step"] == 28


def test_runs_in_two_threads_give_their_seeds_weights():
    barrier = threading.Barrier(2, timeout=60)

    def run(seed, on_log=None):
        settings = config("ppo", "CartPole-v1", steps=240, seed=seed)
        return ALGORITHMS["ppo"].train(settings, on_log=on_log)

    def meet(*_):
        barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(run, [0, 1], [meet] * 2))
    for seed, folder in enumerate(folders):
        assert_same_run(folder, run(seed))


@linux
def test_a_run_follows_its_renamed_folder_and_leaves_a_new_one_of_that_name_alone():
    before = {}

    def rename(step, returns):
        if not before:
            os.rename("run", "moved")
            train("a2c", "CartPole-v1", steps=28, logdir="run")
            before.update({file: file.read_bytes() for file in Path("run").iterdir()})

    folder = train("ppo", "CartPole-v1", rename, steps=144, eval_episodes=1, logdir="run")
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before
    assert folder.samefile("moved")
    assert_same_run(folder, train("ppo", "CartPole-v1", steps=144))


@pytest.mark.parametrize("end", ["\r", "\r\n", "\n"])
@pytest.mark.parametrize("quoted", [False, True])
def test_metrics_that_a_spreadsheet_saved_lose_no_row(tmp_path, end, quoted):
    with Logger(tmp_path) as logger:
        for step in range(3):
            logger.add_scalar("=a, b", step / 3, step)
        logger.update_csv()
        rows, file = read_runs(tmp_path), tmp_path / "metrics.csv"
        table = rows.drop(columns="run").assign(name="'=a, b")
        text = table.to_csv(index=False, lineterminator=end, quoting=int(quoted))
        file.write_bytes(text.removesuffix(end).encode("utf-8-sig"))
        resaved = file.read_bytes()
        assert read_runs(tmp_path).equals(rows)
        logger.add_scalar("later", 1, 3)
    assert read_runs(tmp_path)["step"].tolist() == [0, 1, 2, 3]
    file.write_bytes(resaved)
    Logger(tmp_path, resume_at=2).close()
    assert read_runs(tmp_path).equals(rows)


def test_threads_that_share_a_logger_write_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr("batchers.logs.logger._WRITE_EVERY", 0)
    with Logger(tmp_path) as logger, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: logger.add_scalar("x", 0, step), range(600)))
    assert sorted(read_runs(tmp_path)["step"]) == list(range(600))


def test_tensorboard_purges_what_the_first_resume_drops(tmp_path):
    for resume_at, steps in [(None, [1, 2, 3]), (1, [2, 4])]:
        with Logger(tmp_path, resume_at) as logger:
            for step in steps:
                logger.add_scalar("x", 0, step)
    events = tensorboard_events(tmp_path, "x")
    assert [event.step for event in events] == [1, 2, 4]


@linux
def test_a_file_system_without_locks_still_keeps_a_second_run_out(monkeypatch, tmp_path):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def resume_meanwhile(*_):
        with pytest.raises(FileExistsError, match="still training"):
            resume(tmp_path)

    monkeypatch.setattr("fcntl.flock", no_locks)
    train("a2c", "CartPole-v1", resume_meanwhile, steps=28, logdir=tmp_path)
    assert saved(resume(tmp_path, 56))["step"] == 56


@pytest.mark.parametrize("name", ["last.pt", "metrics.csv"])
def test_a_file_that_a_reader_holds_as_on_windows_loses_nothing(monkeypatch, name):
    held, replace, open_ = [], Path.replace, Path.open

    def refuse(path):
        if held and Path(path).name == name:
            raise PermissionError(13, "The file is in use", str(path))

    def progress(step, returns):
        held[:] = [True] * (step >= 56)

    monkeypatch.setattr("batchers.logs.logger._WRITE_EVERY", 0)
    monkeypatch.setattr(Path, "replace", lambda self, to: refuse(to) or replace(self, to))
    monkeypatch.setattr(Path, "open", lambda self, *a, **k: refuse(self) or open_(self, *a, **k))
    with pytest.raises(PermissionError, match=name):
        train("a2c", "CartPole-v1", progress, steps=140, eval_every=28, logdir="run")
    held.clear()
    folder = resume("run")
    assert_same_run(folder, train("a2c", "CartPole-v1", steps=140))
    assert_no_row_doubled(folder)


@linux
@pytest.mark.course
def test_sigterm_for_every_process_of_a_job_saves_the_run_and_closes_the_environments(tmp_path):
    code = """
        from tests.agents.probes import train
        env = counter(close=lambda self: self.episode and open("closed", "w").close())
        train("a2c", env, steps=10**9, eval_every=10**9, n_workers=2, logdir="run")
        """
    with script(tmp_path, code) as process:
        assert eventually((tmp_path / "run/last.pt").exists, 100)
        time.sleep(0.3)
        caller = psutil.Process(process.pid)
        for each in [*reversed(caller.children(recursive=True)), caller]:
            each.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert saved(tmp_path / "run")["step"] > 0 and (tmp_path / "closed").exists()


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_an_id_that_was_registered_anew_is_not_resumed():
    gym.register("tests/Anew-v0", Counter, kwargs={"length": 3})
    folder = train("a2c", "tests/Anew-v0", steps=28)
    before = saved(folder)
    gym.register("tests/Anew-v0", Counter, kwargs={"length": 4})
    with pytest.raises(ValueError, match="its argument length is 4, and was 3 in training"):
        resume(folder, 56)
    with pytest.raises(ValueError, match=r"a different environment now.*--env"):
        evaluate(folder, 1, n_workers=0)
    assert evaluate(folder, 1, n_workers=0, env="tests/Anew-v0")["mean_return"] == 4
    assert_same(saved(folder), before)


@pytest.mark.parametrize(
    ("wrapper", "remedy"),
    [
        (
            "gymnasium.wrappers:NormalizeObservation",
            "or export. Remove it",
        ),
        (["gymnasium.wrappers:ClipReward", {"max_reward": 0.5}], "under train_wrappers"),
    ],
)
def test_a_wrapper_that_spoils_the_score_is_refused(wrapper, remedy):
    with pytest.raises(ValueError, match=remedy):
        train("a2c", "CartPole-v1", steps=1, wrappers=[wrapper])


def test_a_trainer_refuses_an_envpool_that_gets_no_seed():
    pool = type("Pool", (gym.vector.SyncVectorEnv,), {"__module__": "envpool.python"})
    with pytest.raises(ValueError, match="same episodes"):
        train("a2c", VectorEnvs(lambda n: pool([Counter] * n)), steps=1)


def test_a_maker_without_arguments_is_filmed_and_floats_are_colours():
    def render(self):
        return np.full((4, 4, 3), 0.2) if self.render_mode == "rgb_array" else None

    make = counter(metadata={"render_modes": ["rgb_array"]}, render=render)
    gym.register("tests/Bare-v0", lambda: make())
    file, _ = record_video(train("a2c", "tests/Bare-v0", steps=1))
    assert Image.open(io.BytesIO(file.read_bytes())).convert("RGB").getpixel((0, 0)) == (51,) * 3


@pytest.mark.parametrize("algorithm", SMALL)
def test_no_float64_reaches_a_device_that_has_none(algorithm, monkeypatch):
    to = torch.Tensor.to

    def emulated(self, *arguments, **keywords):
        if arguments and str(arguments[0]) == "mps":
            assert self.dtype != torch.float64
            return self
        return to(self, *arguments, **keywords)

    monkeypatch.setattr(torch.Tensor, "to", emulated)
    space = BOX if algorithm in ("ddpg", "sac", "td3") else Counter.action_space
    env = counter(observation_space=gym.spaces.Box(0, 999, (2,), np.float64), action_space=space)
    assert saved(train(algorithm, env, steps=150, device="mps"))["step"] >= 150


class MaskOfFive(gym.Wrapper):
    def action_masks(self):
        return np.ones(5, bool)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_mask_of_the_wrong_length_is_refused_before_a_folder_is_made(algorithm):
    with pytest.raises(ValueError, match=r"has shape \[5\], not \[2\]"):
        train(algorithm, "CartPole-v1", wrappers=[MaskOfFive], action_mask=True, logdir=Path("run"))
    assert not Path("run").exists()


@pytest.mark.parametrize("kind", [DeterministicAgent, DistillationAgent])
def test_a_huge_bound_stands_for_none_except_in_a_run_of_the_first_release(kind):
    huge = gym.spaces.Box(-1e20, 1e20, (1,))
    with pytest.raises(ValueError, match="finite bounds"):
        kind(BOX, huge)
    stored = kind(BOX, huge, encoder=functools.partial(Encoders, action_limit=math.inf))
    assert stored.scale(torch.zeros(1, 1)).item() == 0
