"""The keys of a scenario's `devices` block."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, WithJsonSchema, model_validator

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.scenario.block import Block

RATES = "speed", "upload", "download"
CHANCES = "dropout", "availability"
SLOWEST, FASTEST = 1e-9, 1e18

TIERS: dict[str, dict[str, float]] = {
    "old-phone": {"speed": 20, "upload": 125_000, "download": 500_000},
    "phone": {"speed": 100, "upload": 625_000, "download": 2_500_000},
    "laptop": {"speed": 1000, "upload": 2_500_000, "download": 12_500_000},
    "workstation": {"speed": 10_000, "upload": 125_000_000, "download": 125_000_000},
}
"""Round values for a small network. They are not measurements."""

_NUMBER = {"type": "number", "exclusiveMinimum": 0}
Rate = Annotated[
    Any, WithJsonSchema({"anyOf": [_NUMBER, {"type": "array", "items": _NUMBER}, {"type": "object"}, {"type": "null"}]})
]
Tiers = Annotated[Any, WithJsonSchema({"anyOf": [{"type": kind} for kind in ("string", "array", "object", "null")]})]
Seconds = Annotated[float, Field(ge=1e-6, le=1e12)]


class DeviceSettings(Block):
    speed: Rate = Field(
        default=None,
        description="Training rows a second: a number, a list that the clients cycle through, `{low, high}` or "
        "`{median, sigma}`. Default: training takes no time.",
    )
    upload: Rate = Field(default=None, description="Bytes a second, in the same forms.")
    download: Rate = Field(default=None, description="Bytes a second, in the same forms.")
    dropout: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.0, description="The chance that a client drops out after it is asked."
    )
    availability: Annotated[float, Field(gt=0, le=1)] = Field(
        default=1.0, description="The share of each `period` for which a client is online."
    )
    period: Seconds | None = Field(
        default=None, description="Seconds after which availability repeats. Default: 3600, and never for a trace."
    )
    tiers: Tiers = Field(
        default=None,
        description="Kinds of device: a list of names, or by name a share, or a block of `share` and keys from above.",
    )
    trace: str | None = Field(
        default=None,
        description="A table with `client`, and any of `speed`, `upload`, `download`, `dropout`, `start`, `end`.",
    )
    deadline: Seconds | None = Field(default=None, description="Seconds that a client is given to reply.")
    partial_work: bool = Field(
        default=False, description="A client that would miss the deadline sends the steps that it has time for."
    )
    over_select: Annotated[float, Field(ge=0, le=100)] = Field(
        default=0.0, description="Ask this share more than `clients_per_round`, and keep the first to reply."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in RATES:
            _check_rate(f"devices.{key}", getattr(self, key))
        self.tiers = _whole_tiers(self.tiers)
        if self.partial_work and self.deadline is None:
            raise SettingError("devices.partial_work", "it needs devices.deadline. Set that, or remove it.")
        return self


def _is_within(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high and math.isfinite(value)


def _check_rate(key: str, rate: Any) -> None:
    if isinstance(rate, dict) and rate.keys() == {"low", "high"}:
        fits = _is_within(rate["low"], SLOWEST, FASTEST) and _is_within(rate["high"], rate["low"], FASTEST)
    elif isinstance(rate, dict) and rate.keys() == {"median", "sigma"}:
        fits = _is_within(rate["median"], SLOWEST, FASTEST) and _is_within(rate["sigma"], 0, 10)
    else:
        values = rate if isinstance(rate, list) and rate else [rate]
        fits = rate is None or all(_is_within(value, SLOWEST, FASTEST) for value in values)
    if not fits:
        raise SettingError(
            key,
            f"it is {brief(rate)}. Make it a number above 0, a list of them, {{low: 10, high: 100}}, "
            "or {median: 30, sigma: 0.5} with sigma up to 10.",
        )


def _whole_tiers(tiers: Any) -> dict[str, dict[str, Any]] | None:
    """Each tier as a block with its `share`, and with a built-in tier's values filled in."""
    names = [tiers] if isinstance(tiers, str) else tiers
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        tiers = {name: names.count(name) for name in names}
    if tiers is None:
        return None
    if not isinstance(tiers, dict) or not tiers:
        raise SettingError("devices.tiers", f"it is {brief(tiers)}. Write [phone, laptop] or {{phone: 3, laptop: 1}}.")
    whole = {str(name): _whole_tier(str(name), tier) for name, tier in tiers.items()}
    if not any(tier["share"] for tier in whole.values()):
        raise SettingError("devices.tiers", "every share is 0. Raise one.")
    return whole


def _whole_tier(name: str, written: Any) -> dict[str, Any]:
    place = f"devices.tiers.{name}"
    tier = written if isinstance(written, dict) else {"share": written}
    tier = {key: value for key, value in tier.items() if value is not None}
    if name not in TIERS and tier.keys() <= {"share"}:
        raise SettingError(
            place, f"there is no such tier. {suggest(name, TIERS)} Your own is a block, as {{share: 1, speed: 50}}."
        )
    for key, value in tier.items():
        if key in RATES:
            _check_rate(f"{place}.{key}", value)
        elif key not in ("share", *CHANCES):
            raise SettingError(f"{place}.{key}", f"unknown key. {suggest(str(key), ['share', *RATES, *CHANCES])}")
        elif not _is_within(value, 0, FASTEST if key == "share" else 1):
            wanted = "0 or more" if key == "share" else "from 0 to 1"
            raise SettingError(f"{place}.{key}", f"it is {brief(value)}. Make it a number, {wanted}.")
    return {"share": 1, **TIERS.get(name, {}), **tier}
