"""Giving a site's file the study's names, codes and units, by its mapping.

The steps are apart because others lie between them. `data.missing` goes by the study's names and the file's numbers,
and a row of totals adds up only before an offset.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.common.errors import InputError, SettingError, suggest
from fedsim.data import cells, missing, quantities
from fedsim.data.cells import Parsed
from fedsim.data.codes import spelling_signs
from fedsim.data.conventions import CODE, PLACE_CODE, is_named
from fedsim.data.notation import Notation
from fedsim.data.quantities import Floats
from fedsim.data.sheet import Reading, Sheet
from fedsim.data.site_mapping import KEY, Column, SiteMapping
from fedsim.data.spelling import finder, is_number, name_key
from fedsim.data.table import stated_notation
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

_DIGITS = 14
"""A product and a sum of floats are sure to about 15."""
_EXACT_POWER = 22
"""The largest power of ten that a float holds exactly."""


def reading_through(reading: Reading, mappings: Sequence[SiteMapping]) -> Reading:
    """Add the files' own column names to a `Reading`, since a reader does not see the study's names."""
    if not (mappings := [mapping for mapping in mappings if not mapping.is_empty]):
        return reading

    def in_files(*names: str) -> tuple[str, ...]:
        sources = (name_key(mapping.source_of(name)) for name in names for mapping in mappings)
        return tuple(dict.fromkeys([*map(name_key, names), *sources]))

    recoded = [name for mapping in mappings for name in mapping.values]
    codes = [name for mapping in mappings for name in mapping.columns if is_named(name, PLACE_CODE, CODE)]
    return replace(
        reading,
        wanted=in_files(*reading.wanted),
        verbatim=in_files(*reading.verbatim, *recoded, *codes),
        optional=reading.optional and name_key(mappings[0].source_of(reading.optional)),
        kept=reading.kept and in_files(*reading.kept),
        dropped=in_files(*reading.dropped),
    )


def with_own_mappings(
    sheets: list[Sheet], training: int, mappings: Sequence[SiteMapping], column: str | None
) -> list[Sheet]:
    """For a simulation, in which the first sheets are the `training` ones, and a `column` may name the sites.

    A site with no mapping gets an empty one, so that an error can say what to write in it.
    """
    sites = list(dict.fromkeys(sheet.site for sheet in sheets))
    trained, find = {name_key(sheet.site) for sheet in sheets[:training]}, finder(sites)
    if not mappings and (len(trained) < 2 or sheets[0].x is not None or sheets[0].dataset):
        return sheets
    by_site: dict[str, SiteMapping] = {}
    for mapping in mappings:
        if (index := find(mapping.site)) < 0:
            problem = f"there is no site {mapping.site!r}. {suggest(mapping.site, sites[:40])}"
            if column:
                problem = (
                    f"a mapping is for a site's own file, and none is called {mapping.site!r}: the sites are in column "
                    f"{column!r}. Save each site's rows as a file of its name, and remove partition.column."
                )
            raise SettingError(f"{KEY}.{mapping.site}", problem)
        by_site[name_key(sites[index])] = mapping
    for sheet in sheets[training:]:
        if mappings and name_key(sheet.site) not in {*trained, *by_site}:
            message = "%s: it is not named after a site, so no mapping applies. If it needs one, write %s.%s."
            logger.warning(message, sheet.origin, KEY, sheet.site)
    return [replace(sheet, mapping=by_site.get(name_key(sheet.site)) or SiteMapping(sheet.site)) for sheet in sheets]


def renamed_and_recoded(sheet: Sheet, data: DataSettings, trained: Mapping[str, Notation] | None = None) -> Sheet:
    """`trained` has the notations of a model's own rows, as in `Table`."""
    if (mapping := sheet.mapping) is None or mapping.is_empty:
        return sheet
    with mapping.locating() as prefix:
        if sheet.x is not None or sheet.dataset:
            raise SettingError(
                prefix + ("columns" if mapping.columns else "values"),
                f"{sheet.origin} holds arrays or images, and only a table can be mapped. Remove the mapping; "
                "data.labels renames labels.",
            )
        sheet = _renamed(sheet, mapping, f"{prefix}columns")
        for name in mapping.values:
            if name_key(name) not in sheet.cells:
                raise SettingError(f"{prefix}values.{name}", _no_column_to_recode(sheet, mapping, name))
    for name, pairs in mapping.values.items():
        key = name_key(name)
        signs = dict(spelling_signs(sheet, key))
        for sign in ("keeps_case", "keeps_zeros"):
            if key in map(name_key, data.codes) or getattr((trained or {}).get(key), sign, False):
                signs[sign] = 1
        sheet = _with_cells(sheet, key, _recoded(sheet, key, pairs, Notation.from_signs(signs)))
    return sheet


def converted(sheet: Sheet, data: DataSettings, trained: Mapping[str, Notation] | None = None) -> Sheet:
    """Convert a sheet to the study's units. A missing-value code such as -999 becomes an empty cell."""
    for name, column in sheet.mapping.columns.items() if sheet.mapping else ():
        if column.converts:
            key = name_key(name)
            parsed = _numbers_to_convert(sheet, key, data)
            codes = _missing_codes(sheet, key, parsed.values, data, trained)
            values = rescaled(np.where(np.isin(parsed.values, codes), np.nan, parsed.values), column)
            bounds = None if parsed.bounds is None else parsed.bounds * int(np.sign(column.scale))
            sheet = replace(_with_cells(sheet, key, _as_cells(values, bounds)), converted=sheet.converted | {key})
    return sheet


