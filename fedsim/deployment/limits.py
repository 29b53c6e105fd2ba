"""What a site allows, whatever the scenario or the server says."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsim.common.errors import InputError, suggest
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import name_key
from fedsim.scenario import yaml_text
from fedsim.scenario.document import read_text
from fedsim.scenario.schema import Count, Names, explain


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
