"""The trainers, the course and the examples use the library through its public names alone."""

import ast
import importlib
import json

import pytest

from batchers.agents.algorithms import ALGORITHMS
from tests.helpers import ROOT, public_modules

PUBLIC = set(public_modules())
LIBRARY = {
    name for name in PUBLIC if not name.startswith(("batchers.agents", "batchers.tutorials"))
}
MAY_IMPORT = {
    "batchers": set(),  # itself only by relative imports
    "agents": LIBRARY
    | {"batchers.agents.networks", "batchers.agents.runs", "batchers.agents.ddpg"},
    "tutorials": PUBLIC,
    "examples": PUBLIC - {"batchers.tutorials"},
}
OURS = {"batchers", "agents", "tutorials", "examples", "benchmarks", "tests"}


def code_of(file):
    if file.suffix == ".py":
        return file.read_text("utf-8")
    cells = json.loads(file.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def violations(code, path):
    """The imports in `code` that a file at `path`, such as "agents/ppo.py", may not have."""
    folder, *inside = path.split("/")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            imports = [(alias.name, []) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports = [(node.module or "", [alias.name for alias in node.names])]
        else:
            continue
        for module, names in imports:
            if level := getattr(node, "level", 0):
                targets = {module.partition(".")[0]} if module else set(names)
                downwards = folder == "batchers" and level == len(inside) and targets & OURS
                if level > len(inside) or downwards:
                    yield ast.unparse(node)
            elif module.partition(".")[0] in OURS and not (
                module in MAY_IMPORT[folder]
                and set(names) <= set(importlib.import_module(module).__all__)
            ):
                yield ast.unparse(node)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    files = [*ROOT.glob(f"{folder}/**/*.py"), *ROOT.glob(f"{folder}/*.ipynb")]
    found = {
        (file.name, line)
        for file in files
        for line in violations(code_of(file), file.relative_to(ROOT).as_posix())
    }
    assert files and not found


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("from ..agents import ppo", "batchers/data/x.py"),
        ("from . import tutorials", "batchers/x.py"),
        ("import tests.helpers", "batchers/x.py"),
        ("from batchers.core.random_streams import noise", "agents/x.py"),
        ("from batchers.losses import _real", "agents/x.py"),
        ("from batchers.tutorials import check", "agents/x.py"),
        ("from ..streams import noise", "tutorials/x.py"),
        ("def f():\n    from batchers.agents.ppo import losses", "examples/x.py"),
    ],
)
def test_a_forbidden_import_is_found(code, path):
    assert len(list(violations(code, path))) == 1


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_can_be_copied_since_it_uses_public_names_alone(name):
    tree = ast.parse(code_of(ROOT / f"agents/{name}.py"))
    assert not [node for node in ast.walk(tree) if getattr(node, "level", 0)]
    attributes = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    assert not [name for name in attributes if name.startswith("_") and not name.endswith("__")]
