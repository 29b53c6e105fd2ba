"""The figures of the global model, and of each client on its own rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.base import hooks
from fedsim.base.scoring import PREFIXES, VALIDATION, Scores, blank_statistics, score_sides
from fedsim.csv_text import Columns
from fedsim.data.partition import Partition
from fedsim.engine.collecting import collect
from fedsim.engine.federation import Federation
from fedsim.engine.scoring_together import ClientFigures, score_together
from fedsim.errors import CODE_FAILURES, RunError, describe
from fedsim.exchange.messages import FIGURES, MEASURE, SCORE_ONLY, STATISTICS, Exchange, expected_figures
from fedsim.exchange.round import RESERVED_FIGURES, Round, as_figure
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, map_tensors, own
from fedsim.randomness import keyed_globals
from fedsim.runtimes.sites import Dispatch
from fedsim.tasks import HIGHER_IS_BETTER, LOWER_IS_BETTER, RANKING, Statistics
from fedsim.tasks.within_sites import METRICS, WITHIN_SITE, within_sites

Figures = dict[str, float | None]

_ASKED_AT_ONCE = 20_000
_ROUNDING = 1e-4
"""By this share, one model's loss on the same rows may differ when they are scored in other batches."""


@dataclass(frozen=True)
class Evaluation:
    headline: Figures
    """The global model's figures on the whole test set or, for a personalised method, the means over clients."""
    over_clients: Figures = field(default_factory=dict)
    """`client_NAME`, `row_NAME`, `worst_client_NAME`, `client_NAME_std` and `within_site_NAME`."""
    clients: Columns = field(default_factory=dict)
    """The columns of clients.csv."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    """The rows of curves.csv."""
    measured: dict[str, Figures] = field(default_factory=dict)
    """What each client's `measure` gave."""
    test_statistics: Statistics | None = None
    """The global model's, where the test rows are at hand. They give the exact curve."""


def evaluate(
    federation: Federation, dispatch: Dispatch, round: Round, each_client: bool, known: Evaluation | None = None
) -> Evaluation:
    """`known` is an evaluation of the same round without `each_client`, whose work need not be done again."""
    known = known or _evaluate_whole(federation, dispatch, round)
    if not each_client and not federation.is_personalised:
        return known
    headline, blank = known.headline, blank_statistics(federation.client.model.task)
    figures = score_together(federation, round) or _ask_clients(
        federation, dispatch, partial(hooks.plan_evaluation, federation.strategy, round, blank)
    )
    over_clients = _summaries(federation, figures)
    if figures.counted == figures.clients:
        over_clients |= _exact_ranking(federation.partition, headline, over_clients)
    over_clients |= _within_sites(federation, figures, over_clients)
    curve = _curve(federation, figures, known.test_statistics)
    if federation.is_personalised:
        means = {name: over_clients[f"client_{name}"] for name in figures.columns if name not in RESERVED_FIGURES}
        headline = means | headline
    for client, measured in known.measured.items():
        figures.enter(round.place_of(client), measured)
    return Evaluation(headline, over_clients, _client_table(federation, round, figures), curve)


def _evaluate_whole(federation: Federation, dispatch: Dispatch, round: Round) -> Evaluation:
    whole = Evaluation({})
    if round.weights and not federation.is_personalised:
        is_remote = federation.partition.is_remote
        whole = score_at_sites(federation, dispatch, round) if is_remote else _score_here(federation, round)
    if not federation.client.overrides("measure"):
        return whole
    exchange = hooks.plan_evaluation(federation.strategy, round, blank_statistics(federation.client.model.task))
    exchange = replace(exchange, instructions={c: sent | {MEASURE: True} for c, sent in exchange.instructions.items()})
    tally = collect(exchange, dispatch(exchange), quorum=1)
    measured = {client: own for client in round.clients if (own := tally.each[FIGURES].get(client))}
    if not measured:  # real sites may withhold theirs
        return whole
    try:
        combined = federation.client.combine(
            {c: {name: math.nan if v is None else v for name, v in own.items()} for c, own in measured.items()}
        )
        added = {name: as_figure(value) for name, value in combined.items() if name not in RESERVED_FIGURES}
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: combining the clients' figures failed: {describe(error)}") from error
    return replace(whole, headline=whole.headline | added, measured=measured)


