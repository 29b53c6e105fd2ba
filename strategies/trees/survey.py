"""What the server finds out before the first tree: the bins, and the margins to start from. No count is kept."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim import InputError, SettingError
from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.client import COUNTS, EVENT_TIMES, SPREAD
from fedsim.clients.trees.columns import Binning, category_starts
from fedsim.clients.trees.ensemble import Ensemble
from fedsim.clients.trees.losses import on_grid
from fedsim.strategies.statistics.base import Asking, PooledStatistic
from fedsim.strategies.statistics.bins import shared_bins

logger = logging.getLogger("fedsim")

_MOST_TIMES = 1000
_TOO_FINE = "Trees keep 7 digits of a number, and the values of %s differ mostly in later ones. Subtract a constant."


class Survey(NamedTuple):
    bins: Tensor
    """As `Binning` packs them."""
    margins: Tensor
    unit: float
    """The scale of the gradients."""
    times: Tensor | None
    """In a survival task, where each interval of time begins."""
    floor_effects: list[str]
    """Sentences for the report."""


def take_survey(strategy: PooledStatistic, model: Ensemble, bins: int, min_leaf: int, min_count: int) -> Asking[Survey]:
    preparation = model.preparation
    shapes = {"categories": (category_starts(model.columns)[-1],), "labels": (len(preparation.classes) or 1,)}
    counts = yield from strategy.total(COUNTS, {}, shapes | {"rows": ()})
    rows, labels = int(counts["rows"]), counts["labels"]
    if rows < min_count:
        raise SettingError("privacy.min_count", f"there are under {min_count} training rows in all. Add more.")
    if rows < 2 * min_leaf:
        logger.warning("No tree can split %d training rows into leaves of %d. Lower strategy.min_leaf.", rows, min_leaf)

    cuts, widened = yield from _cuts(strategy, model, bins, min_count)
    tables = cuts | _category_bins(model, counts["categories"], bins, min_leaf)
    effects = [f"It made some bins of {', '.join(map(repr, widened))} wider."] if widened else []
    margins, unit, times = np.zeros(1), 1.0, None
    if preparation.task == "regression":
        margins[0], unit = yield from _centre_and_unit(strategy, float(labels[0]) / rows, rows)
    elif preparation.task == "survival":
        times = torch.from_numpy((yield from _times(strategy, min_count)))
        if min_count > 1:
            effects.append(f"Events count as tied within intervals of time that hold {min_count} or more.")
    else:
        logs = np.log(np.maximum(labels, min_count) * (preparation.class_weights or 1))
        margins = on_grid(logs - logs.mean() if model.margins > 1 else model.sign * np.diff(logs))
        if min_count > 1 and (labels < min_count).any():
            effects.append(f"The trees start as if every class had at least {min_count} rows.")
    packed = Binning.pack([tables[index] for index in range(len(tables))])
    return Survey(torch.from_numpy(packed), torch.from_numpy(margins), unit, times, effects)


def _cuts(
    strategy: PooledStatistic, model: Ensemble, most: int, min_count: int
) -> Asking[tuple[dict[int, Any], list[str]]]:
    """Find the cuts of each numeric column by index, and name the columns whose bins the floor made wider."""
    numeric = [str(index) for index, column in enumerate(model.columns) if column.categories is None]
    found = {int(key): bins for key, bins in (yield from shared_bins(strategy, numeric, most, min_count)).items()}
    widened = [
        model.columns[index].name
        for index, bins in found.items()
        if min_count > 1 and (bins.lows < bins.highs).any()
        if len(bins.counts) < most or bins.counts.min() < 2 * min_count
    ]
    cuts = {index: np.unique(bins.cuts.astype(np.float32)) for index, bins in found.items()}
    for index, bins in found.items():
        if 2 * len(cuts[index]) < len(bins.cuts):
            logger.warning(_TOO_FINE, f"column {model.columns[index].name!r}")
    return cuts, widened


def _category_bins(model: Ensemble, counts: Floats, most: int, min_leaf: int) -> dict[int, Floats]:
    """The most common categories get a bin each. The others share bin 0 with the missing values."""
    tables = {}
    for index, rows in enumerate(np.split(counts, category_starts(model.columns)[1:-1])):
        if model.columns[index].categories is not None:
            count = min(most, int((rows[1:] >= min_leaf).sum()))
            tables[index] = np.zeros(len(rows))
            tables[index][1 + np.sort(np.argsort(-rows[1:], kind="stable")[:count])] = 1 + np.arange(count)
    return tables


def _centre_and_unit(strategy: PooledStatistic, mean: float, rows: int) -> Asking[tuple[float, float]]:
    """The label's mean, and a power of two near its SD. Both are rounded, so the order of summing has no effect."""
    totals = yield from strategy.total(SPREAD, {"mean": mean}, {SPREAD: ()})
    spread = float(totals[SPREAD]) / rows
    if not 1e-30 < (size := abs(mean) + spread) < 1e30 and size:
        raise InputError("data.label: its values are beyond the float32 in which trees hold them. Use another unit.")
    if spread < abs(mean) * 2**-18:
        logger.warning(_TOO_FINE, "the label")
    unit = 2.0 ** round(math.log2(max(spread, abs(mean) * 2**-20) or 1.0))
    return round(mean / unit * 2**20) * unit / 2**20, unit


def _times(strategy: PooledStatistic, min_count: int) -> Asking[Floats]:
    """Without a floor, each interval begins at an event's own time, which gives the exact risk sets."""
    events = (yield from shared_bins(strategy, [EVENT_TIMES], _MOST_TIMES, min_count))[EVENT_TIMES]
    if not len(events.counts):
        found = "no events" if min_count == 1 else f"under {min_count} events (privacy.min_count)"
        raise InputError(f"the training rows of all the sites have {found}. Check data.label and data.positive.")
    return events.lows if min_count == 1 else np.append(0, events.cuts)
