"""Yes or no to each of several labels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fedsim.common.floor import Floor
from fedsim.tasks import Statistics, SummedTask, Targets
from fedsim.tasks.columns import joined_labels
from fedsim.tasks.ranking import (
    WithRows,
    add_to_histograms,
    binned_aucs,
    exact_auc,
    no_label_statistics,
    without_labels,
)


class MultiLabel(SummedTask):
    """A logit for each label. The loss and the metrics are means over the labels."""

    main_metric = "auc"

    def __init__(self, targets: Targets) -> None:
        self.outputs, self._names = len(targets.names), targets.names

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        wanted = len(x), self.outputs
        return None if outputs.shape == wanted else f"one logit for each label: shape {wanted}"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype), reduction="none").mean(dim=1)

    def no_statistics(self) -> Statistics:
        return no_label_statistics(self.outputs)

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """The statistics are laid out as those of `Classification`."""
        scores, has_it = outputs.double().nan_to_num(0), targets > 0.5
        predicted, loss = scores > 0, self.criterion(outputs.double(), targets).sum()
        hits = (predicted == has_it).double().mean(dim=1).sum()
        statistics["totals"] += torch.tensor([len(targets), hits, loss], dtype=torch.float64)
        statistics["counts"] += torch.stack([has_it, predicted, has_it & predicted]).sum(dim=1)
        if isinstance(statistics, WithRows):
            statistics.keep(scores, has_it)
        add_to_histograms(statistics, scores, has_it)

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        rows, hits, loss = statistics["totals"].tolist()
        if not rows:
            return {}
        (actual, predicted, found), histograms = statistics["counts"].numpy(), statistics["histograms"].numpy()
        metrics = {}
        if contested := np.flatnonzero(histograms.sum(axis=2).all(axis=1)).tolist():
            if isinstance(statistics, WithRows) and statistics.rows == rows:
                metrics["auc"] = np.mean([exact_auc(*scores) for scores in statistics.sorted_scores(contested)])
            else:
                metrics["auc"] = binned_aucs(histograms[contested]).mean()
        metrics |= {"accuracy": hits / rows, "loss": loss / rows}
        if (occurs := actual + predicted > 0).any():
            metrics["macro_f1"] = np.mean(2 * found[occurs] / (actual + predicted)[occurs])
        return {name: float(value) for name, value in metrics.items()}

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        is_withheld = np.asarray(floor.are_rare(statistics["histograms"].numpy().sum(axis=2)).any(axis=1))
        return without_labels(statistics, is_withheld, floor)

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        counts = torch.stack([labels > 0.5, labels <= 0.5]).sum(dim=1)
        return ("auc", "macro_f1") if floor.are_rare(counts.numpy()).any() else ()

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[NDArray[np.bool_], int]]:
        return [(rows, floor.min_count) for has_it in (targets > 0.5).numpy().T for rows in (has_it, ~has_it)]

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        chances = zip(self._names, outputs.double().sigmoid().T, strict=True)
        return {"prediction": joined_labels(self._names, outputs > 0)} | {f"p_{name}": p.numpy() for name, p in chances}
