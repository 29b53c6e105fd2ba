"""What a model is asked to predict: its loss, its metrics, and its outputs in the user's terms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.common.registry import Entry
from fedsim.tasks.intervals import Estimate

Floats = NDArray[np.float64]
Sizes = NDArray[np.int64]
IGNORED = -100
"""A target that only pads a window."""
OWN = "own"
"""What a stored run calls a `Task` of the user's."""
_SCORES = "logits", "out"
"""What transformers and torchvision call them."""

LOWER_IS_BETTER = frozenset({"loss", "rmse", "mae", "perplexity", "brier"})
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
        "dice",
        "c_index",
        "iou",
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

CALIBRATION = "calibration"
"""The detailed statistic that only calibration.csv needs, and that is therefore made for no subgroup."""

Statistics = dict[str, Tensor]
"""Counts and sums in float64. Those of several clients add up to those of all their rows."""


class Targets(BaseModel):
    """Where a row has more than one value to predict."""

    shape: list[int]
    """Of one row's."""
    names: list[str] = []
    """Of each entry of a vector, or of each class of a mask or of the user's own task."""
    means: list[float] = []
    """Of each entry of a regression's vector, like `spreads`."""
    spreads: list[float] = []


class FollowUp(BaseModel):
    """Of a survival task."""

    time: str
    """The column."""
    intervals: list[float] = []
    """The end of each, under a discrete-time loss."""


REGISTRY = {
    "classification": Entry("fedsim.tasks.classification:Classification", "One of several classes for each row"),
    "regression": Entry("fedsim.tasks.regression:regression", "One number or several for each row"),
    "multilabel": Entry("fedsim.tasks.multilabel:MultiLabel", "Yes or no to each of several labels"),
    "segmentation": Entry("fedsim.tasks.segmentation:Segmentation", "A class for each pixel or voxel"),
    "survival": Entry("fedsim.tasks.survival:survival", "The time to an event, with censoring"),
    "next-character": Entry("fedsim.tasks.text:NextCharacter", "The next character of a text"),
    "generation": Entry("fedsim.tasks.text:Generation", "A response to each prompt"),
    "none": Entry("fedsim.tasks.unlabelled:Unlabelled", "Nothing to predict, for a method with its own objective"),
    OWN: Entry("fedsim.tasks.own:unloaded", "A fedsim.Task of your own"),
}


class Task:
    """The loss and the metrics of your own batches, under every strategy. Name it in `data.task`.

    `model` is your module with the weights in use, and `batch` is what your data gives. Constructor arguments become
    YAML options.

    Example:
        class Lesions(fedsim.Task):
            def loss(self, model, batch):
                return dice_loss(model(batch["image"]), batch["mask"])

            def metrics(self, model, batch):
                return {"dice": dice(model(batch["image"]), batch["mask"])}
    """

    main_metric = ""
    """The one that a table shows. By default the first of `metrics`, or else `loss`."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        """One value for each example, or their mean."""
        raise NotImplementedError("a fedsim.Task needs `loss`")

    def metrics(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """By name: one value for each example, their mean, or a torchmetrics object that you have updated.

        An example whose value is NaN is left out of that metric.
        """
        return {}

    def predict(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """The columns that `fedsim predict` writes, each with a value for each example."""
        raise NotImplementedError("the task needs a `predict(model, batch)` that returns a dict of columns")


class SummedTask(Task, ABC):
    """A task that compares outputs with targets, and whose metrics follow from sums that clients can add.

    A built-in one is given those fields of the `Preprocessor` that its constructor names.
    """

    outputs: int
    """How many values a model gives for each prediction."""
    metrics_by_label: tuple[str, ...] = ()
    """Those that rest on each class's own rows, or show how many it has. The first is always defined."""
    rare_label_note = (
        "A label has too few test rows at {sites}. Metrics by label, such as auc, leave out that label and one more "
        "there."
    )
    """What a deployment's report says of the sites that lack that first one."""
    label_smoothing: float | None = None
    """0 where `criterion` can smooth its labels. The framework then sets it to `train.label_smoothing`."""
    mixes_rows = False
    """Whether a row's loss depends on the rest of its batch. Then `criterion_and_gradient` gets a batch for each
    client along a first axis, in which a scale of 0 marks padding."""
    scores_rows_together = False
    """Whether its statistics compare the rows that are counted into them, so that each client needs its own."""

    @abstractmethod
    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        """What a model should return for `x`, if `outputs` is not that."""

    @abstractmethod
    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, from the model's outputs."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self.criterion(model(batch.x), batch.y)

    def scores_in(self, outputs: Any) -> Any:
        """The tensor that `criterion` takes, among all that a network returns."""
        if isinstance(outputs, Tensor):
            return outputs
        named = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
        if isinstance(named, Mapping) and (usual := [named[name] for name in _SCORES if name in named]):
            return usual[0]
        parts = named.values() if isinstance(named, Mapping) else named if isinstance(named, tuple | list) else ()
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len(fitting := tensors if len(tensors) == 1 else list(filter(self.could_be_scores, tensors))) != 1:
            raise TypeError(
                f"the network returns a {type(outputs).__name__}, and fedsim cannot tell which part holds the scores. "
                "Return them alone or as `logits`, or give data.task a fedsim.Task"
            )
        return fitting[0]

    def could_be_scores(self, output: Tensor) -> bool:
        """Whether one of several outputs has the form that the task needs."""
        return output.ndim > 0 and math.prod(output.shape[1:]) == self.outputs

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

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        """Likewise, the metrics that rest on only a few of those rows."""
        return ()

    def curve(self, statistics: Statistics, rows_a_step: int = 1) -> list[dict[str, Any]]:
        """The rows of curves.csv, for a task that has a threshold to choose."""
        return []

    # Only for the final model.

    def detailed(self, statistics: Statistics) -> Statistics:
        """With the further sums that `estimates` and `calibration` need, from the rows that the statistics keep."""
        return statistics

    def estimates(self, statistics: Statistics) -> dict[str, Estimate]:
        """The metrics that have a 95% interval, and those that only `detailed` statistics give."""
        return {}

    def calibration(self, statistics: Statistics, min_count: int) -> list[dict[str, Any]]:
        """The rows of calibration.csv, from `detailed` statistics."""
        return []

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[NDArray[np.bool_], int]]:
        """The sets of rows, such as each class's, that `disclosable` protects, each with the fewest that it needs."""
        return []


def is_lower_better(metric: str) -> bool:
    return not (LOWER_IS_BETTER | {"mse", "error", "std"}).isdisjoint(metric.split("_"))


def owners_of(sizes: Sizes) -> Sizes:
    return np.repeat(np.arange(len(sizes)), sizes)


# For the metrics of many clients at once, whose rows lie one client after another.


def sums_of(values: Any, sizes: Sizes) -> Floats:
    return np.asarray(np.bincount(owners_of(sizes), values, len(sizes)), np.float64)


def ratio(above: Any, below: Any) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.full(np.shape(below), np.nan), where=below > 0))
