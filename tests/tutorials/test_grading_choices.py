"""A teacher chooses the lessons to grade, and adds exercises with private checks."""

import re
from dataclasses import replace

import pytest

from batchers.tutorials import check
from batchers.tutorials.checks.assignments import TIME_LIMITS
from batchers.tutorials.grade.course import Lesson, choose_lessons, lessons_in
from batchers.tutorials.grade.errors import InputError
from batchers.tutorials.grade.notebook import read_notebook
from batchers.tutorials.grade.private_checks import read_checks
from batchers.tutorials.handout import copy_course

from .notebooks import ROOT
from .test_grading import COURSE, FORMULA, RIGHT, grade, hand_in, mask, notebook, of_cells

PAGE = (ROOT / "docs/grading.md").read_text("utf-8")
FILES = dict(re.findall(r'```py title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))


def test_a_perfect_homework_among_blank_lessons_gets_full_marks(tmp_path):
    copy_course(tmp_path / "class" / "ana", exercises=True)
    hand_in(tmp_path / "class", {"ana/mine.ipynb": notebook(RIGHT), "bo/a.pdf": b""})
    rows, summary = grade(tmp_path / "class", "--lessons", "0")
    assert [(row["total"], row["out_of"]) for row in rows.values()] == [("3", "3"), ("0", "3")]
    assert "01.explore" not in rows["ana"]
    assert "lesson 01 was not asked for: 1" in summary
    assert "01_agents_and_batchers.ipynb: lesson 01 was not asked for" in rows["ana"]["text"]


def test_a_named_lesson_counts_even_if_nobody_did_it(tmp_path):
    folder = hand_in(tmp_path / "class", {"ana.ipynb": notebook(RIGHT)})
    rows, summary = grade(folder, "--lessons", "00", "05")
    assert (rows["ana"]["total"], rows["ana"]["out_of"], rows["ana"]["05.endings"]) == (
        "3",
        "5",
        "",
    )
    assert summary.count("nobody answered it, yet it counts") == 1


def test_lessons_are_named_as_people_type_them():
    among = [Lesson(number, "", "", {}) for number in ("A", "00", "01", "02", "10", "H1")]
    chosen = choose_lessons(among, ["h1", "10,2", "a", "02", "0"])
    assert [lesson.number for lesson in chosen] == ["A", "00", "02", "10", "H1"]


def test_a_scratch_notebook_does_not_pass_for_a_later_lesson():
    later = [lesson for lesson in COURSE if not "00" <= lesson.number <= "11"]
    later.append(Lesson("H9", "H9_more", "More", {"H9.a": "train", "H9.b": "train"}))
    for lesson in later:
        code = [f"def {name}(): pass" for name in lesson.answers.values()]
        scratch = read_notebook(of_cells(*code))
        assert lessons_in(scratch, later, []) == []
        assert lessons_in(scratch, later, [lesson]) == [lesson]


def test_the_first_twelve_lessons_are_worth_what_they_were():
    """One more exercise in any would lower the marks of every notebook handed out before."""
    sizes = [len(lesson.answers) for lesson in COURSE if "00" <= lesson.number <= "11"]
    assert sizes == [3, 3, 3, 3, 3, 2, 2, 3, 3, 3, 3, 3]


def test_a_stage_gets_its_time_limit_on_top_of_the_timeout(tmp_path, monkeypatch):
    for exercise in ("00.make_mask", "00.masked_mean", "00.last_values"):
        monkeypatch.setitem(TIME_LIMITS, exercise, 60)
    slow = notebook("k = sum(range(2 * 10**7))", mask(f"k\nreturn {FORMULA}"))
    rows, _ = grade(hand_in(tmp_path / "class", {"ana.ipynb": slow}), "--timeout", "0.01")
    assert rows["ana"]["total"] == "3"


def test_a_misspelled_exercise_is_an_error_whatever_the_answer_is_called():
    def make_maks(lengths, n): ...

    for name in ("00.make_maks", "0.make_maks", "lab1.make_maks"):
        with pytest.raises(ValueError, match=f"no exercise '{name}'"):
            check(name, make_maks)


def test_the_manuals_own_exercise_is_graded_and_its_check_stays_private(tmp_path):
    def lab(body):
        return of_cells(re.sub("raise NotImplementedError.*", body, FILES["lab1.ipynb"]))

    files = {
        "lab1_alaba.ipynb": lab("return torch.special.entr(probabilities).sum(-1)"),
        "bits.ipynb": lab("return torch.special.entr(probabilities).sum(-1) / 0.693"),
        "nan.ipynb": lab("return -(probabilities * probabilities.log()).sum(-1)"),
        "blank.ipynb": of_cells(FILES["lab1.ipynb"]),
        "asserts.ipynb": lab("assert False, 'mine'"),
    }
    (tmp_path / "checks.py").write_text(FILES["checks.py"])
    rows, _ = grade(hand_in(tmp_path / "class", files), "--checks", str(tmp_path / "checks.py"))
    assert [name for name, row in rows.items() if row["lab1.entropy"] == "1"] == ["alaba"]
    assert "wrong\n      Use the natural logarithm" in rows["bits"]["text"]
    assert "wrong\n      An action of probability 0" in rows["nan"]["text"]
    assert "unanswered" in rows["blank"]["text"]
    assert "error\n      cell 1" in rows["asserts"]["text"]
    assert not any(re.search(r"allclose|checks\.py", row["text"]) for row in rows.values())


def test_own_exercises_join_a_lesson(tmp_path):
    source = """
def bare(answer):
    assert answer(2) == 4

CHECKS = {"00.double": bare, "0.square": lambda f: f(3) == 9, "00.half": lambda f: typo}
"""
    (tmp_path / "checks.py").write_text(source)
    answers = "def double(x): return {}\ndef square(x): return {}\ndef half(x): return x / 2"
    files = {
        "ana.ipynb": notebook(RIGHT, answers.format("2 * x", "x * x")),
        "bo.ipynb": notebook(RIGHT, answers.format("x", "x")),
    }
    folder = hand_in(tmp_path / "class", files)
    rows, summary = grade(folder, "--checks", str(tmp_path / "checks.py"))
    assert [(row["total"], row["out_of"]) for row in rows.values()] == [("5", "6"), ("3", "6")]
    assert rows["bo"]["text"].count("not the one that the check expects") == 2
    assert "00.half: 0 of 2" in summary
    assert "00.half: every answer ended in NameError" in summary
    assert "NameError: name 'typo'" in rows["ana"]["text"]


def test_a_teachers_notebook_may_begin_as_a_lessons_copy():
    own = Lesson("lab", "lab", "lab", {"lab.a": "a", "lab.b": "b"}, is_custom=True)
    lesson = replace(COURSE[0], answers={"00.make_mask": "make_mask"})
    copy = [RIGHT, "check('00.make_mask', make_mask)", "def a(): pass"]
    assert lessons_in(read_notebook(of_cells(*copy)), [lesson, own], []) == [lesson]
    copy.append("class b: pass")
    assert lessons_in(read_notebook(of_cells(*copy)), [lesson, own], []) == [lesson, own]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "lists no checks"),
        ("CHECKS = [abs]", "lists no checks"),
        ("x = 1\nimport absent", "line 2: ModuleNotFoundError"),
        ("x = 1\ndef f(:", "SyntaxError.*line 2"),
        ("CHECKS = {'entropy': abs}", "'entropy' names no exercise"),
        ("CHECKS = {'00.make_mask': abs}", "an exercise of the course"),
        ("CHECKS = {'lab.f': lambda: None}", "one argument"),
        ("CHECKS = {'lab.f': None}", "has no check"),
    ],
)
def test_a_bad_file_of_checks_is_explained(tmp_path, source, words):
    (tmp_path / "checks.py").write_text(source)
    with pytest.raises(InputError, match=words):
        read_checks(tmp_path / "checks.py")
