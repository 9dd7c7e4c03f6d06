"""Runs that are stopped, killed, damaged or old, and go on."""

import json
import os
import shutil
import signal
import time

import pytest
import torch

from batchers import EpisodeBatcher, read_runs
from batchers.agents import evaluate, load_agent, resume
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.cli import main
from tests.agents import assorted  # noqa: F401
from tests.agents.probes import SMALL, config, train
from tests.helpers import ROOT, close, eventually, posix, script, tensorboard_events

pytestmark = pytest.mark.usefixtures("elsewhere")


def interrupt_at(last):
    def progress(step, returns):
        if step >= last:
            raise KeyboardInterrupt

    return progress


def saved(folder):
    return torch.load(folder / "last.pt", weights_only=True)


def assert_same(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for parts in zip(a, b, strict=True):
            assert_same(*parts)
    else:
        assert a.equal(b) if isinstance(a, torch.Tensor) else a == b


def assert_no_row_doubled(folder):
    rows = read_runs(folder)
    assert not rows.duplicated(["step", "name"]).any()
    assert all(steps.is_monotonic_increasing for _, steps in rows.groupby("name")["step"])


def assert_same_run(one, other):
    assert_same(saved(one)["agent"], saved(other)["agent"])
    rows = (read_runs(folder).query("name.str.startswith('train/')") for folder in (one, other))
    assert_same(*(each[["step", "name", "value"]].to_numpy().tolist() for each in rows))


TAXI = "Taxi-v4"
PIXELS = {"wrappers": ["minigrid.wrappers:ImgObsWrapper"], "max_episode_steps": 30}


@pytest.mark.filterwarnings("error:The batcher starts new")
@pytest.mark.parametrize(
    ("algorithm", "needs", "env", "settings"),
    [
        ("reinforce", "gymnasium", "CartPole-v1", {}),
        ("a2c", "gymnasium", TAXI, {"action_mask": True, "recurrent": True}),
        ("ppo", "Box2D", "LunarLander-v3", {"recurrent": True, "cell": "lstm"}),
        ("ppo", "minigrid", "minigrid:MiniGrid-DoorKey-5x5-v0", PIXELS),
        ("trpo", "mujoco", "Hopper-v5", {}),
        ("dqn", "gymnasium", "CartPole-v1", {"prioritized": True, "target_update_interval": 140}),
        ("ddpg", "gymnasium", "Pendulum-v1", {"noise": "ornstein-uhlenbeck", "n_workers": 2}),
        ("td3", "gymnasium", "Pendulum-v1", {}),
        ("sac", "gymnasium", "Pendulum-v1", {"n_steps": 2}),
        ("impala", "gymnasium", "CartPole-v1", {"recurrent": True, "n_workers": 2}),
        (
            "dqn",
            "gymnasium",
            TAXI,
            {"recurrent": True, "action_mask": True, "updates_per_step": 0.1},
        ),
        ("dpo", "gymnasium", "Pendulum-v1", {"batch_size": 40}),
    ],
)
def test_a_run_that_is_stopped_twice_ends_as_one_that_was_not(
    tmp_path, monkeypatch, algorithm, needs, env, settings
):
    pytest.importorskip(needs)
    monkeypatch.setattr("batchers.agents.runs.run._LOG_POINTS", 3)  # so that stops split a row
    monkeypatch.setattr("batchers.agents.runs.monitoring._PROGRESS_EVERY", 0)
    settings, folder = settings | {"steps": 400}, tmp_path / "stopped"
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, env, interrupt_at(90), logdir=folder, **settings)
    first = saved(folder)["step"]
    with pytest.raises(KeyboardInterrupt):
        resume(folder, progress=interrupt_at(first + 50))
    assert 90 <= first < saved(folder)["step"] < 400
    assert_same_run(resume(folder), train(algorithm, env, **settings))


