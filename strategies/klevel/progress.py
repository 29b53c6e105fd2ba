"""A K-level run's curves, against rounds and against gradient evaluations."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fedsim import Chart, Round

Traces = dict[str, NDArray[np.float64]]
"""For each metric, rows of (round, gradient evaluations, value)."""

_TITLES = {"objective": "Objective", "consensus_error": "Consensus error", "relative_error": "Distance to the optimum"}
_CAPTIONS = {
    "objective": "The top level's loss.",
    "consensus_error": "The mean squared distance of the nodes' top variables from their mean.",
    "relative_error": "The distance of the nodes' mean from the optimum, divided by the optimum's norm.",
}
_SPACING = 0.01
_SUSPECT_GROWTH = 10


def extend(traces: Traces, round: Round, evaluations: int) -> None:
    """Points thin out to one for each hundredth of the rounds so far, because they are in every checkpoint."""
    for name in _TITLES:
        if (value := round.metrics.get(name)) is not None:
            rows = traces.get(name, np.empty((0, 3)))
            is_crowded = len(rows) > 1 and rows[-1, 0] - rows[-2, 0] < _SPACING * rows[-1, 0]
            traces[name] = np.vstack([rows[:-1] if is_crowded else rows, [round.number, evaluations, value]])


def has_grown(traces: Traces) -> bool:
    """Whether the objective ended far above where it began, as it does when a run diverges too slowly to be stopped."""
    objective = traces.get("objective", np.zeros((1, 3)))[:, 2]
    return bool(objective[-1] > _SUSPECT_GROWTH * abs(objective[0]) > 0)


def charts(traces: Traces) -> Iterator[Chart]:
    for name, title in _TITLES.items():
        if name in traces and traces[name][:, 2].any():
            *axes, values = traces[name].T
            is_log = name != "objective"
            for axis, positions in zip(("round", "gradient evaluations"), axes, strict=True):
                yield Chart(f"{title} by {axis}", {axis: positions, title.lower(): values}, _CAPTIONS[name], log=is_log)
