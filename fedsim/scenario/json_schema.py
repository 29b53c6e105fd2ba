"""The JSON Schema of scenarios. docs/scenario.md is written from it."""

from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo

from fedsim.registry import KINDS, Entry
from fedsim.scenario import options
from fedsim.scenario.document import SHORT_FORMS
from fedsim.scenario.schema import Settings

Schema = dict[str, Any]


def scenario_schema() -> Schema:
    """It knows the options of the built-in names. Any other name may have any options."""
    generated = Settings.model_json_schema()
    schema: Schema = _inlined(generated, generated.pop("$defs"))
    keys = schema["properties"]
    for key in keys.keys() & KINDS.keys():
        entries = KINDS[key].built_in()
        names = [{"const": name, "description": entry.summary} for name, entry in entries.items()]
        keys[key]["properties"] |= {"name": {"anyOf": [*names, {"type": "string"}]}}
        keys[key]["allOf"] = [
            _options_rule(key, name, entry, keys[key]["properties"]) for name, entry in entries.items()
        ]
    _allow_short_forms(keys)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "fedsim scenario"} | schema


def _allow_short_forms(keys: Schema, prefix: str = "") -> None:
    for key, block in keys.items():
        if prefix + key in SHORT_FORMS and "anyOf" in block:  # an optional block, which is null in a resolved scenario
            block["anyOf"].append({"type": "string"})
            continue
        if "properties" in block:
            block.pop("default", None)
            _allow_short_forms(block["properties"], f"{prefix}{key}.")
        if prefix + key in SHORT_FORMS:
            short = block["properties"][SHORT_FORMS[prefix + key]] | {"type": "string"}
            keys[key] = {"description": block.pop("description", ""), "anyOf": [block, short]}


def _options_rule(key: str, name: str, entry: Entry, shared: Schema) -> Schema:
    properties: Schema = {option: {} for option in shared}
    for option, parameter in options.parameters_of(resolve_name(entry.target)).items():
        if nested := options.nesting_of(parameter):
            properties[option] = _nested_block(nested.default, parameter.annotation)
        elif option not in KINDS[key].provided:
            properties[option] = {}
            with suppress(PydanticUserError):  # a type that YAML cannot write has no schema
                generated = TypeAdapter(parameter.annotation).json_schema()
                properties[option] = _inlined(generated, generated.pop("$defs", {}))
            if stored := options.stored_default(parameter):
                properties[option]["default"] = stored[option]
    return {
        "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
        "then": {"properties": properties, "additionalProperties": False},
    }


def _nested_block(default: str, annotation: Any) -> Schema:
    """Its own options are left open, because a block may nest without end."""
    description = next((mark.description for mark in annotation.__metadata__ if isinstance(mark, FieldInfo)), "")
    forms = [{"type": "string"}, {"type": "object"}]
    return {"anyOf": forms, "description": description, "default": default}


def _inlined(node: Any, definitions: Schema) -> Any:
    """Without references, and without the titles that pydantic makes from names."""
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = definitions[node["$ref"].rpartition("/")[2]] | node if "$ref" in node else node
    return {
        key: _inlined(value, definitions)
        for key, value in node.items()
        if key != "$ref" and not (key == "title" and isinstance(value, str))
    }
