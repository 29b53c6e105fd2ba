"""One number for each row. The model sees it standardised; metrics and predictions are in the user's units."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.tasks import Floats, Sizes, Statistics, Task, ratio, sums_of

_LEAST_VARIATION = 1e-12


class Regression(Task):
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
