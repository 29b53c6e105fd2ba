"""The model of a regression: a coefficient for each column of numbers and for each category."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim import Model, SettingError, Weights
from fedsim.toolkit.data import Feature


class Input(NamedTuple):
    """A column of numbers, or one category of a column."""

    column: int
    level: int | None


def inputs_of(features: Sequence[Feature]) -> list[Input]:
    return [
        Input(column, level)
        for column, feature in enumerate(features)
        for level in (range(len(feature.categories)) if feature.kind == "categorical" else [None])
    ]


class LinearModel(Model):
    """A linear model with weights in the user's units. A missing value counts as the mean of the fitted rows."""

    def init(self) -> Weights:
        if self.preparation.shape != [len(self.preparation.features)]:
            raise SettingError("data.source", "a regression needs a table's own columns. Name one, such as a CSV.")
        if (follow_up := self.preparation.follow_up) and follow_up.intervals:
            raise SettingError(
                "data.intervals",
                "a Cox model has no time intervals, which DP-SGD also needs. Remove them or, for survival "
                "probabilities, train a model with a strategy such as fedavg.",
            )
        if self.preparation.task == "own":
            raise SettingError("data.task", "a regression has its own loss, so yours would not be used. Remove it.")
        if self.preparation.targets and not follow_up:
            raise SettingError("data.label", "a regression predicts one column. Name only one.")
        if (classes := len(self.preparation.classes)) > 2:
            problem = f"it has {classes} classes, and a logistic regression takes two. Merge them with data.labels."
            raise SettingError("data.label", problem)
        self.inputs = inputs_of(self.preparation.features)
        self._columns = torch.tensor([each.column for each in self.inputs], dtype=torch.int64)
        self._levels = torch.tensor([-1 if each.level is None else each.level for each in self.inputs])
        # `exposures` marks the input whose logarithm is an offset. `log_link` is 1 for a Poisson regression.
        weights = {name: torch.zeros(len(self.inputs)) for name in ("coefficients", "means", "exposures")}
        return weights | {"intercept": torch.zeros(()), "log_link": torch.zeros(())}

    def expand(self, x: Tensor) -> Tensor:
        """A value for each of `inputs`, which is NaN for a missing value and for a category that has no name."""
        values, is_level = x[:, self._columns], self._levels >= 0
        is_gap = values.isnan() | (is_level & (values < 0))
        return torch.where(is_gap, torch.nan, torch.where(is_level, (values == self._levels).to(x.dtype), values))

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        values = self.expand(x)
        values = torch.where(values.isnan(), weights["means"], values)
        offset = torch.where(weights["exposures"] > 0, values.clamp(min=0), 1).log().sum(dim=1, keepdim=True)
        linear = weights["intercept"] + values @ weights["coefficients"][:, None] + offset
        if self.preparation.task != "classification":
            return torch.where(weights["log_link"] > 0, linear.exp(), linear)
        scores = [torch.zeros_like(linear), linear]
        return torch.cat(scores if self.preparation.positive else scores[::-1], dim=1)