@posix
def test_ctrl_c_while_a_learner_updates_waits_for_the_end_of_the_iteration(tmp_path, monkeypatch):
    learner, calls = ALGORITHMS["ddpg"].Learner, []
    undisturbed, update = train("ddpg", "Pendulum-v1", steps=300), learner.update

    def interrupted(self, step, n_new):
        calls.append(step)
        if len(calls) == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, step, n_new)

    monkeypatch.setattr(learner, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("ddpg", "Pendulum-v1", steps=300, logdir=tmp_path / "run")
    assert saved(tmp_path / "run")["step"] == 4 * 48
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_run(resume(tmp_path / "run"), undisturbed)


def test_on_log_sees_every_row_and_can_end_a_run_that_then_resumes():
    seen, settings = [], config("ppo", "CartPole-v1", steps=240, eval_episodes=1)

    def on_log(step, metrics, agent):
        seen.extend((step, name) for name in metrics)
        torch.rand(1)
        return step < 96

    folder = ALGORITHMS["ppo"].train(settings, on_log=on_log)
    rows = read_runs(folder)
    assert saved(folder)["step"] == 96 and seen == [*zip(rows["step"], rows["name"], strict=True)]
    names = {"train/explained_variance", "train/clip_fraction", "time/steps_per_second"}
    assert names < set(rows["name"])
    assert rows.query("name == 'train/policy_lag'")["value"].tolist() == [0, 0]
    assert_same_run(resume(folder), ALGORITHMS["ppo"].train(settings))


@pytest.mark.parametrize("algorithm", SMALL)
def test_two_runs_in_one_process_give_the_same_weights(algorithm):
    env = "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac", "dpo") else "CartPole-v1"
    first, second, other = (train(algorithm, env, steps=150, seed=seed) for seed in (0, 0, 1))
    assert_same(saved(first), saved(second))
    with pytest.raises(AssertionError):
        assert_same(saved(first)["agent"], saved(other)["agent"])


def test_more_steps_stretch_the_schedule(tmp_path):
    train("dqn", "CartPole-v1", steps=96, exploration_fraction=1, logdir=tmp_path)
    assert main(["resume", str(tmp_path), "--steps", "192"]) == 0
    epsilons = read_runs(tmp_path).query("name == 'train/epsilon'")["value"].tolist()
    close(torch.tensor(epsilons), [1, 0.525, 0.525, 0.2875])
    frames = saved(tmp_path)["buffer"]["items"]["frame"]
    assert len(frames.unique(dim=0)) == len(frames) > 170
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == 192
    with pytest.raises(ValueError, match=r"has taken 192 already.* 242 for 50 more"):
        resume(tmp_path, 50)


def test_a_finished_run_stays_as_it_is(tmp_path, capsys):
    train("ppo", "CartPole-v1", steps=96, eval_episodes=1, logdir=tmp_path)
    rows, before = read_runs(tmp_path), saved(tmp_path)
    assert main(["resume", str(tmp_path)]) == 0 and "larger total" in capsys.readouterr().out
    assert read_runs(tmp_path).equals(rows)
    assert_same(saved(tmp_path), before)


