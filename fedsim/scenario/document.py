"""A scenario before validation: its values, and where each of them was written."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.common.decoding import decode
from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.scenario import shipped, yaml_text
from fedsim.scenario.user_code import is_built_model

_PROJECT = "pyproject.toml"
_FOR_AN_APP = (
    "To run a Flower app, write a YAML file with the lines `client: ./PACKAGE/client_app.py:app`, "
    "`model: ./PACKAGE/task.py:Net` and `partition: {clients: 10}`."
)

ScenarioSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

# The key that a block's short form stands for: `strategy: x` is `strategy: {name: x}`.
SHORT_FORMS = {"data": "source"} | dict.fromkeys(
    ("partition", "model", "strategy", "client", "server", "selection", "topology", "runtime", "train.schedule"), "name"
)
SHORT_FORMS |= {
    "strategy.base": "name",
    "train.optimizer": "name",
    "privacy": "level",
    "attack": "name",
    "compression": "name",
}


@dataclass
class Document:
    values: dict[str, Any]
    name: str = "run"
    label: str = "scenario"
    """What an error calls the file."""
    folder: Path = field(default_factory=Path.cwd)
    lines: dict[str, int] = field(default_factory=dict)
    overridden: set[str] = field(default_factory=set)
    inherited: set[str] = field(default_factory=set)
    """Options written for a name that an override replaced. They lapse where the new one does not take them."""
    replaced: set[str] = field(default_factory=set)
    """The keys of those names."""
    has_format_1_defaults: bool = False
    """Whether it joins runs that format 1 stored, and so must be trained as those were."""

    def __post_init__(self) -> None:
        self.values = {key: long_form(key, value) for key, value in self.values.items()}

    def override(self, key: str, value: Any) -> None:
        """Set a dotted key. A block is merged into the block that is there."""
        value = long_form(key, value)
        *parents, last = key.split(".")
        block = self.values
        for depth, parent in enumerate(parents, start=1):
            if block.get(parent) is None:
                block[parent] = {}
            elif depth > 1 and parents[0] in ("strategy", "client", "model") and isinstance(block[parent], str):
                block[parent] = {"name": block[parent]}  # an option that is a block itself, in its short form
            block = block[parent]
            if not isinstance(block, dict):
                holder = ".".join(parents[:depth])
                raise InputError(f"override {key}: {holder} is {brief(block)}, which has no keys. Set {holder} itself.")
        if key in SHORT_FORMS and isinstance(value, dict) and block.get(last) is None:
            block[last] = {}
        if isinstance(value, dict) and isinstance(block.get(last), dict) and key != "data.source":
            for inner in sorted(value, key=lambda inner: inner != "name"):
                self.override(f"{key}.{inner}", value[inner])
            return
        if last == "name" and block.get(last) != value:
            self.inherited |= {".".join([*parents, option]) for option in block} - self.overridden
            self.replaced = self.replaced | {key}
        block[last] = value
        self.overridden.add(key)
        self.inherited.discard(key)

    def folder_of(self, key: str) -> Path:
        """The folder that a path at this key is relative to."""
        return Path.cwd() if self.is_overridden(key) else self.folder

    def is_overridden(self, key: str) -> bool:
        return not self.overridden.isdisjoint(_with_parents(key))

    def overridden_outside(self, allowed: Collection[str]) -> list[str]:
        """The overridden keys that are neither among these nor inside one of them."""
        return sorted(key for key in self.overridden if not any(own in allowed for own in _with_parents(key)))

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Add the file and the line to errors about a key."""
        try:
            yield
        except SettingError as error:
            raise InputError(f"{self._place(error.key)}: {error}") from error

    def _place(self, key: str) -> str:
        for candidate in _with_parents(key):
            if candidate in self.overridden or any(other.startswith(f"{key}.") for other in self.overridden):
                return f"{self.label} (overridden)"
            if candidate in self.lines:
                return f"{self.label}, line {self.lines[candidate]}"
        return self.label


def dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested blocks as one, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = dotted(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": item for name, item in inner.items()}
    return flat


@dataclass(frozen=True)
class Depending:
    """A value in a method's `defaults` that depends on what the scenario states.

    Attributes:
        on: A function from the scenario's values, by dotted key, to the default. It returns None for the usual one.
    """

    on: Callable[[Mapping[str, Any]], Any]


def with_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that has each default where it had no value."""
    values, stated = dict(values), dotted(values)
    for key, default in defaults.items():
        if isinstance(default, Depending) and (default := default.on(stated)) is None:
            continue
        *parents, last = key.split(".")
        block = values
        for parent in parents:
            block[parent] = block = dict(block.get(parent) or {})
        if block.get(last) is None:
            block[last] = long_form(key, default)
    return values


def _with_parents(key: str) -> list[str]:
    words = key.split(".")
    return [".".join(words[:length]) for length in range(len(words), 0, -1)]


def long_form(key: str, value: Any) -> Any:
    if key == "topology" and isinstance(value, list):
        return {"edges": value}
    if isinstance(value, dict):
        is_nested = any(short.startswith(f"{key}.") for short in SHORT_FORMS)
        return {inner: long_form(f"{key}.{inner}", item) for inner, item in value.items()} if is_nested else value
    is_short = (
        isinstance(value, str) or callable(value) or is_built_model(value) or (key == "data" and value is not None)
    )
    return {SHORT_FORMS[key]: value} if key in SHORT_FORMS and is_short else value


def read_document(source: ScenarioSource, overrides: Overrides = ()) -> Document:
    """Read a scenario without validating it.

    Args:
        source: A dict, a path or a shipped name.
        overrides: Settings to change, in order.

    Returns:
        The scenario's `values`, with the line and the folder that each came from.
    """
    document = Document(plain(source)) if isinstance(source, Mapping) else _read_file(os.fspath(source))
    pairs = plain(overrides).items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        document.override(key, value)
    return document


def plain(value: Any, depth: int = 0) -> Any:
    """A copy of a Python value in the types that YAML would give."""
    if depth > yaml_text.MAX_DEPTH:
        raise InputError(f"scenario: values are nested more than {yaml_text.MAX_DEPTH} deep, which is the limit.")
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if getattr(value, "ndim", None) == 0:  # a numpy scalar, as a sweep over np.linspace gives
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    words = key.strip().split(".")
    if not equals or not all(words) or len(words) > yaml_text.MAX_DEPTH:
        raise InputError(f"override {brief(text)}: write it as KEY=VALUE, for example train.lr=0.05.")
    return key.strip(), yaml_text.parse(value, f"override {brief(text)}")[0]


def _read_file(name: str) -> Document:
    path = Path(os.path.expanduser(name))
    if path.name == _PROJECT:
        raise InputError(f"{name}: this is not a scenario. {_FOR_AN_APP}")
    if os.path.isdir(path) or not os.path.exists(path):
        names = shipped.scenarios()
        if name in names:
            path = names[name]
        elif os.path.isdir(path):
            hint = f" {_FOR_AN_APP}" if os.path.isfile(path / _PROJECT) else ""
            raise InputError(f"{name}: this is a folder. Name a YAML file, such as {path / 'scenario.yaml'}.{hint}")
        else:
            raise InputError(f"{name}: no such file, and no shipped scenario of that name. {suggest(path.stem, names)}")
    values, lines = yaml_text.parse(read_text(path, name), name)
    if not isinstance(values, dict):
        raise InputError(f"{name}: expected `key: value` lines, found {brief(values)}. Start with `data: digits`.")
    folder = path.parent.resolve()
    run_name = (folder.name or path.stem) if path.stem == "scenario" else path.stem
    return Document(values, name=run_name, label=name, folder=folder, lines=lines)


def read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}. Check the path and its permissions.") from None
    if len(content) > yaml_text.MAX_BYTES:
        limit = yaml_text.MAX_BYTES // 1024
        raise InputError(f"{name}: a scenario may hold at most {limit} KiB. If this is data, name it in data.source.")
    return decode(content, name)
