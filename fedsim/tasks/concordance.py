"""Harrell's C-index: of the pairs of rows in which one is known to have had the event first, the share ranked so."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.tasks import Floats, Sizes


def concordant_pairs(time: NDArray[Any], event: NDArray[Any], risk: NDArray[Any]) -> tuple[float, int]:
    """Count the pairs behind Harrell's C-index, which is the ratio of the two counts.

    A row with the event is comparable with each row that has a later time, and with each row that was censored at the
    same time. The pair is concordant if the row with the event has the higher risk.

    Args:
        time: Each row's follow-up time.
        event: 1 where the row had the event, and 0 where it was censored.
        risk: Each row's predicted risk.

    Returns:
        The number of concordant pairs, with equal risks as halves, and the number of comparable pairs.

    Examples:
        >>> import numpy as np
        >>> from fedsim.toolkit.survival import concordant_pairs
        >>> concordant_pairs(np.array([1, 2, 3]), np.array([1, 1, 0]), np.array([0.9, 0.1, 0.5]))
        (2.0, 3)
    """
    concordant, comparable = pairs_of_rows(time, event, risk)
    return float(concordant.sum() / 2), int(comparable.sum()) // 2


def pairs_of_rows(time: NDArray[Any], event: NDArray[Any], risk: NDArray[Any]) -> tuple[Floats, Sizes]:
    """For each row, count the concordant and the comparable pairs that it is in. It takes O(n log n)."""
    has_event, ranks = np.asarray(event) > 0, np.unique(risk, return_inverse=True)[1]
    turns = 2 * np.unique(time, return_inverse=True)[1] + ~has_event  # at one time, the events come first
    order = np.argsort(turns)
    events = order[has_event[order]]

    earlier = np.searchsorted(turns[events], turns)
    concordant = earlier - _count_below(ranks[events], earlier, ranks)
    later = len(order) - np.searchsorted(turns[order], turns[events], "right")
    concordant[events] += _count_below(ranks[order[::-1]], later, ranks[events])
    earlier[events] += later
    return concordant, earlier


def _count_below(values: Sizes, lengths: Sizes, limits: Sizes) -> Floats:
    """For each limit, how many of the first `lengths` values lie below it. An equal one counts half.

    From the highest bit down, the values are split by that bit, and each limit follows those that agree with it.
    """
    starts, ends, below = np.zeros_like(lengths), lengths, np.zeros_like(lengths)
    for bit in reversed(range(int(max(values.max(initial=0), limits.max(initial=0))).bit_length())):
        is_low, goes_high = (values >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        lows = np.concatenate([[0], np.cumsum(is_low)])
        below += (lows[ends] - lows[starts]) * goes_high
        starts, ends = (np.where(goes_high, lows[-1] + edge - lows[edge], lows[edge]) for edge in (starts, ends))
        values = np.concatenate([values[is_low], values[~is_low]])
    return np.asarray(below + (ends - starts) / 2)
