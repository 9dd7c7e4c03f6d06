"""Each check accepts right answers, and names each wrong one."""

import re

import pytest
import torch

from batchers.tutorials import EXERCISES, CheckFailed, check
from batchers.tutorials.checks.assignments import TIME_LIMITS
from batchers.tutorials.handout import lessons, without_solutions

from .answers import RIGHT, WRONG
from .notebooks import code_cells, read_solved

CHECK = re.compile(r'^check\("(.+?)"', re.MULTILINE)


def exercises(lesson):
    """For each check: the lesson's first cell, which has the imports, the answer's, and its own."""
    sources = [cell.source for cell in code_cells(read_solved(lesson))]
    for source in sources:
        if "### BEGIN SOLUTION" in source:
            answer = source
        for name in CHECK.findall(source):
            yield name, (sources[0], answer, source)


CELLS = {name: cells for lesson in lessons() for name, cells in exercises(lesson)}
SHORT = [name for name in EXERCISES if name not in TIME_LIMITS]  # test_assignments.py has the rest


@pytest.fixture(autouse=True)
def keep_thread_count():
    threads = torch.get_num_threads()  # the lessons' first cells change it
    yield
    torch.set_num_threads(threads)


def test_lessons_checks_and_tests_cover_the_same_exercises():
    assert list(CELLS) == list(EXERCISES)
    assert set(RIGHT) == set(SHORT)


@pytest.mark.parametrize("name", SHORT)
def test_the_lessons_solution_is_right(name, capsys):
    exec("\n".join(CELLS[name]), {})
    assert f"{name} is right" in capsys.readouterr().out


@pytest.mark.parametrize("name", SHORT)
def test_the_handouts_blank_gets_a_friendly_message(name):
    with pytest.raises(CheckFailed, match=f"{name} has no answer yet"):
        exec(without_solutions("\n".join(CELLS[name])), {})


@pytest.mark.parametrize("name", SHORT)
def test_another_right_answer_passes(name, capsys):
    check(name, RIGHT[name])
    assert f"{name} is right" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "answer", "words"),
    [
        pytest.param(name, *wrong, id=f"{name}-{wrong[1]}")
        for name in WRONG
        for wrong in WRONG[name]
    ],
)
def test_a_wrong_answer_is_named(name, answer, words):
    with pytest.raises(CheckFailed, match=re.escape(words)):
        check(name, answer)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda values, lengths: None, "return statement"),
        (lambda values, lengths: [3, 4, 6], "is a list"),
        (lambda values, lengths: values.max(1), "use `amax`"),
        (lambda values, lengths: values, "shape [3, 4], but it should have [3]"),
        (lambda values, lengths: values[:, 0], "you return\n    [1, 4, 5]\nin place of\n    [3, 4"),
    ],
)
def test_a_mistake_without_a_name_is_described(answer, words):
    with pytest.raises(CheckFailed, match=re.escape(words)):
        check("00.last_values", answer)


def test_an_error_in_the_answer_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError) as failure:
        check("00.make_mask", lambda lengths, n: n / 0)
    assert [entry.name for entry in failure.traceback[1:]] == ["check", "run_check", "<lambda>"]


def test_a_bad_call_is_explained():
    with pytest.raises(ValueError, match=r"no exercise 'make_mask'.*00\.make_mask"):
        check("make_mask", RIGHT["00.make_mask"])
    with pytest.raises(TypeError, match="without parentheses"):
        check("01.balancer", RIGHT["01.balancer"]())


def test_a_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    check("01.explore", RIGHT["01.explore"])
    assert torch.get_rng_state().equal(before)
