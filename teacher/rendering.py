"""Turns Markdown into a self-contained HTML file with Pandoc, and prints that as a PDF."""

import base64
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from playwright.sync_api import Browser, Page, sync_playwright

_BROWSERS = "chromium", "chromium-browser", "google-chrome"
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_FORMATS = {"slides": "dzslides", "sheet": "html"}


@contextmanager
def chromium() -> Iterator[Browser]:
    """A headless browser that can reach no other host: the system's, or else Playwright's own."""
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=[_OFFLINE]) as browser,
    ):
        yield browser


def to_html(markdown: str, kind: Literal["slides", "sheet"]) -> str:
    """A page that needs no other file. Its mathematics is MathML, which browsers typeset."""
    style = base64.b64encode(Path(__file__).with_name(f"{kind}.css").read_bytes()).decode()
    command = ["pandoc", "--standalone", "--mathml", "--slide-level=2", "--metadata=lang:en"]
    command += ["--from=markdown-implicit_figures", f"--to={_FORMATS[kind]}"]
    command += [f"--css=data:text/css;base64,{style}", "--fail-if-warnings"]
    return subprocess.check_output(command, input=markdown, encoding="utf-8")


def write_html_and_pdf(html: str, path: Path, page: Page) -> None:
    """Write `html` to `path` with the suffix .html, and what `page` prints of it beside that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".html").write_text(html, "utf-8")
    page.goto(path.with_suffix(".html").resolve().as_uri())
    page.pdf(path=path.with_suffix(".pdf"), prefer_css_page_size=True, print_background=True)
