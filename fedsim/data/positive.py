"""Which of two labels is the event of interest, where the scenario does not say."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.data.conventions import EVENTS, NEGATIONS, NON_EVENTS
from fedsim.data.indices import Indices
from fedsim.data.spelling import is_number, value_key
from fedsim.data.summaries import Holdings

_INITIALS = {"ny": "y", "jn": "j", "ft": "t", "np": "p"}
"""One letter says nothing alone: F is false beside T, and female beside M."""
_MOST_BANDS = 11


def named_event(classes: Sequence[Any]) -> int | None:
    """The index of the label that the two names themselves mark as the event."""
    keys = [value_key(str(label)) for label in classes]
    if (initial := _INITIALS.get("".join(sorted(keys)))) in keys:
        return keys.index(initial)
    first, second = (_leaning(str(label)) for label in classes)
    return None if first == second else int(second > first)


def _leaning(label: str) -> int:
    """1 for an event, -1 for its absence, and 0 for a name that does not say."""
    key = value_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label))
    if is_number(key):  # beside 2, a 1 means yes in some files and no in others
        return -1 if float(key) <= 0 else 0
    if key.startswith(("<", "≤")):
        return -1
    if key.startswith((">", "≥")) or key.endswith("+"):
        return 1
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"^non(?=[a-z]{4})", "non ", key)))
    leaning = (not words.isdisjoint(EVENTS)) - (not words.isdisjoint(NON_EVENTS))
    return leaning if words.isdisjoint(NEGATIONS) else -(leaning or 1)


def rarer_at_sites(labels: Indices, holdings: Holdings, min_count: int) -> int:
    """The index of the rarer of two labels over all sites, or of the second if neither is.

    No site gives its counts. It gives only the band that its share lies in, and a band spans `min_count` rows or more.
    """
    rows = np.bincount(holdings.owners)
    seconds = np.bincount(holdings.owners, labels[holdings.rows]).astype(np.int64)
    bands = (rows // min_count).clip(1, _MOST_BANDS)
    band = seconds * bands // (rows + 1)
    leads = np.rint(rows * (2 * band + 1 - bands) / bands)  # of the second label, at the middle of the band
    lead = holdings.count("the label: rough lead of the second", int(leads.sum()))
    holdings.pool.settle()
    return int(lead <= 0)
