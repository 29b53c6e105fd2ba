"""Metrics that compare a row only with the rows of its own site.

A pooled AUC or r2 also rewards a model for telling the sites apart, which helps no site with its own rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsim.tasks import RANKING, Floats

WITHIN_SITE = "within_site_"
WITHIN_SITE_METRICS = (*RANKING, "r2")
"""The others are means or counts over single rows, and so compare no site with another."""


def within_sites(columns: Mapping[str, Any], rows: Any, prefix: str = "") -> dict[str, float]:
    """From each site's metrics and number of rows, as clients.csv has them. `prefix` is that of the split.

    An AUC is the mean of the sites', weighted by rows. The r2 is of the variation about each site's own mean. Both
    leave out the sites whose rows do not define them.
    """
    found, weights = {}, np.asarray(rows, np.float64)
    for name in (name for name in WITHIN_SITE_METRICS if prefix + name in columns):
        values = np.asarray(columns[prefix + name], np.float64)
        if not (has_it := ~np.isnan(values) & (weights > 0)).any():
            continue
        if name in RANKING:
            found[WITHIN_SITE + prefix + name] = float(np.average(values[has_it], weights=weights[has_it]))
        elif prefix + "rmse" in columns:
            errors = weights * np.square(np.asarray(columns[prefix + "rmse"], np.float64))
            found[WITHIN_SITE + prefix + name] = _r2(values[has_it], errors[has_it])
    return found


def _r2(each: Floats, squared_errors: Floats) -> float:
    """A plain mean would be ruled by a small site whose targets hardly vary."""
    if not np.isfinite(each).all():
        return np.nan
    variation = (squared_errors[each < 1] / (1 - each[each < 1])).sum()
    return float(1 - squared_errors.sum() / variation) if variation else 1.0
