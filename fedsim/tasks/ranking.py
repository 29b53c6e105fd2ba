"""The metrics that rank rows by their scores: exact from the rows themselves, or estimated from histograms."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.tasks import Floats, Statistics

MOST_KEPT = 2**25
"""Scores, of 8 bytes each. With more rows times classes than this, only the histograms are kept."""
_SORTED_AT_ONCE = 2**21
_EVEN, _FARTHEST = 2.0, 1000.0
"""Bins are about equally wide up to the first log-odds, and from there widen in proportion, up to the second."""
_REACH = float(np.arcsinh(_FARTHEST / _EVEN))


def log_odds(outputs: Tensor) -> Tensor:
    """Compute each class's log-odds against the rest. Unlike probabilities, they stay distinct when a model is sure."""
    outputs = outputs.double()
    if outputs.shape[1] == 2:
        return (outputs - outputs.flip(1)).nan_to_num_(0)
    best, top = outputs.max(dim=1, keepdim=True)
    rest = outputs.scatter(1, top, -torch.inf)
    second = rest.amax(dim=1, keepdim=True)
    shares = rest.sub_(second).exp_()
    total = shares.sum(dim=1, keepdim=True)
    rivals = shares.neg_().add_(total).mul_((second - best).exp()).add_(1).log_()
    return (outputs - best).sub_(rivals).scatter_(1, top, best - second - total.log()).nan_to_num_(0)


def probabilities(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def scores_at(positions: NDArray[Any], bins: int) -> Floats:
    """It undoes `bins_of`. A whole number is the lower edge of that bin."""
    return np.asarray(_EVEN * np.sinh(_REACH * (2 * positions / bins - 1)))


def bins_of(scores: Tensor, bins: int) -> Tensor:
    # This is arcsinh, for which torch has no fast kernel.
    size = (scores.abs() / _EVEN).clamp_(max=_FARTHEST)
    position = size.square().add_(1).sqrt_().add_(size).log_().copysign_(scores)
    return position.div_(_REACH).add_(1).mul_(bins / 2).long().clamp_(0, bins - 1)


class WithRows(dict[str, Tensor]):
    """Statistics that also keep each row's scores. Sums and copies are plain dicts, so no message carries these."""

    def __init__(self, sums: dict[str, Tensor]) -> None:
        super().__init__(sums)
        self._scores: list[Floats] = []
        self._targets: list[NDArray[np.int64]] = []
        self._size = 0

    @property
    def rows(self) -> int:
        """How many are kept."""
        return sum(map(len, self._targets))

    def keep(self, scores: Tensor, targets: Tensor) -> None:
        self._size += scores.numel()
        self._scores.append(scores.detach().numpy())
        self._targets.append(targets.numpy())
        if self._size > MOST_KEPT:
            self._scores, self._targets = [], []

    def blocks(self) -> Iterator[tuple[Floats, NDArray[Any]]]:
        """The scores and the targets, as they were kept."""
        return zip(self._scores, self._targets, strict=True)

    def adding(self, sums: Statistics) -> "WithRows":
        """The same rows, with more sums."""
        more = copy.copy(self)
        more.update(sums)
        return more

    def sorted_scores(self, classes: list[int]) -> Iterator[tuple[Floats, Floats]]:
        """For each class, its scores on other rows and on its own. Rows with several labels have a flag for each."""
        targets = np.concatenate(self._targets)
        step = max(_SORTED_AT_ONCE // len(targets), 1)
        for start in range(0, len(classes), step):
            some = classes[start : start + step]
            for label, scores in zip(some, np.concatenate([part[:, some] for part in self._scores]).T, strict=True):
                is_own = targets == label if targets.ndim == 1 else targets[:, label]
                yield np.sort(scores[~is_own]), np.sort(scores[is_own])


def no_label_statistics(labels: int) -> WithRows:
    """Make the statistics of no rows, laid out as `Classification.count` describes."""
    shapes = {"totals": (3,), "counts": (3, labels), "histograms": (labels, 2, max(8192 // labels, 128))}
    return WithRows({name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()})


def add_to_histograms(statistics: Statistics, scores: Tensor, has_label: Tensor) -> None:
    """Count each row's score for each label. Both tensors have the shape (rows, labels)."""
    histograms = statistics["histograms"]
    labels, _, bins = histograms.shape
    cells = (2 * torch.arange(labels) + has_label) * bins + bins_of(scores, bins)
    histograms += cells.flatten().bincount(minlength=histograms.numel()).view_as(histograms)


def exact_auc(others: Floats, own: Floats) -> float:
    """Compute the AUC from the sorted scores of the negative and the positive rows. A tie counts half."""
    below = np.searchsorted(others, own, "left").sum() + np.searchsorted(others, own, "right").sum()
    return float(below / 2 / len(own) / len(others))


def binned_aucs(histograms: Floats) -> Floats:
    others, own = np.moveaxis(histograms, 1, 0)
    ranked_below = np.cumsum(others, axis=1) - others / 2
    return np.asarray((own * ranked_below).sum(axis=1) / own.sum(axis=1) / others.sum(axis=1))


class Thresholds(NamedTuple):
    """Falling log-odds, with the numbers of negative and of positive rows at or above each."""

    scores: Floats
    false: NDArray[Any]
    true: NDArray[Any]

    @classmethod
    def at(cls, scores: Floats, others: Floats, own: Floats) -> "Thresholds":
        """All three are in rising order."""
        false, true = (len(side) - np.searchsorted(side, scores)[::-1] for side in (others, own))
        return cls(scores[::-1], false, true)

    @classmethod
    def of_bins(cls, histogram: Floats) -> "Thresholds":
        """At the lower edge of each bin that holds rows."""
        bins = np.flatnonzero(histogram.sum(axis=0))[::-1]
        edges = scores_at(bins, histogram.shape[1])
        false, true = np.cumsum(histogram[:, bins], axis=1)
        return cls(np.where(bins > 0, edges, -np.inf), false, true)

    def average_precision(self) -> float:
        return float(np.diff(self.true, prepend=0) @ (self.true / (self.true + self.false)) / self.true[-1])

    def curve(self, rows_a_step: float) -> list[dict[str, Any]]:
        """The rows of curves.csv, with at least so many rows from one to the next."""
        kept = steps_of_at_least(rows_a_step, self.false + self.true) if rows_a_step > 1 else slice(None)
        scores, false, true = (values[kept] for values in self)
        columns = {
            "threshold": probabilities(scores),
            "sensitivity": true / true[-1],
            "specificity": 1 - false / false[-1],
            "precision": true / (true + false),
        }
        return [{name: float(values[row]) for name, values in columns.items()} for row in range(len(scores))]


def steps_of_at_least(rows: float, totals: NDArray[Any]) -> list[int]:
    """Indices into rising totals, which end with the last."""
    kept, reached = [], 0.0
    for index, total in enumerate(totals.tolist()):
        if total - reached >= rows and totals[-1] - total >= rows:
            kept.append(index)
            reached = total
    return [*kept, len(totals) - 1]


def without_labels(statistics: Statistics, is_withheld: NDArray[np.bool_], floor: Floor) -> Statistics:
    """Zero the withheld labels' counts and histograms, and merge the other labels' bins to meet the floor."""
    counts, histograms = statistics["counts"].numpy().copy(), statistics["histograms"].numpy().copy()
    counts[:, is_withheld], histograms[is_withheld] = 0, 0
    for histogram in histograms.reshape(-1, histograms.shape[-1]):
        histogram[:] = floor.merged_bins(histogram)
    return statistics | {"counts": torch.from_numpy(counts), "histograms": torch.from_numpy(histograms)}
