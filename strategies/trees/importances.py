"""How much each column's splits lowered the training loss."""

import numpy as np

from fedsim import Chart, Table, Weights
from fedsim.clients.trees.ensemble import Ensemble

_DRAWN_AT_MOST = 20


def importance_table(model: Ensemble, weights: Weights) -> Table:
    """The most important column comes first. `gain` is XGBoost's `total_gain`, and `importance` its share."""
    count, is_split = len(model.columns), weights["left"].numpy() != np.arange(len(weights["left"]))
    tested = weights["input"].numpy()[is_split] % count
    gains, splits = np.bincount(tested, weights["gain"].numpy()[is_split], count), np.bincount(tested, minlength=count)
    order = np.argsort(-gains, kind="stable")
    columns = {"importance": gains[order] / (gains.sum() or 1), "gain": gains[order], "splits": splits[order]}
    return Table("Feature importances", {"column": [model.columns[index].name for index in order], **columns})


def importance_chart(model: Ensemble, weights: Weights) -> list[Chart]:
    """A chart of the importances, or None if no tree has a split."""
    table = importance_table(model, weights)
    shown = min(sum(map(bool, table.columns["splits"])), _DRAWN_AT_MOST)
    caption = (
        "Each column's share of what all the splits gained on the training rows. Columns that say the same thing share "
        "their importance, and those with many values tend to get too much. importances.csv has every column."
    )
    columns = {name: table.columns[name][:shown] for name in ("column", "importance")}
    return [Chart(table.title, columns, caption, kind="bar")] if shown else []
