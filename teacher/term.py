"""Writes a term's folder, whose `students` half holds no solution, answer or exam."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import Page

from batchers.tutorials.handout import copy_course
from batchers.tutorials.install_cell import Installer

from .decks import SLIDES, deck
from .notebooks import ASSIGNMENTS
from .rendering import to_html, write_html_and_pdf
from .sheets import sheets

HERE = Path(__file__).parent


def write_term(folder: Path, seed: int, page: Page, install: Installer | None = None) -> None:
    """Fill `folder`/students and `folder`/teacher. `page` prints the PDF files."""
    students, teacher = folder / "students", folder / "teacher"
    decks = {source.stem: deck(source) for source in SLIDES}  # a teacher's edit may fail here

    copy_course(students / "lessons", exercises=True, install=install)
    copy_course(teacher / "solutions")
    shutil.copytree(ASSIGNMENTS, teacher / "solutions/assignments", dirs_exist_ok=True)

    # Students install this wheel, because a clone would show them the solutions.
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--wheel-dir", students, HERE.parent], check=True)
    (wheel,) = students.glob("*.whl")
    manual = (HERE.parent / "docs/teaching.md").read_text("utf-8")
    (plan,) = re.findall(r"^\| Week \|.*?\n(?=\n)", manual, re.DOTALL | re.MULTILINE)
    for half in (students, teacher):
        text = (HERE / f"texts/{half.name}.md").read_text("utf-8")
        text = text.format(wheel=wheel.name, seed=seed, plan=plan)
        (half / "README.md").write_text(text, "utf-8")

    for name, markdown in decks.items():
        write_html_and_pdf(to_html(markdown, "slides"), students / "slides" / name, page)
    documents = {students / "project": (HERE / "texts/project.md").read_text("utf-8")}
    for name, sheet in sheets(seed).items():
        documents[(teacher if sheet.is_exam else students) / name] = sheet.markdown(answers=False)
        documents[teacher / f"{name}_marking_scheme"] = sheet.markdown(answers=True)
    for path, markdown in documents.items():
        write_html_and_pdf(to_html(markdown, "sheet"), path, page)
