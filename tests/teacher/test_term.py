"""`python -m teacher` writes a term, and keeps every solution on the teacher's side."""

import json
import re
import shutil
import zipfile

import pytest

from batchers.tutorials.handout import COURSE, lessons
from teacher import decks
from teacher.__main__ import main
from teacher.notebooks import ASSIGNMENTS, published
from teacher.rendering import chromium
from tests.helpers import ROOT

SOLVED = sorted(ASSIGNMENTS.glob("*.ipynb"))
# Those of a slide's parts that reach beyond it, or pictures that were squeezed to make room.
MISFITS = """() => [...document.querySelectorAll("section")].filter(slide =>
    slide.scrollHeight > slide.clientHeight || slide.scrollWidth > slide.clientWidth ||
    [...slide.querySelectorAll("img:not(.still)")].some(i => !i.naturalWidth || i.height < 230) ||
    [...slide.querySelectorAll("math")].some(math => math.scrollWidth > 1160)
).map(slide => slide.id)"""


def assert_holds_no_assignments_solution(files):
    """`files` maps names to bytes, and has the five assignments."""
    assignments = [name for name in files if re.search(r"assignments/.*(ipynb|html)$", name)]
    assert len(assignments) >= len(SOLVED) == 5
    for name in assignments:
        assert b"SOLUTION" not in files[name] and "✓".encode() not in files[name], name
    secrets = [b"Marking scheme", b"Method (1 mark)", b"Each bug leaves", b"def network(n_out)"]
    assert not [name for name, data in files.items() for secret in secrets if secret in data]


def files_in(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*") if p.is_file()
    }


@pytest.mark.parametrize("solved", SOLVED, ids=lambda path: path.stem)
def test_the_package_has_each_assignment_with_its_pictures_and_without_its_solution(solved):
    shipped = (COURSE / "assignments" / solved.name).read_bytes()
    assert shipped == published(solved), "Run tests.tutorials.refresh on this assignment."
    assert b"image/png" in shipped and b"BEGIN SOLUTION" not in shipped
    assert json.loads(shipped)["cells"][-2]["source"][0].endswith("and write yours.")


def test_each_week_has_slides_from_the_lessons_that_the_plan_gives_it():
    plan = re.findall(
        r"(?m)^\| (\d+) \|[^|]+\|([^|]+)\|", (ROOT / "docs/teaching.md").read_text("utf-8")
    )
    assert [source.stem for source in decks.SLIDES] == [f"week{int(w):02}" for w, _ in plan[:14]]
    covered = set()
    for source, (_, planned) in zip(decks.SLIDES, plan, strict=False):
        used = set(re.findall(r"(?m)^@\w+ (\w+)", source.read_text("utf-8")))
        assert used == set(re.findall(r"\w+", planned)), source.name
        assert "\n@" not in (markdown := decks.deck(source)) and "data:image/png" in markdown
        covered |= used
    assert len(covered) == len(lessons()) - 4  # all but H1 to H4


@pytest.mark.parametrize(
    ("line", "n"),
    [("@figure B no such words", 0), ("@equation B", 5), ("@plot B", 0), ("@recap Z", 0)],
)
def test_a_slide_that_names_nothing_or_several_things_is_refused(tmp_path, line, n):
    (tmp_path / "week15.md").write_text(f"## Mine\n\n{line}\n")
    with pytest.raises(ValueError, match=f"In week15.md, '{line}' fits {n} things"):
        decks.deck(tmp_path / "week15.md")


def test_a_folder_in_use_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(SystemExit):
            main([str(folder)])
        assert "Give a new folder" in capsys.readouterr().err
    assert files_in(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.browser
def test_a_failure_leaves_no_half_term(tmp_path, monkeypatch, capsys):
    (tmp_path / "week01.md").write_text("@figure A nothing")
    monkeypatch.setattr("teacher.term.SLIDES", [tmp_path / "week01.md"])
    with pytest.raises(SystemExit):
        main([str(tmp_path / "term")])
    assert "Nothing was written" in capsys.readouterr().err
    assert not list((tmp_path / "term").iterdir())


@pytest.fixture(scope="module")
def term(tmp_path_factory):
    assert shutil.which("pandoc")
    folder = tmp_path_factory.mktemp("classes") / "spring term"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIP_NO_INDEX", "1")
        patch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # to pip, this means no isolation
        main([str(folder), "--seed", "987654321"])
    return folder


@pytest.mark.browser
def test_the_students_half_has_no_solution_exam_or_seed(term):
    students, teacher = files_in(term / "students"), files_in(term / "teacher")
    assert sorted(path.name for path in term.iterdir()) == ["students", "teacher"]
    assert_holds_no_assignments_solution(students)
    assert not [name for name, data in students.items() if b"987654321" in data or "exam" in name]
    assert b"987654321" in teacher["README.md"]
    for solved in SOLVED:
        assert teacher[f"solutions/assignments/{solved.name}"] == solved.read_bytes()
    n_pdfs = [
        sum(data.startswith(b"%PDF") for data in half.values()) for half in (students, teacher)
    ]
    assert n_pdfs == [14 + 14 + 1, 14 + 4]

    (path,) = (term / "students").glob("*.whl")
    assert path.name.encode() in students["README.md"] and b"H4 due" in students["README.md"]
    with zipfile.ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    assert_holds_no_assignments_solution(files)
    assert not [name for name in files if "teacher" in name]
    assert b"BEGIN SOLUTION" in files["batchers/tutorials/02_reinforce.ipynb"]


@pytest.mark.browser
def test_every_slide_fits_and_is_a_page_of_its_pdf_and_no_file_needs_another(term):
    with chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for path in sorted(term.rglob("*.html")):
            page.goto(path.as_uri())
            assert not re.search(r"[$\\]", page.inner_text("body")), path
            if path.parent.name == "slides":
                assert page.evaluate(MISFITS) == [], path.name
                n_pages = len(re.findall(rb"/Type /Page\b", path.with_suffix(".pdf").read_bytes()))
                assert n_pages == page.locator("section").count() > 10
                page.keyboard.press("ArrowRight")
                page.wait_for_selector("section:nth-of-type(2)[aria-selected]")
    assert all(url.startswith("data:") or url.endswith(".html") for url in requests)
