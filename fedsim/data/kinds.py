"""Which of a table's columns are inputs, and whether each holds numbers, dates, categories or text."""

import logging
import re
from collections.abc import Collection
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedsim.data import cells
from fedsim.data.conventions import (
    CODE,
    ID,
    NUMBERING,
    PERSON,
    PERSON_ID,
    PLACE_CODE,
    SEVERAL_NUMBERS,
    UNNAMED,
    is_named,
)
from fedsim.data.dates import looks_like_dates
from fedsim.data.identifiers import FEWEST_ROWS, holds_ids
from fedsim.data.notation import Signs
from fedsim.data.quantities import FEW_VALUES
from fedsim.data.rows import Indices
from fedsim.data.spelling import name_key
from fedsim.data.summaries import Holdings, Kinds
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.schema import DataSettings

logger = logging.getLogger("fedsim")

Kind = Literal["numeric", "date", "categorical", "text"]
UNLISTED_VALUES = 12
"""A site names the categories of a column with more values, which may be names or ids, only if told to."""
BOUNDS = {"below": -1, "above": 1}
_ID = "id"
_SAMPLE, _ROWS_EXAMINED = 500, 20_000
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,3}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
"""Thai, Japanese and Chinese have no spaces between their words."""


def stated_kinds(settings: DataSettings) -> dict[str, tuple[str, Kind]]:
    """By the name of a column, the setting that lists it, and the kind that this gives it."""
    lists: dict[str, Kind] = {
        "text": "text",
        "numeric": "numeric",
        "categorical": "categorical",
        "codes": "categorical",
    }
    return {name: (f"data.{setting}", kind) for setting, kind in lists.items() for name in getattr(settings, setting)}


def agree_on_columns(
    table: Table,
    reserved: Collection[str],
    people: Collection[str],
    settings: DataSettings,
    holdings: Holdings,
    min_count: int,
) -> dict[str, tuple[str, Kind, Signs]]:
    """By key, each input's header and kind, and what all sites' cells show of its notation."""
    pool, found = holdings.pool, _own_kinds(table, reserved, people, settings, holdings)
    ids = pool.categories("columns of ids", {key: 1 for key, (_, kind) in found.items() if kind == _ID})
    _require_listed(table, found, settings, holdings)  # before any site names a category
    for key in filter(ids.__contains__, found):
        table.note(key, "it numbers the rows, or holds ids")
        logger.log(
            logging.INFO if is_named(found[key][0], PERSON_ID, PERSON, ID, NUMBERING, UNNAMED) else logging.WARNING,
            "%s: column %r numbers the rows or holds ids, so it is no input. If it is one, list it under data.numeric "
            "or data.categorical.",
            table.origin,
            found[key][0],
        )
    found = {key: own for key, own in found.items() if key not in ids}
    pool.columns = [header for _, (header, kind) in sorted(found.items()) if kind]
    told = [key for key, (_, kind) in found.items() if kind and _may_tell_kind(table, key, kind, settings, holdings)]
    signs = pool.notations(table, "columns", {key: _signs(table, key, found[key][1], holdings) for key in told})
    kinds = pool.kinds(table, found, len(holdings.rows), told)
    stated, inputs = set(map(name_key, stated_kinds(settings))), {}
    for key, (header, kind) in sorted(kinds.items()):
        own = signs.get(key, {})
        if kind == "numeric" and key not in stated and ("codes" in own or ("bands" in own and "bounds" not in own)):
            kind = "categorical"
        if kind:
            inputs[key] = header, kind, own
        else:
            cause = (
                f"has under {min_count} values at each site (privacy.min_count)" if found[key][1] else "has no values"
            )
            table.note(key, f"it {cause}")
            logger.warning("%s: column %r %s, and is not used.", table.origin, header, cause)
    changed = {key: (header, kind) for key, (header, kind, _) in inputs.items() if kind != found[key][1]}
    _require_listed(table, changed, settings, holdings)
    return inputs


