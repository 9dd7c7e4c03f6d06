"""A lesson goes through nbgrader as the manual says: generate, hand in, autograde."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from batchers.tutorials.handout import COURSE, lessons
from teacher.notebooks import solved

from .notebooks import ROOT, read

api = pytest.importorskip("nbgrader.api")
NAME = "00_batches_and_masks.ipynb"
HIDDEN = """
### BEGIN HIDDEN TESTS
assert make_mask(torch.tensor([700]), 701).sum() == 700
### END HIDDEN TESTS"""


@pytest.mark.parametrize("lesson", lessons()[1:], ids=lambda path: path.stem)  # but the intro
def test_nbgrader_accepts_the_metadata(lesson):
    from nbgrader.nbgraderformat import read as read_and_validate

    with solved(lesson).open(encoding="utf-8") as file:
        marks = [cell.metadata.get("nbgrader") for cell in read_and_validate(file, 4).cells]
    assert "try-it" in [mark.grade_id for mark in marks if mark]


def cell_of(notebook, name):
    (cell,) = (c for c in notebook.cells if c.metadata.get("nbgrader", {}).get("grade_id") == name)
    return cell


@pytest.mark.course
def test_generate_and_autograde_with_a_weight_a_hidden_test_and_a_mark_by_hand(tmp_path):
    def nbgrader(*words):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = [sys.executable, "-m", "nbgrader", *words]
        env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def save(notebook, folder):
        (tmp_path / folder).mkdir(parents=True)
        nbformat.write(notebook, tmp_path / folder / NAME)

    source = read(COURSE / NAME)
    weighty = cell_of(source, "00-make_mask")
    weighty.metadata.nbgrader.points, weighty.source = 5, weighty.source + HIDDEN
    save(source, "source/week3")
    nbgrader("generate_assignment", "week3")

    released = read(tmp_path / "release/week3" / NAME)
    assert "700" not in cell_of(released, "00-make_mask").source
    assert cell_of(released, "try-it").source == "YOUR ANSWER HERE"
    for cell in released.cells:
        if cell.metadata.get("nbgrader", {}).get("grade_id", "").endswith("-answer"):
            assert "raise NotImplementedError" in cell.source

    # This student does one exercise, and deletes the check of another.
    cell_of(released, "00-make_mask-answer").source = cell_of(source, "00-make_mask-answer").source
    cell_of(released, "00-masked_mean").source = "pass"
    cell_of(released, "try-it").source = "The padding is counted."
    save(released, "submitted/one/week3")
    nbgrader("autograde", "week3")

    with api.Gradebook(f"sqlite:///{tmp_path / 'gradebook.db'}") as book:
        grades = book.find_submission_notebook(Path(NAME).stem, "week3", "one").grades
        scores = {grade.name: grade.auto_score for grade in grades}
    assert scores == {"00-make_mask": 5, "00-last_values": 0, "00-masked_mean": 0, "try-it": None}
