"""What a search tunes: for each dotted key, a list of values or a range."""

import math
from dataclasses import dataclass
from typing import Any

from fedsim.common.errors import SettingError, brief
from fedsim.scenario.document import dotted

_EXAMPLE = "{low: 0.01, high: 1, log: true}"


@dataclass(frozen=True)
class Dimension:
    values: list[Any]
    """The values to choose from, or the two ends of a range."""
    written_in: str
    """The block of the scenario that lists it."""
    is_range: bool = False
    is_log: bool = False


def read_space(space: Any, place: str) -> dict[str, Dimension]:
    if not isinstance(space, dict):
        raise SettingError(place, f"it is {brief(space)}. Make it a block, as {{train.lr: {_EXAMPLE}}}.")
    found: dict[str, Any] = {}
    for key, value in dotted(space).items():
        parent, _, word = key.rpartition(".")
        if isinstance(value, list):
            found[key] = value
        elif parent and word in ("low", "high", "log") and isinstance(found.setdefault(parent, {}), dict):
            found[parent][word] = value
        else:
            raise SettingError(
                f"{place}.{key}", f"it is {brief(value)}. A key takes a list of values, or a range such as {_EXAMPLE}."
            )
    return {
        key: _range(place, key, **own) if isinstance(own, dict) else Dimension(own, place) for key, own in found.items()
    }


def _range(block: str, key: str, low: Any = None, high: Any = None, log: Any = False) -> Dimension:
    place = f"{block}.{key}"
    if not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)) or low >= high:
        raise SettingError(place, f"a range needs a number `low` and a larger one `high`, as in {_EXAMPLE}.")
    if not isinstance(log, bool):
        raise SettingError(f"{place}.log", f"it is {brief(log)}. Make it true or false.")
    if log and low <= 0:
        raise SettingError(f"{place}.low", f"it is {low}, but a range with `log: true` must start above 0.")
    return Dimension([low, high], block, is_range=True, is_log=log)
