"""A user's environment, wrappers, encoder and algorithm, and what a run folder may call."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from batchers import VectorEnvs, read_runs
from batchers.agents import compare_runs, evaluate, load_agent, load_config, record_video, resume
from batchers.agents.cli import main
from batchers.agents.tools.comparing import interquartile_mean
from tests.agents import own_parts
from tests.agents.probes import SMALL, train
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("elsewhere")
OWN = "tests.agents.own_parts:"
SHORT = ["--steps", "64", "--n-workers", "0", "--eval-episodes", "1", "--n-timesteps", "4"]


def last(folder, name):
    return read_runs(folder).query("name == @name")["value"].iloc[-1]


def score(folder, **parts):
    return evaluate(folder, 2, n_workers=0, **parts)["mean_return"]


@pytest.mark.parametrize("share_encoder", [False, True])
@pytest.mark.parametrize("algorithm", SMALL)
def test_an_encoder_sees_in_learning_what_it_saw_in_acting(algorithm, share_encoder):
    settings = {"encoder": own_parts.Witness, "info_keys": ["t"], "net_arch": [7]}
    settings |= {"env_kwargs": {"length": 5, "box": algorithm in ("ddpg", "td3", "sac")}}
    settings |= {"clip_reward": True}
    folder = train(algorithm, own_parts.Echo, steps=200, share_encoder=share_encoder, **settings)
    assert last(folder, "train/info/t") == 5
    assert score(resume(folder, 250)) == last(folder, "train/return") == 15
    agent = load_agent(folder)
    widths = [m.out_features for m in agent.modules() if isinstance(m, torch.nn.Linear)]
    has_critic = algorithm in ("reinforce", "a2c", "ppo", "trpo", "impala")
    assert widths[:2] == [5, 7] and widths.count(5) == 1 + (has_critic and not share_encoder)
    saved = torch.load(folder / "last.pt")
    for target in {"target", "target_agent"} & saved.keys():  # which follow BatchNorm's buffers
        assert saved[target]["encoders.module.layers.1.running_mean"].any()
    if "buffer" in saved:
        assert saved["buffer"]["items"]["_reward"].max() <= 3  # the signs of three steps


def test_flags_reach_training_evaluation_and_video(capsys):
    parts = ["--env-kwargs", '{"length": 2, "pay": 5}', "--wrappers", f"{OWN}Scaled"]
    parts += ["--train-wrappers", f'["{OWN}Scaled", {{"by": 10}}]', "--net-arch", "4", "4", "4"]
    assert main(["train", "ppo", f"{OWN}Echo", *SHORT, *parts, "--logdir", "run"]) == 0
    assert (last("run", "train/return"), last("run", "eval/return")) == (300, 30)
    assert score("run") == 30 and record_video("run")[1] == [30]
    assert main(["train", "--config", "run/config.json", "--logdir", "again"]) == 0
    assert load_config("again") == load_config("run")


def test_an_ids_keywords_and_a_time_limit_around_its_wrappers():
    stack = ["gymnasium.wrappers:FrameStackObservation", {"stack_size": 2}]
    settings = {"env_kwargs": {"g": 0.0}, "wrappers": [stack], "max_episode_steps": 230}
    folder = train("ppo", "Pendulum-v1", steps=700, **settings)
    assert last(folder, "train/length") == evaluate(folder, 1, n_workers=0)["mean_length"] == 230
    assert load_agent(folder).actor.encoders.size == 6


@pytest.mark.filterwarnings("ignore:The batcher starts new")
def test_vector_environments_train_evaluate_and_resume():
    folder = train("ppo", "CartPole-v1", steps=96, vector=True, eval_episodes=2)
    assert score(resume(folder, 200)) > 7
    env = VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n))
    assert score(train("dqn", env, steps=96), env=env) > 7


def test_a_part_without_a_name_is_asked_for_again():
    def env():
        return own_parts.Echo(length=4)

    folder = train("a2c", env, steps=50)
    with pytest.raises(ValueError, match=r"env was <env>, which has no name.* as env=\.\.\."):
        score(folder)
    assert score(resume(folder, 100, env=env), env=env) == 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{OWN}Ecko"], 'no class or function "Ecko"'),
        (["nowhere:Echo"], "cannot be imported"),
        ([f"{OWN}Echo", "--env-kwargs", '{"lenght": 2}'], "unexpected keyword argument 'lenght'"),
        (["CartPole-v1", "--env-kwargs", "{length: 2}"], "is not valid JSON"),
        (["CartPole-v1", "--wrappers", "gymnasium.wrappers.Flatten"], "Put a colon"),
        (["CartPole-v1", "--wrappers", "gymnasium.wrappers:FrameStackObservation"], "stack_size"),
        (["CartPole-v1", "--train-wrappers", "gymnasium.wrappers:TimeAwareObservation"], "spaces"),
        (["CartPole-v1", "--encoder", f"{OWN}NotFlat"], "returned [2, 1, 4]"),
        (["CartPole-v1", "--encoder", f"{OWN}Witness"], "called with {'frame': ['n', 4]"),
        (["CartPole-v1", "--net-arch", "--recurrent"], "net_arch is empty"),
        (["CartPole-v1", "--seeds", "1", "1"], "each seed once"),
        ([f"{OWN}Echo", "--vector"], "is not a Gymnasium id"),
    ],
)
def test_a_wrong_part_is_named_before_any_folder_is_made(words, message, capsys, tmp_path):
    with pytest.raises(SystemExit):
        sys.exit(main(["train", "ppo", *words, *SHORT]))
    error = " ".join(capsys.readouterr().err.replace("│", " ").split())
    assert message in error and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": "os:mkdir", "env_kwargs": {"path": "called"}}, "a function of your own"),
        ({"env": "os:makedirs", "env_kwargs": {"name": "called"}}, "a function of your own"),
        ({"env": f"{OWN}np.save", "env_kwargs": {"file": "called", "arr": 0}}, "of your own"),
        ({"wrappers": [["builtins:print", {}]]}, "a function of your own"),
        ({"encoder": "subprocess:Popen"}, "a function of your own"),
        ({"env": "run.brought:Own-v0"}, "inside the run folder"),
        ({"encoder": "run.brought:Net"}, "inside the run folder"),
        ({"encoder": "run.brought:a:Net"}, "inside the run folder"),
        ({"algorithm": "run.brought"}, "inside the run folder"),
    ],
)
def test_a_run_folder_brings_no_code(change, message, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/samples/run-v3", tmp_path / "run")
    monkeypatch.syspath_prepend(tmp_path)
    (folder / "brought.py").write_text("open('called', 'w')")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    for read in (load_agent, resume, load_config):
        with pytest.raises(ValueError, match=f"{message}.* add --trust"):
            read(folder)
    assert not list(tmp_path.glob("called*"))


def test_a_function_of_ones_own_needs_no_trust_and_any_other_works_with_it():
    assert score(train("a2c", own_parts.make, steps=30)) == 3
    folder = train("a2c", "gymnasium:make", env_kwargs={"id": "CartPole-v1"}, steps=30)
    assert main(["eval", str(folder), "--n-workers", "0", "--episodes", "1"]) == 1
    assert main(["eval", str(folder), "--n-workers", "0", "--episodes", "1", "--trust"]) == 0


def test_an_unedited_copy_of_an_algorithm_trains_resumes_evaluates_and_films(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(ROOT / "agents/ppo.py", "my_ppo.py")
    for name in ("my_ppo", "ppo"):
        assert main(["train", name, f"{OWN}Echo", *SHORT, "--logdir", f"runs/{name}"]) == 0
        assert main(["resume", f"runs/{name}", "--steps", "128"]) == 0
    assert json.loads(Path("runs/my_ppo/config.json").read_text())["algorithm"] == "my_ppo"
    weights = [load_agent(f"runs/{name}").state_dict() for name in ("my_ppo", "ppo")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert score("runs/my_ppo") == 6 and record_video("runs/my_ppo")[0].exists()


def test_seeds_go_under_one_folder_and_are_compared_by_setting(capsys):
    for pay in ("1", "2"):
        words = ["train", "a2c", f"{OWN}Echo", *SHORT, "--env-kwargs", f'{{"pay": {pay}}}']
        assert main([*words, "--seeds", "0", "1"]) == 0
    assert [len(list(folder.glob("seed[01]"))) for folder in Path("runs").iterdir()] == [2, 2]
    capsys.readouterr()
    assert main(["compare", "runs", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results == compare_runs("runs") and "'pay': 2" in results[0]["label"]
    assert [(r["iqm"], r["low"], r["high"]) for r in results] == [(12, 12, 12), (6, 6, 6)]
    assert interquartile_mean(torch.tensor([100.0, 1, 3, -50, 2, 6, 0, 9]).numpy()) == 3


def test_a_run_of_an_earlier_release_is_compared_with_todays_as_one_setting():
    shutil.copytree(ROOT / "tests/samples/run-v2", "runs/old")
    assert main(["train", "--config", "runs/old/config.json", "--seed", "1"]) == 0
    (result,) = compare_runs("runs")
    assert (result["label"], len(result["runs"])) == ("dqn batchers/TwoArms-v0", 2)
