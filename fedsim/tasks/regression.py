"""Numbers for each row. The model sees them standardised; metrics and predictions are in the user's units."""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.tasks import CALIBRATION, Floats, Sizes, Statistics, SummedTask, Targets, ratio, sums_of
from fedsim.tasks.calibration import INTERCEPT, SLOPE, calibration_bins
from fedsim.tasks.columns import as_lists
from fedsim.tasks.intervals import Estimate, on_log_scale, student, symmetric
from fedsim.tasks.ranking import WithRows, steps_of_at_least

_LEAST_VARIATION = 1e-12
_NAMED_AT_MOST = 10
_MOMENTS_NEED = 4
"""A site sends its moments only with this many times `min_count` rows, since fewer could be solved for."""
_BINS, _SMALLEST, _LARGEST = 16384, 1e-4, 1e10
"""Between these two sizes a bin of predictions is 0.4% wide, so that the bins suit an unscaled label too."""


class Regression(SummedTask):
    outputs = 1
    main_metric = "rmse"

    def __init__(self, target_mean: float, target_spread: float) -> None:
        self._mean = target_mean
        self._spread = target_spread

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        return None if outputs.shape in ((len(x),), (len(x), 1)) else f"one number for each row: shape ({len(x)}, 1)"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.reshape(targets.shape) - targets).square() / 2

    def no_statistics(self) -> Statistics:
        return WithRows({"sums": torch.zeros(5, dtype=torch.float64)})

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        statistics["sums"] += _terms(outputs, targets).sum(dim=1)
        if isinstance(statistics, WithRows):
            statistics.keep(outputs.flatten(), targets.flatten())

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        rows, total, squares, squared_error, absolute_error = statistics["sums"].tolist()
        if not rows:
            return {}
        metrics = {
            "rmse": self._spread * math.sqrt(squared_error / rows),
            "loss": squared_error / rows / 2,
            "mae": self._spread * absolute_error / rows,
        }
        variation = squares - total**2 / rows
        return metrics | ({"r2": 1 - squared_error / variation} if variation > _LEAST_VARIATION * squares else {})

    def metrics_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        rows, total, squares, squared_error, absolute_error = (
            sums_of(term, sizes) for term in _terms(outputs, targets).numpy()
        )
        variation = squares - ratio(total**2, rows)
        return {
            "rmse": self._spread * np.sqrt(ratio(squared_error, rows)),
            "loss": ratio(squared_error, rows) / 2,
            "mae": ratio(self._spread * absolute_error, rows),
            "r2": 1 - ratio(squared_error, np.where(variation > _LEAST_VARIATION * squares, variation, 0)),
        }

    def has_telling_target(self, targets: Tensor, floor: Floor) -> bool:
        return len(floor.standing_out(targets.double().numpy())) > 0

    def detailed(self, statistics: Statistics) -> Statistics:
        """`moments` holds the products of each pair of 1, y, e, y², e² and |e|, where e is the prediction minus y. For
        each bin of predictions, `calibration` holds the rows, their predictions and their targets."""
        moments, bins = np.zeros((6, 6)), np.zeros((_BINS, 3))
        for block in statistics.blocks() if isinstance(statistics, WithRows) else ():
            predicted, y = np.array(block, np.float64)
            terms = np.stack([np.ones_like(y), y, error := predicted - y, y**2, error**2, np.abs(error)])
            moments += terms @ terms.T
            np.add.at(bins, _bins_of(predicted), np.column_stack([terms[0], predicted, y]))
        return statistics | {"moments": torch.from_numpy(moments), CALIBRATION: torch.from_numpy(bins)}

    def estimates(self, statistics: Statistics) -> dict[str, Estimate]:
        """Estimate intervals by the delta method. If a site withheld its moments, the other sites' stand in."""
        metrics, moments, rows = self.metrics_from(statistics), statistics["moments"].numpy(), statistics["sums"][0]
        if (told := float(moments[0, 0])) < 3:
            return {}
        means = moments[0] / told
        covariance = (moments - told * np.outer(means, means)) / (told - 1)
        _, y, error, _, squared, absolute = means.tolist()
        quantile, variation = student(float(rows) - 1), float(covariance[1, 1]) * (told - 1) / told

        def around(value: float, *gradient: float) -> Estimate:
            """`gradient` is that of the value's logarithm, by the means of the terms."""
            return on_log_scale(value, value**2 * float(gradient @ covariance @ gradient) / float(rows), quantile)

        if not squared:
            return {}
        found = {
            "rmse": around(metrics["rmse"], 0, 0, 0, 0, 0.5 / squared, 0),
            "mae": around(metrics["mae"], 0, 0, 0, 0, 0, 1 / absolute),
        }
        if "r2" in metrics and variation > 0:
            _, low, high = around(1 - metrics["r2"], 0, 2 * y / variation, 0, -1 / variation, 1 / squared, 0)
            found["r2"] = Estimate(metrics["r2"], high and 1 - high, low and 1 - low)
        (of_y, of_both), (_, of_errors) = covariance[1:3, 1:3].tolist()
        if (of_predictions := of_y + 2 * of_both + of_errors) > _LEAST_VARIATION * moments[1, 1] / told:
            slope = (of_y + of_both) / of_predictions
            found[SLOPE] = symmetric(slope, (of_y / of_predictions - slope**2) / (told - 2), student(told - 2))
        return found | {INTERCEPT: symmetric(-error * self._spread, of_errors * self._spread**2 / told, quantile)}

    def calibration(self, statistics: Statistics, min_count: int) -> list[dict[str, Any]]:
        bins = statistics[CALIBRATION].numpy()
        return [
            row | {name: row[name] * self._spread + self._mean for name in ("predicted", "observed")}
            for row in calibration_bins(*bins[bins[:, 0] > 0].T, min_count)  # type: ignore[call-arg]
        ]

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        if "moments" not in statistics:
            return statistics
        is_told = statistics["sums"][0].item() >= _MOMENTS_NEED * floor.min_count or floor.min_count == 1
        told = {"moments": statistics["moments"] * is_told}
        if CALIBRATION in statistics:
            told[CALIBRATION] = torch.from_numpy(_merged(statistics[CALIBRATION].numpy(), floor.min_count))
        return statistics | told

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[NDArray[np.bool_], int]]:
        return [(np.ones(len(targets), bool), _MOMENTS_NEED * floor.min_count)] * (floor.min_count > 1)

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        return {"prediction": (outputs.double().flatten() * self._spread + self._mean).numpy()}


