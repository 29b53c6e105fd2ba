"""The JSON Schema of scenarios. docs/scenario.md is written from it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo

from fedsim.common.registry import KINDS, Entry
from fedsim.scenario import options
from fedsim.scenario.document import SHORT_FORMS
from fedsim.scenario.schema import Settings

Schema = dict[str, Any]


def scenario_schema() -> Schema:
    """It knows the options of the built-in names. Any other name may have any options."""
    generated = Settings.model_json_schema()
    schema: Schema = _inlined(generated, generated.pop("$defs"))
    keys = schema["properties"]
    nodes = keys | {f"train.{key}": node for key, node in keys["train"]["properties"].items()}
    for key in nodes.keys() & KINDS.keys():
        block = nodes[key].get("anyOf", [nodes[key]])[0]  # it may be optional
        _add_names(block, KINDS[key].built_in(), KINDS[key].provided)
    _allow_short_forms(keys)
    keys["topology"]["anyOf"].append({"type": "array"})  # the edges alone
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["client"]}]  # a client may load the data
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "fedsim scenario"} | schema


def _add_names(block: Schema, entries: Mapping[str, Entry], provided: Collection[str] = ()) -> None:
    names = [{"const": name, "description": entry.summary} for name, entry in entries.items()]
    block["properties"] |= {"name": {"anyOf": [*names, {"type": "string"}]}}
    block["allOf"] = [_options_rule(name, entry, block["properties"], provided) for name, entry in entries.items()]


def _allow_short_forms(keys: Schema, prefix: str = "") -> None:
    for key, block in keys.items():
        if prefix + key in SHORT_FORMS and "anyOf" in block:  # an optional block, which is null in a resolved scenario
            block["anyOf"] += [{"type": "string"}] * ({"type": "string"} not in block["anyOf"])
            continue
        if "properties" in block:
            block.pop("default", None)
            _allow_short_forms(block["properties"], f"{prefix}{key}.")
        if prefix + key in SHORT_FORMS:
            short = block["properties"][SHORT_FORMS[prefix + key]] | {"type": "string"}
            keys[key] = {"description": block.pop("description", ""), "anyOf": [block, short]}


def _options_rule(name: str, entry: Entry, shared: Schema, provided: Collection[str]) -> Schema:
    properties: Schema = {option: {} for option in shared}
    for option, parameter in options.parameters_of(resolve_name(entry.target)).items():
        if nested := options.nesting_of(parameter):
            properties[option] = _nested_block(nested, parameter.annotation)
        elif option not in provided:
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


def _nested_block(nested: options.Nested, annotation: Any) -> Schema:
    """Only a method's own names have their options listed, because a strategy may nest without end."""
    description = next((mark.description for mark in annotation.__metadata__ if isinstance(mark, FieldInfo)), "")
    short: Schema = {"type": "string"}
    block: Schema = {"type": "object"}
    if nested.entries:
        short["examples"], block["properties"] = list(nested.entries), {}
        _add_names(block, nested.entries)
    return {"anyOf": [short, block], "description": description, "default": nested.default}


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