def _ask_clients(
    federation: Federation, dispatch: Dispatch, plan: Callable[[Sequence[str]], Exchange]
) -> ClientFigures:
    clients, total = federation.partition.clients, Tally()
    figures = ClientFigures(len(clients), {})
    exchanges = math.ceil(len(clients) / _ASKED_AT_ONCE)
    for first, end in pairwise(len(clients) * place // exchanges for place in range(exchanges + 1)):
        exchange = plan(clients[first:end])
        tally = collect(exchange, dispatch(exchange), quorum=1)
        for number, client in enumerate(clients[first:end], first):
            figures.enter(number, tally.each[FIGURES].get(client, {}))
        figures.counted += len(tally.examples)
        total.add(Tally(sums=tally.sums))
    figures.statistics = total.sums[STATISTICS]
    return figures


def _summaries(federation: Federation, figures: ClientFigures) -> Figures:
    task, partition = federation.client.model.task, federation.partition
    over_clients: Figures = {}
    for name, column in figures.columns.items():
        has_it, side = ~np.isnan(column), partition.validation if name.startswith(VALIDATION) else partition.test
        over_clients |= _over_clients(name, column[has_it], side.sizes[has_it])

    if figures.are_the_tasks_own:
        for prefix in PREFIXES:
            pooled = task.figures({name: figures.statistics[prefix + name] for name in task.no_statistics()})
            if federation.is_personalised:  # the scores of different models have no common order
                pooled = {name: value for name, value in pooled.items() if name not in RANKING}
            over_clients |= {f"row_{prefix}{name}": as_figure(value) for name, value in pooled.items()}
    return over_clients


def _exact_ranking(partition: Partition, headline: Figures, over_clients: Figures) -> Figures:
    """Summed histograms only estimate an AUC. If the clients scored the rows as the global model did, it has theirs."""
    exact: Figures = {}
    for prefix, split in zip(PREFIXES, (partition.test, partition.validation), strict=True):
        if len(split.rows) < len(split.owners):  # some rows are no client's
            continue
        whole, summed = headline.get(f"{prefix}loss"), over_clients.get(f"row_{prefix}loss")
        if whole is not None and summed is not None and math.isclose(whole, summed, rel_tol=_ROUNDING):
            exact |= {f"row_{prefix}{name}": headline[prefix + name] for name in RANKING if prefix + name in headline}
    return {name: value for name, value in exact.items() if name in over_clients}


def _within_sites(federation: Federation, figures: ClientFigures, over_clients: Figures) -> Figures:
    """A metric that only the pooled rows define is None, as when each site has one label."""
    partition = federation.partition
    if len(partition.clients) < 2 or federation.settings.partition.name != "site":
        return {}
    found: dict[str, float] = {}
    for prefix, split in zip(PREFIXES, (partition.test, partition.validation), strict=True):
        found |= {WITHIN_SITE + prefix + name: math.nan for name in METRICS if f"row_{prefix}{name}" in over_clients}
        found |= within_sites(figures.columns, split.sizes, prefix)
    return {name: as_figure(value) for name, value in found.items()}


def _curve(federation: Federation, figures: ClientFigures, whole: Statistics | None) -> list[dict[str, Any]]:
    task = federation.client.model.task
    if whole is not None:
        return task.curve(whole)
    rows_a_step = federation.settings.min_count if federation.partition.is_remote else 1
    return task.curve(figures.statistics, rows_a_step) if figures.are_the_tasks_own else []


def score_at_sites(federation: Federation, dispatch: Dispatch, round: Round) -> Evaluation:
    """The sites' test rows together are the test set."""
    expected = expected_figures(blank_statistics(federation.client.model.task))

    def plan(clients: Sequence[str]) -> Exchange:
        instructions = {client: {WEIGHTS: round.weights, SCORE_ONLY: True} for client in clients}
        return Exchange("evaluate", round, instructions, expected)

    over_clients = _summaries(federation, _ask_clients(federation, dispatch, plan))
    pooled = {name.removeprefix("row_"): value for name, value in over_clients.items() if name.startswith("row_")}
    return Evaluation({name: value for name, value in pooled.items() if name not in RESERVED_FIGURES})


def _score_here(federation: Federation, round: Round) -> Evaluation:
    data = federation.partition.dataset
    try:
        with keyed_globals(round.seed, "score", round=round.number):
            figures = score_sides(federation.client.score, map_tensors(own, round.weights), data.test, data.validation)
        headline = {name: as_figure(value) for name, value in figures.items() if name not in RESERVED_FIGURES}
        return Evaluation(headline, test_statistics=figures.test_statistics if isinstance(figures, Scores) else None)
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: scoring the global model failed: {describe(error)}") from error


def _over_clients(name: str, figures: NDArray[np.float64], rows: NDArray[np.int64]) -> Figures:
    """A value that is not finite makes all of these None: leaving that client out would flatter the result."""
    values = np.where(np.isfinite(figures), figures, np.nan)
    summary = {
        f"client_{name}": math.fsum(values) / len(values),
        f"row_{name}": math.fsum(values * rows) / rows.sum() if rows.any() else math.nan,
    }
    if name in HIGHER_IS_BETTER | LOWER_IS_BETTER:
        summary[f"worst_client_{name}"] = values.min() if name in HIGHER_IS_BETTER else values.max()
        summary[f"client_{name}_std"] = np.sort(values).std()
    return {key: as_figure(value) for key, value in summary.items()}


def _client_table(federation: Federation, round: Round, figures: ClientFigures) -> Columns:
    partition, concepts, count = federation.partition, federation.settings.partition.concepts, figures.clients
    table: Columns = {
        "client": partition.clients,
        "train_rows": partition.train.sizes,
        "test_rows": partition.test.sizes,
    }
    if partition.validation.sizes.any():
        table["validation_rows"] = partition.validation.sizes
    data = federation.settings.data
    for name, is_held_out in {"test_rows": data.test != 0, "validation_rows": data.validation > 0}.items():
        if partition.is_remote and is_held_out and name in table:
            table[name] = [int(rows) or None for rows in table[name]]  # a site gives 0 for any number under its floor
    if concepts > 1:
        table["concept"] = np.arange(count) % concepts
    described: Columns = {}
    for number, client in enumerate(round.clients):
        for name, cell in hooks.describe_client(federation.strategy, round, client).items():
            if name not in described:
                own = figures.columns.get(name)
                described[name] = [None] * count if own is None else list(map(as_figure, own))
            described[name][number] = cell
    return table | figures.columns | described | table
