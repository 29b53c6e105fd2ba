"""How SGD trains on a table if the scenario states no learning rate. No site gives an exact summary for this."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.features import TEXT_LENGTH
from fedsim.data.inputs import Deferred, in_blocks
from fedsim.data.preprocessor import Preprocessor, TrainingDefaults
from fedsim.data.summaries import Holdings
from fedsim.data.withholding import SiteHoldings
from fedsim.scenario.schema import Settings

_USUAL_RATE, _RATE_AT_SITES = 0.1, 0.03
_TIMES_CURVATURE = {"classification": 3.0, "regression": 0.7, "survival": 3.0}
"""The rate times the largest curvature that the columns could give. A squared error diverges where that passes 2."""
_USUAL_BATCH = 10
_ENOUGH_ROWS = 250
_USUAL_EVENT_SHARE = 0.3


def choose_defaults(
    preparation: Preprocessor, x: NDArray[Any] | Deferred, y: NDArray[Any], holdings: Holdings, settings: Settings
) -> TrainingDefaults:
    """`x` and `y` begin with the rows of `holdings`, in that order."""
    rate, classes = _stable_rate(preparation, holdings, settings), len(preparation.classes)
    # A cross-entropy's gradient is bounded, and so is a private step. Only a squared error explodes on one long row.
    is_private = settings.privacy_level is not None
    if preparation.task == "regression" and not is_private:
        rate = min(rate, _batch_rows(preparation, settings) / _longest_rows(x, y, holdings))
    bias = _log_shares(y, classes, holdings) if classes > 2 and not (is_private or preparation.class_weights) else None
    if preparation.follow_up and (intervals := len(preparation.follow_up.intervals)):
        share = _USUAL_EVENT_SHARE if is_private else _event_share(y, holdings)
        hazard = share / (intervals / 2 + 1)  # a row reaches about half of the intervals
        bias = [round(math.log(hazard / (1 - hazard)), 1)] * intervals
    return TrainingDefaults(lr=float(f"{rate * (1 - settings.train.momentum):.2g}"), head_bias=bias)


def _batch_rows(preparation: Preprocessor, settings: Settings) -> float:
    return preparation.rows_per_client if settings.train.batch_size == "full" else settings.train.batch_size


def _stable_rate(preparation: Preprocessor, holdings: Holdings, settings: Settings) -> float:
    train, rows = settings.train, holdings.count("training rows", len(holdings.rows))
    batch = _batch_rows(preparation, settings)
    # The curvature is at most a row's mean squared length, and reaches that where the columns are all correlated.
    # Scaling has fixed that length, so no summary is needed: each column adds about 1, as the bias does.
    length = 1 + sum(TEXT_LENGTH**2 if feature.kind == "text" else 1 for feature in preparation.features)
    # Few rows cannot tell a good round from a bad one. Shorter steps keep the model from fitting their noise.
    rate = _TIMES_CURVATURE[preparation.task] / length * min(rows / _ENOUGH_ROWS, 1)
    # A softmax is flatter with more classes, each of which also has fewer rows to be learnt from.
    highest = _USUAL_RATE * min(max(len(preparation.classes) / 2, 1), 3)
    if holdings.pool.floor:  # natural sites differ, and drift apart by as much as each trains in a round
        steps = train.steps or train.epochs * preparation.rows_per_client / batch
        highest *= min(max(3 / steps, _RATE_AT_SITES / _USUAL_RATE), 1)
    return min(rate, highest) * math.sqrt(min(batch / _USUAL_BATCH, 1))


def _longest_rows(x: NDArray[Any] | Deferred, y: NDArray[Any], holdings: Holdings) -> float:
    """A rough bound on any row's squared length, from each client's sum of fourth powers, as a power of two."""
    rows, pool = len(holdings.rows), holdings.pool
    lengths = np.concatenate([np.einsum("ij,ij->i", block, block) for _, block in in_blocks(x, rows)])
    squares = lengths.astype(np.float64) + np.square(y[:rows], dtype=np.float64) + 1
    sums, sizes = np.bincount(holdings.owners, np.square(squares)), np.bincount(holdings.owners)
    largest = sums[sizes >= (pool.floor.min_count if pool.floor else 1)].max(initial=1.0)
    exponents = pool.categories("size of the longest rows", {str(round(math.log2(largest) / 2)): 1})
    pool.settle()
    return float(2 ** max(map(int, exponents)))


def _event_share(y: NDArray[Any], holdings: Holdings) -> float:
    censored, events = map(math.exp, _log_shares(y[:, 1].astype(np.int64), 2, holdings))
    return events / (censored + events)


def _log_shares(y: NDArray[Any], classes: int, holdings: Holdings) -> list[float]:
    """The classes' rough shares. A site rounds each count to a power of two, and gives one number for all rare ones.

    A network that has to learn these does it with its hidden units, and then ranks a rare class's rows badly.
    """
    labels = y[: len(holdings.rows)]
    by_site, least = [labels], 1
    if isinstance(holdings, SiteHoldings):
        by_site, least = [labels[rows] for rows in holdings.sites], holdings.floor.min_count
    counts = np.array([np.bincount(own, minlength=classes) for own in by_site])
    rough = np.where(counts < least, max(least // 2, 1), np.exp2(np.rint(np.log2(counts.clip(min=1))))).sum(axis=0)
    totals = [holdings.count(f"class {number}: rough count", int(own)) for number, own in enumerate(rough)]
    holdings.pool.settle()
    return [round(math.log(total / max(totals)), 1) for total in totals]
