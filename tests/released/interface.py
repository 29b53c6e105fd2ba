"""The public interface as lines of text. `python tests/released/interface.py` adds the new ones to interface.txt."""

import inspect
import re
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
_MADE_BY_FEDSIM = {"Run", "Comparison", "Round", "Updates", "ClientData", "Rows", "Trained"}
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
_Parameter = inspect.Parameter


def listed_names():
    """Those of docs/python.md. A bare name in a table's first column is in the module of the one before it."""
    for cell in re.findall(r"^\| (`fedsim.*?) \|", (DOCS / "python.md").read_text("utf-8"), re.MULTILINE):
        module = ""
        for name in re.findall(r"`([\w.]+)[^`]*`", cell):
            module = name.rpartition(".")[0] or module
            yield f"{module}.{name.rpartition('.')[2]}"


def signature_lines(name, function):
    """A line for each way to pass an argument, and for each that may be left out. Fewer lines break some caller."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for place, each in enumerate(parameters):
        if each.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            yield f"{name}({'*' * (1 + (each.kind is _Parameter.VAR_KEYWORD))})"
        else:
            yield f"{name}({each.name})" if each.kind is _Parameter.KEYWORD_ONLY else f"{name}({place}: {each.name})"
    is_needed = lambda each: each.default is _Parameter.empty and "VAR" not in each.kind.name  # noqa: E731
    yield f"{name} needs ({', '.join(each.name for each in parameters if is_needed(each))})"


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedsim")]
    assigned = (re.findall(r"self\.(\w+)(?::[^=\n]+)?(?:, self\.\w+)* = ", _source(base)) for base in own)
    declared = ({*vars(base), *vars(base).get("__annotations__", ())} for base in own)
    return {name for names in (*assigned, *declared) for name in names if not name.startswith("_")}


def _source(kind):
    return inspect.getsource(kind.__init__) if "__init__" in vars(kind) and not hasattr(kind, "__match_args__") else ""


def _python():
    """A class's member is public if the manual names it. Once released it stays so."""
    code = " ".join(" ".join(_CODE.findall(page.read_text("utf-8"))) for page in DOCS.rglob("*.md"))
    named, before = set(re.findall(r"\w+", code)), released()
    for name in listed_names():
        yield name
        module, _, last = name.rpartition(".")
        value, is_built_in = resolve_name(name), module in ("fedsim.strategies", "fedsim.clients")
        if not callable(value) or not getattr(value, "__module__", "").startswith("fedsim"):
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        if not is_error and not (module == "fedsim" and last in _MADE_BY_FEDSIM):
            yield from signature_lines(name, value)
        members = _members(value) if inspect.isclass(value) and not is_built_in else ()
        for member in (member for member in members if member in named or f"{name}.{member}" in before):
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(value, member, None)) and not inspect.ismethoddescriptor(method):
                yield from signature_lines(f"{name}.{member}", method)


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
