"""The grader takes submissions as they arrive, and accounts for every file."""

import io
import json
import os
import unicodedata
import zipfile

import pytest

from batchers.tutorials.grade import submissions
from batchers.tutorials.grade.__main__ import main
from batchers.tutorials.grade.course import lessons_in
from batchers.tutorials.grade.grading import Result
from batchers.tutorials.grade.notebook import read_notebook
from batchers.tutorials.grade.reporting import write_reports
from batchers.tutorials.grade.students import Owners, Student
from batchers.tutorials.grade.submissions import File, find_files
from batchers.tutorials.grade.submitters import find_submitters
from tests.helpers import posix

from .test_grading import COURSE, LESSONS, RIGHT, WRONG, grade, hand_in, notebook

GOOD, FLAWED = notebook(RIGHT), notebook(WRONG)
LESSON = LESSONS["00"].read_text("utf-8")


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def owners(paths, book=None):
    files = [File(tuple(path.split("/"))) for path in paths]
    known = Owners(1, COURSE, find_submitters(files, 1, book))
    return [" and ".join(map(str, known.of(file, is_notebook=True))) for file in files]


@pytest.mark.parametrize(
    ("path", "student"),
    [
        ("ana/week 1/Untitled.ipynb", "ana"),
        ("ana.zip/work.ipynb", "ana"),
        ("Ana B. Lee.IPYNB", "Ana B. Lee"),
        ("ana.ipynb.json", "ana"),
        ("ana_02_reinforce.ipynb", "ana"),
        ("02_reinforce - Ana.ipynb", "Ana"),
        ("02_reinforce (1).ipynb", "02_reinforce (1)"),
        ("Copy of 02_reinforce.ipynb", "Copy of 02_reinforce"),
        ("007.ipynb", "007"),
        ("all.zip/Ana Lee_41_assignsubmission_file_/a.ipynb", "Ana Lee (41)"),
        ("Ana Lee_42_assignsubmission_file_a.ipynb", "Ana Lee (42)"),
        ("leeana_4711_880123_02_reinforce-1.ipynb", "leeana (4711)"),
        ("leeana_LATE_4711_880123_a.ipynb", "leeana (4711)"),
        ("ana/backup_20250131_120000_a.ipynb", "ana"),
        ("hw_2025_123456_ana.ipynb", "hw_2025_123456_ana"),
        ("leeana_57_880123_10_actors_and_a_learner_ddpg.ipynb", "leeana (57)"),
        ("leeana_2045_880123_a.ipynb", "leeana (2045)"),
        ("leeana_20481234_880123_a.ipynb", "leeana (20481234)"),
        ("leeana_4711_880123_20481234_a.ipynb", "leeana (4711)"),
        ("team_101_4711_880123_a.ipynb", "team_101 (4711)"),
        ("team_7_LATE_4711_880123_a.ipynb", "team_7 (4711)"),
        ("red_team_4711_880123_a.ipynb", "red_team (4711)"),
        ("Default group_assignsubmission_file/a.ipynb", "Default group"),
        ("leeana_4711_880123_Bo Ng_43_assignsubmission_file_a.ipynb", "leeana (4711)"),
        ("leeana_4711_880123_a.zip/Bo Ng_43_assignsubmission_file/a.ipynb", "leeana (4711)"),
        ("Ana Lee_41_assignsubmission_file_ngbo_4714_880123_a.ipynb", "Ana Lee (41)"),
        ("Ana_41_assignsubmission_file/assignment_5_export/submission_2/a.ipynb", "Ana (41)"),
    ],
)
def test_a_path_names_its_student(path, student):
    assert owners([path]) == [student]


@pytest.mark.parametrize(
    "expected",
    [
        {f"cs_101_{n}.ipynb": f"cs_101_{n}" for n in ("123456_ana", "123457_bo")},
        {f"lab_{n}.ipynb": f"lab_{n}" for n in ("1_123456_ana", "2_123457_bo")},
        {f"{n}_2025_123456_a.ipynb": f"{n}_2025_123456_a" for n in ("ana", "bo")},
        {"ana/hw_123_45678_a.ipynb": "ana", "bo/hw_123_45678_a.ipynb": "bo"},
        {"ana/Bo_43_assignsubmission_file/a.ipynb": "ana", "bo/a.ipynb": "bo"},
        {
            "monday/Ana_41_assignsubmission_file/a.ipynb": "Ana (41)",
            "friday/Bo_43_assignsubmission_file/a.ipynb": "Bo (43)",
        },
        {
            "all.zip/leeana_57_880123_a.ipynb": "leeana (57)",
            "all.zip/ngbo_2025_880124_a.ipynb": "ngbo (2025)",
            "all.zip/team_2_9_880125_a.ipynb": "team_2 (9)",
            "late/a.ipynb": "late",
        },
    ],
)
def test_the_names_in_a_class_are_judged_together(expected):
    assert owners(expected) == list(expected.values())


