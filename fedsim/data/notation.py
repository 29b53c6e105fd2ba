"""How one column is written. A run stores it, so that new rows are read as the training rows were."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from fedsim.data.conventions import FRACTIONS
from fedsim.data.spelling import value_key

Signs = Mapping[str, int]
"""What a column's cells show of its notation, such as `units kg`, and how many rows or sites show each.

A sign is a field of `Notation`, followed by a value unless the field is a flag.
"""
DateOrder = Literal["day-first", "month-first", "year-first"]


class Notation(BaseModel):
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the column had thousands marks or decimal commas."""
    units: dict[str, float] = {}
    """What a number in each is multiplied by."""
    missing: list[float] = []
    """The numbers, or the days since 1970, that stand for a missing value."""
    dates: DateOrder | None = None
    first_year: int | None = None
    """The earliest of the hundred years that two digits can stand for."""
    keeps_case: bool = False
    keeps_zeros: bool = False
    """Whether 1.10 is another value than 1.1."""
    keeps_na: bool = False
    """Whether NA is a value."""

    @classmethod
    def from_signs(cls, signs: Signs) -> "Notation":
        """Files may differ in their decimal mark or their order of dates. Neither is then known for new rows."""
        shown: dict[str, list[str]] = {}
        for sign in sorted(signs, key=lambda sign: (-signs[sign], sign)):
            name, _, value = sign.partition(" ")
            shown.setdefault(name, []).append(value)
        fields: dict[str, Any] = {name: name in shown for name in ("keeps_case", "keeps_zeros", "keeps_na")}
        fields |= {name: shown[name][0] for name in ("decimal", "dates") if len(shown.get(name, ())) == 1}
        return cls(
            units={unit: FRACTIONS.get(unit, 1.0) for unit in shown.get("units", ())},
            missing=sorted(map(float, shown.get("missing", ()))),
            first_year=min(map(int, shown.get("first_year", ())), default=None),
            **fields,
        )

    def fold(self, text: str) -> str:
        """What all spellings of one value have in common."""
        return value_key(text, self.keeps_case, self.keeps_zeros)

    def describe(self, is_date: bool = False) -> list[str]:
        codes = [str(np.datetime64(int(code), "D")) if is_date else f"{code:.10g}" for code in self.missing]
        units = [
            (f"in {unit}" if unit else "plain numbers") + (f", times {factor:g}" if factor != 1 else "")
            for unit, factor in self.units.items()
        ]
        facts = {
            f"decimal mark {self.decimal!r}": self.decimal,
            f"{' and '.join(codes)} read as missing": codes,
            str(self.dates): self.dates,
            f"two-digit years from {self.first_year}": self.first_year,
            "letter case counts": self.keeps_case,
            "leading and trailing zeros count": self.keeps_zeros,
            "NA is a value": self.keeps_na,
        }
        return units + [fact for fact, holds in facts.items() if holds]


FORMAT_1 = Notation(decimal=".", units=dict.fromkeys(["", *"$€£¥%"], 1.0), first_year=1976)
"""The notation of every column in stored format 1, which kept none."""
