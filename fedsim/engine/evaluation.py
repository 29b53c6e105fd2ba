"""The figures of the global model, and of each client on its own rows."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim.base import hooks
from fedsim.base.scoring import PREFIXES, VALIDATION, blank_statistics, with_validation
from fedsim.engine.collecting import collect
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, RunError, describe
from fedsim.exchange.messages import FIGURES, STATISTICS
from fedsim.exchange.round import RESERVED_FIGURES, Round, as_figure
from fedsim.parts import map_tensors, own
from fedsim.randomness import keyed_globals
from fedsim.runtimes.sites import Dispatch
from fedsim.tasks import HIGHER_IS_BETTER, LOWER_IS_BETTER

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Evaluation:
    headline: Figures
    """The global model's figures on the whole test set or, for a personalised method, the means over clients."""
    over_clients: Figures = field(default_factory=dict)
    """`client_NAME`, `row_NAME`, `worst_client_NAME` and `client_NAME_std`."""
    clients: list[dict[str, Any]] = field(default_factory=list)
    """The rows of clients.csv."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    """The rows of curves.csv."""


def evaluate(federation: Federation, dispatch: Dispatch, round: Round, each_client: bool) -> Evaluation:
    task, partition = federation.client.model.task, federation.partition
    headline = {} if federation.is_personalised or partition.is_remote else _score_global_model(federation, round)
    is_global = not federation.is_personalised
    if is_global and not each_client and not (partition.is_remote and round.weights):
        return Evaluation(headline)
    exchange = hooks.plan_evaluation(federation.strategy, round, blank_statistics(task))
    tally = collect(exchange, dispatch(exchange), quorum=1)
    by_client: dict[str, Figures] = tally.each[FIGURES]
    over_clients: Figures = {}
    for name in dict.fromkeys(name for client in round.clients for name in by_client.get(client, ())):
        values = {client: figures[name] for client, figures in by_client.items() if name in figures}
        rows_of = partition.validation_rows if name.startswith(VALIDATION) else partition.test_rows
        over_clients |= _over_clients(name, list(values.values()), list(map(rows_of, values)))
        if federation.is_personalised and name not in RESERVED_FIGURES:
            headline[name] = over_clients[f"client_{name}"]

    curve, sums = [], tally.sums[STATISTICS]
    if sums["clients"] == len(by_client):  # every client's figures are the task's own
        for prefix in PREFIXES:
            figures = task.figures({name: sums[prefix + name] for name in task.no_statistics()})
            over_clients |= {f"row_{prefix}{name}": as_figure(value) for name, value in figures.items()}
        curve = task.curve(sums)
    if is_global and partition.is_remote and round.weights:  # the sites' test rows together are the test set
        pooled = {name.removeprefix("row_"): value for name, value in over_clients.items() if name.startswith("row_")}
        headline = {name: value for name, value in pooled.items() if name not in RESERVED_FIGURES}
        if not each_client:
            return Evaluation(headline)
    rows = [
        _row_of(
            federation, client, by_client.get(client, {}) | hooks.describe_client(federation.strategy, round, client)
        )
        for client in round.clients
    ]
    return Evaluation(headline, over_clients, rows, curve)


def _score_global_model(federation: Federation, round: Round) -> Figures:
    if not round.weights:
        return {}
    data, score = federation.partition.dataset, federation.client.score
    try:
        with keyed_globals(round.seed, "score", round=round.number):
            weights = map_tensors(own, round.weights)
            figures = with_validation(
                score(weights, data.test), score(weights, data.validation) if data.validation else {}
            )
        return {name: as_figure(value) for name, value in figures.items() if name not in RESERVED_FIGURES}
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: scoring the global model failed: {describe(error)}") from error


def _over_clients(name: str, figures: list[float | None], rows: list[int]) -> Figures:
    """A value that is not finite makes all of these None: leaving that client out would flatter the result."""
    values = np.array(figures, float)
    summary = {
        f"client_{name}": math.fsum(values) / len(values),
        f"row_{name}": math.fsum(values * rows) / sum(rows) if any(rows) else math.nan,
    }
    if name in HIGHER_IS_BETTER | LOWER_IS_BETTER:
        summary[f"worst_client_{name}"] = values.min() if name in HIGHER_IS_BETTER else values.max()
        summary[f"client_{name}_std"] = np.sort(values).std()
    return {key: as_figure(value) for key, value in summary.items()}


def _row_of(federation: Federation, client: str, figures: dict[str, Any]) -> dict[str, Any]:
    partition, concepts = federation.partition, federation.settings.partition.concepts
    row = {"client": client, "train_rows": partition.train_rows(client), "test_rows": partition.test_rows(client)}
    if partition.validation.sizes.any():
        row["validation_rows"] = partition.validation_rows(client)
    if concepts > 1:
        row["concept"] = partition.clients.numbers[client] % concepts
    return row | figures | row