def test_a_zip_named_after_one_student_and_a_group_with_a_dot_lose_no_work(tmp_path):
    paths = [".NET_7_assignsubmission_file/a.ipynb", "ana/a.ipynb", "bo/a.ipynb"]
    hand_in(tmp_path, {"ana.zip": zipped(dict.fromkeys(paths, GOOD))})
    assert [(f.path, f.content) for f in find_files(tmp_path / "ana.zip")] == [
        (path, GOOD) for path in paths
    ]


@posix
def test_a_students_link_leads_to_nobody_elses_files(tmp_path):
    hand_in(tmp_path, {"class/ana/a.ipynb": FLAWED, "late/bo/a.ipynb": GOOD, "own/exam.pdf": b""})
    (tmp_path / "class/bo").symlink_to(tmp_path / "late/bo")  # the teacher's link
    (tmp_path / "class/ana/b.ipynb").symlink_to("../bo/a.ipynb")
    (tmp_path / "class/ana/c").symlink_to(tmp_path / "own")
    rows, _ = grade(tmp_path / "class")
    assert {name: row["total"] for name, row in rows.items()} == {"ana": "2", "bo": "3"}
    assert "b.ipynb: a link" in rows["ana"]["text"] and "exam" not in rows["ana"]["text"]


def test_an_enormous_notebook_does_not_hold_up_the_class(tmp_path):
    files = {"ana.ipynb": notebook(RIGHT, "k = 0\n" * 500_000), "bo.ipynb": GOOD}
    rows, summary = grade(hand_in(tmp_path / "class", files))
    assert (rows["ana"]["total"], rows["bo"]["total"]) == ("0", "3")
    assert "ana.ipynb: has more than 20,000 lines" in summary


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_notebook_reads_the_same_however_it_was_saved(encoding):
    cells = [
        {"source": "".join(cell["source"]).replace("\n", "\r\n"), "cell_type": cell["cell_type"]}
        for cell in json.loads(LESSON)["cells"]
    ]
    saved = json.dumps({"metadata": {"colab": {}}, "cells": cells}, indent=2, ensure_ascii=False)
    content = saved.replace("\n", "\r\n").encode(encoding)
    assert read_notebook(content) == read_notebook(LESSON.encode())


def test_lessons_pasted_together_are_each_found():
    paths = LESSONS["00"], LESSONS["01"]
    cells = [cell for path in paths for cell in json.loads(path.read_bytes())["cells"]]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    found = lessons_in(read_notebook(json.dumps({"cells": code}).encode()), COURSE, [])
    assert [lesson.stem for lesson in found] == [path.stem for path in paths]


@posix
def test_a_messy_class_is_graded_and_every_file_is_accounted_for(tmp_path):
    graded = {
        "Zoë/final.ipynb": FLAWED,
        unicodedata.normalize("NFD", "Zoë/old/v1.IPYNB"): GOOD,
        "Zoë/renamed.txt": LESSONS["05"].read_bytes(),
        "cut.ipynb": GOOD[: GOOD.index(b"def last_values")],
        "odd cell.ipynb": GOOD.replace(b'"cells": [', b'"cells": [null, {"source": 1}, '),
        "zip.zip": zipped({"zip/inner.zip": zipped({"../../up.ipynb": GOOD})}),
    }
    refused = {
        "Zoë/report.pdf": (b"%PDF", "not a notebook"),
        "empty.ipynb": (b"", "an empty file"),
        "page.ipynb": (b"<html>", "damaged, or not a notebook"),
        "other.ipynb": (b'{"cells": []}', "holds no exercise"),
        "torn.zip": (zipped({"a.ipynb": GOOD})[:50], "cannot be unzipped"),
        "rar/work.rar": (b"Rar!", "an archive"),
        "roster.txt": (b"Zoe", "not a notebook"),
    }
    clutter = {"Zoë/.ipynb_checkpoints/a.ipynb": GOOD, "._A_1_assignsubmission_file_a.ipynb": b"0"}
    files = graded | clutter | {name: content for name, (content, _) in refused.items()}
    folder = hand_in(tmp_path / "class", files)
    (folder / "absent").mkdir()
    (folder / "Zoë" / "loop").symlink_to(folder)
    os.mkfifo(folder / "Zoë" / "pipe.ipynb")

    rows, summary = grade(folder)
    totals = {"Zoë": "5", "cut": "2", "odd cell": "3", "zip": "3"}
    totals |= dict.fromkeys(["absent", "empty", "other", "page", "rar", "torn"], "0")
    assert {name: row["total"] for name, row in rows.items()} == totals
    assert (rows["cut"]["00.last_values"], rows["cut"]["05.endings"]) == ("0", "")
    assert {row["out_of"] for row in rows.values()} == {"5"}
    for name, (_, reason) in refused.items():
        assert f"{name}: {reason}" in summary
    for words in [".ipynb_checkpoints", "._A_1", "loop: a link", "pipe.ipynb", "cut.ipynb: dam"]:
        assert words in summary
    assert "3 of 3  Zoë/old/v1.IPYNB\n    2 of 3  Zoë/final.ipynb" in summary
    assert "Not counted: Zoë/final.ipynb" in rows["Zoë"]["text"]
    assert "empty.ipynb: an empty file" in rows["empty"]["text"]
    assert sorted(os.listdir(tmp_path)) == ["class", "out"]


