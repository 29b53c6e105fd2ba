"""YAML with the scalars of version 1.2, a line number for each key, and limits on size."""

import re
from contextlib import suppress
from typing import Any

import yaml

from fedsim.common.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_CHARACTERS = 10_000_000
"""Of all the texts and dotted keys, with aliases expanded."""

# YAML 1.1 would read 1e-3 as text, 010 as 8, 1:30 as 90 and `no` as false.
_SCALARS: dict[str, tuple[re.Pattern[str], Any]] = {
    "null": (re.compile(r"(~|null|Null|NULL|)\Z"), lambda text: None),
    "bool": (re.compile(r"(true|True|TRUE|false|False|FALSE)\Z"), lambda text: text.lower() == "true"),
    "int": (re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}\Z"), int),
    "float": (
        re.compile(r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.inf)\Z"),
        lambda text: float(text.replace(".inf", "inf")),
    ),
}
_STANDARD = "tag:yaml.org,2002:"


class _Composer(yaml.SafeLoader):
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is not yaml.ScalarNode:
            return _STANDARD + ("map" if kind is yaml.MappingNode else "seq")
        matches = (name for name, (pattern, _) in _SCALARS.items() if implicit[0] and pattern.match(value))
        return _STANDARD + next(matches, "str")

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # PyYAML passes on those of `chr` and `int`
            raise _problem(r"this number is out of range. In double quotes, write \ as \\", self.get_mark()) from None


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> Any:
        looks_typed = any(pattern.match(data) for pattern, _ in _SCALARS.values())
        # Unless it is escaped, U+0085 is written as a line end and read back as a space.
        style = '"' if "\x85" in data else "'" if looks_typed else None
        return self.represent_scalar(_STANDARD + "str", data, style=style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _too_deep(mark: Any) -> yaml.MarkedYAMLError:
    return _problem(f"values are nested more than {MAX_DEPTH} deep, which is the limit", mark)


class _Builder:
    """Turns nodes into plain values."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.values = self.characters = 0

    def build(self, node: yaml.Node, path: tuple[str, ...], depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _problem(f"there are over {MAX_VALUES:,} values with aliases expanded, the limit", node.start_mark)
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        tag = node.tag.removeprefix(_STANDARD)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode) and tag == "seq":
            return [self.build(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and tag == "str":
            return self._text(node)
        if isinstance(node, yaml.ScalarNode) and tag in _SCALARS and _SCALARS[tag][0].match(node.value):
            return _SCALARS[tag][1](node.value)
        raise _problem(f"the tag {tag!r} is not supported here; write a plain value", node.start_mark)

    def _text(self, node: yaml.ScalarNode, prefix: int = 0) -> str:
        self.characters += prefix + len(node.value)
        if self.characters > MAX_CHARACTERS:
            problem = f"there are over {MAX_CHARACTERS:,} characters with aliases and keys expanded, the limit"
            raise _problem(problem, node.start_mark)
        # JSON writes an emoji as two escapes, which PyYAML leaves apart.
        with suppress(UnicodeError):
            if "\0" not in node.value:
                return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        raise _problem(r"this escape is NUL or half of a character. In double quotes, write \ as \\", node.start_mark)

    def _mapping(self, node: yaml.MappingNode, path: tuple[str, ...], depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _problem("a key must be a plain word", key_node.start_mark)
            key = self._text(key_node, prefix=sum(map(len, path)))
            if key == "<<" and key_node.style is None:
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _problem("`<<` must be followed by a block of keys", key_node.start_mark)
                    merged = self.build(source, path, depth + 1) | merged
                continue
            if key in own:
                raise _problem(f"{key!r} is set twice; keep one", key_node.start_mark)
            self.lines[".".join((*path, key))] = key_node.start_mark.line + 1
            own[key] = self.build(value_node, (*path, key), depth + 1)
        return merged | own


def parse(text: str, where: str) -> tuple[Any, dict[str, int]]:
    """The value of a YAML text, and the line of each dotted key. `where` names the text in errors."""
    try:
        node = _Composer(text).get_single_node()
        builder = _Builder()
        return (None if node is None else builder.build(node, (), 0)), builder.lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{where}, line {mark.line + 1}, column {mark.column + 1}" if mark else where
        cause = str(error.problem)
        if error.context and error.context_mark:
            cause += f" ({error.context} from line {error.context_mark.line + 1})"
        if type(error) is not yaml.MarkedYAMLError:
            cause += ". Check the brackets, the quotes and the indentation, which must be spaces"
        raise InputError(f"{place}: not valid YAML: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{where}, line {line}: there is a control character. Save the file as plain text.") from None


def dump(value: Any) -> str:
    """YAML that `parse` reads back as the same value."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
