"""A small YAML file beside a scenario, such as a site's limits, whose errors name the line."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedsim.common.errors import InputError, SettingError, suggest
from fedsim.scenario import yaml_text
from fedsim.scenario.document import Document, read_text
from fedsim.scenario.schema import explain

Model = TypeVar("Model", bound=BaseModel)


def read_small_file(path: Path, example: str) -> Document:
    """An empty file has no keys. `example` is a line that the file could hold."""
    values, lines = yaml_text.parse(read_text(path, str(path)), str(path))
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected `key: value` lines, such as `{example}`.")
    return Document(values or {}, label=str(path), lines=lines)


def validated(model: type[Model], values: dict[str, Any], prefix: str = "") -> Model:
    """Raises SettingError at the first key that is wrong. `prefix` is the dotted key of the block, with its dot."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        known = [field.alias or name for name, field in model.model_fields.items()]
        own = [problem for problem in error.errors() if problem["loc"][0] == key]
        problem = explain(own) if key in known else f"unknown key. {suggest(key, known)}"
        raise SettingError(prefix + key, problem) from None
