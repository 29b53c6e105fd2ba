"""What earlier formats stored, in the form of the present one."""

from typing import Any

from fedsim.data.preparation import Preparation


def migrate_identity(stored: dict[str, Any], stored_format: int) -> dict[str, Any]:
    if stored_format >= 2:
        return stored
    # Format 1 had no disclosure floor, and read some columns otherwise. Its model fits the preprocessing that it began
    # with, so the run keeps that.
    agreement, preparation = stored.get("agreement"), Preparation.model_validate(stored["preparation"]).model_dump()
    return stored | {
        "settings": _with_no_bad_share(stored["settings"]),
        "keeps_preparation": True,
        "preparation": preparation,
        "agreement": agreement and agreement | {"terms": agreement["terms"] | {"earlier": preparation}},
    }


def _with_no_bad_share(settings: dict[str, Any]) -> dict[str, Any]:
    """Three rules of format 1 had no `bad`. With under three clients a round they withstood none."""
    strategy = settings["strategy"]
    if strategy["name"] in ("median", "geometric-median", "norm-clip") and settings["clients_per_round"] < 3:
        return settings | {"strategy": strategy | {"bad": 0.0}}
    return settings
