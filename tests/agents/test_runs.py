"""Training as a whole: the command line, the run folder, and evaluation beside training."""

import json
import shutil
import sys

import gymnasium as gym
import pytest
import torch

from batchers import EpisodeBatcher, Logger, read_runs
from batchers.agents import Evaluator, a2c, load_agent, plot_runs, reinforce
from batchers.agents.cli import main
from batchers.agents.runs import seed_for
from tests.agents.probes import train
from tests.helpers import ROOT, Counter, Versioned, counter, nothing_left

SAMPLE = ROOT / "tests/samples/run-v1"
SHORT = ["--steps", "1024", "--n-workers", "0", "--eval-episodes", "2", "--eval-every", "500"]


pytestmark = pytest.mark.usefixtures("elsewhere")


def test_train_eval_and_plot(tmp_path, capsys):
    for flags in ([], ["--seed", "2"], ["--seed", "1", "--gamma", "0.9"]):
        assert main(["train", "a2c", "CartPole-v1", *SHORT, *flags]) == 0
    run = tmp_path / "runs/a2c-CartPole-v1-seed0"
    names = {file.name.partition(".out.")[0] for file in run.iterdir()} - {".lock"}
    records = {"config.json", "run.json", "metrics.csv", "events", "curve.png"}
    assert names == records | {"last.pt", "best.pt"}
    scores = read_runs(run).query("name == 'eval/return'")
    assert scores["step"].tolist() == [0, 512, 1024]
    assert torch.load(run / "best.pt", weights_only=True)["mean_return"] == scores["value"].max()

    capsys.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "20", "--n-workers", "0"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["min_return"] < result["mean_return"] < result["max_return"]
    assert result["std_return"] > 0 and "success_rate" not in result
    assert result["episodes"] == 20 and result["mean_return"] == result["mean_length"] > 7

    assert (
        main(["plot", "runs", "--out", "out/all.svg"]) == 0 and (tmp_path / "out/all.svg").exists()
    )
    assert [text.get_text() for text in plot_runs("runs").legends[0].get_texts()] == [
        "a2c CartPole-v1 gamma=0.99 (mean of 2 runs, 95% interval)",
        "a2c CartPole-v1 gamma=0.9",
    ]


