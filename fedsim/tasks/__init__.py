"""What a model is asked to predict: its loss, its metrics, and its predictions in the user's labels and units."""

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
"""The target of a padding position, which no loss or metric counts. It is torch's usual `ignore_index`."""
OWN = "own"
"""The name under which a stored run records a user's own `Task`."""
_SCORES = "logits", "out"
"""The names that transformers and torchvision give a network's scores."""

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
"""The lowest and the highest possible value of each metric."""
RANKING = ("auc", "pr_auc")
"""The metrics that rank rows against each other, and so need all of them scored by one model."""

CALIBRATION = "calibration"
"""The detailed statistic that only calibration.csv needs, and that is therefore made for no subgroup."""

Statistics = dict[str, Tensor]
"""Counts and sums in float64. Adding several clients' statistics gives the statistics of all their rows."""


class Targets(BaseModel):
    """A description of the targets, where a row has more than one value to predict."""

    shape: list[int]
    """The shape of one row's targets."""
    names: list[str] = []
    """The name of each entry of a vector, or of each class of a mask or of the user's own task."""
    means: list[float] = []
    """The mean of each entry of a regression's vector. `spreads` has the standard deviations."""
    spreads: list[float] = []


class FollowUp(BaseModel):
    """The follow-up of a survival task."""

    time: str
    """The name of the column of times."""
    intervals: list[float] = []
    """The end of each interval, under a discrete-time loss."""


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
    """Your own loss and metrics, which work under every strategy.

    Subclass it, define `loss`, and name the class in `data.task`. In each method, `model` is your module with the
    current weights, and `batch` is what your data gives. The arguments of your constructor become YAML options.

    Attributes:
        main_metric: The metric that tables and reports show first. Default: the first of `metrics`, or else `loss`.

    Examples:
        >>> import torch
        >>> import fedsim
        >>> class AbsoluteError(fedsim.Task):
        ...     def loss(self, model, batch):
        ...         x, y = batch
        ...         return (model(x) - y).abs()
        ...
        ...     def metrics(self, model, batch):
        ...         return {"within_1": self.loss(model, batch) < 1}
        >>> batch = torch.tensor([1.0, 5.0]), torch.tensor([1.5, 2.0])
        >>> AbsoluteError().loss(torch.nn.Identity(), batch).tolist()
        [0.5, 3.0]
    """

    main_metric = ""

    def loss(self, model: Any, batch: Any) -> Tensor:
        """Compute the training loss of a batch.

        Args:
            model: Your module, with the current weights.
            batch: A batch as your data gives it. For a table or arrays it is the named tuple `(x, y)`.

        Returns:
            A tensor with one value for each example, or their mean.
        """
        raise NotImplementedError("a fedsim.Task needs `loss`")

    def metrics(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Compute the evaluation metrics of a batch.

        Args:
            model: Your module, with the weights to evaluate.
            batch: A batch of validation or test examples.

        Returns:
            For each metric's name: one value for each example, their mean, or a torchmetrics object that you have
            updated. An example whose value is NaN is left out of that metric.
        """
        return {}

    def predict(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Compute the columns that `fedsim predict` writes. Without any, it writes the module's output.

        Args:
            model: Your module, with the trained weights.
            batch: A batch of new examples, as their Dataset gives them. It may have no targets.

        Returns:
            For each column's name, one value for each example.
        """
        return {}


class SummedTask(Task, ABC):
    """A task that compares outputs with targets, and computes its metrics from sums that clients can add up.

    All built-in tasks are of this kind. Summed statistics give exact metrics over all clients without moving any row. A
    subclass sets `outputs`, and defines `misfit`, `criterion`, `no_statistics`, `count`, `metrics_from` and
    `predictions`. A built-in task's constructor receives the fields of the `Preprocessor` that it names.

    Attributes:
        outputs: How many values the model returns for each prediction.
        metrics_by_label: The metrics that depend on each class's own rows, or reveal how many it has. The first must
            always be defined.
        rare_label_note: What a deployment's report says about the sites that withhold that first metric.
        label_smoothing: Set it to 0 if `criterion` can smooth labels. fedsim then sets it to `train.label_smoothing`.
        mixes_rows: Whether a row's loss depends on the rest of its batch. If so, `criterion_and_gradient` gets a batch
            for each client along a first axis, and a scale of 0 marks padding.
        scores_rows_together: Whether the statistics compare rows with each other, so that each client must be counted
            separately.
    """

    outputs: int
    metrics_by_label: tuple[str, ...] = ()
    rare_label_note = (
        "A label has too few test rows at {sites}. Metrics by label, such as auc, leave out that label and one more "
        "there."
    )
    label_smoothing: float | None = None
    mixes_rows = False
    scores_rows_together = False

    @abstractmethod
    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        """Check the shape of a model's outputs.

        Args:
            outputs: What the model returned for `x`.
            x: A batch of inputs.

        Returns:
            None if the outputs fit. Otherwise what the model should return, in words for an error message.
        """

    @abstractmethod
    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            outputs: The model's outputs, with the rows on the first axis.
            targets: The targets of the same rows.

        Returns:
            One loss for each row.
        """

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self.criterion(model(batch.x), batch.y)

    def scores_in(self, outputs: Any) -> Any:
        """Pick the tensor that `criterion` takes from a network's output, which may be a tuple or a dict.

        Raises:
            TypeError: If it is not clear which part holds the scores.
        """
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
        """Say whether one of a network's several outputs has the shape that the task needs."""
        return output.ndim > 0 and math.prod(output.shape[1:]) == self.outputs

    def criterion_and_gradient(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the losses and their gradient, for batched training. Override it only to make it faster.

        Args:
            outputs: The model's outputs.
            targets: The targets of the same rows.
            scale: The weight of each row's loss.

        Returns:
            The loss of each row, and the gradient of `sum(scale * loss)` with respect to `outputs`.
        """
        losses = self.criterion(outputs := outputs.detach().requires_grad_(), targets)
        # Given the scale as `grad_outputs`, torch would import sympy, which takes a second.
        return losses.detach(), torch.autograd.grad(losses.dot(scale.to(losses)), outputs)[0]

    @abstractmethod
    def no_statistics(self) -> Statistics:
        """Make the statistics of no rows: a dict of float64 tensors of zeros."""

    @abstractmethod
    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """Add a batch to the statistics.

        Args:
            outputs: The model's outputs.
            targets: The targets of the same rows.
            statistics: The sums so far, which this changes in place.
        """

    @abstractmethod
    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        """Compute the metrics from the statistics of one client, or from the sum over several.

        Returns:
            Each metric that these rows define. For no rows it is empty.
        """

    def metrics_of_each(self, outputs: Tensor, targets: Tensor, sizes: Sizes) -> dict[str, Floats]:
        """Compute the metrics of many clients in one pass.

        Args:
            outputs: The outputs for all their rows, one client after another.
            targets: The targets, in the same order.
            sizes: Each client's number of rows.

        Returns:
            For each metric, an array with one value for each client. NaN stands for an undefined value.
        """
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
        """Turn a batch of outputs into the columns that `fedsim predict` writes, by name."""

    def has_telling_target(self, targets: Tensor, floor: Floor) -> bool:
        """Say whether even sums over all these rows would reveal the targets of a few of them."""
        return False

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        """Reduce the statistics of a site with enough rows to what the disclosure floor lets it send."""
        return statistics

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        """Name the metrics that a site must withhold, because they depend on too few of its rows."""
        return ()

    def curve(self, statistics: Statistics, rows_a_step: int = 1) -> list[dict[str, Any]]:
        """Make the rows of curves.csv, with at least `rows_a_step` test rows between two thresholds."""
        return []

    # Only for the final model.

    def detailed(self, statistics: Statistics) -> Statistics:
        """Add the further sums that `estimates` and `calibration` need."""
        return statistics

    def estimates(self, statistics: Statistics) -> dict[str, Estimate]:
        """Compute the metrics that have a 95% interval, and those that need `detailed` statistics."""
        return {}

    def calibration(self, statistics: Statistics, min_count: int) -> list[dict[str, Any]]:
        """Make the rows of calibration.csv from `detailed` statistics, with `min_count` rows or more in a bin."""
        return []

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[NDArray[np.bool_], int]]:
        """List the sets of rows that `disclosable` protects, such as each class, with the minimum size of each."""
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
