"""Every lesson runs in a fresh kernel, and what it claims holds on three seeds."""

import ast
import importlib
import itertools
import os
import re

import nbformat
import psutil
import pytest

from batchers.tutorials.handout import COURSE, lessons, number_of
from teacher.notebooks import solved

from .claims import CLAIMS
from .marks import marked
from .notebooks import code_cells, kernel, printed, read, read_solved, run, run_all

SEEDS = [int(seed) for seed in os.environ.get("COURSE_SEEDS", "0 1 2").split()]
each_lesson = pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def assert_clean_with_a_picture(notebook):
    assert not [o for o in outputs(notebook) if o.get("name") == "stderr" or "traceback" in o]
    pictures = [output for output in outputs(notebook) if "image/png" in output.get("data", {})]
    assert pictures
    assert all(len(picture.metadata["image/png"]["alt"]) > 20 for picture in pictures)


@pytest.mark.course
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", SEEDS)
@each_lesson
def test_claims(lesson, seed, tmp_path):
    notebook = read_solved(lesson)
    first = code_cells(notebook)[0]
    first.source, n = re.subn(r"^SEED = 0$", f"SEED = {seed}", first.source, flags=re.MULTILINE)
    assert n == 1

    with kernel(notebook, tmp_path) as client:
        run_all(client)
        assert_clean_with_a_picture(notebook)
        false = []
        for words, expression, low, high in CLAIMS[number_of(lesson)]:
            value = float(printed(run(client, f"print(float({expression}))")))
            print(f"{lesson.stem}, seed {seed}: {words}: {value:.4g}")
            if not low <= value <= high:
                false.append(f'"{words}": {expression} is {value}, not {low} to {high}')
        assert not false
        process = psutil.Process(int(printed(run(client, "import os; print(os.getpid())"))))
        assert not process.children()


@each_lesson
def test_the_tested_claims_are_in_the_text(lesson):
    text = " ".join(" ".join(cell.source for cell in read_solved(lesson).cells).split())
    assert not [words for words, *_ in CLAIMS[number_of(lesson)] if words not in text]


@each_lesson
def test_the_stored_notebook_is_executed_small_and_clean(lesson):
    notebook = read_solved(lesson)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert_clean_with_a_picture(notebook)
    assert notebook == marked(read_solved(lesson))
    assert solved(lesson).stat().st_size < 250_000
    texts = [o.get("text", "") + o.get("data", {}).get("text/plain", "") for o in outputs(notebook)]
    assert not re.search(r"(^|\s)(/\w+/|[A-Z]:\\)", " ".join(texts))  # a path of some machine


@each_lesson
def test_a_lesson_imports_only_public_names(lesson):
    tree = ast.parse("\n".join(cell.source for cell in code_cells(read_solved(lesson))))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("batchers"):
            public = importlib.import_module(node.module).__all__
            assert {alias.name for alias in node.names} <= set(public)


@each_lesson
def test_a_lesson_has_a_recap_with_three_folded_answers(lesson):
    text = "\n".join(cell.source for cell in read_solved(lesson).cells)
    recap = text.partition("## Recap")[2].partition("## Try it")[0]
    is_lesson = lesson.parent.name != "assignments" and number_of(lesson) != "intro"
    assert recap.count("**Question") == recap.count("<details>") == 3 * is_lesson


def test_the_index_and_the_links_follow_the_order():
    def targets(text, folder):
        return [(folder / name).resolve() for name in re.findall(r"\]\((\S+\.ipynb)\)", text)]

    paths = [lesson.resolve() for lesson in lessons()]
    assert targets((COURSE / "README.md").read_text("utf-8"), COURSE) == paths
    for path, following in itertools.pairwise(p for p in paths if p.parent.name != "assignments"):
        assert targets(read(path).cells[-1].source, path.parent) == [following]


@each_lesson
def test_a_lesson_links_to_terms_that_the_glossary_has(lesson):
    glossary = COURSE / "GLOSSARY.md"
    terms = re.findall(r"^## (.+)", glossary.read_text("utf-8"), re.MULTILINE)
    text = "\n".join(cell.source for cell in read_solved(lesson).cells)
    links = re.findall(r"\]\((\S*GLOSSARY\.md)#([^)]+)\)", text)
    assert {(lesson.parent / file).resolve() for file, _ in links} == {glossary.resolve()}
    assert {anchor for _, anchor in links} <= {term.replace(" ", "-") for term in terms}
