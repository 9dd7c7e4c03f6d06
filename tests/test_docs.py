import re
import runpy
import shlex

import onnx
import pytest

from tests.helpers import ROOT, script

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


LANDING = ROOT / "docs/index.md"
WITH_CODE = [page for page in PAGES if code_of(page) and page != LANDING]
SCORE = 'print(batch["_episode_return"][:, -1].mean().item())'  # of the episodes that are running


def test_the_landing_page_has_the_readmes_loop():
    assert code_of(LANDING) == code_of(ROOT / "README.md") != ""


@pytest.mark.course
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_python_blocks_run_as_one_script(page, tmp_path):
    pytest.importorskip(
        {"players.md": "pettingzoo", "datasets.md": "minari"}.get(page.name, "torch")
    )
    code = code_of(page)
    if page.name == "README.md":
        code = f"import torch; torch.manual_seed(0)\n{code}\n{SCORE}"
    with script(tmp_path, code, header="") as process:
        out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    if page.name in ("README.md", "first-steps.md"):
        assert float(out.split()[-1]) > 100  # it learns: a random policy gets about 22


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def run_commands(text, folder, then=""):
    """Save the files that `text` shows, and run its commands. Returns what they print."""
    for name, code in re.findall(r'```py title="(.*?)"\n(.*?)```', text, re.DOTALL):
        (folder / name).write_text(code)
    lines = re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1].replace("\\\n", "").splitlines()
    code = f"""
        from batchers.agents.cli import main
        assert not any(main(words[1:]) for words in {[shlex.split(line) for line in lines]})
        {then}
    """
    with script(folder, code) as process:
        out, err = process.communicate(timeout=230)
    assert process.returncode == 0, err
    return out


@pytest.mark.course
def test_the_page_on_own_parts_goes_from_two_classes_to_an_exported_agent(tmp_path):
    text = (ROOT / "docs/own-parts.md").read_text("utf-8")
    assert "success 100%" in run_commands(text, tmp_path, then="import play")
    assert (tmp_path / "runs/corridor/video.gif").exists()


def test_a_lessons_page_shows_what_a_student_sees_and_folds_the_rest():
    pytest.importorskip("math_core")
    pytest.importorskip("mkdocs")
    hooks = runpy.run_path(ROOT / "docs/lessons.py")
    code = "def f():\n    ### BEGIN SOLUTION\n    return 42\n    ### END SOLUTION"
    picture = {"data": {"image/png": "AAEC"}, "metadata": {"image/png": {"alt": "A curve"}}}
    cells = [
        {"cell_type": "markdown", "source": "# A lesson"},
        {"cell_type": "code", "source": code, "outputs": [picture, {"text": ["done\n"]}]},
        {"cell_type": "code", "source": 'check("A.regret", f)', "outputs": [{"text": "✓ right"}]},
        {"cell_type": "markdown", "source": ["**Answer.** ", "It is 43."]},
    ]
    page, files = hooks["lesson_page"]({"cells": cells}, "07")
    visible = re.sub(r"<details.*?</details>", "", page, flags=re.DOTALL)
    for secret in ("42", "43"):
        assert secret in page and secret.encode() in files["solutions/07.ipynb"]
        assert secret not in visible and secret.encode() not in files["exercises/07.ipynb"]
    assert all(part in visible for part in ("def f():", "![A curve](07_1.png)", "done"))
    assert "✗ A.regret has no answer yet" in visible and "✓" not in page
    assert files["07_1.png"] == b"\0\1\2"
    assert "<msub>" in hooks["on_page_content"]('<span class="arithmatex">r_t &lt; 1</span>')


RECIPES = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")[1:]


@pytest.mark.course
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda text: text.partition("\n")[0])
def test_a_recipe_is_short_and_learns(recipe, tmp_path):
    out = run_commands(recipe, tmp_path)
    assert all(len(file.read_text().splitlines()) < 40 for file in tmp_path.glob("[!s]*.py"))
    mean_return, success = re.findall(r"episodes: return (\S+)(?:.*success (\d+)%)?", out)[-1]
    # An untrained policy scores 0 at best with the mountain car, and -1,300 with the pendulum.
    least = {"Your own learner": 80, "Starting from another run": -600}.get(
        recipe.partition("\n")[0]
    )
    assert float(mean_return) > least if least else int(success) >= 80, out
    for file in tmp_path.glob("runs/*/policy.onnx"):
        assert [each.name for each in onnx.load(file).graph.input] == ["frame/target"]