def rescaled(values: Floats, column: Column) -> Floats:
    """Rounded to the digits that the arithmetic is sure of, so that 0.07 times 100 is 7 and 32 °F is 0 °C."""
    with np.errstate(all="ignore"):
        product = values * column.scale
        result = product + column.offset
        decimals = _DIGITS - 1 - np.floor(np.log10(np.maximum(np.abs(product), abs(column.offset))))
        rounded = np.rint(result * 10**decimals) / 10**decimals
    return np.where((decimals >= 0) & (decimals <= _EXACT_POWER), rounded, result) + 0.0  # no negative zero


def _renamed(sheet: Sheet, mapping: SiteMapping, block: str) -> Sheet:
    names = {name_key(column.source or name): name for name, column in mapping.columns.items()}
    for source, name in names.items():
        if source not in sheet.cells:
            wanted = mapping.source_of(name)
            fix = suggest(wanted, list(sheet.headers.values())[:40])
            raise SettingError(f"{block}.{name}", f"{sheet.origin} has no column {wanted!r}. {fix}")
        if name_key(name) in sheet.cells and name_key(name) not in names:
            raise SettingError(
                f"{block}.{name}",
                f"{sheet.origin} has a column {name!r} as well as {sheet.headers[source]!r}. Remove one from the file, "
                f"or give the first another name here and list that under data.drop.",
            )
    keys = {key: name_key(names.get(key, key)) for key in sheet.cells}
    return replace(
        sheet,
        cells={new: sheet.cells[old] for old, new in keys.items()},
        headers={new: names.get(old, sheet.headers[old]).strip() for old, new in keys.items()},
        untrimmed={new: sheet.untrimmed[old] for old, new in keys.items() if old in sheet.untrimmed},
        file_headers={keys[old]: sheet.headers[old] for old in names},
    )


def _no_column_to_recode(sheet: Sheet, mapping: SiteMapping, name: str) -> str:
    if new := next((new for new in mapping.columns if name_key(mapping.source_of(new)) == name_key(name)), None):
        return f"`values` uses a column's name after renaming. Write {new!r} here."
    return f"{sheet.origin} has no column {name!r}. {suggest(name, list(sheet.headers.values())[:40])}"


def _with_cells(sheet: Sheet, key: str, column: pa.Array) -> Sheet:
    untrimmed = {other: own for other, own in sheet.untrimmed.items() if other != key}
    file_cells = {key: sheet.cells[key]} | sheet.file_cells
    return replace(sheet, cells=sheet.cells | {key: column}, untrimmed=untrimmed, file_cells=file_cells)


def _recoded(sheet: Sheet, key: str, pairs: Mapping[str, str | None], notation: Notation) -> pa.Array:
    column, folded = cells.distinct_cells(sheet, key), {notation.fold(old): new for old, new in pairs.items()}
    texts = [pairs.get(text, folded.get(notation.fold(text), text)) for text in column.texts.to_pylist()]
    texts = [(text or "").strip() or None for text in (*texts, folded.get(""))]
    indices = np.where(column.codes < 0, len(texts) - 1, column.codes)
    # As text, a stored 2.668 could be taken for thousands.
    if pa.types.is_floating(sheet.cells[key].type) and all(is_number(new or "0") for new in pairs.values()):
        return _as_cells(np.array([float(text or "nan") for text in texts])[indices], None)
    return pa.array(texts, pa.large_string()).take(indices)


def _numbers_to_convert(sheet: Sheet, key: str, data: DataSettings) -> Parsed:
    stated = stated_notation(data, key)
    try:
        parsed = quantities.read_numbers(sheet, key, stated, None)
    except InputError:  # the scenario's data.units need not list a unit that only this site writes
        parsed = quantities.read_numbers(sheet, key, stated.model_copy(update={"units": {}}), None)
    if (row := parsed.first_bad_row) is not None:
        assert sheet.mapping
        with sheet.mapping.locating() as prefix:
            problem = "is not a number and cannot be converted. Recode it under `values`, or remove scale and offset."
            name = next(name for name in sheet.mapping.columns if name_key(name) == key)
            raise SettingError(f"{prefix}columns.{name}", str(cells.error_at(sheet, key, row, problem)))
    return parsed


def _missing_codes(
    sheet: Sheet, key: str, values: Floats, data: DataSettings, trained: Mapping[str, Notation] | None
) -> list[float]:
    """Find the missing-value codes before conversion hides them. A follow-up time has none: 999 days is plausible."""
    if (isinstance(data.missing, dict) and key in map(name_key, data.missing)) or key == name_key(data.time or ""):
        return []
    if trained is not None:  # new rows are asked no questions
        return [*missing.sure_codes(values), *trained.get(key, Notation()).missing]
    return missing.customary_codes(values, sheet.headers[key], partial(cells.error_at, sheet, key))


def _as_cells(values: Floats, bounds: NDArray[np.int8] | None) -> pa.Array:
    """Make the column that a reader would give for a file with these numbers."""
    is_missing = np.isnan(values)
    if bounds is not None:
        marks = np.array(["<", "", ">"])[bounds + 1].tolist()
        texts = [mark + quantities.plain_float(value) for mark, value in zip(marks, values.tolist(), strict=True)]
        return pa.array(texts, pa.large_string(), mask=is_missing)
    present = np.where(is_missing, 0, values)
    are_whole = (np.abs(present) < 2**53).all() and (present == np.rint(present)).all()
    return pa.array(present.astype(np.int64) if are_whole else present, mask=is_missing)
