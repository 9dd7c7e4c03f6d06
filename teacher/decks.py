"""Fills a week's slides with the lessons' own figures, equations, pseudocode and recaps.

A file in `slides/` is Pandoc's Markdown, in which `##` begins a slide. A line such as
`@figure B optimal values` stands for the one picture of lesson B whose alt text has those words.
`@equation` and `@algorithm` choose by their own text. `@recap B` and `@questions B` need no words.
"""

import base64
import io
import json
import re
from functools import cache
from pathlib import Path

from PIL import Image

from batchers.tutorials.handout import lessons, number_of

from .notebooks import solved

SLIDES = sorted(Path(__file__).with_name("slides").glob("week*.md"))

_DIRECTIVE = re.compile(r"^@(\w+) (\w+) *(.*)$", re.MULTILINE)
_IN_TEXT = {
    "equation": r"\$\$.*?\$\$",
    "algorithm": r'<div class="alert.*?</div>',
    "recap": r"(?<=## Recap\n\n).*?(?=\n\n)",
    "questions": r"(?<=\.\*\* ).*?(?=\n\n<details>)",
}


def deck(source: Path) -> str:
    """The Markdown of `source`, with each directive replaced by what it names.

    Raises:
        ValueError: a directive names nothing in the lessons, or several things.
    """

    def named(directive: re.Match[str]) -> str:
        kind, number, words = directive.groups()
        found = [text for key, text in _candidates(kind, number) if words.strip() in key]
        if len(found) != 1:
            raise ValueError(
                f"In {source.name}, {directive[0]!r} fits {len(found)} things. Give one of figure, "
                f"{', '.join(_IN_TEXT)}, then a lesson, then words that only one of its own has."
            )
        return found[0]

    return _DIRECTIVE.sub(named, source.read_text("utf-8"))


@cache  # a deck asks for the same lesson's pictures many times
def _candidates(kind: str, number: str) -> list[tuple[str, str]]:
    """Each thing of this kind in a lesson: the text by which it is chosen, and its Markdown."""
    paths = [solved(lesson) for lesson in lessons() if number_of(lesson) == number]
    cells = [cell for path in paths for cell in json.loads(path.read_bytes())["cells"]]
    if kind == "figure":
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        pictures = [
            (output["metadata"]["image/png"]["alt"], "".join(output["data"]["image/png"]).strip())
            for output in outputs
            if "image/png" in output.get("data", {})
        ]
        return [(alt, _picture(alt, png)) for alt, png in pictures]
    if kind not in _IN_TEXT:
        return []
    text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    text = re.sub(r"\[([^][]*)\]\([\w./]+\.(?:md|ipynb)\S*?\)", r"\1", text)  # a deck has no links
    if kind == "questions":
        questions = re.findall(_IN_TEXT[kind], text.partition("## Recap")[2], re.DOTALL)
        return [("", "\n".join(f"1. {each}" for each in questions))] if questions else []
    return [(each, each) for each in re.findall(_IN_TEXT[kind], text, re.DOTALL)]


def _picture(alt: str, png: str) -> str:
    """The Markdown for a base64 PNG. An animation comes with its last image, which is printed."""
    image, still = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    markdown = f"![{alt}](data:image/png;base64,{png})"
    if (n_frames := getattr(image, "n_frames", 1)) == 1:
        return markdown
    image.seek(n_frames - 1)
    image.save(still, "PNG")
    last = base64.b64encode(still.getvalue()).decode()
    return markdown + "{.moving}" + _picture(alt, last) + "{.still}"