@posix
@pytest.mark.course
def test_a_run_that_is_killed_again_and_again_ends_as_one_that_was_not(tmp_path):
    # Each child dies in its n-th write of any kind, after the write has begun.
    code = """
        import itertools, signal
        from batchers.logs import logger
        from batchers.agents import resume
        from tests.agents.probes import train
        torch.optim.Adam([torch.zeros(1)])  # imports more, once for all children
        settings = {"eval_every": 96, "eval_episodes": 1, "updates_per_step": 0.05}
        logger._WRITE_EVERY, writes = 0, itertools.count(1)

        def deadly(function):
            def call(*arguments):
                if next(writes) == n:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)
            return call

        for n in [1, 2, 3, 5, 6, 9, 22, 45, 46, 47, 48, 49, 70, 0]:
            if not os.fork():
                os.fsync, logger.Appender.write = deadly(os.fsync), deadly(logger.Appender.write)
                if os.path.exists("run"):
                    resume("run")
                else:
                    train("dqn", "CartPole-v1", steps=960, logdir="run", **settings)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    with script(tmp_path, code) as process:
        out, err = process.communicate()
    assert (out.split(), err) == (["-9"] * 13 + ["0"], "")
    assert_no_row_doubled(tmp_path / "run")
    settings = {"eval_every": 96, "eval_episodes": 1, "updates_per_step": 0.05}
    assert_same_run(tmp_path / "run", train("dqn", "CartPole-v1", steps=960, **settings))
    rows = read_runs(tmp_path / "run").query("name == 'train/epsilon'")
    assert rows["step"].tolist() == [*range(48, 961, 48)]
    events = tensorboard_events(tmp_path / "run", "train/epsilon")
    assert [event.step for event in events] == rows["step"].tolist()


@posix
@pytest.mark.parametrize("how", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.course)])
def test_a_running_run_is_not_resumed_and_a_signal_saves_it(tmp_path, how):
    words = "train a2c CartPole-v1 --steps 99999999 --eval-every 99999999 --no-compile --logdir run"
    code = f"from batchers.agents.cli import main; sys.exit(main({words.split()}))"
    with script(tmp_path, code) as process:
        assert eventually((tmp_path / "run/last.pt").exists, 100)
        with pytest.raises(FileExistsError, match="still training"):
            resume("run")
        time.sleep(0.3)
        process.send_signal(getattr(signal, how))
        assert process.wait(60) == 128 + getattr(signal, how)
        assert how == "SIGTERM" or "batchers resume" in process.stderr.read()
    assert saved(tmp_path / "run")["step"] > 0


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(saved(file.parent)["agent"]["layers.1.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)


def edit(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_bit, "is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-99]), "is damaged"),
        (lambda file: file.write_bytes(b""), "is damaged"),
        (lambda file: torch.save({"format_version": 99}, file), "newer.*Upgrade batchers"),
        (lambda file: file.unlink(), "last.pt is missing. It was deleted"),
        (lambda file: edit(file.parent, format_version=99), "newer.*Upgrade batchers"),
        (lambda file: edit(file.parent, gamma=0.5), "was trained with 0.99"),
    ],
)
def test_a_run_that_cannot_go_on_says_why_and_loses_nothing(tmp_path, harm, message):
    harm(train("dqn", "CartPole-v1", steps=96, logdir=tmp_path) / "last.pt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        resume(tmp_path, 200)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_run_may_go_on_with_other_workers(tmp_path):
    edit(train("ppo", "CartPole-v1", steps=48, logdir=tmp_path), n_workers=2)
    with pytest.warns(RuntimeWarning, match="new episodes"):
        assert saved(resume(tmp_path, 96))["step"] == 96


def test_evaluation_uses_the_saved_statistics_and_leaves_them_alone(tmp_path):
    agent = load_agent(train("ppo", "CartPole-v1", steps=96, eval_episodes=2, logdir=tmp_path))
    assert agent.actor.encoders[0].count == agent.critic.encoders[0].count == 96


@pytest.mark.parametrize("sample", sorted(ROOT.glob("tests/samples/run-*")), ids=lambda p: p.name)
def test_a_stored_run_of_each_format_evaluates_and_resumes(tmp_path, sample):
    folder = shutil.copytree(sample, tmp_path / "run")
    rows, step = read_runs(folder), saved(folder)["step"]
    for checkpoint in ("last", "best"):
        stored = rows.query("name == 'eval/return'")["value"]
        score = evaluate(folder, 3, checkpoint=checkpoint, n_workers=0)["mean_return"]
        assert score == pytest.approx(stored.iloc[-1] if checkpoint == "last" else stored.max())
    resume(folder, step + 100)
    assert saved(folder)["step"] >= step + 100 and saved(folder)["format_version"] == 4
    assert read_runs(folder)[: len(rows)].equals(rows)
    assert_no_row_doubled(folder)


@pytest.mark.filterwarnings("ignore:The agent took the illegal")
def test_a_run_of_the_first_release_keeps_its_encoders_also_once_resumed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/first-encoders", tmp_path / "run")
    with EpisodeBatcher(load_agent(folder), "tests/Assorted-v0", n_workers=0) as batcher:
        played = batcher.collect(2, {"stochastic": False}, seeds=[1, 2])
    for key, expected in torch.load(folder / "played.pt").items():
        close(played[key], expected, 1e-6)
    agent = load_agent(resume(resume(folder, 80), 96))
    assert agent.actor.first.in_features == agent.critic.first.in_features == 3 + 2 + 50 + 2
