"""Many clients' metrics from one pass of one model over all their rows."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.floor import MAX_SITES
from fedsim.common.parts import Weights, map_tensors, own
from fedsim.common.randomness import globals_position, keyed_globals
from fedsim.core import hooks
from fedsim.core.client import Client
from fedsim.core.round import Round
from fedsim.core.scores import VALIDATION, Scores, blank_statistics
from fedsim.data.federated import Rows, Shares
from fedsim.runtimes.federation import Federation
from fedsim.tasks.own import OwnTask

FEWEST_CLIENTS = MAX_SITES + 1
"""A deployment can have one less, and the metrics that its sites send equal its simulation's to the last digit."""
_VALUES_AT_ONCE = 2**19


@dataclass
class ClientMetrics:
    clients: int
    statistics: Weights
    """Added up over the clients, as in a reply to an evaluation."""
    counted: int = 0
    columns: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """In the order of the clients. NaN where a client lacks the metric, and infinite where it is not finite."""

    @property
    def are_the_tasks_own(self) -> bool:
        """Whether every client's metrics came with their statistics."""
        return bool(self.statistics["clients"] == self.counted)

    def column(self, name: str) -> NDArray[np.float64]:
        if name not in self.columns:
            self.columns[name] = np.full(self.clients, np.nan)
        return self.columns[name]

    def enter(self, number: int, metrics: dict[str, float | None]) -> None:
        for name, value in metrics.items():
            self.column(name)[number] = np.inf if value is None else value


class _NotTogether(Exception):
    """The clients might get other metrics on their own."""


def score_together(federation: Federation, round: Round) -> ClientMetrics | None:
    """What asking each client would give. None unless they are many, and all score one model in the usual way."""
    client, partition, spec = federation.client, federation.partition, federation.spec
    is_wanted = len(round.clients) >= FEWEST_CLIENTS and federation.settings.runtime.vectorize
    is_usual = spec.begins_as_sent and spec.client_hooks.isdisjoint({"evaluate", "score"}) and not spec.as_written
    is_plain = partition.dataset.test.held is partition.dataset.test and not isinstance(client.model.task, OwnTask)
    if not (is_wanted and is_usual and is_plain) or client.model.pretrained or client.model.task.scores_rows_together:
        return None
    metrics = ClientMetrics(len(round.clients), blank_statistics(client.model.task), len(round.clients))
    metrics.statistics["clients"] += metrics.counted
    if not client.model.names:
        return metrics
    if (weights := hooks.common_weights(federation.strategy, round)) is None:
        return None
    weights, data = map_tensors(own, weights), partition.dataset
    client.model.module.eval()
    try:
        with keyed_globals(round.seed, "score together", round=round.number), torch.no_grad():
            position = globals_position()
            _score_split(client, weights, data.test, partition.test, "", metrics)
            _score_split(client, weights, data.validation, partition.validation, VALIDATION, metrics)
            return metrics if globals_position() == position else None
    except (_NotTogether, *CODE_FAILURES):  # asking each client names the one that fails
        return None


def _score_split(
    client: Client, weights: Weights, pool: Rows, shares: Shares, prefix: str, into: ClientMetrics
) -> None:
    if not len(shares.rows):
        return
    task, sample = client.model.task, pool.take(shares.rows[:64]).x
    outputs = _outputs(client, weights, sample)
    _require_separate_rows(client, weights, sample, outputs)
    most_rows = max(_VALUES_AT_ONCE // max(sample[0].numel() // 16, outputs[0].numel()), 1)
    statistics = {name: into.statistics[prefix + name] for name in task.no_statistics()}
    for first, end in shares.runs(most_rows):
        rows = pool.take(shares.of_several(first, end))
        if not len(rows):
            continue
        if end - first == 1:  # it may have more rows than fit at once
            scores = client.score(weights, rows)
            assert isinstance(scores, Scores)
            found = {name: np.array([value]) for name, value in scores.items()}
            for name, sums in scores.statistics.items():
                statistics[name] += sums
        else:
            outputs = _outputs(client, weights, rows.x)
            task.count(outputs, rows.y, statistics)
            found = task.metrics_of_each(outputs, rows.y, shares.sizes[first:end])
        if not all(sums.isfinite().all() for sums in statistics.values()):
            raise _NotTogether
        for name, values in found.items():
            if not np.isnan(values).all():
                into.column(prefix + name)[first:end] = values


def _outputs(client: Client, weights: Weights, x: Tensor) -> Tensor:
    visit, passes = client.model.visit, client.model.passes(x, client.train)
    return torch.cat([client.predict(visit(weights), visit(x[part])).cpu() for part in passes])


def _require_separate_rows(client: Client, weights: Weights, x: Tensor, outputs: Tensor) -> None:
    """A layer that normalises over its batch even in evaluation would let one client's rows change another's."""
    half = max(len(x) // 2, 1)
    if not torch.allclose(_outputs(client, weights, x[:half]), outputs[:half], atol=1e-5 * float(outputs.abs().max())):
        raise _NotTogether
