"""The manual's code runs and its links lead somewhere.

Each page's ```python blocks run top to bottom, in a fresh process and an empty folder.
A block fenced as ```python no-run only has to parse.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, info):
    return [token for token in tokens(page) if token.type == "fence" and token.info.split() == info.split()]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path):
    lines = []
    for block in blocks(page, "python"):  # each line keeps its number, so a traceback points into the page
        lines += [""] * (block.map[0] + 1 - len(lines)) + block.content.splitlines()
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text("\n".join(lines), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{page.name}:\n{done.stderr[-3000:]}"


@each_page
def test_the_code_that_is_not_run_parses(page):
    fences = {token.info.strip() for token in tokens(page) if token.type == "fence"}
    assert {info for info in fences if info.startswith("py")} <= {"python", "python no-run"}
    for block in blocks(page, "python no-run"):
        ast.parse("\n" * (block.map[0] + 1) + block.content, page.name)


@each_page
def test_the_links_lead_somewhere(page):
    children = [child for token in tokens(page) for child in token.children or ()]
    links = [urlsplit(link) for child in children if (link := child.attrs.get("href") or child.attrs.get("src"))]
    broken = []
    for link in links:
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (link.fragment and target.suffix == ".md" and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken
