"""What MkDocs adds to the pages: the navigation, the README and the changelog, and the API reference."""

import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from generate import table
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from public_names import CODE, ROW, names_in, public_names

from fedsim.common.registry import KINDS
from fedsim.scenario.json_schema import scenario_schema

DOCS = Path(__file__).resolve().parent
_OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
"""The files at the top of the repository, and their pages in the site."""
_CONTENTS = "contents.md"
"""docs/README.md, which would otherwise be the site's first page."""


def on_config(config: MkDocsConfig) -> None:
    """The navigation follows the tables of docs/README.md, so that the pages are listed in one place."""
    config.nav = [{"Overview": ["index.md", {"Contents": _CONTENTS}, {"Changelog": "changelog.md"}]}]
    for section in _read("README.md").split("\n## ")[1:]:
        pages = re.findall(r"^\| \[(.*?)\]\((.*?)\)", section, re.MULTILINE)
        config.nav.append({section.partition("\n")[0]: [{title: _with_subpages(page)} for title, page in pages]})
    config.nav.append({"API": [{section: _api_page(section)} for section in _sections()]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {page: _read(f"../{name}").replace("](docs/", "](") for name, page in _OUTSIDE.items()}
    pages = {page: text.replace("](CHANGELOG.md", "](../CHANGELOG.md") for page, text in pages.items()}
    pages |= {_CONTENTS: _read("README.md")}
    pages |= {_api_page(section): "\n".join(_reference(section, names)) for section, names in _sections().items()}
    files.remove(files.src_uris["README.md"])
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    markdown = re.sub(r"(?<=\]\()((?:\.\./)*)\.\./(README|CHANGELOG)\.md", lambda link: _moved(link, page), markdown)
    markdown = markdown.replace("](README.md", f"]({_CONTENTS}")
    markdown = re.sub(r"^```(\w+) (\S+)$", r'```\1 title="\2"', markdown, flags=re.MULTILINE)
    return ROW.sub(_with_links, markdown) if page.file.src_uri == "python.md" else markdown


def _read(path: str) -> str:
    return (DOCS / path).read_text("utf-8")


def _moved(link: re.Match[str], page: Page) -> str:
    is_outside = link[1].count("../") == page.file.src_uri.count("/")
    return link[1] + (_OUTSIDE[f"{link[2]}.md"] if is_outside else f"../{_CONTENTS}")


def _with_subpages(page: str) -> Any:
    """A page with a folder of the same name introduces the pages in it."""
    inner = sorted((DOCS / page).with_suffix("").glob("*.md"))
    return [page, *(path.relative_to(DOCS).as_posix() for path in inner)] if inner else page


@cache
def _sections() -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    for public in public_names():
        sections.setdefault(public.section, []).append(public.name)
    return sections


def _api_page(section: str) -> str:
    return f"api/{'-'.join(re.findall(r'[a-z]+', section.lower()))}.md"


def _with_links(row: re.Match[str]) -> str:
    names = names_in(row[1])
    return f"| {CODE.sub(lambda code: f'[{code[0]}][{_identifier(next(names))}]', row[1])} |{row[2]}"


def _identifier(name: str) -> str:
    """The packages of methods load their classes on demand, which a reader of the source cannot follow."""
    value = resolve_name(name)
    is_method = name.startswith(("fedsim.strategies.", "fedsim.clients.")) and inspect.isclass(value)
    return f"{value.__module__}.{value.__qualname__}" if is_method else name


def _reference(section: str, names: list[str]) -> Iterator[str]:
    yield f"# {section}\n\n[Python](../python.md) lists the public names, and says what a release keeps.\n"
    for name in names:
        shown: dict[str, Any] = {"heading": name, "toc_label": name.rpartition(".")[2]}
        is_built_in = name.rpartition(".")[0] in ("fedsim.strategies", "fedsim.clients")
        if is_built_in:  # only its constructor is public
            shown |= {"members": False}
        elif name in ("fedsim.Strategy", "fedsim.Client"):  # some hooks are in private base classes
            shown |= {"inherited_members": True}
        yield f"::: {_identifier(name)}\n    options: {json.dumps(shown)}"
        yield from table(_options().get(_identifier(name), {}))
        yield ""


@cache
def _options() -> dict[str, Any]:
    """The schema of each built-in strategy's and client's options, by the path of its class."""
    found, keys = {}, scenario_schema()["properties"]
    for kind in ("strategy", "client"):
        rules = keys[kind]["anyOf"][0]["allOf"]
        for entry, rule in zip(KINDS[kind].built_in().values(), rules, strict=True):
            target = resolve_name(entry.target)
            options = {key: node for key, node in rule["then"]["properties"].items() if key != "name"}
            found[f"{target.__module__}.{target.__qualname__}"] = options
    return found