def test_a_zipped_class_in_groups(tmp_path):
    files = {"class/red/ana/a.ipynb": GOOD, "class/red/Zo??.ipynb": FLAWED, "__MACOSX/._a": b""}
    (tmp_path / "class.zip").write_bytes(zipped(files).replace(b"Zo??", "Zoë".encode()))
    rows, summary = grade(tmp_path / "class.zip", "--level", "2")
    assert {name: row["total"] for name, row in rows.items()} == {"ana": "3", "Zoë": "2"}
    assert "__MACOSX/._a" in summary


@pytest.mark.parametrize(
    ("others", "totals"),
    [
        (["a/bo", "b/cy"], {"a/ana": "3", "b/ana": "2", "bo": "0", "cy": "0"}),  # two groups
        (["a/bo", "b/bo"], {"ana": "3", "bo": "0"}),  # two weeks
        (["a/bo"], {"ana": "3", "bo": "0"}),  # a late correction
    ],
)
def test_namesakes_in_two_groups_keep_their_own_marks(tmp_path, others, totals):
    files = {"a/ana/x.ipynb": GOOD, "b/ana/x.ipynb": FLAWED} | {f"{o}/x.pdf": b"" for o in others}
    rows, _ = grade(hand_in(tmp_path / "class", files), "--level", "2")
    assert {name: row["total"] for name, row in rows.items()} == totals


def test_a_zip_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_MEGABYTES", 1)
    hand_in(tmp_path, {"ana.zip": zipped({"a.ipynb": b" " * 2_000_000})})
    (file,) = find_files(tmp_path)
    assert (file.content, file.problem[:16]) == (b"", "larger than 1 MB")


def test_names_stay_text_in_the_table_and_in_paths(tmp_path):
    plain = ["Zoë", "zoë", "CON", "a/../../b", "李" * 200, "s1234"]
    marked = ["=1+1", "+1", "-1", "@a", " =1", "007", "1-2", "1e5", "TRUE", "March 1", ".."]
    results = [Result("a", (Student(name),), problem="b") for name in [*plain, *marked, "a;=1"]]
    write_reports(results, [], None, tmp_path)
    table = (tmp_path / "grades.csv").read_bytes()
    assert table.startswith(b"\xef\xbb\xbfstudent,")
    names = {line.partition(",")[0] for line in table.decode().splitlines()[1:]}
    assert names == {*plain, *(f"'{name}" for name in marked), "a;'=1"}
    files = {name.casefold() for name in os.listdir(tmp_path / "feedback")}
    assert len(files) == len(names)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "There is no absent"),
        (["class", "--out", "old"], "never overwritten"),
        (["class", "--out", "old/grades.csv"], "never overwritten"),
        (["class", "--out", "old/grades.csv/new"], "Give another folder"),
        (["class", "--out", "class/grades"], "among the submissions"),
        (["class", "--timeout", "nan"], "--timeout is nan"),
        (["class", "--level", "0"], "--level is 0"),
        (["class", "--lessons", "2", "99"], "has '99', which is no lesson"),
        (["class", "--lessons", ","], "has '', which is no lesson"),
        (["class", "--column", "Lab"], "needs --gradebook too"),
        (["class", "--gradebook", "absent.csv"], "Cannot read absent.csv"),
        (["class", "--checks", "absent.py"], "Cannot read absent.py"),
        (
            ["class", "--no-sandbox"],
            "no notebook of the course that could be graded.\n  a.pdf: not a notebook",
        ),
        (["--help"], "sandbox"),
    ],
)
def test_a_bad_command_is_explained(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(hand_in(tmp_path, {"class/a.pdf": b"", "old/grades.csv": b"mine"}))
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert words in f"{ending.value.code}{''.join(capsys.readouterr())}"
    assert (tmp_path / "old" / "grades.csv").read_bytes() == b"mine"
    assert os.listdir(tmp_path / "class") == ["a.pdf"]
