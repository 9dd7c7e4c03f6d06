"""MkDocs hooks that make a page of each stored lesson, with its solutions folded away.

Mathematics becomes MathML, which browsers typeset themselves, so a page needs no other host.
"""

import base64
import html
import json
import re

from math_core import LatexToMathML
from mkdocs.structure.files import File

from batchers.tutorials.handout import ANSWER, COURSE, lessons, without_solutions

FORMULA = re.compile(r'<(span|div) class="arithmatex">(.*?)</\1>', re.DOTALL)


def page_of(lesson):
    return f"tutorials/{lesson.relative_to(COURSE).with_suffix('.md').as_posix()}"


def on_config(config):
    course = next(section["The course"] for section in config.nav if "The course" in section)
    course[1:1] = [page_of(lesson) for lesson in lessons()]  # between the index and the glossary


def on_files(files, config):
    made = {f"tutorials/{n}": (COURSE / n).read_text("utf-8") for n in ("README.md", "GLOSSARY.md")}
    for lesson in lessons():
        pictures, page = {}, page_of(lesson)
        cells = json.loads(lesson.read_bytes())["cells"]
        made[page] = "\n\n".join(part for c in cells for part in shown(c, lesson.stem, pictures))
        made |= {f"{page.rpartition('/')[0]}/{name}": png for name, png in pictures.items()}
    for name, content in made.items():
        files.append(File.generated(config, name, content=content))


def shown(cell, stem, pictures):
    """The Markdown for a cell and its outputs. Their PNG files are added to `pictures`."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        source = re.sub(r'<(details|div class="alert.*?")>', r'<\1 markdown="1">', source)
        is_answer = source.startswith(ANSWER)
        yield folded("Answers", source.removeprefix(ANSWER).strip()) if is_answer else source
    elif "### BEGIN SOLUTION" in source:
        yield fenced(without_solutions(source), "python")
        yield folded("Solution", fenced(re.sub(r" *### \w+ SOLUTION\n?", "", source), "python"))
    else:
        yield fenced(source, "python")
    for output in cell.get("outputs", ()):
        data = output.get("data", {"text/plain": output.get("text")})
        if "image/png" in data:
            name = f"{stem}_{len(pictures) + 1}.png"
            pictures[name] = base64.b64decode("".join(data["image/png"]))
            yield f"![{output['metadata']['image/png']['alt']}]({name})"
        elif text := "".join(data["text/plain"]).rstrip():
            yield fenced(text, "{.text .output .no-copy}")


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
