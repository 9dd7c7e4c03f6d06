"""The built site works in a real browser, also at a phone's width, and needs no other host."""

import functools
import http.server
import json
import threading
from urllib.parse import unquote, urldefrag

import pytest
from playwright.sync_api import expect

from teacher.rendering import chromium
from tests.helpers import ROOT
from tests.teacher.test_term import assert_holds_no_assignments_solution, files_in

pytestmark = pytest.mark.browser

SITE = ROOT / "site"
WIDTHS = {"laptop": 1280, "phone": 375}
INSPECTION = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect();
    const prose = document.querySelector("article").cloneNode(true);
    prose.querySelectorAll("code, math").forEach(each => each.remove());
    return {
        links: all("a[href]").map(a => a.href),
        ids: all("[id]").map(each => each.id),
        is_too_wide: document.documentElement.scrollWidth > innerWidth,
        bad_pictures: all("article img").filter(i => !i.naturalWidth || !i.alt).map(i => i.src),
        bad_formulas: all("math").filter(m => m.checkVisibility() && !box(m).width).length,
        raw_markup: prose.textContent.match(/.{0,9}(\\$|\\*\\*|\\]\\(|\\\\[a-z]{3}).{0,9}/g) || [],
    };
}"""


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    assert (SITE / "index.html").exists(), "Run `make docs` first."
    handler = functools.partial(Quiet, directory=SITE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=WIDTHS)
def page(request, browser, address):
    """A page that must never fail to load a file, ask another host, or throw an error."""
    problems = []
    with browser.new_context(viewport={"width": WIDTHS[request.param], "height": 800}) as context:
        context.on("request", lambda r: r.url.startswith(address) or problems.append(r.url))
        context.on("response", lambda r: r.status < 400 or problems.append(r.url))
        context.on("weberror", lambda error: problems.append(str(error.error)))
        yield context.new_page()
    assert not problems


def test_every_page_fits_and_its_links_pictures_and_mathematics_work(page, address):
    names = [path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html")]
    found = {}
    for name in sorted(set(names) - {"404.html"}):
        page.goto(address + name)
        found[name] = page.evaluate(INSPECTION)
    assert len(found) > 60
    for key in ("is_too_wide", "bad_pictures", "bad_formulas", "raw_markup"):
        assert {name: facts[key] for name, facts in found.items() if facts[key]} == {}
    for link in {link for facts in found.values() for link in facts["links"]}:
        if link.startswith(address):
            name, anchor = urldefrag(unquote(link.removeprefix(address)))
            assert (SITE / name).is_file(), link
            assert not anchor or anchor in found[name]["ids"], link


def test_the_landing_page_leads_each_reader_on(page, address):
    for reader, title in [
        ("student", "The course"),
        ("researcher", "First steps"),
        ("teacher", "Teaching"),
    ]:
        page.goto(address + "index.html")
        page.locator(".doors a", has_text=reader).click()
        expect(page.locator("article h1")).to_contain_text(title)


def test_search_finds_a_page_of_the_manual_and_a_lesson(page, address):
    page.goto(address + "index.html")
    if page.viewport_size["width"] == WIDTHS["phone"]:
        page.locator('.md-header label[for="__search"]').first.click()
    for words, target in [("hindsight", "goals.html"), ("expectile", "18_offline_learning.html")]:
        page.get_by_role("textbox", name="Search").clear()
        page.get_by_role("textbox", name="Search").press_sequentially(words)
        expect(page.locator(f'.md-search-result a[href*="{target}"]').first).to_be_visible(
            timeout=30_000
        )


def test_a_lesson_folds_its_answers_and_offers_both_notebooks(page, address):
    page.goto(address + "tutorials/foundations/B_markov_decision_processes.html")
    expect(page.get_by_text("B.value_iteration has no answer yet")).to_be_visible()
    assert "✓" not in page.inner_text("article")
    for title in ("Solution", "Show the answer", "Answers"):
        fold = page.locator("article details", has=page.get_by_text(title, exact=True)).first
        expect(content := fold.locator("summary + *")).to_be_hidden()
        fold.locator("summary").click()
        expect(content).to_be_visible()

    for text, is_solved in [("Download the notebook", False), ("Download it with solutions", True)]:
        with page.expect_download() as download:
            page.get_by_text(text).click()
        assert download.value.suggested_filename == "B_markov_decision_processes.ipynb"
        cells = json.loads(download.value.path().read_bytes())["cells"]
        assert ("BEGIN SOLUTION" in str(cells)) == is_solved


def test_the_site_has_no_assignments_solution():
    assert_holds_no_assignments_solution(files_in(SITE))
