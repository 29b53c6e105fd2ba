"""The user's table, and how well a network matches it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from fedsim import Chart, Exhibit, InputError, Written
from fedsim.clients.optimization.float_networks.targets import Floats, RowError, Targets
from fedsim.toolkit.data import name_key

VALUE, GRADIENT, UPSTREAM = "value", "gradient", "upstream"
_ROWS_DRAWN = 256


def gradient_columns(columns: Sequence[str], origin: str) -> dict[str, str]:
    """Map each input's column to its gradient's column, in alphabetical order."""
    keys = sorted(map(name_key, columns))
    pairs = {key.removeprefix(f"{GRADIENT}_"): key for key in keys if key.startswith(f"{GRADIENT}_")}
    if GRADIENT in keys and not pairs:
        pairs = {"x": GRADIENT}
    if missing := [name for name in pairs or ["x"] if name not in keys] or [GRADIENT] * (not pairs):
        raise InputError(
            f"{origin}: there is no column {missing[0]!r}. Give `x`, `value` and `gradient`, or for several inputs "
            "a column `gradient_NAME` beside each column `NAME`."
        )
    return pairs


@contextmanager
def locating(cells: Written) -> Iterator[None]:
    """Give the compiler's refusals their file, line and column."""
    try:
        yield
    except RowError as error:
        name, gradient = list(gradient_columns(cells.columns, cells.origin).items())[error.axis]
        column = {"input": name, "gradient": gradient}.get(error.quantity, error.quantity)
        raise cells.fault(error.row, column, error.problem) from None
    except ValueError as error:
        raise InputError(f"{cells.origin}: {error}") from None


def read_targets(cells: Written) -> Targets:
    pairs = gradient_columns(cells.columns, cells.origin)
    inputs, gradients = (np.column_stack([cells.numbers(name) for name in names]) for names in (pairs, pairs.values()))
    with locating(cells):
        return Targets.of(inputs, cells.numbers(VALUE), gradients, cells.numbers(UPSTREAM) if UPSTREAM in cells else 1)


def match(targets: Targets, values: Floats, gradients: Floats) -> dict[str, float]:
    """The shares of the rows that are met exactly, and the mean absolute errors."""
    has_value, has_gradient = values == targets.values, (gradients == targets.gradients).all(axis=1)
    return {
        "exact": float((has_value & has_gradient).mean()),
        "exact_values": float(has_value.mean()),
        "exact_gradients": float(has_gradient.mean()),
        "value_error": float(np.abs(values - targets.values).mean(dtype=np.float64)),
        "gradient_error": float(np.abs(gradients - targets.gradients).mean(dtype=np.float64)),
        "rows": len(targets),
    }


def over_all_rows(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Combine the clients' results of `match`, weighted by rows."""
    rows, names = sum(own["rows"] for own in metrics.values()), next(iter(metrics.values())).keys() - {"rows"}
    return {name: sum(own[name] * own["rows"] for own in metrics.values()) / rows for name in sorted(names)}


def charts(targets: Targets, values: Floats, gradients: Floats) -> list[Exhibit]:
    shown = slice(_ROWS_DRAWN)
    pairs = {"Values": (targets.values, values), "Gradients": (targets.gradients[:, 0], gradients[:, 0])}
    caption = (
        f"A point for each of the first {len(values[shown])} rows. An exact network puts them all on the diagonal."
    )
    return [
        Chart(title, {"in the table": wanted[shown], "from the network": found[shown]}, caption, "scatter")
        for title, (wanted, found) in pairs.items()
    ]
