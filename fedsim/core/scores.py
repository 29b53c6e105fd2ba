"""Metrics that carry the sums they were computed from."""

from collections.abc import Callable

from fedsim.common.parts import Weights
from fedsim.core.replies import Part
from fedsim.data.federated import Rows
from fedsim.tasks import Statistics, SummedTask

METRICS, STATISTICS = "metrics", "statistics"
"""The parts of a reply to an evaluation."""
VALIDATION = "validation_"
PREFIXES = ("", VALIDATION)
"""Of the metrics and statistics on test rows, and on validation rows."""


class Scores(dict[str, float]):
    """A dict of metrics that also carries the sums from which they were computed.

    The mean of the clients' AUCs is not the federation's AUC, but the clients' sums add up to the federation's.
    """

    statistics: Statistics
    test_statistics: Statistics | None = None
    """Those of the test rows as the task made them, with whatever it keeps of single rows. They are never sent."""

    @classmethod
    def of(cls, task: SummedTask, statistics: Statistics) -> "Scores":
        """Compute a task's metrics from its sums."""
        scores = cls(task.metrics_from(statistics))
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


def score_splits(
    score: Callable[[Weights, Rows], dict[str, float]], weights: Weights, test: Rows, validation: Rows
) -> dict[str, float]:
    metrics = score(weights, test)
    return with_validation(metrics, score(weights, validation)) if validation else metrics


def blank_statistics(task: SummedTask) -> Weights:
    """The part of an evaluation's reply that is summed. `clients` counts those that filled it in."""
    blank = {prefix + name: zeros for prefix in PREFIXES for name, zeros in task.no_statistics().items()}
    return blank | {"clients": next(iter(blank.values())).new_zeros(())}


def statistics_part(task: SummedTask, metrics: dict[str, float]) -> Weights:
    blank = blank_statistics(task)
    if not isinstance(metrics, Scores) or not all(sums.isfinite().all() for sums in metrics.statistics.values()):
        return blank
    return blank | metrics.statistics | {"clients": blank["clients"] + 1}


def expected_metrics(task: SummedTask) -> dict[str, Part]:
    """The parts of a reply to an evaluation."""
    return {METRICS: Part(), STATISTICS: Part(blank_statistics(task), "sum", weighted=False)}
