"""The built manual, opened from disk in a browser that has no network."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("material")
    folder = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def page(site):
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        faults = []
        page.on("request", lambda one: one.url.startswith("http") and faults.append(one.url))
        page.on("pageerror", faults.append)
        page.goto((site / "reference/commands.html").as_uri())
        yield page
    assert faults == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("--patience", "reference/commands.html#glassrun-train"),
        ("--eval_every watcher", "evaluation.html#evaluate-beside-training"),
        ("Program", "architecture.html#the-core"),
    ],
)
def test_the_search_finds_flags_and_words_and_no_source_file(page, site, query, expected):
    page.click("[name=query]")
    page.fill("[name=query]", "")
    page.keyboard.type(query)
    page.wait_for_selector(f".md-search-result a[href$='{expected}']", state="attached")
    page.keyboard.press("Escape")
    assert '"location":"source/' not in (site / "search/search_index.js").read_text("utf-8")


def test_no_flag_is_broken_across_lines(page):
    lines = page.evaluate("""() => {
        const content = document.querySelector(".md-content"), lines = [];
        const texts = document.createTreeWalker(content, NodeFilter.SHOW_TEXT);
        while (texts.nextNode())
            for (const flag of texts.currentNode.data.matchAll(/--[a-z][\\w-]*/g)) {
                const range = new Range();
                range.setStart(texts.currentNode, flag.index);
                range.setEnd(texts.currentNode, flag.index + flag[0].length);
                lines.push(range.getClientRects().length);
            }
        return lines;
    }""")
    assert len(lines) > 300 and set(lines) == {1}


def test_no_table_shows_the_backslash_before_a_bar(site):
    html = "".join(path.read_text("utf-8") for path in site.rglob("*.html"))
    bars = [cell for cell in re.findall(r"<td.*?</td>", html, re.S) if "|" in cell]
    assert bars and [cell for cell in bars if "\\|" in cell] == []
