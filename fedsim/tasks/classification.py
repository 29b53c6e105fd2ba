"""One class for each row."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.common.floor import Floor
from fedsim.tasks import Floats, Sizes, Statistics, SummedTask, owners_of, ratio, sums_of
from fedsim.tasks.calibration import calibration_bins, logistic_calibration
from fedsim.tasks.columns import chosen_labels
from fedsim.tasks.intervals import Estimate, auc_variance, on_log_scale, on_logit_scale, wilson
from fedsim.tasks.ranking import (
    Thresholds,
    WithRows,
    add_to_histograms,
    binned_aucs,
    bins_of,
    exact_auc,
    log_odds,
    no_label_statistics,
    probabilities,
    scores_at,
    without_labels,
)

_IN_ORDER = "accuracy", "loss", "macro_f1", "auc", "sensitivity", "specificity", "pr_auc"
_VECTOR = 16
"""A softmax over fewer values than a processor's vector holds is several times slower."""
_MANY_ROWS = 2048
_CONFIDENCE_BINS, _SUREST = 4096, 1000.0
_CURVE_POINTS = 10_000
"""With more rows than this, curves.csv has a threshold for every few of them."""


class Classification(SummedTask):
    main_metric = "accuracy"
    metrics_by_label = ("macro_f1", "auc", "sensitivity", "specificity", "pr_auc")
    label_smoothing: float = 0.0

    def __init__(self, classes: list[Any], positive: int | None, class_weights: list[float] | None) -> None:
        self.outputs = len(classes)
        self._classes = classes
        self._positive = positive
        self._weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float64)

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        fits = outputs.ndim == 2 and outputs.shape[1] >= self.outputs and len(outputs) == len(x)
        return None if fits else f"one score for each class: shape ({len(x)}, {self.outputs})"

    def scores_in(self, outputs: Any) -> Any:
        """One logit z stands for the two scores (0, z), whose cross-entropy is the binary one."""
        outputs = super().scores_in(outputs)
        if self.outputs != 2 or outputs.shape[1:] not in ((), (1,)):
            return outputs
        return torch.nn.functional.pad(outputs.reshape(-1, 1), (1, 0))

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, weights = self.scores_in(outputs), None
        if self._weights is not None:
            weights = torch.nn.functional.pad(self._weights, (0, outputs.shape[1] - self.outputs)).to(outputs)
        losses = partial(cross_entropy, weight=weights, reduction="none", label_smoothing=self.label_smoothing)
        if outputs.shape[1] < _VECTOR and outputs.shape[0] >= _MANY_ROWS:  # torch then vectorises over the rows
            return losses(outputs.T[None], targets[None])[0]
        return losses(outputs, targets)

    def criterion_and_gradient(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        has_few_classes = outputs.ndim == 2 and 1 < outputs.shape[1] < _VECTOR
        if self._weights is not None or self.label_smoothing or not has_few_classes:
            return super().criterion_and_gradient(outputs, targets, scale)
        logs, answers = outputs.T.log_softmax(0), targets[None]
        losses, scale = logs.gather(0, answers).neg_()[0], scale.to(logs)[None]
        return losses, logs.exp_().mul_(scale).scatter_add_(0, answers, -scale).T.contiguous()

    def no_statistics(self) -> Statistics:
        return no_label_statistics(self.outputs)

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """`totals` holds the rows, the hits and the loss. For each class, `counts` holds its rows, predictions and
        hits, and `histograms` its scores on other rows and on its own."""
        scores, classes = self._log_probabilities(outputs), torch.arange(self.outputs)
        predicted = scores.argmax(dim=1)
        tallied = (targets, predicted, targets[predicted == targets])
        loss = -scores.gather(1, targets[:, None]).sum().item()
        statistics["totals"] += torch.tensor([len(targets), len(tallied[2]), loss], dtype=torch.float64)
        statistics["counts"] += torch.stack([values.bincount(minlength=self.outputs) for values in tallied])
        odds = log_odds(outputs[:, : self.outputs])
        if isinstance(statistics, WithRows):
            statistics.keep(odds, targets)
        add_to_histograms(statistics, odds, targets[:, None] == classes)

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        (actual, predicted, hits), histograms = statistics["counts"].numpy(), statistics["histograms"].numpy()
        rows, correct, loss = statistics["totals"].tolist()
        if not rows:
            return {}
        rivals = histograms[:, 0].sum(axis=1).round()  # not `rows - actual`: a site may have withheld a class
        occurs, is_contested = actual + predicted > 0, (actual > 0) & (rivals > 0)
        metrics = {"accuracy": correct / rows, "loss": loss / rows}
        if actual.any():
            metrics["macro_f1"] = np.mean(2 * hits[occurs] / (actual + predicted)[occurs])
        if (positive := self._positive) is not None:
            if actual[positive]:
                metrics["sensitivity"] = hits[positive] / actual[positive]
            if negatives := rivals[positive]:
                metrics["specificity"] = 1 - (predicted[positive] - hits[positive]) / negatives
        if is_contested.any():
            metrics |= self._ranking_metrics(statistics, np.flatnonzero(is_contested).tolist())
        return {name: float(metrics[name]) for name in _IN_ORDER if name in metrics}

    def _ranking_metrics(self, statistics: Statistics, contested: list[int]) -> dict[str, float]:
        """`contested` lists the classes that have both rows of their own and other rows."""
        positive, histograms = self._positive, statistics["histograms"].numpy()
        if (kept := _kept_rows(statistics)) is None:
            metrics = {"auc": float(binned_aucs(histograms[contested]).mean())}
            if positive in contested:
                metrics["pr_auc"] = Thresholds.of_bins(histograms[positive]).average_precision()
            return metrics
        if self.outputs == 2:  # both classes have the same AUC
            contested = [positive or 0]
        aucs, metrics = [], {}
        for label, (others, own) in zip(contested, kept.sorted_scores(contested), strict=True):
            aucs.append(exact_auc(others, own))
            if label == positive:
                metrics["pr_auc"] = Thresholds.at(own, others, own).average_precision()
        return metrics | {"auc": float(np.mean(aucs))}

    def metrics_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        scores, y, classes = self._log_probabilities(outputs), targets.numpy(), self.outputs
        guess, rows = scores.argmax(dim=1).numpy(), sizes[:, None]
        first_pair = owners_of(sizes) * classes  # of a client and a class

        def by_class(labels: Sizes, values: Any = None) -> NDArray[Any]:
            return np.bincount(first_pair + labels, values, len(sizes) * classes).reshape(-1, classes)

        actual, predicted, hits = by_class(y), by_class(guess), by_class(y, guess == y)
        is_own = y[:, None] == np.arange(classes)
        f1 = np.nan_to_num(ratio(2 * hits, actual + predicted))
        metrics = {
            "accuracy": ratio(hits.sum(axis=1), sizes),
            "loss": ratio(-sums_of(scores.numpy()[is_own], sizes), sizes),
            "macro_f1": ratio(f1.sum(axis=1), np.count_nonzero(actual + predicted, axis=1)),
        }
        # One sorted array holds every pair's scores, each pair in a range of its own.
        distinct, ranks = np.unique(log_odds(outputs[:, :classes]).numpy(), return_inverse=True)
        keys = (first_pair[:, None] + np.arange(classes)) * len(distinct) + ranks.reshape(is_own.shape)
        own, others, lowest = keys[is_own], np.sort(keys[~is_own]), (first_pair + y) * len(distinct)
        below, up_to = (np.searchsorted(others, own + tie) - np.searchsorted(others, lowest) for tie in (0, 1))
        aucs = ratio(by_class(y, (below + up_to) / 2), actual * (rows - actual))
        is_contested = ~np.isnan(aucs)
        metrics["auc"] = ratio(np.nansum(aucs, axis=1), is_contested.sum(axis=1))
        if (positive := self._positive) is not None:
            metrics["sensitivity"] = ratio(hits[:, positive], actual[:, positive])
            metrics["specificity"] = 1 - ratio((predicted - hits)[:, positive], sizes - actual[:, positive])
            true, false = (
                np.searchsorted(ranked, lowest + len(distinct)) - np.searchsorted(ranked, own)
                for ranked in (np.sort(own), others)
            )
            metrics["pr_auc"] = ratio(by_class(y, true / (true + false)), actual * is_contested)[:, positive]
        return metrics

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        counts = statistics["counts"].numpy()
        is_withheld, common = floor.are_rare(counts[0]), np.flatnonzero(counts[0] >= floor.min_count)
        if is_withheld.any() and len(common):  # or subtraction from the total would give the rare count back
            is_withheld[common[counts[0, common].argmin()]] = True
        if "confidence" in statistics:
            sides = statistics["confidence"].numpy()
            is_told = not floor.are_rare(sides.sum(axis=1)).any()
            merged = np.stack([floor.merged_bins(side) for side in sides]) * is_told
            statistics = statistics | {"confidence": torch.from_numpy(merged)}
        return without_labels(statistics, is_withheld, floor)

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[NDArray[np.bool_], int]]:
        return [(targets.numpy() == label, floor.min_count) for label in targets.unique().tolist()]

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        return self.metrics_by_label if floor.are_rare(labels.bincount().numpy()).any() else ()

    def curve(self, statistics: Statistics, rows_a_step: int = 1) -> list[dict[str, Any]]:
        if self._positive is None or not statistics["histograms"][self._positive].sum(dim=1).all():
            return []
        if (kept := _kept_rows(statistics)) is None:
            return Thresholds.of_bins(statistics["histograms"][self._positive].numpy()).curve(rows_a_step)
        ((others, own),) = kept.sorted_scores([self._positive])
        return Thresholds.at(np.union1d(others, own), others, own).curve(max(rows_a_step, kept.rows / _CURVE_POINTS))

    def detailed(self, statistics: Statistics) -> Statistics:
        """`brier` holds the rows, their Brier scores and the squares of those. Without a positive label, `confidence`
        holds the predicted class's scores where it is wrong and where it is right."""
        kept, brier, confidence = _kept_rows(statistics), np.zeros(3), np.zeros(2 * _CONFIDENCE_BINS)
        for scores, targets in kept.blocks() if kept else ():
            errors = np.square(probabilities(scores) - (targets[:, None] == np.arange(self.outputs))).sum(axis=1)
            errors /= 2 if self.outputs == 2 else 1
            brier += len(errors), errors.sum(), errors @ errors
            bins = bins_of(torch.from_numpy(scores.max(axis=1)), _CONFIDENCE_BINS).numpy()
            np.add.at(confidence, (scores.argmax(axis=1) == targets) * _CONFIDENCE_BINS + bins, 1)
        sums = {"brier": torch.from_numpy(brier)}
        if self._positive is None:
            sums["confidence"] = torch.from_numpy(confidence).view(2, -1)
        return kept.adding(sums) if kept else statistics | sums

    def estimates(self, statistics: Statistics) -> dict[str, Estimate]:
        metrics, histograms = self.metrics_from(statistics), statistics["histograms"].numpy()
        scores, others, own = self._outcomes_by_score(statistics)
        rows = {"accuracy": statistics["totals"][0].item(), "sensitivity": own.sum(), "specificity": others.sum()}
        found = {name: wilson(metrics[name], float(count)) for name, count in rows.items() if name in metrics}
        if "auc" in metrics:
            is_binary = self.outputs == 2 and self._positive is not None
            classes = [(others, own)] if is_binary else histograms[histograms.sum(axis=2).all(axis=1)]
            # The sums do not show how the classes' AUCs vary together, so this assumes the worst.
            error = np.mean([auc_variance(*counts) ** 0.5 for counts in classes])
            found["auc"] = on_logit_scale(metrics["auc"], float(error**2))
        scored, total, squares = statistics["brier"].tolist()
        if scored:
            variance = (squares - total**2 / scored) / max(scored - 1, 1) / scored
            found["brier"] = on_log_scale(total / scored, variance, most=1.0 if self.outputs == 2 else 2.0)
        return found | logistic_calibration(scores, others, own)

    def calibration(self, statistics: Statistics, min_count: int) -> list[dict[str, Any]]:
        scores, others, own = self._outcomes_by_score(statistics)
        bins = list(calibration_bins(others + own, (others + own) * probabilities(scores), own, min_count))
        for row in bins:
            _, row["low"], row["high"] = wilson(row["observed"], row["rows"])
        return bins

    def _outcomes_by_score(self, statistics: Statistics) -> tuple[Floats, Floats, Floats]:
        """Rising log-odds of the positive label, and how many negative and positive rows have each.

        Without a positive label they are those of each row's predicted class, and a positive row is a hit.
        """
        positive, kept = self._positive, _kept_rows(statistics)
        if not (kept and kept.rows):
            counts = (statistics["confidence"] if positive is None else statistics["histograms"][positive]).numpy()
            filled = np.flatnonzero(counts.any(axis=0))
            return scores_at(filled + 0.5, counts.shape[1]), counts[0, filled], counts[1, filled]
        pairs = [
            (odds.max(axis=1), odds.argmax(axis=1) == y) if positive is None else (odds[:, positive], y == positive)
            for odds, y in kept.blocks()
        ]
        each, is_own = map(np.concatenate, zip(*pairs, strict=True))
        scores, indices = np.unique(each.clip(-_SUREST, _SUREST), return_inverse=True)
        return scores, np.bincount(indices, ~is_own).astype(float), np.bincount(indices, is_own).astype(float)

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        scores = self._log_probabilities(outputs)
        columns = {"prediction": chosen_labels(self._classes, scores.argmax(dim=1))}
        return columns | {f"p_{label}": p.numpy() for label, p in zip(self._classes, scores.exp().T, strict=True)}

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.outputs].double().log_softmax(dim=1)


def _kept_rows(statistics: Statistics) -> WithRows | None:
    """None unless it has every row that it counts."""
    return statistics if isinstance(statistics, WithRows) and statistics.rows == statistics["totals"][0] else None