def _own_kinds(
    table: Table, reserved: Collection[str], people: Collection[str], settings: DataSettings, holdings: Holdings
) -> Kinds:
    stated = {table.key(name, f"{setting} names"): kind for name, (setting, kind) in stated_kinds(settings).items()}
    training = table.sheets[: table.sheet_of_row[holdings.rows[-1]] + 1]
    sheet_with = {key: sheet for sheet in training for key in sheet.cells if key not in reserved}
    if kept := {table.key(name, "the scenario names") for name in settings.keep}:
        sheet_with = {key: sheet for key, sheet in sheet_with.items() if key in kept}
    found: Kinds = {}
    for key, sheet in sheet_with.items():
        is_listed = key in stated or key in kept
        if not is_listed and (key in people or any(holds_ids(own, key) for own in training if key in own.cells)):
            found[key] = table.header(key), _ID
            continue
        table.key(sheet.headers[key], f"{sheet.origin} has; add it, or list it under data.drop")
        found[key] = table.header(key), stated.get(key) or _infer_kind(table, key, holdings, is_listed)
    return found


def _infer_kind(table: Table, key: str, holdings: Holdings, is_kept: bool) -> str | None:
    """By the training cells alone."""
    if any(looks_like_dates(sheet, key) for sheet in table.sheets):
        return "date"
    is_code = is_named(table.header(key), PLACE_CODE, CODE, ID)
    if not is_code and (parsed := table.parse(key)).holds_numbers(holdings.rows):
        return _kind_of_figures(table, key, parsed, is_kept)
    is_filled = table.categories(key).codes != ABSENT if is_code else parsed.is_other | ~np.isnan(parsed.values)
    rows = holdings.rows if is_filled.all() else holdings.rows[is_filled[holdings.rows]]
    return _kind_of_words(table, key, rows, is_kept) if len(rows) else None


