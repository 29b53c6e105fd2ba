"""Figures that carry the sums they were computed from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from fedsim.data.rows import Rows
from fedsim.parts import Weights, map_tensors, own
from fedsim.tasks import Statistics, Task
from fedsim.tasks.grouped import Floats

if TYPE_CHECKING:
    from fedsim.base.client import Client

VALIDATION = "validation_"
PREFIXES = ("", VALIDATION)
"""Of the figures and statistics on test rows, and on validation rows."""


class Scores(dict[str, float]):
    """A mean of the clients' AUCs is not the federation's AUC, but their statistics add up to the federation's."""

    statistics: Statistics
    test_statistics: Statistics | None = None
    """Those of the test rows as the task made them, with whatever it keeps of single rows. They are never sent."""

    @classmethod
    def of(cls, task: Task, statistics: Statistics) -> "Scores":
        scores = cls(task.figures(statistics))
        scores.statistics = scores.test_statistics = statistics
        return scores


def with_validation(test: dict[str, float], validation: dict[str, float]) -> dict[str, float]:
    both = test | {VALIDATION + name: value for name, value in validation.items()}
    if not isinstance(test, Scores) or not isinstance(validation, Scores):
        return both
    scores = Scores(both)
    scores.test_statistics = test.test_statistics
    scores.statistics = test.statistics | {VALIDATION + name: value for name, value in validation.statistics.items()}
    return scores


def score_sides(
    score: Callable[[Weights, Rows], dict[str, float]], weights: Weights, test: Rows, validation: Rows
) -> dict[str, float]:
    figures = score(weights, test)
    return with_validation(figures, score(weights, validation)) if validation else figures


@torch.no_grad()
def row_losses(client: "Client", weights: Weights, rows: Rows) -> Floats:
    """The task's loss of each row, whatever loss the client trains on."""
    weights, losses = map_tensors(own, weights), torch.zeros(len(rows), dtype=torch.float64)
    for part in client.model.passes(rows.x, client.train):
        losses[part] = client.model.criterion(client.predict(weights, rows.x[part]), rows.y[part]).double()
    return losses.numpy()


def blank_statistics(task: Task) -> Weights:
    """The part of an evaluation's reply that is summed. `clients` counts those that filled it in."""
    blank = {prefix + name: zeros for prefix in PREFIXES for name, zeros in task.no_statistics().items()}
    return blank | {"clients": next(iter(blank.values())).new_zeros(())}


def statistics_part(task: Task, figures: dict[str, float]) -> Weights:
    blank = blank_statistics(task)
    if not isinstance(figures, Scores) or not all(sums.isfinite().all() for sums in figures.statistics.values()):
        return blank
    return blank | figures.statistics | {"clients": blank["clients"] + 1}
