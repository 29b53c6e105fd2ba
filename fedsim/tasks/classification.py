"""One class for each row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.floor import Floor
from fedsim.tasks import Statistics, Task
from fedsim.tasks.grouped import Floats, Sizes, owners_of, ratio, sums_of

_VECTOR = 16
"""A softmax over fewer values than a processor's vector holds is several times slower."""
_LOG_ODDS = 16.0
"""The histograms cover log-odds from minus this to this, so they stay fine where the probability is near 0 or 1."""


class Classification(Task):
    main_figure = "accuracy"
    metrics_by_label = ("macro_f1", "auc", "sensitivity", "specificity", "pr_auc")

    def __init__(self, classes: list[Any], positive: int | None, weights: list[float] | None) -> None:
        self.outputs = len(classes)
        self._classes = classes
        self._positive = positive
        self._weights = None if weights is None else torch.tensor(weights, dtype=torch.float64)
        self._bins = max(8192 // len(classes), 128)

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        fits = outputs.ndim == 2 and outputs.shape[1] >= self.outputs
        return None if fits else f"one score for each class: shape ({len(x)}, {self.outputs})"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = None
        if self._weights is not None:
            weights = torch.nn.functional.pad(self._weights, (0, outputs.shape[1] - self.outputs)).to(outputs)
        if outputs.shape[1] < _VECTOR:  # with the classes first, torch vectorises over the rows instead
            return cross_entropy(outputs.T[None], targets[None], weights, reduction="none")[0]
        return cross_entropy(outputs, targets, weights, reduction="none")

    def criterion_and_gradient(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        if self._weights is not None or outputs.shape[1] >= _VECTOR:
            return super().criterion_and_gradient(outputs, targets, scale)
        logs, answers = outputs.T.log_softmax(0), targets[None]
        losses, scale = logs.gather(0, answers).neg_()[0], scale.to(logs)[None]
        return losses, logs.exp_().mul_(scale).scatter_add_(0, answers, -scale).T.contiguous()

    def no_statistics(self) -> Statistics:
        shapes = {"totals": (3,), "counts": (3, self.outputs), "histograms": (self.outputs, 2, self._bins)}
        return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """`totals` holds the rows, the hits and the loss. For each class, `counts` holds its rows, predictions and
        hits, and `histograms` its scores on other rows and on its own."""
        scores, classes = self._log_probabilities(outputs), torch.arange(self.outputs)
        predicted = scores.argmax(dim=1)
        tallied = (targets, predicted, targets[predicted == targets])
        loss = -scores.gather(1, targets[:, None]).sum().item()
        statistics["totals"] += torch.tensor([len(targets), len(tallied[2]), loss], dtype=torch.float64)
        statistics["counts"] += torch.stack([values.bincount(minlength=self.outputs) for values in tallied])
        cells = (2 * classes + (targets[:, None] == classes)) * self._bins + self._bins_of(scores)
        histograms = statistics["histograms"]
        histograms += cells.flatten().bincount(minlength=histograms.numel()).view_as(histograms)

    def figures(self, statistics: Statistics) -> dict[str, float]:
        (actual, predicted, hits), histograms = statistics["counts"].numpy(), statistics["histograms"].numpy()
        rows, correct, loss = statistics["totals"].tolist()
        if not rows:
            return {}
        rivals = histograms[:, 0].sum(axis=1).round()  # not `rows - actual`: a site may have withheld a class
        occurs, is_contested = actual + predicted > 0, (actual > 0) & (rivals > 0)
        figures = {"accuracy": correct / rows, "loss": loss / rows}
        if actual.any():
            figures["macro_f1"] = np.mean(2 * hits[occurs] / (actual + predicted)[occurs])
        if is_contested.any():
            others, own = np.moveaxis(histograms[is_contested], 1, 0)
            ranked_below = np.cumsum(others, axis=1) - others / 2  # a tie counts half
            figures["auc"] = np.mean((own * ranked_below).sum(axis=1) / own.sum(axis=1) / others.sum(axis=1))
        if (positive := self._positive) is not None:
            if actual[positive]:
                figures["sensitivity"] = hits[positive] / actual[positive]
            if negatives := rivals[positive]:
                figures["specificity"] = 1 - (predicted[positive] - hits[positive]) / negatives
            if is_contested[positive]:
                _, false, true = _above_each_threshold(histograms[positive])
                figures["pr_auc"] = np.diff(true, prepend=0) @ (true / (true + false)) / true[-1]
        return {name: float(value) for name, value in figures.items()}

    def figures_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        """Ranks take the place of the histograms, which would be far larger than a small client's rows."""
        scores, y, classes = self._log_probabilities(outputs), targets.numpy(), self.outputs
        guess, rows = scores.argmax(dim=1).numpy(), sizes[:, None]
        first_pair = owners_of(sizes) * classes  # of a client and a class

        def by_class(labels: Sizes, values: Any = None) -> NDArray[Any]:
            return np.bincount(first_pair + labels, values, len(sizes) * classes).reshape(-1, classes)

        actual, predicted, hits = by_class(y), by_class(guess), by_class(y, guess == y)
        is_own = y[:, None] == np.arange(classes)
        f1 = np.nan_to_num(ratio(2 * hits, actual + predicted))
        figures = {
            "accuracy": ratio(hits.sum(axis=1), sizes),
            "loss": ratio(-sums_of(scores.numpy()[is_own], sizes), sizes),
            "macro_f1": ratio(f1.sum(axis=1), np.count_nonzero(actual + predicted, axis=1)),
        }
        # One sorted array holds every pair's scores, each pair in a range of its own.
        keys = (first_pair[:, None] + np.arange(classes)) * self._bins + self._bins_of(scores).numpy()
        own, others, lowest = keys[is_own], np.sort(keys[~is_own]), (first_pair + y) * self._bins
        below, up_to = (np.searchsorted(others, own + tie) - np.searchsorted(others, lowest) for tie in (0, 1))
        aucs = ratio(by_class(y, (below + up_to) / 2), actual * (rows - actual))
        is_contested = ~np.isnan(aucs)
        figures["auc"] = ratio(np.nansum(aucs, axis=1), is_contested.sum(axis=1))
        if (positive := self._positive) is not None:
            figures["sensitivity"] = ratio(hits[:, positive], actual[:, positive])
            figures["specificity"] = 1 - ratio((predicted - hits)[:, positive], sizes - actual[:, positive])
            true, false = (
                np.searchsorted(ranked, lowest + self._bins) - np.searchsorted(ranked, own)
                for ranked in (np.sort(own), others)
            )
            figures["pr_auc"] = ratio(by_class(y, true / (true + false)), actual * is_contested)[:, positive]
        return figures

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        counts, histograms = statistics["counts"].numpy().copy(), statistics["histograms"].numpy().copy()
        is_withheld, common = floor.are_rare(counts[0]), np.flatnonzero(counts[0] >= floor.min_count)
        if is_withheld.any() and len(common):  # or subtraction from the total would give the rare count back
            is_withheld[common[counts[0, common].argmin()]] = True
        counts[:, is_withheld], histograms[is_withheld] = 0, 0
        for histogram in histograms.reshape(-1, self._bins):
            histogram[:] = floor.merged_bins(histogram)
        return statistics | {"counts": torch.from_numpy(counts), "histograms": torch.from_numpy(histograms)}

    def curve(self, statistics: Statistics, rows_a_step: int = 1) -> list[dict[str, Any]]:
        if self._positive is None or not statistics["histograms"][self._positive].sum(dim=1).all():
            return []
        bins, false, true = _above_each_threshold(statistics["histograms"][self._positive].numpy())
        if rows_a_step > 1:
            kept = _steps_of_at_least(rows_a_step, false + true)
            bins, false, true = bins[kept], false[kept], true[kept]
        columns = {
            "threshold": np.where(bins > 0, 1 / (1 + np.exp(_LOG_ODDS * (1 - 2 * bins / self._bins))), 0),
            "sensitivity": true / true[-1],
            "specificity": 1 - false / false[-1],
            "precision": true / (true + false),
        }
        return [{name: float(values[row]) for name, values in columns.items()} for row in range(len(bins))]

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        scores = self._log_probabilities(outputs)
        columns: dict[str, Any] = {"prediction": [self._classes[number] for number in scores.argmax(dim=1).tolist()]}
        return columns | {f"p_{label}": p.numpy() for label, p in zip(self._classes, scores.exp().T, strict=True)}

    def _bins_of(self, scores: Tensor) -> Tensor:
        position = (scores.exp().logit().nan_to_num(0) / _LOG_ODDS).clamp(-1, 1).add(1) * (self._bins / 2)
        return position.long().clamp(max=self._bins - 1)

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.outputs].double().log_softmax(dim=1)


def _steps_of_at_least(rows: int, totals: NDArray[np.float64]) -> list[int]:
    """Indices into rising totals, which end with the last."""
    kept, reached = [], 0.0
    for index, total in enumerate(totals.tolist()):
        if total - reached >= rows and totals[-1] - total >= rows:
            kept.append(index)
            reached = total
    return [*kept, len(totals) - 1]


def _above_each_threshold(histogram: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The bins that hold rows, from the top, with the negative and the positive rows in or above each."""
    bins = np.flatnonzero(histogram.sum(axis=0))[::-1]
    false, true = np.cumsum(histogram[:, bins], axis=1)
    return bins, false, true
