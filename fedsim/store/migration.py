"""What earlier formats stored, in the form of the present one."""

from datetime import date
from pathlib import Path
from typing import Any

from fedsim.data.preprocessor import Preprocessor
from fedsim.scenario.document import dotted
from fedsim.scenario.plugins import Plugin


def migrate_identity(stored: dict[str, Any], stored_format: int, folder: Path) -> dict[str, Any]:
    if stored_format >= 2:
        return stored
    # Format 1 had no disclosure floor, and read some columns otherwise. Its model fits the preprocessing that it began
    # with, so the run keeps that.
    agreement, preparation = stored.get("agreement"), migrate_preparation(stored["preparation"], folder).model_dump()
    return stored | {
        "settings": _with_no_bad_share(stored["settings"]),
        "keeps_preparation": True,
        "preparation": preparation,
        "agreement": agreement and agreement | {"terms": agreement["terms"] | {"earlier": preparation}},
    }


def migrate_server_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had other names for two fields, and the step limit of work in flight inside its instruction."""
    if "figures" not in stored:
        return stored
    stored["metrics"], stored["clock"] = stored.pop("figures"), (clock := stored.pop("pacing", {}))
    if "flights" in clock:
        clock["flights"] = [(*flight, flight[-1].pop("local-steps", None)) for flight in clock["flights"]]
    return stored


def migrate_preparation(stored: Any, folder: Path) -> Preprocessor:
    preparation = Preprocessor.model_validate(stored)
    is_format_1 = "pixels" not in stored  # later formats always write it
    if is_format_1 and (preparation.tokenized or preparation.task == "generation"):
        # Format 1 stored no date, but wrote this file whenever it tokenised the rows.
        written = folder / "preparation.json"
        preparation.format_1_day = str(date.fromtimestamp((written if written.exists() else folder).stat().st_mtime))
    return preparation


def earlier_model_defaults(name: object, stored: dict[str, Any] | None, as_format_1: bool) -> dict[str, Any]:
    """By dotted key, the model's options whose default has changed, as a run to resume or format 1 had them."""
    if name != "pretrained":
        return {}
    if stored and stored["model"]["name"] == name:
        return {"model.head": stored["model"]["head"]}
    return {"model.head": "frozen"} if as_format_1 else {}


def earlier_method_defaults(plugin: Plugin, stored: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, those of a strategy's or a client's `earlier_defaults` that the run to resume trained by."""
    had, options = dotted(stored), plugin.resolved.model_extra or {}
    if had.get(f"{plugin.key}.name") != plugin.code.name:
        return {}
    declared = getattr(plugin.code.target, "earlier_defaults", {})
    earlier = {f"{plugin.key}.{name}": value for name, value in declared.items() if name in options}
    found = {key: value for key, value in earlier.items() if had.get(key, had.get(f"{key}.name", value)) == value}
    return found | (earlier_method_defaults(plugin.inner["base"], stored) if "base" in plugin.inner else {})


def _with_no_bad_share(settings: dict[str, Any]) -> dict[str, Any]:
    """Three rules of format 1 had no `bad`. With under three clients a round they withstood none."""
    strategy = settings["strategy"]
    if strategy["name"] in ("median", "geometric-median", "norm-clip") and settings["clients_per_round"] < 3:
        return settings | {"strategy": strategy | {"bad": 0.0}}
    return settings
