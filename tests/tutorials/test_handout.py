"""`python -m batchers.tutorials` copies the course, and never touches a student's work."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from batchers.tutorials.__main__ import main
from batchers.tutorials.handout import (
    ANSWER,
    COURSE,
    copy_course,
    lessons,
    number_of,
    without_solutions,
)

from .claims import CLAIMS
from .notebooks import ROOT, code_cells, read, read_solved

NAMES = [lesson.relative_to(COURSE) for lesson in lessons()]
SOLUTION = re.compile(r"### BEGIN SOLUTION\n(.*?) *### END SOLUTION", re.DOTALL)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def handouts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handout")
    copy_course(folder, exercises=True)
    return {lesson: read(folder / lesson.relative_to(COURSE)) for lesson in lessons()}


def test_the_command_copies_the_index_and_every_lesson(tmp_path):
    folder = tmp_path / "my class" / "week 1"
    command = [sys.executable, "-m", "batchers.tutorials", str(folder)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    sources = [COURSE / "README.md", COURSE / "GLOSSARY.md", *lessons()]
    assert len(sources) == 2 + len(CLAIMS)
    assert contents(folder) == {path.relative_to(COURSE): path.read_bytes() for path in sources}


@pytest.mark.parametrize("flags", [[], ["--exercises"]])
def test_a_second_run_keeps_work_and_restores_what_is_missing(tmp_path, capsys, flags):
    main([str(tmp_path), *flags])
    first = contents(tmp_path)
    edited, deleted, untouched = NAMES[0], NAMES[3], NAMES[-1]
    (tmp_path / edited).write_text("my work")
    (tmp_path / deleted).unlink()
    capsys.readouterr()

    main([str(tmp_path), *flags])
    assert contents(tmp_path) == first | {edited: b"my work"}
    said = [line.split() for line in capsys.readouterr().out.splitlines()]
    for outcome, path in [("kept", edited), ("copied", deleted), ("unchanged", untouched)]:
        assert [outcome, path.as_posix()] in said


def test_a_student_is_told_of_solutions_that_were_there_already(tmp_path, capsys):
    main([str(tmp_path), "--exercises"])
    assert "solutions" not in capsys.readouterr().out.replace(str(tmp_path), "")
    (tmp_path / NAMES[3]).write_bytes(lessons()[3].read_bytes())
    main([str(tmp_path), "--exercises"])
    assert f"show the solutions: {NAMES[3]}\n" in capsys.readouterr().out


def test_make_course_opens_the_exercises_and_the_index_warns_before_its_first_link():
    assert "-m batchers.tutorials course --exercises" in (ROOT / "Makefile").read_text("utf-8")
    index = (COURSE / "README.md").read_text("utf-8")
    assert index.index("show the solutions") < index.index(".ipynb)")


def test_solutions_do_not_replace_a_handout(tmp_path):
    copy_course(tmp_path, exercises=True)
    handout = contents(tmp_path)
    copy_course(tmp_path)
    assert contents(tmp_path) == handout


def test_a_folder_or_a_link_in_a_lessons_place_is_kept(tmp_path):
    folder, link = (tmp_path / name for name in NAMES[5:7])
    folder.mkdir()
    link.symlink_to(tmp_path / "elsewhere")
    outcomes = copy_course(tmp_path)
    assert outcomes[folder.name] == outcomes[link.name] == "kept"
    assert not (tmp_path / "elsewhere").exists()


def test_a_failed_write_leaves_no_half_lesson(tmp_path, monkeypatch):
    def open_read_only(path, mode="r", *arguments, **keywords):
        if mode == "xb":
            path.touch()
        return real_open(path, "rb", *arguments, **keywords)

    real_open = Path.open
    monkeypatch.setattr(Path, "open", open_read_only)
    with pytest.raises(OSError):
        copy_course(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_folder_is_explained(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        main([str(tmp_path / "notes")])
    assert "Give a folder" in capsys.readouterr().err


@pytest.mark.parametrize("lesson", lessons()[1:], ids=lambda path: path.stem)  # but the intro
def test_a_handout_has_blanks_and_no_solution_or_output(handouts, lesson):
    handout, solved = handouts[lesson], read_solved(lesson)
    nbformat.validate(handout)
    solutions = SOLUTION.findall("\n".join(cell.source for cell in solved.cells))
    text = "\n".join(cell.source for cell in code_cells(handout))
    assert solutions
    assert text.count("raise NotImplementedError") == len(solutions)
    for cell in code_cells(handout):
        ast.parse(cell.source)
        assert (cell.outputs, cell.execution_count) == ([], None)
    assert solved.cells[-2].source.startswith(ANSWER)
    assert handout.cells[-2].source == f"{ANSWER} Double-click here, and write yours."

    everywhere = "\n".join(cell.source for each in handouts.values() for cell in each.cells)
    assert "SOLUTION" not in everywhere + (COURSE / "README.md").read_text("utf-8")
    for solution in solutions if number_of(lesson) != "F" else ():  # F's differ by one line
        longest_line = max(solution.splitlines(), key=len).strip().removeprefix("return ")
        assert longest_line not in everywhere


def test_each_block_becomes_one_line_at_its_indent():
    source = "if a:\n    ### BEGIN SOLUTION\n    b\n    c\n    ### END SOLUTION\nd\n"
    source += "# BEGIN SOLUTION\ne\n# END SOLUTION"
    lines = [line.partition("(")[0] for line in without_solutions(source).split("\n")]
    assert lines == ["if a:", "    raise NotImplementedError", "d", "raise NotImplementedError"]


@pytest.mark.parametrize("edges", ["BEGIN", "END", "BEGIN BEGIN END", "BEGIN END END"])
def test_unpaired_markers_are_refused(edges):
    with pytest.raises(ValueError, match="SOLUTION"):
        without_solutions("\n".join(f"### {edge} SOLUTION" for edge in edges.split()))
