"""Rows with nothing to predict, for a method that states its own objective or trains no model."""

from typing import Any

import torch
from torch import Tensor

from fedsim.tasks import Floats, Sizes, Statistics, SummedTask


class Unlabelled(SummedTask):
    outputs = 1
    main_metric = ""

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        return None

    def scores_in(self, outputs: Any) -> Any:
        return outputs

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise ValueError("data.task is none, so the client needs a `loss` of its own")

    def no_statistics(self) -> Statistics:
        return {"rows": torch.zeros((), dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        statistics["rows"] += len(targets)

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        return {}

    def metrics_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        return {}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        columns = outputs.reshape(len(outputs), -1).T
        return {f"output_{number}": values.numpy() for number, values in enumerate(columns, start=1)}
