"""The manual as a whole."""

import re
import tomllib

import pytest

from reader import PAGES, blocks
from support import ROOT


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def links(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(path)))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in targets]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for path, anchor in links(PAGES[page]):
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{path.name}#{anchor}"


def test_the_index_leads_to_every_page():
    listed = {path for page in ("index", "papers") for path, _ in links(PAGES[page])}
    assert {page for page, path in PAGES.items() if path not in listed} <= {"README", "index"}


def test_a_test_follows_every_page_that_has_code():
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert {page for page in PAGES if blocks(page)} == set(re.findall(r'\bfollow\(\s*"([\w/-]+)"', tests))


def test_the_architecture_lists_the_layers_that_the_imports_are_held_to():
    rows = re.findall(r"^\| (`.*?) \|", prose(PAGES["architecture"]).partition("## Packages")[2], re.MULTILINE)
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"][0]
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"] and contract["exhaustive"]
