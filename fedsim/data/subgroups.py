"""The subgroups of `evaluate.subgroups`: their names, on which the sites agree, and each row's."""

from itertools import pairwise

import numpy as np

from fedsim.common.errors import SettingError
from fedsim.data.columns import UNLISTED_VALUES
from fedsim.data.indices import Indices
from fedsim.data.spelling import in_order, is_number
from fedsim.data.summaries import Holdings
from fedsim.data.table import Table

_KEY, _MOST = "evaluate.subgroups", 200
_OTHER, _MISSING = "(other or missing)", "(missing)"


def find_subgroups(
    table: Table, columns: dict[str, list[float]], holdings: Holdings, rows: Indices
) -> tuple[dict[str, list[str]], Indices]:
    """`columns` has each one's cut points, if any. Gives each one's groups, and these rows' indices among them."""
    names, indices = {}, np.empty((len(rows), len(columns)), np.int64)
    for number, (column, cuts) in enumerate(columns.items()):
        key = table.key(column, f"{_KEY} names")
        names[column], own = _bands(table, key, cuts) if cuts else _categories(table, key, column, holdings)
        indices[:, number] = own[rows]
    return names, indices


def _bands(table: Table, key: str, cuts: list[float]) -> tuple[list[str], Indices]:
    values, ends = table.measurements(key).values, [f"{cut:.10g}" for cut in cuts]
    between = (f"{low} to under {high}" for low, high in pairwise(ends))
    names = [f"under {ends[0]}", *between, f"{ends[-1]} and over", _MISSING]
    return names, np.where(np.isnan(values), len(names) - 1, np.searchsorted(cuts, values, "right"))


def _categories(table: Table, key: str, column: str, holdings: Holdings) -> tuple[list[str], Indices]:
    """As for an input, a site names only the values that enough of its training rows have."""
    found, topic = table.categories(key), f"column {column!r}"
    if len(found.keys) > UNLISTED_VALUES and all(map(is_number, found.keys)):
        fix = f"Give the points at which to cut it, as in {{{column}: [40, 65]}}."
        raise SettingError(_KEY, f"{topic} has {len(found.keys):,} different numbers. {fix}")
    if len(found.keys) > _MOST:
        raise SettingError(_KEY, f"{topic} has {len(found.keys):,} values, and the limit is {_MOST}. Merge some.")
    counts = zip(found.keys, holdings.counts(topic, found.codes, len(found.keys)).tolist(), strict=True)
    names = in_order(holdings.pool.categories(f"{topic}: subgroups", {name: 1 for name, count in counts if count}))
    index_of = {name: index for index, name in enumerate(names)}
    return [*names, _OTHER], np.array([*(index_of.get(name, len(names)) for name in found.keys), len(names)])[
        found.codes
    ]
