"""Numbers for each row. The model sees them standardised; metrics and predictions are in the user's units."""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.tasks import Floats, Sizes, Statistics, SummedTask, Targets, ratio, sums_of

_LEAST_VARIATION = 1e-12
_NAMED_AT_MOST = 10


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
        return {"sums": torch.zeros(5, dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        statistics["sums"] += _terms(outputs, targets).sum(dim=1)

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

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        return {"prediction": (outputs.double().flatten() * self._spread + self._mean).numpy()}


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
            return {"prediction": outputs.tolist()}
        values = outputs.double().numpy() * self._spreads + self._means
        return {f"prediction_{name}": column for name, column in zip(self._names, values.T, strict=True)}


def regression(target_mean: float, target_spread: float, targets: Targets | None) -> SummedTask:
    return SeveralTargets(targets) if targets else Regression(target_mean, target_spread)
