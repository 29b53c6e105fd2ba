"""The scenario.yaml of a comparison, which repeats it from any folder."""

import os
from collections.abc import Mapping
from functools import reduce
from typing import Any

from fedsim.comparison.expansion import Expansion
from fedsim.scenario import user_code, yaml_text
from fedsim.scenario.document import Document, dotted, long_form


def scenario_text(document: Document, expansion: Expansion, resolved: Mapping[str, dict[str, Any]]) -> str:
    """The scenario as written, with absolute paths. Defaults stay out, because they may differ from cell to cell.

    `resolved` has the resolved settings of a cell of each variant, by its folder.
    """
    paths: dict[tuple[str, str], str] = {}
    taken = set()
    for folder, settings in resolved.items():
        written = dotted(expansion.documents[folder].values)
        for key, value in dotted(settings).items():
            taken.add(key)
            # A block may have been written as its name alone, and a file of edges as the topology's name.
            for place in {key, key.removesuffix(".name"), key.replace("topology.edges", "topology.name")}:
                for before, after in zip(_listed(written.get(place)), _listed(value), strict=False):
                    if isinstance(before, str) and isinstance(after, str) and os.path.isabs(after):
                        paths[place, before] = after

    def pin(key: str, value: Any) -> Any:
        value = long_form(key, value)
        if isinstance(value, dict):
            return {inner: pin(f"{key}.{inner}", item) for inner, item in value.items()}
        if isinstance(value, str):
            return paths.get((key, value), value)
        if isinstance(value, list):
            return [pin(key, item) for item in value]
        if callable(value) or user_code.is_built_model(value):
            return user_code.reference_to(value)
        return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"

    def pin_grid(grid: dict[str, Any]) -> dict[str, Any]:
        # A value that holds no path keeps its form, because the names of the cells' folders follow from it.
        return {
            key: [value if pin(key, value) == long_form(key, value) else pin(key, value) for value in values]
            for key, values in dotted(grid).items()
        }

    def pin_block(block: dict[str, Any]) -> dict[str, Any]:
        return {key: pin_grid(value or {}) if key == "grid" else pin(key, value) for key, value in block.items()}

    values = pin_block({key: value for key, value in document.values.items() if key != "compare"})
    for *blocks, option in (key.split(".") for key in document.inherited - taken):
        reduce(lambda block, word: block.get(word) or {}, blocks, values).pop(option, None)
    compare = expansion.settings
    values["compare"] = {
        "arms": {arm: pin_block(block or {}) for arm, block in compare.arms.items()},
        "grid": pin_grid(compare.grid),
    } | compare.model_dump(exclude={"arms", "grid", "workers"}, exclude_none=True)
    return yaml_text.dump(values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
