"""What a site allows, whatever the scenario or the server says."""

import json
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from fedsim.common.registry import KINDS
from fedsim.data.sheet import Sheet
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.spelling import name_key
from fedsim.scenario.block import Count, Names
from fedsim.scenario.small_file import read_small_file, validated

ALL_BUILT_IN = "built-in"
LEDGER = "privacy.sqlite"
MOST_NOISE = 1e12
"""The largest noise multiplier, as in a scenario. The accountant overflows on far more."""


def _known_methods(names: list[str]) -> list[str]:
    known = dict.fromkeys([ALL_BUILT_IN, *KINDS["strategy"].built_in(), *KINDS["client"].built_in()])
    if unknown := [name for name in names if name not in known]:
        close = "".join(f", perhaps {name}" for name in get_close_matches(unknown[0].lower(), known, n=1))
        raise ValueError(f"{ALL_BUILT_IN}, or names that `fedsim list strategies` shows{close}")
    return names


Methods = Annotated[Names, AfterValidator(_known_methods)]


class Cost(BaseModel):
    """What one round of DP-SGD takes from a site's budget."""

    noise: Annotated[float, Field(ge=0, le=MOST_NOISE)]
    rate: Annotated[float, Field(gt=0, le=1)]
    steps: Annotated[int, Field(ge=0, lt=2**40)]
    accountant: Literal["prv", "rdp"]

    @property
    def name(self) -> str:
        """The key under which the ledger counts such rounds."""
        return json.dumps([self.noise, self.rate, self.steps])


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    columns: Names | None = None
    min_count: Count = 1
    """The site's floor is this or the scenario's, whichever is higher."""
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    only_evaluates: bool = False

    # The rest is for a standing site.
    approve: Methods = []
    """The methods whose studies need no approval of their own. `built-in` stands for all of fedsim's."""
    without_epsilon: Methods = []
    """The methods that may run without differential privacy although `max_epsilon` is set."""
    confine: bool = True
    may_read: Names = []
    """Files and folders that a confined study may read beside the data."""
    may_write: Names = []
    network: bool = False

    @classmethod
    def read(cls, path: Path) -> "Limits":
        """A kit always has the file, so one that is missing is not taken for leave to send anything."""
        with (file := read_small_file(path, "min_count: 5")).locating():
            return validated(cls, file.values)

    def allows(self, *names: str) -> bool:
        """Whether a column with any of these names may be read."""
        return self.columns is None or not set(map(name_key, self.columns)).isdisjoint(map(name_key, names))

    def admit(self, sheet: Sheet, mapping: SiteMapping | None = None) -> Sheet:
        """A column may be listed by its name in the file, or by the one that the mapping gives it."""
        if self.columns is None:
            return sheet
        listed = set(map(name_key, [*self.columns, *(map(mapping.source_of, self.columns) if mapping else ())]))
        return replace(
            sheet,
            cells={key: cells for key, cells in sheet.cells.items() if key in listed},
            headers={key: header for key, header in sheet.headers.items() if key in listed},
            arrays={key: array for key, array in sheet.arrays.items() if key in listed},
        )
