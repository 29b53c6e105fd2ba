"""Choosing the site's mapping through which `fedsim predict` reads new rows."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fedsim.common.errors import InputError
from fedsim.data.sheet import Sheet
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.spelling import name_key

logger = logging.getLogger("fedsim")

NONE = "none"
"""The value of `--mapping` which says that the rows already have the study's columns."""


@dataclass(frozen=True)
class MappingChoice:
    candidates: list[SiteMapping] = field(default_factory=list)
    """A file that is named after one of these sites is taken for that site's. Some may be empty."""
    default: SiteMapping | None = None
    """The mapping for any other rows. Without one, they must have the study's columns."""
    _said: set[str] = field(default_factory=set)

    @property
    def mappings(self) -> list[SiteMapping]:
        return [own for own in (self.default, *self.candidates) if own and not own.is_empty]

    def attach(self, sheet: Sheet, inputs: Collection[str]) -> Sheet:
        """Give a sheet the part of its mapping that the model needs. `inputs` has the keys of the model's columns."""
        mapping = next((own for own in self.candidates if name_key(own.site) == name_key(sheet.site)), self.default)
        if mapping is None:
            self._doubt(sheet, inputs)
        if mapping is None or mapping.is_empty:
            return sheet
        if lacking := _lacking(sheet, mapping, inputs):
            raise InputError(
                f"{sheet.origin}: there is no column {lacking[0]!r}, which {mapping.origin} needs. Add it. If the rows "
                f"already have the study's names, units and codes, give --mapping {NONE}."
            )
        self._say(logging.INFO, f"{sheet.origin}: it is read through {mapping.origin}.")
        # Other columns may be absent or hold anything. They are only renamed, since they may be ids or make room.
        present = mapping.only(lambda name: name_key(mapping.source_of(name)) in sheet.cells)
        columns = {
            name: own if name_key(name) in inputs else own.model_copy(update={"scale": 1.0, "offset": 0.0})
            for name, own in present.columns.items()
        }
        values = {name: pairs for name, pairs in present.values.items() if name_key(name) in inputs}
        return replace(sheet, mapping=replace(mapping, columns=columns, values=values))

    def _doubt(self, sheet: Sheet, inputs: Collection[str]) -> None:
        """The rows are of no known site, but may have the columns of one whose inputs are mapped."""
        of_inputs = [own.only(lambda name: name_key(name) in inputs) for own in self.mappings]
        if not (fitting := [own.site for own in of_inputs if not own.is_empty and not _lacking(sheet, own, inputs)]):
            return
        sites, fix = " or ".join(fitting[:6]), f"give --mapping {fitting[0]}"
        if any(key not in sheet.cells for key in inputs):
            raise InputError(f"{sheet.origin}: it has the columns of site {sites}. To read it as that site's, {fix}.")
        self._say(
            logging.WARNING,
            f"{sheet.origin}: it is assumed to have the study's units and codes. If it has those of site {sites}, "
            f"{fix}. To silence this warning, give --mapping {NONE}.",
        )

    def _say(self, level: int, message: str) -> None:
        """Once, although a large file comes in many blocks."""
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)


def _lacking(sheet: Sheet, mapping: SiteMapping, inputs: Collection[str]) -> list[str]:
    mapped = [name for name in (*mapping.columns, *mapping.values) if name_key(name) in inputs]
    return [source for source in map(mapping.source_of, mapped) if name_key(source) not in sheet.cells]
