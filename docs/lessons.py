"""MkDocs hooks that make a page of each stored lesson, as a student sees it, with its downloads.

Mathematics becomes MathML, which browsers typeset themselves, so a page needs no other host.
"""

import base64
import html
import json
import re

from math_core import LatexToMathML
from mkdocs.structure.files import File

from batchers.tutorials import CheckFailed, check
from batchers.tutorials.handout import (
    ANSWER,
    COURSE,
    as_bytes,
    lessons,
    unsolved,
    without_solutions,
)

FORMULA = re.compile(r'<(span|div) class="arithmatex">(.*?)</\1>', re.DOTALL)
CHECK = re.compile(r'check\("(.+?)"')


def page_of(lesson):
    return f"tutorials/{lesson.relative_to(COURSE).with_suffix('.md').as_posix()}"


def on_config(config):
    course = next(section["Course"] for section in config.nav if "Course" in section)
    course[1:1] = [page_of(lesson) for lesson in lessons()]  # between the index and the glossary


def on_files(files, config):
    made = {f"tutorials/{n}": (COURSE / n).read_text("utf-8") for n in ("README.md", "GLOSSARY.md")}
    for lesson in lessons():
        page, beside = lesson_page(json.loads(lesson.read_bytes()), lesson.stem)
        folder = page_of(lesson).rpartition("/")[0]
        made |= {page_of(lesson): page} | {f"{folder}/{n}": data for n, data in beside.items()}
    for name, content in made.items():
        files.append(File.generated(config, name, content=content))


def lesson_page(notebook, stem):
    """The page's Markdown, and the pictures and notebooks that it links to, by their paths."""
    cells, name = notebook["cells"], f"{stem}.ipynb"
    files = {f"exercises/{name}": as_bytes(notebook | {"cells": list(map(unsolved, cells))})}
    buttons = [button(f"exercises/{name}", "Download the notebook")]
    has_solutions = any("### BEGIN SOLUTION" in "".join(cell["source"]) for cell in cells)
    if has_solutions:
        files[f"solutions/{name}"] = as_bytes(notebook)
        buttons.append(button(f"solutions/{name}", "Download it with solutions"))
    if CHECK.search("".join(line for cell in cells for line in cell["source"])):
        buttons.append("<br><small>The pictures are those of a solved notebook.</small>")

    parts = [part for cell in cells for part in shown(cell, stem, files, has_solutions)]
    title, _, body = "\n\n".join(parts).partition("\n")
    return f'{title}\n\n<p class="downloads">{" ".join(buttons)}</p>\n{body}', files


def shown(cell, stem, files, has_solutions):
    """The Markdown for a cell and its outputs. Their PNG files are added to `files`."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        if not source.startswith(ANSWER):
            yield re.sub(r'<(details|div class="alert.*?")>', r'<\1 markdown="1">', source)
        elif has_solutions:
            yield folded("Answers", source.removeprefix(ANSWER).strip())
        return
    yield fenced(without_solutions(source), "python")
    if "### BEGIN SOLUTION" in source:
        yield folded("Solution", fenced(re.sub(r" *### \w+ SOLUTION\n?", "", source), "python"))
    if exercise := CHECK.match(source):
        yield printed(message_for_a_blank(exercise[1]))
        return
    for output in cell["outputs"]:
        data = output.get("data", {"text/plain": output.get("text")})
        if "image/png" in data:
            name = f"{stem}_{sum(name.endswith('.png') for name in files) + 1}.png"
            files[name] = base64.b64decode("".join(data["image/png"]))
            yield f"![{output['metadata']['image/png']['alt']}]({name})"
        elif text := "".join(data["text/plain"]).rstrip():
            yield printed(text)


def message_for_a_blank(exercise):
    """What the check tells a student who has not written the answer yet."""

    def blank(*_):
        raise NotImplementedError

    try:
        check(exercise, blank)
    except CheckFailed as failure:
        return f"✗ {failure}"


def button(target, text):
    return f'<a class="md-button" href="{target}" download>{text}</a>'


def printed(text):
    return fenced(text, "{.text .output .no-copy}")


def fenced(code, language):
    return f"````{language}\n{code.rstrip()}\n````"


def folded(title, markdown):
    return f'<details markdown="1">\n<summary>{title}</summary>\n\n{markdown}\n\n</details>'


def on_page_markdown(markdown, **_):
    """The sources link as a clone and Jupyter need it. Here, pages and anchors have other names."""
    markdown = markdown.replace("](../tutorials/", "](tutorials/").replace("](../docs/", "](../")
    markdown = re.sub(r"(\]\([\w./]+)\.ipynb\)", r"\1.md)", markdown)
    return re.sub(r"(\]\(|GLOSSARY\.md)(#[\w-]+)", lambda link: link[1] + link[2].lower(), markdown)


def on_page_content(content, **_):
    def typeset(formula):
        tag, latex = formula[1], html.unescape(formula[2])
        math = LatexToMathML().convert_with_local_state(latex, displaystyle=tag == "div")
        return f'<{tag} class="formula">{math}</{tag}>'

    return FORMULA.sub(typeset, content)