def _kind_of_words(table: Table, key: str, rows: Indices, is_kept: bool) -> str:
    sampled = rows[:: -(-len(rows) // _SAMPLE)].tolist()
    texts = [str(sheet.cells[key][row].as_py()) for sheet, row in map(table.locate, sampled)]
    distinct = len(set(texts))
    is_pair = cells.matching(cells.plain_spelling(cells.as_texts(texts)), SEVERAL_NUMBERS)
    if distinct > FEWEST_ROWS and is_pair.mean() > 0.8 and not is_named(table.header(key), PLACE_CODE, CODE, ID):
        problem = "is several numbers in one cell. Give each a column of its own, or list it under data.categorical."
        raise table.fault_at(key, sampled[is_pair.argmax()], problem)
    if np.mean([len(_WORD.findall(text)) for text in texts]) >= 3 and distinct > len(texts) / 2:
        return "text"
    if is_kept or is_named(table.header(key), PLACE_CODE) or distinct < max(FEWEST_ROWS, 0.9 * len(texts)):
        return "categorical"
    found = table.categories(key)
    return _ID if len(found.keys) >= 0.9 * np.count_nonzero(found.codes != ABSENT) else "categorical"


def _kind_of_figures(table: Table, key: str, parsed: cells.Parsed, is_kept: bool) -> str:
    """Figures are amounts, unless they are padded or all as long as a serial number."""
    sample = parsed.values[:: len(parsed.values) // _SAMPLE + 1]
    sample = sample[~np.isnan(sample)]
    distinct = len(np.unique(sample))
    all_differ = distinct == len(sample) >= FEWEST_ROWS and not (sample % 1).any()
    if (is_padded := _are_padded(table, key)).any():
        if distinct <= FEW_VALUES:
            return "categorical"
        if all_differ and not is_kept:
            return _ID
        problem = "begins with a zero, as a code does. List the column under data.categorical, or else data.numeric."
        raise table.fault_at(key, int(is_padded.argmax()), problem)
    if all_differ and not is_kept and sample.min() >= 1e6 and np.ptp(np.log10(sample).astype(int)) == 0:
        problem = (
            "could be an id: the column's numbers all differ, and all have as many digits. "
            "List it under data.drop, or else data.numeric."
        )
        raise table.fault_at(key, int(np.nanargmin(parsed.values)), problem)
    return "numeric"


def _are_padded(table: Table, key: str) -> NDArray[np.bool_]:
    """Which rows have a number such as 038.9. A month's 03 is no code."""
    parts = [np.zeros(sheet.rows, bool) for sheet in table.sheets]
    for sheet, part in zip(table.sheets, parts, strict=True):
        if cells.is_text(sheet.cells[key]):
            part[:_ROWS_EXAMINED] = cells.matching(sheet.cells[key][:_ROWS_EXAMINED], r"^0\d{2,}(\.\d+)?$")
    return np.concatenate(parts)


def _signs(table: Table, key: str, kind: Kind, holdings: Holdings) -> Signs:
    if kind == "text":
        return {}
    if kind == "categorical":
        return {**table.spelling_signs(key), "codes": int(np.count_nonzero(_are_padded(table, key)))}
    parsed = table.measurements(key, kind)
    signs = dict(parsed.signs)
    if parsed.bounds is not None:
        for name, side in BOUNDS.items():
            signs[name] = len(table) * holdings.count_clients_with(parsed.bounds == side)
        is_count = np.isin(parsed.values[~np.isnan(parsed.values)], range(FEW_VALUES + 1)).all()
        signs["bands" if is_count else "bounds"] = sum(signs[name] for name in BOUNDS)
    return signs


def _require_listed(table: Table, kinds: Kinds, settings: DataSettings, holdings: Holdings) -> None:
    """Free text and columns of many values are where names are, so a site reads neither unasked."""
    if not holdings.pool.floor:
        return
    unlisted = {key: found for key, found in kinds.items() if not _is_listed(key, settings)}
    if texts := [header for header, kind in unlisted.values() if kind == "text"]:
        holdings.pool.require(
            "data.text",
            f"there is free text in {_columns(texts)}, which a site reads only if the scenario lists it. "
            "List it under data.drop or, to learn from it, data.text.",
        )
    worded = {
        key: header
        for key, (header, kind) in unlisted.items()
        if kind == "categorical" or (kind == _ID and _may_hold_names(table, key))
    }
    if varied := [header for key, header in worded.items() if _has_many_values(table, key, holdings)]:
        holdings.pool.require(
            "data.categorical",
            f"a site has over {UNLISTED_VALUES} different values in {_columns(varied)}, as with names and ids. "
            "List each under data.drop or, if its values may leave the sites, data.categorical.",
        )


def _may_hold_names(table: Table, key: str) -> bool:
    """A column that its header calls an id is left out with no question."""
    header = table.header(key)
    is_worded = all(key in sheet.cells and cells.is_text(sheet.cells[key]) for sheet in table.sheets)
    return (
        is_worded
        and ("name" in key or not is_named(header, PERSON_ID, ID, UNNAMED))
        and not table.parse(key).holds_numbers()
    )


def _columns(headers: list[str]) -> str:
    return f"column {headers[0]!r}" if len(headers) == 1 else f"the columns {', '.join(map(repr, headers))}"


def _has_many_values(table: Table, key: str, holdings: Holdings) -> bool:
    """In the training rows of some site."""
    found = table.categories(key)
    if len(found.keys) <= UNLISTED_VALUES:
        return False
    codes = found.codes[holdings.rows]
    pairs = np.unique((holdings.owners * len(found.keys) + codes)[codes != ABSENT])
    return bool(np.bincount(pairs // len(found.keys)).max(initial=0) > UNLISTED_VALUES)


def _is_listed(key: str, settings: DataSettings) -> bool:
    return key in map(name_key, [*settings.text, *settings.categorical, *settings.codes])


def _may_tell_kind(table: Table, key: str, kind: Kind, settings: DataSettings, holdings: Holdings) -> bool:
    """A column's kind would show that a site has a value in it."""
    if not holdings.pool.floor or holdings.pool.floor.min_count == 1 or _is_listed(key, settings):
        return True
    is_worded = kind in ("categorical", "text")
    is_present = table.categories(key).codes != ABSENT if is_worded else ~np.isnan(table.measurements(key, kind).values)
    return holdings.count_clients_with(is_present, f"the summary of column {table.header(key)!r}") > 0
