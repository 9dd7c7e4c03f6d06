"""Settings from flags, presets and an edited `config.json`."""

import codecs
import json
from pathlib import Path

import gymnasium as gym
import pytest

from batchers.agents import load_config, ppo
from batchers.agents.algorithms import ALGORITHMS
from batchers.agents.cli import main
from batchers.agents.settings.families import FAMILIES
from batchers.agents.settings.presets import PRESETS

pytestmark = pytest.mark.usefixtures("elsewhere")

SHORT = ["--steps", "1", "--n-workers", "0", "--eval-episodes", "0", "--n-timesteps", "2"]
TEXT = '{\n  "algorithm": "ppo",\n  "env": "CartPole-v1",\n  "gamma": 0.5,\n  "steps": 1e3\n}\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_how_a_file_was_saved_changes_nothing(data):
    Path("edited.json").write_bytes(data)
    assert load_config("edited.json") == ppo.Config("CartPole-v1", gamma=0.5, steps=1000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gamma", "gama", 'no setting "gama"; the nearest is "gamma"'),
        ("gamma", "Learning-Rate", 'the nearest is "learning_rate"'),
        ("algorithm", "algoritm", 'Is "algoritm" misspelt'),
        ("ppo", "sarsa", "Choose among"),
        ("0.5", '"0.5"', "gamma is '0.5'. Give a number, without quotes"),
        ("0.5", "NaN", "gamma is nan"),
        ("0.5", "true", "gamma is True"),
        ("1e3", "1.5", "Give a whole number"),
        ("1e3", "1e3,", "no comma after the last"),
        ('"steps": 1e3', '"format_version": 1e999', "format_version is inf"),
        pytest.param("0.5", "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        pytest.param(
            '"gamma": 0.5',
            '"env_kwargs": {"a": ' + "[" * 200 + "]" * 200 + "}",
            "32 deep",
            id="nested",
        ),
        pytest.param(
            '"gamma": 0.5',
            ",".join(f'"k{i}": 0' for i in range(100_000)),
            'no setting "k0"',
            id="wide",
        ),
        ("steps", "gamma", '"gamma" more than once'),
    ],
)
def test_a_mistake_in_a_file_is_named(old, new, message):
    Path("edited.json").write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=message) as error:
        load_config("edited.json")
    assert "edited.json" in str(error.value)


def test_an_edited_config_starts_a_new_run_and_flags_override_it():
    assert main(["train", "ppo", "CartPole-v1", *SHORT, "--logdir", "first"]) == 0
    settings = json.loads(Path("first/config.json").read_text()) | {"gamma": 0.5}
    Path("first/config.json").write_text(json.dumps(settings))
    assert main(["train", "--config", "first/config.json", "--seed", "7"]) == 0
    written = Path("runs/ppo-CartPole-v1-seed7/config.json").read_text()
    assert json.loads(written) == settings | {"seed": 7}


def test_a_preset_is_shown_recorded_and_overridden_by_flags(capsys):
    words = ["train", "ppo", "Pendulum-v1", *SHORT]
    assert main([*words, "--learning-rate", "0.5", "--logdir", "with.json"]) == 0
    assert "preset for Pendulum-v1: gamma=0.9, learning_rate=0.5" in capsys.readouterr().out
    assert main([*words, "--no-preset", "--logdir", "without"]) == 0
    configs = load_config("with.json"), load_config("without")
    assert [(c.preset, c.gamma, c.learning_rate) for c in configs] == [
        ("Pendulum-v1", 0.9, 0.5),
        (None, 0.99, 1e-3),
    ]


def test_every_preset_is_valid():
    for name, presets in PRESETS.items():
        for env, preset in presets.items():
            if env in FAMILIES:
                continue  # test_real_environments.py trains with those
            assert ALGORITHMS[name].Config.tuned(env).to_dict().items() >= preset.items()
            outside = env.startswith(("popgym-", "mpe2.", "Fetch"))  # their packages may be missing
            assert env in gym.registry or outside


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_has_a_flag(capsys, algorithm):
    with pytest.raises(SystemExit):
        main(["train", algorithm, "--help"])
    text = capsys.readouterr().out
    names = set(ALGORITHMS[algorithm].Config("").to_dict()) - {"algorithm", "env", "preset"}
    assert all(f"--{name.replace('_', '-')}" in text for name in names)
