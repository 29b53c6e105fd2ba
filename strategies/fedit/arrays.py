"""Reading the sites' arrays for the plain function."""

from collections import defaultdict
from numbers import Number, Real
from typing import Any

import numpy as np

from fedsim.clients.independence.sample import Floats, Variable

Column = tuple[Floats, list[Any]]
"""Its numbers with NaN where there is none, and the categories that they stand for."""
Categories = dict[tuple[str, int], list[Any]]
"""For each column of x, y and given, the categories found at any site."""


def read_sites(sites: dict[str, Any]) -> tuple[dict[str, tuple[Variable, Variable, Floats]], Categories]:
    """Each site's x, y and given. A category has the same code at every site, so that its trends can be added up."""
    read = {site: _read_site(site, arrays) for site, arrays in sites.items()}
    found: dict[tuple[str, int], set[Any]] = defaultdict(set)
    for side, columns in (each for sides in read.values() for each in sides.items()):
        for index, (_, own) in enumerate(columns):
            found[side, index].update(own)
    categories = {column: sorted(own, key=_in_order) for column, own in found.items()}
    coded = {}
    for site, sides in read.items():
        x, y, *given = (_recoded(side, columns, categories) for side, columns in sides.items())
        coded[site] = x, y, given[0].values if given else np.empty((len(x.values), 0))
    return coded, categories


def _in_order(category: Any) -> tuple[float, str, str]:
    """Numbers by value and then words, as in a run."""
    return float(category) if isinstance(category, Real) else np.inf, str(category).casefold(), str(category)


def _recoded(side: str, columns: list[Column], categories: Categories) -> Variable:
    table, counts = np.column_stack([values for values, _ in columns]), [0] * len(columns)
    for index, (values, own) in enumerate(columns):
        if own:
            codes = {category: code for code, category in enumerate(categories[side, index])}
            present, counts[index] = ~np.isnan(values), len(codes)
            table[present, index] = np.array([codes[category] for category in own])[values[present].astype(int)]
    return Variable(table, counts)


def column_names(name: str, variable: Variable) -> list[str]:
    count = len(variable.categories)
    return [name] if count == 1 else [f"column {number} of {name}" for number in range(count)]


def described(side: str, variable: Variable, categories: Categories) -> list[tuple[str, list[str]]]:
    """Each column's name, and those of its categories."""
    columns = enumerate(zip(column_names(side, variable), variable.categories, strict=True))
    return [(name, list(map(str, categories[side, index][:count]))) for index, (name, count) in columns]


def _read_site(site: str, arrays: Any) -> dict[str, list[Column]]:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise ValueError(f"site {site}: give (x, y) or (x, y, given). A single site is written [(x, y)].")
    sides = {name: _read(f"site {site}: {name}", a) for name, a in zip(("x", "y", "given"), arrays, strict=False)}
    rows = {name: len(columns[0][0]) for name, columns in sides.items()}
    if len(set(rows.values())) > 1:
        lengths = ", ".join(f"{name} has {count:,}" for name, count in rows.items())
        raise ValueError(f"site {site}: the lengths differ ({lengths} rows). Give each a row for every case.")
    return sides


def _read(label: str, array: Any) -> list[Column]:
    if hasattr(array, "iloc"):  # a DataFrame's columns each have their own type
        columns = [array] if array.ndim == 1 else [column for _, column in array.items()]
    else:
        # As objects, because numpy would turn the numbers and the NaN in a list that also holds text into text.
        table = np.asanyarray(array, object if isinstance(array, list | tuple) else None)
        columns = [table] if table.ndim == 1 else list(table.T) if table.ndim == 2 else []
    if not columns:
        raise ValueError(f"{label} has shape {np.shape(array)}. Give shape (rows,) or (rows, columns).")
    return [_read_column(label, column) for column in columns]


def _read_column(label: str, column: Any) -> Column:
    cells, is_categorical = np.asarray(column), column.dtype.name == "category"
    is_missing = np.asarray(column.isna()) if hasattr(column, "isna") else np.ma.getmaskarray(column)
    if cells.dtype.kind in "mM":
        return np.where(is_missing | np.isnat(cells), np.nan, cells.astype(np.float64)), []
    if cells.dtype.kind in "biuf" and not is_categorical:
        return np.where(is_missing, np.nan, cells.astype(np.float64)), []
    is_missing = is_missing | np.array([cell is None or _is_nan(cell) for cell in cells.tolist()], bool)
    present, values = cells[~is_missing].tolist(), np.full(len(cells), np.nan)
    is_text = {isinstance(cell, str | bytes) for cell in present}
    if not is_categorical and (len(is_text) > 1 or not all(map(_is_readable, present))):
        raise ValueError(f"{label} mixes kinds of value, or has rows of unequal length. Give numbers or text.")
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(present))} if is_categorical or any(is_text) else {}
    values[~is_missing] = [codes.get(cell, cell) for cell in present]
    return values, list(codes)


def _is_readable(cell: object) -> bool:
    return isinstance(cell, str | bytes | Number | np.bool_) and not isinstance(cell, complex)


def _is_nan(cell: object) -> bool:
    return isinstance(cell, float | np.floating) and bool(np.isnan(cell))
