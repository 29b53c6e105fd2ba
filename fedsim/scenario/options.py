"""A constructor's arguments as validated YAML options."""

import inspect
import json
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.files import absolute
from fedsim.common.registry import Entry
from fedsim.scenario.block import Block
from fedsim.scenario.schema import explain

_EMPTY = inspect.Parameter.empty
_MAY_BE_PATH = "a path if it exists or starts like one"

NameOrPath = Annotated[str, _MAY_BE_PATH]
"""The type of an option that is a name or a path. A path, or an existing file's name, is made absolute."""
OptionalNameOrPath = Annotated[str | None, _MAY_BE_PATH]
"""A `NameOrPath` that may also be None."""
NamesOrPaths = Annotated[list[str | None] | None, _MAY_BE_PATH]
"""A list of `NameOrPath` values, or None."""

INPUT = "a file, a folder or a function that the method reads"
"""Marks an option that names a file which the method reads, as in `Annotated[Path, fedsim.INPUT]`. The file goes into a
deployment's kits, and a run does not resume once it has changed.
"""

FUNCTION_NAME = re.compile(r"(.*\.py|[\w.]{2,}):[\w.]+|.*\.py")
"""Where rows may come from a path or from a function, this tells the two apart."""
_NAMES_FUNCTION = "./file.py:function or package.module:function"

Function = Annotated[Any, _NAMES_FUNCTION]
"""The type of an option that names a function, as `./file.py:name`. The constructor is given the function."""


@dataclass(frozen=True, eq=False)
class Nested:
    """Marks an option that is itself a `{name: ...}` block, inside an `Annotated` type.

    Attributes:
        kind: What the block names, such as "strategy".
        default: The name to use if the scenario gives none.
        entries: The built-in names, for a kind that is the method's own.
        takes: How many arguments the method calls it with. A plain function has those first, and then its options.
    """

    kind: str
    default: str
    entries: Mapping[str, Entry] | None = None
    takes: int = 0


FLOWERS_FEDAVG = "flwr.serverapp.strategy:FedAvg"


def nesting_of(parameter: inspect.Parameter) -> Nested | None:
    # Flower's wrappers take the strategy inside them as an argument. Flower is slow to import.
    flower = sys.modules.get("flwr.serverapp.strategy")
    if flower and parameter.annotation is flower.Strategy and parameter.default is _EMPTY:
        return Nested("strategy", FLOWERS_FEDAVG)
    marks = getattr(parameter.annotation, "__metadata__", ())
    return next((mark for mark in marks if isinstance(mark, Nested)), None)


def names_function(parameter: inspect.Parameter) -> bool:
    return _NAMES_FUNCTION in getattr(parameter.annotation, "__metadata__", ())


def names_input(parameter: inspect.Parameter) -> bool:
    return INPUT in getattr(parameter.annotation, "__metadata__", ())


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named arguments of a function or class, with real types. `**kwargs` leads on to the base classes."""
    found: dict[str, inspect.Parameter] = {}
    for function in _constructors(target) if inspect.isclass(target) else [target]:
        parameters = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, parameter.replace(annotation=_type_of(parameter, function)))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def _constructors(target: type) -> Iterator[Callable[..., Any]]:
    return (vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base))


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    if parameter.annotation is _EMPTY:
        # `scale=1` is often meant to take 0.5 as well.
        guesses: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}
        return guesses.get(type(parameter.default), Any)
    # One annotation at a time, so that a name imported only for type checkers does not spoil the others.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    module = sys.modules.get(getattr(function, "__module__", ""))
    try:
        return typing.get_type_hints(holder, vars(module) if module else {}, include_extras=True)["value"]
    except (NameError, TypeError, AttributeError):
        return Any


def check_option(key: str, parameter: inspect.Parameter, value: Any, folder: Path) -> tuple[Any, Any]:
    """The argument to pass, and the value to store in the resolved scenario."""
    if value is None and parameter.default is None:
        return None, None
    try:
        text = json.dumps(value)
    except TypeError:
        raise SettingError(key, f"{brief(value)} cannot be stored. Use numbers, text, lists or blocks.") from None
    try:
        # A list, because pydantic refuses a configuration for a type that has its own.
        adapter = TypeAdapter(list[parameter.annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[name-defined]
        (argument,) = adapter.validate_json(f"[{text}]", strict=True)
    except ValidationError as error:
        raise _refusal(key, parameter, error.errors()) from None
    except PydanticUserError:  # a type that pydantic cannot check is left to the constructor
        return value, value
    if isinstance(argument, Path):
        argument = absolute(argument, folder)
        return argument, str(argument)
    if names_input(parameter) and isinstance(argument, str):
        return (_anchored(argument, folder),) * 2
    if _MAY_BE_PATH in getattr(parameter.annotation, "__metadata__", ()):
        return (_located(value, folder),) * 2
    return argument, value


def _anchored(source: str, folder: Path) -> str:
    """A path or a function's name, as it is found from any folder."""
    if not FUNCTION_NAME.fullmatch(source):
        return str(absolute(source, folder))
    home, _, name = source.rpartition(":")
    return f"{absolute(home, folder)}:{name}" if home.endswith(".py") else source


def _located(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_located(item, folder) for item in value]
    is_path = value is not None and (value.startswith((".", "~", "/")) or os.path.exists(absolute(value, folder)))
    return str(absolute(value, folder)) if is_path else value


def _refusal(key: str, parameter: inspect.Parameter, problems: list[Any]) -> SettingError:
    """At the inner key, where the option is a block of its own."""
    forms = typing.get_args(getattr(parameter.annotation, "__origin__", None)) or [parameter.annotation]
    block = next((form for form in forms if inspect.isclass(form) and issubclass(form, Block)), None)
    first = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    if block is None or len(first["loc"]) < 2:
        return SettingError(key, explain(problems))
    inner = first["loc"][1]
    if first["type"] == "extra_forbidden":
        return SettingError(f"{key}.{inner}", f"unknown key. {suggest(str(inner), block.model_fields)}")
    return SettingError(f"{key}.{inner}", explain([problem for problem in problems if problem["loc"][1] == inner]))


def stored_default(parameter: inspect.Parameter) -> dict[str, Any]:
    """The default as the resolved scenario shows it, or nothing where YAML cannot say it."""
    try:
        return {parameter.name: json.loads(json.dumps(parameter.default))}
    except (TypeError, ValueError):
        return {}
