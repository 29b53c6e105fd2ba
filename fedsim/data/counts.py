"""Whole-number labels that may count something, such as admissions, and not name classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import SettingError
from fedsim.data.conventions import CLASS_OR_SCALE, CODE, ID, is_named
from fedsim.data.summaries import Pool

_TOPIC = "shape of the label"
_FEWEST_VALUES = 8
_TOP_OF_A_SCALE = 10


def ask_about_counts(header: str, labels: NDArray[np.float64], pool: Pool) -> None:
    """Each real site judges its own rows, and those with enough different labels vote."""
    if is_named(header, CLASS_OR_SCALE, CODE, ID):
        return
    values, sizes = np.unique(labels[~np.isnan(labels)], return_counts=True)
    own = {"counts" if _has_thin_tail(values, sizes) else "classes": 1} if len(values) >= _FEWEST_VALUES else {}
    votes = pool.categories(_TOPIC, own)
    if votes.get("counts", 0) > votes.get("classes", 0) and not pool.is_open(_TOPIC):
        raise SettingError(
            "data.task",
            f"{header!r} holds whole numbers that thin out towards the largest, as counts do. Write data.task: "
            "regression if they are amounts, or data.task: classification if each is a class.",
        )


def _has_thin_tail(values: NDArray[np.float64], sizes: NDArray[Any]) -> bool:
    """A count has no largest value, so its rows peter out. A scale or a list of classes ends while it has rows."""
    if values[0] < 0 or np.median(np.diff(values)) != 1:
        return False
    peters_out = sizes[-1] < max(5, sizes.max() / 200) and sizes[-(len(sizes) // 4) :].sum() < 0.05 * sizes.sum()
    # Extra zeros may stand before the peak. Chance moves the root of a number of rows by about a half.
    tail = np.sqrt(sizes[1 + sizes[1:].argmax() :])
    falls_steadily = (tail - np.minimum.accumulate(tail) <= 2 + tail / 10).all()
    median = values[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]
    is_bell_on_a_scale = values[-1] <= _TOP_OF_A_SCALE and values[-1] - median <= 1.5 * (median - values[0])
    return bool(peters_out and falls_steadily and not is_bell_on_a_scale)
