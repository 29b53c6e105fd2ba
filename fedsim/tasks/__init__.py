"""What a model is asked to predict: its loss, its metrics, and its outputs in the user's terms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.common.registry import Entry

Floats = NDArray[np.float64]
Sizes = NDArray[np.int64]
IGNORED = -100
"""A target that only pads a window."""

LOWER_IS_BETTER = frozenset({"loss", "rmse", "mae", "perplexity"})
HIGHER_IS_BETTER = frozenset(
    {
        "accuracy",
        "macro_f1",
        "auc",
        "sensitivity",
        "specificity",
        "pr_auc",
        "r2",
        "rouge1",
        "rouge2",
        "rougeL",
        "token_accuracy",
    }
)
RANGES = (
    dict.fromkeys(HIGHER_IS_BETTER, (0.0, 1.0))
    | dict.fromkeys(LOWER_IS_BETTER, (0.0, math.inf))
    | {"r2": (-math.inf, 1.0), "perplexity": (1.0, math.inf)}
)
"""The least and the most that each metric can be."""
RANKING = ("auc", "pr_auc")
"""The metrics that rank rows against each other, and so need all of them scored by one model."""

Statistics = dict[str, Tensor]
"""Counts and sums in float64. Those of several clients add up to those of all their rows."""


REGISTRY = {
    "classification": Entry("fedsim.tasks.classification:Classification", "One of several classes for each row"),
    "regression": Entry("fedsim.tasks.regression:Regression", "One number for each row"),
    "next-character": Entry("fedsim.tasks.text:NextCharacter", "Each character of a text, from those before"),
    "generation": Entry("fedsim.tasks.text:Generation", "A response to each prompt"),
    "none": Entry("fedsim.tasks.unlabelled:Unlabelled", "Nothing to predict, for a method with its own objective"),
}


class Task(ABC):
    """A built-in one is given those fields of the `Preprocessor` that its constructor names."""

    outputs: int
    """How many values a model gives for each prediction."""
    main_metric: str
    metrics_by_label: tuple[str, ...] = ()
    """Those that rest on each label's own rows, or show how many it has. The first is always defined."""

    @abstractmethod
    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        """What a model should return for `x`, if `outputs` is not that."""

    @abstractmethod
    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, from the model's outputs."""

    def loss(self, model: Callable[[Tensor], Tensor], batch: Any) -> Tensor:
        """The training loss of each row of a batch. `model` has the weights being trained."""
        return self.criterion(model(batch.x), batch.y)

    def criterion_and_gradient(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of each row, and the gradient of `sum(scale * loss)` at the outputs."""
        losses = self.criterion(outputs := outputs.detach().requires_grad_(), targets)
        # Given the scale as `grad_outputs`, torch would import sympy, which takes a second.
        return losses.detach(), torch.autograd.grad(losses.dot(scale.to(losses)), outputs)[0]

    @abstractmethod
    def no_statistics(self) -> Statistics:
        """Those of no rows."""

    @abstractmethod
    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """Add some rows to the statistics."""

    @abstractmethod
    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        """Every metric that the rows define; none for no rows."""

    def metrics_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        """The metrics of several clients, whose rows lie one after another. NaN stands for an undefined one."""
        found: dict[str, Floats] = {}
        for index, own in enumerate(zip(outputs.split(sizes.tolist()), targets.split(sizes.tolist()), strict=True)):
            if sizes[index]:
                self.count(*own, statistics := self.no_statistics())
                for name, value in self.metrics_from(statistics).items():
                    if name not in found:
                        found[name] = np.full(len(sizes), np.nan)
                    found[name][index] = value
        return found

    @abstractmethod
    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """The columns that `fedsim predict` writes."""

    def has_telling_target(self, targets: Tensor, floor: Floor) -> bool:
        """Whether even sums over all these rows would give the target of a few of them away."""
        return False

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        """What a site may send of its statistics, given that it has enough rows in all."""
        return statistics

    def curve(self, statistics: Statistics, rows_a_step: int = 1) -> list[dict[str, Any]]:
        """The rows of curves.csv, for a task that has a threshold to choose."""
        return []


def owners_of(sizes: Sizes) -> Sizes:
    return np.repeat(np.arange(len(sizes)), sizes)


# For the metrics of many clients at once, whose rows lie one client after another.


def sums_of(values: Any, sizes: Sizes) -> Floats:
    return np.asarray(np.bincount(owners_of(sizes), values, len(sizes)), np.float64)


def ratio(above: Any, below: Any) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.full(np.shape(below), np.nan), where=below > 0))
