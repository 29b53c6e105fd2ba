"""Write scenario.schema.json, and scenario.md and support.md below their markers: python docs/generate.py"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedsim.common.registry import KINDS
from fedsim.scenario.json_schema import Schema, scenario_schema

DOCS = Path(__file__).resolve().parent
MARKER = "<!-- docs/generate.py writes everything below. -->\n"
TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false", "object": "block", "null": ""}
SECTIONS = {
    "Runtimes and privacy": "flower",
    "Compression, attacks and devices": "top-k",
    "Training and evaluation": "server optimiser",
    "Tasks and your own code": "survival",
}
"""The tables of strategies, each with its first feature."""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def generated_files() -> dict[Path, str]:
    schema, crossing = scenario_schema(), json.loads((DOCS / "support.json").read_text("utf-8"))
    pages = {DOCS / "scenario.md": reference(schema), DOCS / "support.md": support(crossing)}
    return {DOCS / "scenario.schema.json": json.dumps(schema, indent=1) + "\n"} | {
        page: page.read_text("utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"
        for page, lines in pages.items()
    }


def reference(schema: Schema) -> Iterator[str]:
    yield "\n## Top level"
    yield from block_reference(schema, "")


def block_reference(block: Schema, prefix: str) -> Iterator[str]:
    keys, kind = block["properties"], KINDS.get(prefix.rstrip("."))
    inner = {key: form for key, node in keys.items() for form in node.get("anyOf", [node]) if "properties" in form}
    yield from table({k: node for k, node in keys.items() if k not in inner and not (kind and k == "name")}, prefix)
    for (name, entry), rule in zip(kind.built_in().items(), block["allOf"], strict=True) if kind else ():
        yield f"\n**`{name}`**: {entry.summary}."
        yield from table({key: node for key, node in rule["then"]["properties"].items() if key not in keys}, prefix)
    for key, form in inner.items():
        yield f"\n## {prefix}{key}\n\n{keys[key]['description']}"
        yield from block_reference(form, f"{prefix}{key}.")


def table(keys: Schema, prefix: str = "") -> Iterator[str]:
    if keys:
        yield "\n| Key | Takes | Default | Meaning |\n|---|---|---|---|"
    for key, node in keys.items():
        default = "required" if "default" not in node else "" if node["default"] is None else code(node["default"])
        meaning = " ".join(node["description"].split()).replace("|", r"\|")
        yield f"| `{prefix}{key}` | {takes(node)} | {default} | {meaning} |"


def takes(node: Schema) -> str:
    if "anyOf" in node:
        forms = " or ".join(dict.fromkeys(filter(None, map(takes, node["anyOf"]))))
        forms = forms.replace("text or number or true or false", "name")  # a column may be called 2024
        return re.sub(r"^list of (.+) or \1", r"\1, or a list of them", forms).replace("them or", "them, or")
    if "enum" in node or "const" in node:
        return ", ".join(map(code, node["enum"] if "enum" in node else [node["const"]]))
    if node.get("type") == "array":
        return f"list of {takes(node['items'])}" if node.get("items") else "list"
    # The largest bounds only guard against slips of the finger.
    bounds = [f"{sign} {node[bound]:,}" for bound, sign in BOUNDS.items() if node.get(bound, 10**9) < 10**9]
    kind = node.get("type", "any")
    return " ".join(filter(None, [TYPES.get(kind, kind), " and ".join(bounds)]))


def code(value: object) -> str:
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"


def support(crossing: dict[str, Any]) -> Iterator[str]:
    """From the refusals that tests/crossing.py has recorded."""
    strategies, pairs, reasons = crossing["strategies"], crossing["features"], {}

    def cell(refusal: str | None) -> str:
        if refusal == "not tried":
            return "\N{EN DASH}"
        return str(reasons.setdefault(cause_of(refusal), len(reasons) + 1)) if refusal else "✓"

    features = list(pairs)
    starts = [features.index(first) for first in SECTIONS.values()]
    for title, (start, end) in zip(SECTIONS, pairwise([*starts, None]), strict=True):
        yield f"\n## {title}"
        shown = features[start:end]
        yield from grid({name: {each: cell(row.get(each)) for each in shown} for name, row in strategies.items()})
    yield "\n## Two features"
    yield "\nThese pairs are refused. All others work, apart from two values of one key, such as two attacks."
    yield "\n| Feature | With | Reason |\n|---|---|---|"
    refused = alike({first: {second: cell(why) for second, why in row.items()} for first, row in pairs.items()})
    for firsts, row in refused.items():
        for seconds, number in alike(row).items():
            yield f"| {firsts} | {seconds} | {number} |"
    yield "\n## Reasons\n"
    yield from (f"{number}. {reason}" for reason, number in reasons.items())


def cause_of(refusal: str) -> str:
    """Without its last sentence, which is the fix, and without what differs from strategy to strategy."""
    key, _, text = re.sub(r"own '\w+'", "own reply", refusal).partition(": ")
    text = re.sub(r"^it ", f"`{key}` ", text.rpartition(". ")[0] or text.rstrip("."))
    return re.sub(r"^(the|its|an?) ", lambda word: word[0].capitalize(), text) + "."


def grid(rows: dict[str, dict[str, str]]) -> Iterator[str]:
    columns = alike({name: {row: cells[name] for row, cells in rows.items()} for name in next(iter(rows.values()))})
    yield f"\n| Strategy | {' | '.join(columns)} |\n|---{'|:-:' * len(columns)}|"
    for names, cells in alike({f"`{row}`": [column[row] for column in columns.values()] for row in rows}).items():
        yield f"| {names} | {' | '.join(cells)} |"


def alike(values: dict[str, Any]) -> dict[str, Any]:
    """Each value once, under all its names."""
    return {", ".join(name for name in values if values[name] == value): value for value in values.values()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, "utf-8", newline="\n")