@pytest.mark.parametrize("algorithm", [a2c, reinforce])
@pytest.mark.course
def test_evaluation_never_changes_training(algorithm):
    before = torch.get_rng_state()
    with nothing_left():
        folders = [
            algorithm.train(algorithm.Config("CartPole-v1", steps=3000, **settings))
            for settings in ({"eval_every": 1}, {"eval_episodes": 0})
        ]
    weights = [load_agent(folder).state_dict() for folder in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert torch.get_rng_state().equal(before)
    config = algorithm.Config("")
    assert seed_for(config, "training") != seed_for(config, "evaluation")


def test_a_score_belongs_to_the_step_whose_weights_played():
    agent = Versioned()
    with EpisodeBatcher(agent, Counter, n_workers=0) as batcher:
        evaluator = Evaluator(batcher, 2)
        for step in (5, 6):
            evaluator.start(agent.holding(step), step)
            agent.holding(99)
            score = evaluator.poll()
            assert score.step == score.weights["weight"] == score.episodes["ends"].max() == step
        assert evaluator.poll() is None


def test_ctrl_c_saves_the_last_weights(tmp_path):
    def interrupt(step, returns):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        a2c.train(a2c.Config("CartPole-v1", steps=10_000, n_workers=0, logdir=tmp_path), interrupt)
    assert torch.load(tmp_path / "last.pt")["step"] == read_runs(tmp_path)["step"].max() > 0


def test_a_checkpoint_that_cannot_be_written_leaves_the_earlier_one(tmp_path, monkeypatch):
    def no_space(fd):
        raise OSError(28, "No space left on device")

    config = a2c.Config("CartPole-v1", steps=512, n_workers=0, logdir=tmp_path)
    with pytest.raises(OSError, match=r"\.pt: No space"):
        a2c.train(config, lambda *_: monkeypatch.setattr("os.fsync", no_space))
    assert torch.load(tmp_path / "last.pt")["step"] == 0 and not list(tmp_path.glob("*.partial"))


def test_only_is_success_at_an_episodes_end_counts_as_success(capsys):
    def info(self):  # true on the way, and at the end of each environment's first episode
        return {"is_success": self.t < 3 or self.episode == 1}

    gym.register("tests/Succeeds-v0", counter(info=info))
    folder = train("a2c", "tests/Succeeds-v0", steps=1)
    assert main(["eval", str(folder), "--episodes", "20", "--n-workers", "0"]) == 0
    assert capsys.readouterr().out == (
        "20 episodes: return 3.0 +/- 0.0 (from 3.0 to 3.0), length 3.0, success 80%\n"
    )


def test_an_environment_in_the_current_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (tmp_path / "own_env.py").write_text(
        "import gymnasium, tests.helpers\ngymnasium.register('Own-v0', tests.helpers.Counter)"
    )
    assert main(["train", "a2c", "own_env:Own-v0", "--steps", "1", "--logdir", "run"]) == 0
    assert read_runs("run").query("name == 'eval/return'")["value"].iloc[-1] == 3


def test_names_in_a_plot_stay_text():
    with Logger("_$x_^$") as logger:
        logger.add_scalar("$a_^$", 1, 0)
    figure = plot_runs("_$x_^$", metric="$a_^$")
    figure.savefig("plot.png")
    assert figure.legends[0].get_texts()[0].get_text() == "_$x_^$"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train a2c CartPol-v1", "Did you mean: `CartPole`"),
        ("train sarsa CartPole-v1", "Choose among reinforce, a2c"),
        ("fly", 'no command "fly"'),
        ("train a2c CartPole-v1 --gamma 2", "gamma is 2.0"),
        ("train a2c CartPole-v1 --steps 0", "steps is 0"),
        ("train a2c CartPole-v1 --cell lstm", "Add --recurrent"),
        ("train a2c CartPole-v1 --n-workers 0 --logdir run", "never overwritten"),
        ("train a2c CartPole-v1 --n-workers 0 --action-mask", "action_mask"),
        ("train ppo CartPole-v1 --hidden-size 1000000", "the limit is 8,192"),
        ("train ppo CartPole-v1 --net-arch 64 1000000", "the limit is 8,192"),
        ("train dqn CartPole-v1 --n-steps 1000000000", "the limit is 10,000"),
        ("train ppo CartPole-v1 --n-envs 1000000", "the limit is 100,000"),
        ("eval nowhere", "nowhere is not a run"),
        ("eval .", "such as run"),
        ("eval run --episodes 0", "episodes is 0"),
        ("eval run", "last.pt is damaged"),
        ("eval run --checkpoint best", "format version 99, which is newer"),
        ("train ddpg CartPole-v1", "Use dqn or ppo"),
        ("train ppo CartPole-v1 --device cuda:99", "device is 'cuda:99'"),
        ("train dqn CartPole-v1 --priority-beta 1", "Add --prioritized"),
        ("train ppo --config run/config.json", "is for reinforce"),
        ("train --config nothing.json", "nothing.json"),
        ("resume nowhere", "nowhere is not a run"),
        ("resume run", "last.pt is damaged"),
        ("video run --out film.mp4", "ends in .gif"),
        ("plot nowhere", "nowhere is not a run"),
        ("plot run --metric loss", "eval/return"),
    ],
)
def test_bad_input_gets_a_few_lines_and_changes_nothing(tmp_path, capsys, words, message):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    (run / "last.pt").write_bytes((run / "last.pt").read_bytes()[:999])
    torch.save({"format_version": 99}, run / "best.pt")
    before = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(SystemExit) as caught:  # tyro exits by itself
        sys.exit(main(words.split()))
    assert caught.value.code in (1, 2)
    error = capsys.readouterr().err
    assert (
        message in " ".join(error.split()) and "Traceback" not in error and error.count("\n") < 10
    )
    assert {file: file.read_bytes() for file in tmp_path.rglob("[!.]*.*")} == before


def test_the_best_checkpoint_is_not_replaced_by_a_worse_one():
    class Fading(Counter):  # each episode is shorter than the one before
        def on_reset(self):
            self.options["length"] = max(1, 9 - self.episode)

    folder = train("a2c", Fading, steps=56, eval_every=28, eval_episodes=1)
    assert read_runs(folder).query("name == 'eval/return'")["value"].tolist() == [8, 7, 6]
    best = torch.load(folder / "best.pt")
    assert (best["step"], best["mean_return"]) == (0, 8)
