"""The docstrings, from which `help()` and the API reference are drawn."""

import doctest
import inspect
from functools import cache, cached_property
from importlib import import_module
from pkgutil import resolve_name

import griffe
import pytest

from released.interface import listed_names, released
from support import ROOT

WITH_EXAMPLES = sorted(
    ".".join(["fedsim", *path.relative_to(ROOT).with_suffix("").parts])
    .replace("fedsim.fedsim", "fedsim")
    .removesuffix(".__init__")
    for folder in ("fedsim", "strategies", "clients")
    for path in (ROOT / folder).rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)


@cache
def source():
    return griffe.load("fedsim")


def has_docstring(name):
    value = resolve_name(name)
    is_code = inspect.isroutine(value) or (inspect.isclass(value) and value.__module__.startswith("fedsim"))
    if not is_code:  # a constant's is the string on its next line, which only the source has
        return source()[name.removeprefix("fedsim.")].docstring is not None
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")  # as a dataclass makes one up


def test_every_public_name_has_a_docstring():
    assert [name for name in listed_names() if not has_docstring(name)] == []


def test_every_public_method_has_a_docstring():
    members = {line.partition("(")[0] for line in released() if line.startswith("fedsim.")} - set(listed_names())
    found = {name: getattr(resolve_name(name.rpartition(".")[0]), name.rpartition(".")[2], None) for name in members}
    code = {
        name: each for name, each in found.items() if callable(each) or isinstance(each, property | cached_property)
    }
    assert len(code) > 100
    assert sorted(name for name, each in code.items() if not inspect.getdoc(each)) == []


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_print_what_they_show(module):
    failed, attempted = doctest.testmod(import_module(module), optionflags=doctest.NORMALIZE_WHITESPACE)
    assert attempted and not failed
