"""What a site allows, whatever the scenario or the server says.

Its cap on epsilon counts every run from the kit, or a server could pass it by starting anew.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedsim.common.errors import InputError
from fedsim.core.round import Header
from fedsim.data.sheet import Sheet
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.spelling import name_key
from fedsim.scenario.block import Count, Names
from fedsim.scenario.schema import Settings
from fedsim.scenario.small_file import read_small_file, validated
from fedsim.transforms.example_level import DP_SGD, releases_of
from fedsim.transforms.privacy.accounting import Accountant, Ledger, Releases


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    columns: Names | None = None
    min_count: Count = 1
    """The site's floor is this or the scenario's, whichever is higher."""
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5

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
        listed = {*self.columns, *(map(mapping.source_of, self.columns) if mapping else ())}
        kept = [key for key in sheet.cells if key in map(name_key, listed)]
        return replace(
            sheet, cells={key: sheet.cells[key] for key in kept}, headers={key: sheet.headers[key] for key in kept}
        )


def check_epsilon_cap(settings: Settings, limits: Path) -> None:
    if settings.privacy_level != "example":
        raise InputError(
            f"{limits}: max_epsilon is set, and the scenario has no `privacy.level: example`, so no epsilon would hold "
            "at this site. Ask the coordinator for a kit that has it."
        )


def charge_epsilon_cap(ledger_path: Path, limits: Limits, settings: Settings, rows: int, header: Header) -> bool:
    """Record one more round of training, unless it would pass the ceiling at the site's own delta."""
    privacy, ledger = settings.privacy, Ledger(ledger_path)
    assert limits.max_epsilon and privacy and privacy.noise is not None
    noise = max(privacy.noise, *header.orders.get(DP_SGD, [0])[:1])
    name = json.dumps([noise, *releases_of(settings.train, rows)])
    spent = [(*json.loads(kind), rounds) for kind, rounds in (*ledger.rounds.items(), (name, 1))]
    noises, rates, steps, rounds = zip(*spent, strict=True)
    # Runs may differ. Taking the least noise and the highest rate for them all can only overstate epsilon.
    releases = Releases(max(rates), sum(each * count for each, count in zip(steps, rounds, strict=True)))
    if is_allowed := Accountant(limits.delta, privacy.accountant).is_within(limits.max_epsilon, releases, min(noises)):
        ledger.charge([name])
    return is_allowed