def _bins_of(predicted: Floats) -> Sizes:
    positions = np.arcsinh(np.nan_to_num(predicted).clip(-_LARGEST, _LARGEST) / _SMALLEST)
    return np.asarray((positions / math.asinh(_LARGEST / _SMALLEST) + 1) * _BINS / 2, np.int64).clip(max=_BINS - 1)


def _merged(bins: Floats, min_count: int) -> Floats:
    """Adjacent bins merge until each holds enough rows, and then lie at the mean of their predictions."""
    filled, merged = bins[bins[:, 0] > 0], np.zeros_like(bins)
    if filled[:, 0].sum() >= min_count:
        ends = np.array(steps_of_at_least(min_count, np.cumsum(filled[:, 0])))
        sums = np.add.reduceat(filled, np.append(0, ends[:-1] + 1))
        np.add.at(merged, _bins_of(sums[:, 1] / sums[:, 0]), sums)
    return merged


def _terms(outputs: Tensor, targets: Tensor) -> Tensor:
    y = targets.double()
    error = outputs.reshape(y.shape) - y
    return torch.stack([torch.ones_like(y), y, y.square(), error.square(), error.abs()])


class SeveralTargets(SummedTask):
    """The loss is the mean over the targets, and so are the metrics. A few targets also have their own."""

    main_metric = "r2"

    def __init__(self, targets: Targets) -> None:
        self.outputs = math.prod(targets.shape)
        self._names, self._shape = targets.names, tuple(targets.shape)
        self._means, self._spreads = targets.means or [0.0], targets.spreads or [1.0]
        self._each = list(map(Regression, self._means, self._spreads))

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        is_image = len(self._shape) > 1  # whose size may differ from batch to batch
        fits = outputs.ndim > 1 if is_image else outputs.shape[1:] == self._shape
        return None if fits else f"one number for each target: shape {(len(x), *self._shape)}"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.reshape(targets.shape) - targets).square().flatten(1).mean(dim=1) / 2

    def no_statistics(self) -> Statistics:
        return {"sums": torch.zeros(len(self._each), 5, dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        statistics["sums"] += _terms(outputs, targets).reshape(5, -1, len(self._each)).sum(dim=1).T

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        each = [task.metrics_from({"sums": sums}) for task, sums in zip(self._each, statistics["sums"], strict=True)]
        metrics = {
            name: fmean(values)
            for name in ("r2", "loss", "rmse", "mae")
            if (values := [own[name] for own in each if name in own])
        }
        for target, own in zip(self._names, each, strict=False) if len(each) <= _NAMED_AT_MOST else ():
            metrics |= {f"{name}_{target}": own[name] for name in ("rmse", "r2") if name in own}
        return metrics

    def has_telling_target(self, targets: Tensor, floor: Floor) -> bool:
        columns = targets.T if targets.ndim == 2 else ()
        return any(task.has_telling_target(column, floor) for task, column in zip(self._each, columns, strict=False))

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        if not self._names:
            return {"prediction": as_lists(outputs)}
        each = zip(self._names, self._each, outputs.unbind(1), strict=True)
        return {f"prediction_{name}": task.predictions(column)["prediction"] for name, task, column in each}


def regression(target_mean: float, target_spread: float, targets: Targets | None) -> SummedTask:
    return SeveralTargets(targets) if targets else Regression(target_mean, target_spread)
