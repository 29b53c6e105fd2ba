"""What a site allows, whatever the scenario or the server says.

Its cap on epsilon counts every run from the kit, or a server could pass it by starting anew.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsim.common.errors import InputError, suggest
from fedsim.core.round import Header
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import name_key
from fedsim.scenario import yaml_text
from fedsim.scenario.block import Count, Names
from fedsim.scenario.document import read_text
from fedsim.scenario.schema import Settings, explain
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
        values, lines = yaml_text.parse(read_text(path, str(path)), str(path))
        if not isinstance(values, dict | None):
            raise InputError(f"{path}: expected `key: value` lines, such as `min_count: 5`.")
        try:
            return cls.model_validate(values or {})
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            own = [problem for problem in error.errors() if problem["loc"][0] == key]
            problem = explain(own) if key in cls.model_fields else f"unknown key. {suggest(key, cls.model_fields)}"
            raise InputError(f"{path}, line {lines.get(key, 1)}: {key}: {problem}") from None

    def admit(self, sheet: Sheet) -> Sheet:
        if self.columns is None:
            return sheet
        kept = [key for key in sheet.cells if key in map(name_key, self.columns)]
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
