"""Every public name, signature, batch key and flag is a promise. `interface.txt` lists them."""

import re

import pytest

from batchers.agents.runs.checkpoints import CHECKPOINT_VERSION
from tests.helpers import ROOT
from tests.interface import ADDED, RELEASED, broken, interface, read


def test_every_released_call_is_still_allowed_and_every_addition_is_meant():
    released, present = read(RELEASED), interface()
    assert not list(broken(released, present)), "Users' programs rely on these."
    assert present - released == read(ADDED), "If you mean these: python -m tests.interface"


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=None)", True),
        ("f(a, *, b=1)", "f(a, c=0, b=1)", True),
        ("f(a, /)", "f(renamed)", True),
        ("f(a)", "f(a=1)", True),
        ("f(*a, b=1)", "f(*c, d=2, b=1)", True),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a)", False),
        ("f(a)", "f(renamed)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "g(a)", False),
        ("f(*a)", "f(a=())", False),
        ("f(*a)", "f(b=1, *a)", False),
        ("f(*a, b=1)", "f(b=1, *a)", False),
        ("f(**a)", "f(*, b=1, **a)", False),
        ("f(**a)", "f()", False),
        ("Config.a = 1", "Config.a = 2", False),
    ],
)
def test_an_addition_is_told_from_a_break(old, new, kept):
    assert list(broken({old}, {new})) == ([] if kept else [old])


def test_every_checkpoint_format_has_a_stored_run():
    stored = {int(re.sub(r"\D", "", run.name)) for run in ROOT.glob("tests/samples/run-v*")}
    assert stored == set(range(1, CHECKPOINT_VERSION + 1))
