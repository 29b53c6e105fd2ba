"""The figures of the global model, and of each client on its own rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsim.base import hooks
from fedsim.base.scoring import PREFIXES, VALIDATION, blank_statistics, score_sides
from fedsim.engine.collecting import collect
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, RunError, describe
from fedsim.exchange.messages import FIGURES, MEASURE, SCORE_ONLY, STATISTICS, Exchange, expected_figures
from fedsim.exchange.round import RESERVED_FIGURES, Round, as_figure
from fedsim.parts import WEIGHTS, map_tensors, own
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
    measured: dict[str, Figures] = field(default_factory=dict)
    """What each client's `measure` gave."""


def evaluate(
    federation: Federation, dispatch: Dispatch, round: Round, each_client: bool, known: Evaluation | None = None
) -> Evaluation:
    """`known` is an evaluation of the same round without `each_client`, whose work need not be done again."""
    known = known or _evaluate_whole(federation, dispatch, round)
    if not each_client and not federation.is_personalised:
        return known
    headline = known.headline
    exchange = hooks.plan_evaluation(federation.strategy, round, blank_statistics(federation.client.model.task))
    by_client, over_clients, curve = _ask_clients(federation, dispatch, exchange)
    if federation.is_personalised:
        means = {name: over_clients[f"client_{name}"] for name in _names(by_client) if name not in RESERVED_FIGURES}
        headline = means | headline
    by_client = {client: figures | known.measured.get(client, {}) for client, figures in by_client.items()}
    rows = [
        _row_of(
            federation, client, by_client.get(client, {}) | hooks.describe_client(federation.strategy, round, client)
        )
        for client in round.clients
    ]
    return Evaluation(headline, over_clients, rows, curve)


def _evaluate_whole(federation: Federation, dispatch: Dispatch, round: Round) -> Evaluation:
    headline: Figures = {}
    if round.weights and not federation.is_personalised:
        is_remote = federation.partition.is_remote
        headline = _score_at_sites(federation, dispatch, round) if is_remote else _score_here(federation, round)
    if not federation.client.overrides("measure"):
        return Evaluation(headline)
    exchange = hooks.plan_evaluation(federation.strategy, round, blank_statistics(federation.client.model.task))
    exchange = replace(exchange, instructions={c: sent | {MEASURE: True} for c, sent in exchange.instructions.items()})
    tally = collect(exchange, dispatch(exchange), quorum=1)
    measured = {client: tally.each[FIGURES][client] for client in round.clients if client in tally.examples}
    try:
        combined = federation.client.combine(
            {c: {name: math.nan if v is None else v for name, v in own.items()} for c, own in measured.items()}
        )
        headline |= {name: as_figure(value) for name, value in combined.items() if name not in RESERVED_FIGURES}
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: combining the clients' figures failed: {describe(error)}") from error
    return Evaluation(headline, measured=measured)


def _ask_clients(
    federation: Federation, dispatch: Dispatch, exchange: Exchange
) -> tuple[dict[str, Figures], Figures, list[dict[str, Any]]]:
    """Each client's figures, their summaries, and the curve."""
    task, partition = federation.client.model.task, federation.partition
    tally = collect(exchange, dispatch(exchange), quorum=1)
    by_client = {client: tally.each[FIGURES][client] for client in partition.clients if client in tally.examples}
    over_clients: Figures = {}
    for name in _names(by_client):
        values = {client: figures[name] for client, figures in by_client.items() if name in figures}
        rows_of = partition.validation_rows if name.startswith(VALIDATION) else partition.test_rows
        over_clients |= _over_clients(name, list(values.values()), list(map(rows_of, values)))

    curve, sums = [], tally.sums[STATISTICS]
    if sums["clients"] == len(by_client):  # every client's figures are the task's own
        for prefix in PREFIXES:
            figures = task.figures({name: sums[prefix + name] for name in task.no_statistics()})
            over_clients |= {f"row_{prefix}{name}": as_figure(value) for name, value in figures.items()}
        curve = task.curve(sums)
    return by_client, over_clients, curve


def _names(by_client: dict[str, Figures]) -> list[str]:
    return list(dict.fromkeys(name for figures in by_client.values() for name in figures))


def _score_at_sites(federation: Federation, dispatch: Dispatch, round: Round) -> Figures:
    """The sites' test rows together are the test set."""
    instructions = {client: {WEIGHTS: round.weights, SCORE_ONLY: True} for client in round.clients}
    expected = expected_figures(blank_statistics(federation.client.model.task))
    _, over_clients, _ = _ask_clients(federation, dispatch, Exchange("evaluate", round, instructions, expected))
    pooled = {name.removeprefix("row_"): value for name, value in over_clients.items() if name.startswith("row_")}
    return {name: value for name, value in pooled.items() if name not in RESERVED_FIGURES}


def _score_here(federation: Federation, round: Round) -> Figures:
    data = federation.partition.dataset
    try:
        with keyed_globals(round.seed, "score", round=round.number):
            figures = score_sides(federation.client.score, map_tensors(own, round.weights), data.test, data.validation)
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
