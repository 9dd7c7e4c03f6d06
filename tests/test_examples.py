import ast
import importlib
import os
import runpy
import subprocess
import sys

import pytest

from batchers import SegmentBatcher, replay
from tests.helpers import ROOT, close

EXAMPLES = sorted(ROOT.glob("examples/*.py"))

# The flags of a short run, and a score far above the baseline's and well below any seed's.
RUNS = {
    "hindsight.py": ("--steps 15000 --n-bits 12 --n-workers 0", 0.7),  # without hindsight: near 0
    "attention.py": ("--updates 200 --n-workers 0", 0.7),  # without memory: 0.25
    "skills.py": ("--updates 120 --n-workers 0", 0.6),  # without the learned reward: under 0.4
    "salesman.py": ("--updates 30 --n-workers 0", 0.85),  # a random tour: 0.55
    "self_play.py": ("--updates 20 --n-workers 0", 0.72),  # random play: 0.56
}

each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)


def private_names(source):
    """What `source` takes from outside a module's `__all__`, or by a name with an underscore."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):  # which would hide the names that are used
            found += [name.name for name in node.names if name.name.startswith("batchers")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("batchers"):
            public = getattr(importlib.import_module(node.module), "__all__", ())
            found += [name.name for name in node.names if name.name not in public]
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr != "__init__":
            found.append(node.attr)
    return found


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from batchers.data.dict_tensor import unchecked", "unchecked"),
        ("from batchers.losses import value_loss, _real", "_real"),
        ("import batchers.core.random_streams", "batchers.core.random_streams"),
        ("batch._tensors", "_tensors"),
    ],
)
def test_a_private_name_is_noticed(source, name):
    assert private_names(source) == [name]


def test_every_example_is_run_and_documented():
    tested_apart = {"grpo.py", "language_model.py"}  # in test_language_model.py
    assert {path.name for path in EXAMPLES} == set(RUNS) | tested_apart
    page = "".join(
        (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("examples", "goals", "sets")
    )
    assert [name for name in RUNS if f"python examples/{name}" not in page] == []


@each_example
def test_is_short_and_uses_only_public_names(path):
    source = path.read_text("utf-8")
    assert len(source.splitlines()) < 150
    assert private_names(source) == []


@pytest.mark.course
@pytest.mark.parametrize("name", RUNS)
def test_learns(name, tmp_path):
    path, (flags, least) = ROOT / "examples" / name, RUNS[name]
    if name == "self_play.py":
        pytest.importorskip("pettingzoo")
    result = subprocess.run(
        [sys.executable, path, *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert float(result.stdout.split()[-1]) > least, result.stdout


@pytest.mark.parametrize("window", [1, 3, 12])
def test_attention_over_a_sequence_is_attention_step_by_step(window):
    example = runpy.run_path(str(ROOT / "examples/attention.py"))
    agent, sizes = example["AttentionAgent"](window), {"n_envs": 2, "n_timesteps": 9}
    with SegmentBatcher(agent, example["Recall"], n_workers=0, **sizes) as batcher:
        batch = [batcher.collect() for _ in range(2)][1]
    out = replay(agent, batch, bootstrap=True)
    close(out["logits"], batch["logits"])
    close(out["_value"][:, 3:-1], batch["value"][:, 4:])
