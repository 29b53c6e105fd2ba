import re

import pytest

import fedsim

from reader import PAGES, blocks
from released.interface import interface, listed_names, released, signature_lines


def test_all_that_was_released_is_still_there_and_all_that_is_there_is_recorded():
    now = interface()
    assert sorted(released() - now) == [], "these were released, so they must keep working"
    assert sorted(now - released()) == [], "to release these, run: python tests/released/interface.py"


def test_the_page_lists_what_the_package_exports_and_the_manual_imports():
    used = {f"fedsim.{name}" for name in dir(fedsim)}
    for block in (block for page in PAGES for block in blocks(page) if block.language == "python"):
        for module, names in re.findall(r"^from (fedsim\S*) import (.*)", block.text, re.MULTILINE):
            used |= {f"{module}.{name}" for name in names.split(", ")}
    assert used - set(listed_names()) == set()


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, False),
        (lambda a, b=1: None, True),
        (lambda a, other=1, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, e: None, True),
    ],
)
def test_a_change_that_breaks_a_caller_loses_a_line(later, breaks):
    assert bool(set(signature_lines("f", lambda a, b=1, *, c=2: None)) - set(signature_lines("f", later))) == breaks
