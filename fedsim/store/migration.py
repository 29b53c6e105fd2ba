"""What earlier formats stored, in the form of the present one."""

from typing import Any

from fedsim.data.preparation import Preparation


def migrate_identity(stored: dict[str, Any], stored_format: int) -> dict[str, Any]:
    if stored_format >= 2:
        return stored
    # Format 1 had no disclosure floor. Its model fits the preprocessing that it began with, so the run keeps that.
    agreement = stored.get("agreement")
    return stored | {
        "has_floor": False,
        "preparation": Preparation.model_validate(stored["preparation"]).model_dump(),
        "agreement": agreement and agreement | {"terms": agreement["terms"] | {"has_floor": False}},
    }
