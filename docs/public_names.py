"""The public names, which python.md lists."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().with_name("python.md")
ROW = re.compile(r"^\| (`fedsim.*?) \|(.*)", re.MULTILINE)
CODE = re.compile(r"`([\w.]+)[^`]*`")


class PublicName(NamedTuple):
    name: str
    section: str
    description: str
    """The rest of its row."""


def names_in(cell: str) -> Iterator[str]:
    """A bare name is in the module of the name before it."""
    module = ""
    for name in CODE.findall(cell):
        module = name.rpartition(".")[0] or module
        yield f"{module}.{name.rpartition('.')[2]}"


def public_names() -> Iterator[PublicName]:
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]:
        for cell, rest in ROW.findall(section):
            yield from (PublicName(name, section.partition("\n")[0], rest) for name in names_in(cell))
