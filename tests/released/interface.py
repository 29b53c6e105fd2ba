"""The public interface as lines of text. `python tests/released/interface.py` adds the new ones to interface.txt."""

import inspect
import re
import runpy
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import typer

from fedsim.cli.main import app
from fedsim.common.registry import KINDS
from fedsim.data import NAMED_SETS
from fedsim.scenario import shipped
from fedsim.scenario.json_schema import scenario_schema

RELEASED = Path(__file__).with_name("interface.txt")
DOCS = Path(__file__).parents[2] / "docs"
_MADE_BY_FEDSIM = {
    *("Run", "Comparison", "Round", "Updates", "ClientData", "Rows", "Written", "Floor", "NewRows", "Preprocessor"),
    *("TrainSettings", "TrainJob", "Request", "PartialAggregate", "ClientContext", "MethodSpec", "Op", "Ask"),
}
_VARIABLES = {"ClientData": "data", "Preprocessor": "preparation", "TrainSettings": "train"}
"""What the manual calls an instance, where that is not the class's name in lower case."""
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
_Parameter = inspect.Parameter


@cache
def listed_names():
    """Those of docs/python.md, each with the pages that its row leads to."""
    listed = runpy.run_path(str(DOCS / "public_names.py"))["public_names"]()
    return {each.name: {"python.md", *re.findall(r"\(([\w/-]+\.md)", each.description)} for each in listed}


def signature_lines(name, function, is_shown=lambda argument: True):
    """A line for each argument that is needed or shown, and one for those needed. Fewer lines break some caller."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    needed = [each.name for each in parameters if each.default is _Parameter.empty and "VAR" not in each.kind.name]
    passed = [each.name for each in parameters if each.kind is _Parameter.POSITIONAL_OR_KEYWORD]
    yield f"{name}({', '.join(needed)})"
    for each in parameters:
        if each.default is not _Parameter.empty and is_shown(each.name):
            yield f"{name}({passed.index(each.name)}: {each.name}=)" if each.name in passed else f"{name}({each.name}=)"


def _members(kind, listed):
    """Without those of a base class that is listed itself."""
    bases = [base for base in kind.__mro__[1:] if base in listed]
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedsim")]
    makers = [vars(base).get("__post_init__" if is_dataclass(base) else "__init__") for base in own]
    source = "".join(inspect.getsource(maker) for maker in makers if maker and maker.__module__.startswith("fedsim"))
    assigned = re.findall(r"self\.(\w+)(?=(?::[^=\n]+)?(?:, self\.\w+)* = )", source)
    declared = (name for base in own for name in (*vars(base), *vars(base).get("__annotations__", ())))
    names = {name for name in (*assigned, *declared) if not name.startswith("_")}
    return names.difference(*(_members(base, ()) for base in bases))


@cache
def _code(page):
    return " ".join(_CODE.findall((DOCS / page).read_text("utf-8")))


def _python():
    """A member or an argument is public if its own pages show it. Once released it stays so."""
    listed, before = listed_names(), released()
    values = {name: resolve_name(name) for name in listed}
    classes = [value for value in values.values() if inspect.isclass(value)]
    everywhere = " ".join(_code(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))
    for name, value in values.items():
        yield name
        module, _, last = name.rpartition(".")
        if name.startswith("fedsim.toolkit") or not getattr(value, "__module__", "").startswith("fedsim"):
            continue
        shown = set(re.findall(r"\w+", " ".join(map(_code, listed[name]))))
        shown |= set(re.findall(rf"\b{_VARIABLES.get(last, last.lower())}\.(\w+)", everywhere))
        shown |= {
            word for line in before if re.match(rf"{name}[.(]", line) for word in re.findall(r"\w+", line[len(name) :])
        }
        if module in ("fedsim.strategies", "fedsim.clients"):  # their options are among the scenario's keys
            yield from signature_lines(name, value, lambda argument: False)
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        if callable(value) and not is_error and not (module == "fedsim" and last in _MADE_BY_FEDSIM):
            yield from signature_lines(name, value, shown.__contains__)
        if not inspect.isclass(value):
            continue
        moved_to_a_base = {member for member in _members(value, ()) if f"{name}.{member}" in before}
        for member in (_members(value, classes) | moved_to_a_base) & shown:
            if inspect.isroutine(method := getattr(value, member, None)) and not inspect.ismethoddescriptor(method):
                yield from signature_lines(f"{name}.{member}", method, shown.__contains__)
            else:
                yield f"{name}.{member}"


def _commands(command, words):
    yield words
    for each in command.params:
        yield from (f"{words} {flag}" for flag in each.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{words} {name}")


def _keys(node, key):
    """With the words that each key takes, and the options of each built-in name."""
    yield from (f"key {key} = {word}" for word in node.get("enum", [node["const"]] if "const" in node else ()))
    for form in node.get("anyOf", ()):
        yield from _keys(form, key)
    for name, inner in node.get("properties", {}).items():
        yield f"key {key}.{name}".replace(" .", " ")
        yield from _keys(inner, f"{key}.{name}".lstrip("."))
    for rule in node.get("allOf", ()):
        own = {name: inner for name, inner in rule["then"]["properties"].items() if name not in node["properties"]}
        yield from _keys({"properties": own}, f"{key}[{rule['if']['properties']['name']['const']}]")


def interface():
    return {
        *_python(),
        *_commands(typer.main.get_command(app), "$ fedsim"),
        *_keys(scenario_schema(), ""),
        *(f"scenario {name}" for name in shipped.scenarios()),
        *(f"data {name}" for name in NAMED_SETS),
        *(f"callback {name}" for name in KINDS["callback"].built_in()),
    }


def released():
    return set(RELEASED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | interface())), "utf-8", newline="\n")
