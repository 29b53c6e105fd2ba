"""The columns that become inputs: the sites agree on their kinds and notations, within the disclosure floor."""

import logging
from collections.abc import Collection

import numpy as np

from fedsim.data import cells
from fedsim.data.conventions import ID, NUMBERING, PERSON, PERSON_ID, UNNAMED, is_named
from fedsim.data.kinds import BOUNDS, IDS, Kind, are_padded, find_kinds, stated_kinds
from fedsim.data.notation import Signs
from fedsim.data.quantities import FEW_VALUES
from fedsim.data.spelling import name_key
from fedsim.data.summaries import Holdings, Kinds
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

UNLISTED_VALUES = 12
"""A site names the categories of a column with more values, which may be names or ids, only if told to."""


def agree_on_columns(
    table: Table,
    reserved: Collection[str],
    people: Collection[str],
    settings: DataSettings,
    holdings: Holdings,
    min_count: int,
) -> dict[str, tuple[str, Kind, Signs]]:
    """By key, each input's header and kind, and what all sites' cells show of its notation."""
    pool, found = holdings.pool, find_kinds(table, reserved, people, settings, holdings)
    ids = pool.categories("columns of ids", {key: 1 for key, (_, kind) in found.items() if kind == IDS})
    _require_listed(table, found, settings, holdings)  # before any site names a category
    for key in filter(ids.__contains__, found):
        table.note(key, "it numbers the rows, or holds ids")
        logger.log(
            logging.INFO if is_named(found[key][0], PERSON_ID, PERSON, ID, NUMBERING, UNNAMED) else logging.WARNING,
            "%s: column %r numbers the rows or holds ids, so it is not used as a feature. To use it, list it under "
            "data.numeric or data.categorical.",
            table.first_with(key).origin,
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
            logger.warning("%s: column %r %s, and is not used.", table.first_with(key).origin, header, cause)
    changed = {key: (header, kind) for key, (header, kind, _) in inputs.items() if kind != found[key][1]}
    _require_listed(table, changed, settings, holdings)
    return inputs


def _signs(table: Table, key: str, kind: Kind, holdings: Holdings) -> Signs:
    if kind == "text":
        return {}
    if kind == "categorical":
        return {**table.spelling_signs(key), "codes": int(np.count_nonzero(are_padded(table, key)))}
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
    varied = [
        header
        for key, (header, kind) in unlisted.items()
        if (kind == "categorical" and _has_many_values(table, key, holdings))
        or (kind == IDS and _may_hold_names(table, key) and _has_many_ids(table, key, holdings))
    ]
    if varied:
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


def _has_many_ids(table: Table, key: str, holdings: Holdings) -> bool:
    """A few rows mostly show it, which saves the seconds that it takes to make categories of a million ids."""
    sampled = map(table.locate, holdings.rows[holdings.owners == holdings.owners[0]][:200].tolist())
    distinct = {name_key(str(sheet.cells[key][row])) for sheet, row in sampled}
    return len(distinct) > 10 * UNLISTED_VALUES or _has_many_values(table, key, holdings)


def _has_many_values(table: Table, key: str, holdings: Holdings) -> bool:
    """Whether some site's training rows have more than `UNLISTED_VALUES` different values in a column."""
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
