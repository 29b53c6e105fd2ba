"""FedIT as one function, for people who hold every site's arrays."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Number
from typing import Any, Literal, get_args

import numpy as np

from fedsim.clients.independence.moments import (
    SELECTING,
    SHARED_MOMENTS,
    Basis,
    correlation,
    permutation_p,
    site_moments,
)
from fedsim.clients.independence.sample import Floats, Prepared, Variable, prepare, reason, site_key
from fedsim.strategies.fedit.weighting import MOST_SITES_FOR_M, Variant, choose_weights, too_many_for_m

NanPolicy = Literal["raise", "omit"]


@dataclass(frozen=True)
class IndependenceResult:
    """It unpacks as `statistic, pvalue`."""

    statistic: float
    pvalue: float
    null_distribution: Floats = field(repr=False)
    weights: dict[str, float]
    """Of the sites that were not left out."""
    left_out: dict[str, str]
    """The reason for each of the others."""
    missing_rows: int

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.pvalue))


def independence_test(
    sites: Iterable[Sequence[Any]] | Mapping[Any, Sequence[Any]],
    *,
    variant: Variant = "S",
    permutations: int = 199,
    selection: float = 0.2,
    basis: Basis = "sine",
    nan_policy: NanPolicy = "raise",
    seed: int = 0,
) -> IndependenceResult:
    """Test that x and y are independent within every site.

    `sites` holds (x, y) or (x, y, given) for each site: a dict by name, or a list, whose sites are called "0", "1", ...
    Each is an array, list, Series or DataFrame with a row for each case. Text and pandas categoricals are categories.
    The p-value is that of a run with the same rows, options, seed and site names.

    A site that is too small or has a constant column is left out, with a warning. Bad input raises ValueError.
    """
    named = list(sites.items() if isinstance(sites, Mapping) else enumerate(sites))
    _check_options(variant, permutations, selection, basis, nan_policy, seed)
    if not named or len({str(name).casefold() for name, _ in named}) < len(named):
        raise ValueError("give at least one site, and names that differ in more than letter case.")
    if variant == "M" and len(named) > MOST_SITES_FOR_M:
        raise ValueError(too_many_for_m(len(named)))

    keys = {str(name): site_key(int(seed), str(name)) for name, _ in named}
    prepared: dict[str, Prepared] = {}
    left_out = {}
    for (name, key), (_, arrays) in zip(keys.items(), named, strict=True):
        x, y, given = _read_site(name, arrays)
        site = prepared[name] = prepare(x, y, given, 0 if variant == "S" else selection, key)
        if site.missing and nan_policy == "raise":
            raise ValueError(
                f"site {name}: {site.missing:,} of its rows hold NaN or another missing value. "
                "Pass nan_policy='omit' to leave them out."
            )
        if not site.tested:
            left_out[name] = reason(site.standing, [*_column_names("x", x), *_column_names("y", y)])
    _tell_of(left_out, len(prepared))

    weights = {name: 1.0 for name in prepared if name not in left_out}
    if selecting := [
        site_moments(s.selecting, 0, basis, keys[n], SELECTING) for n, s in prepared.items() if s.selecting
    ]:
        weights = dict(zip(weights, choose_weights(variant, np.array(selecting)).tolist(), strict=True))
    total = np.zeros(SHARED_MOMENTS + permutations + 1)
    for name, site in prepared.items():
        if site.tested and weights[name]:
            total += weights[name] * site_moments(site.tested, permutations, basis, keys[name])
    statistics, missing = correlation(total), sum(site.missing for site in prepared.values())
    return IndependenceResult(
        float(statistics[0]), permutation_p(statistics), statistics[1:], weights, left_out, missing
    )


def _check_options(variant: str, permutations: Any, selection: float, basis: str, nan_policy: str, seed: Any) -> None:
    choices = ("variant", variant, Variant), ("basis", basis, Basis), ("nan_policy", nan_policy, NanPolicy)
    for name, value, kind in choices:
        if value not in get_args(kind):
            raise ValueError(f"{name} is {value!r}. Make it one of {', '.join(map(repr, get_args(kind)))}.")
    for name, number, least in ("permutations", permutations, 1), ("seed", seed, 0):
        if not isinstance(number, Integral) or int(number) < least:
            raise ValueError(f"{name} is {number!r}. Make it a whole number, {least} or more.")
    if not 0 < selection < 1:
        raise ValueError(f"selection is {selection!r}. Make it a share between 0 and 1, such as 0.2.")


def _tell_of(left_out: dict[str, str], sites: int) -> None:
    reasons = " ".join(f"Site {name} is left out: {why}." for name, why in list(left_out.items())[:10])
    if len(left_out) == sites:
        raise ValueError(f"no site remains. {reasons}")
    if left_out:
        warnings.warn(reasons, stacklevel=3)


def _column_names(name: str, variable: Variable) -> list[str]:
    count = len(variable.categories)
    return [name] if count == 1 else [f"column {number} of {name}" for number in range(count)]


def _read_site(site: str, arrays: Any) -> tuple[Variable, Variable, Floats]:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise ValueError(f"site {site}: give (x, y) or (x, y, given). A single site is written [(x, y)].")
    names = ("x", "y", "given")[: len(arrays)]
    x, y, *given = variables = [_read(f"site {site}: {name}", a) for name, a in zip(names, arrays, strict=True)]
    if len({len(variable.values) for variable in variables}) > 1:
        lengths = ", ".join(f"{name} has {len(v.values):,}" for name, v in zip(names, variables, strict=True))
        raise ValueError(f"site {site}: the lengths differ ({lengths} rows). Give each a row for every case.")
    return x, y, given[0].values if given else np.empty((len(x.values), 0))


def _read(place: str, array: Any) -> Variable:
    if hasattr(array, "iloc"):  # a DataFrame's columns each have their own type
        columns = [array] if array.ndim == 1 else [column for _, column in array.items()]
    else:
        # As objects, because numpy would turn the numbers and the NaN in a list that also holds text into text.
        table = np.asanyarray(array, object if isinstance(array, list | tuple) else None)
        columns = [table] if table.ndim == 1 else list(table.T) if table.ndim == 2 else []
    if not columns:
        raise ValueError(f"{place} has shape {np.shape(array)}. Give shape (rows,) or (rows, columns).")
    values, categories = zip(*(_read_column(place, column) for column in columns), strict=True)
    return Variable(np.column_stack(values), categories)


def _read_column(place: str, column: Any) -> tuple[Floats, int]:
    """Its numbers with NaN where there is none, and how many categories they stand for."""
    cells, is_categorical = np.asarray(column), column.dtype.name == "category"
    is_missing = np.asarray(column.isna()) if hasattr(column, "isna") else np.ma.getmaskarray(column)
    if cells.dtype.kind in "mM":
        return np.where(is_missing | np.isnat(cells), np.nan, cells.astype(np.float64)), 0
    if cells.dtype.kind in "biuf" and not is_categorical:
        return np.where(is_missing, np.nan, cells.astype(np.float64)), 0
    is_missing = is_missing | np.array([cell is None or _is_nan(cell) for cell in cells.tolist()], bool)
    present, values = cells[~is_missing].tolist(), np.full(len(cells), np.nan)
    is_text = {isinstance(cell, str | bytes) for cell in present}
    if not is_categorical and (len(is_text) > 1 or not all(map(_is_readable, present))):
        raise ValueError(f"{place} mixes kinds of value, or has rows of unequal length. Give numbers or text.")
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(present))} if is_categorical or any(is_text) else {}
    values[~is_missing] = [codes.get(cell, cell) for cell in present]
    return values, len(codes)


def _is_readable(cell: object) -> bool:
    return isinstance(cell, str | bytes | Number | np.bool_) and not isinstance(cell, complex)


def _is_nan(cell: object) -> bool:
    return isinstance(cell, float | np.floating) and bool(np.isnan(cell))
