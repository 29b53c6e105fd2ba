"""The metrics of the global model, and of each client on its own rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.csv_text import Columns
from fedsim.common.errors import CODE_FAILURES, RunError, describe
from fedsim.common.floor import MAX_SITES
from fedsim.common.parts import WEIGHTS, copy_parts
from fedsim.core import hooks
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import RESERVED_METRICS, Metrics, Op, Request, Round, Send, as_metric
from fedsim.core.scores import METRICS, PREFIXES, STATISTICS, VALIDATION, Scores, expected_metrics
from fedsim.core.strategy import Strategy
from fedsim.data.federated import SPLITS, FederatedData, Partition
from fedsim.engine.unseen import send_to_unseen
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.joint_scoring import ClientMetrics
from fedsim.runtimes.runtime import Runtime
from fedsim.tasks import HIGHER_IS_BETTER, LOWER_IS_BETTER, RANKING, Statistics
from fedsim.tasks.within_sites import WITHIN_SITE, WITHIN_SITE_METRICS, within_sites
from fedsim.transforms.transform import Transform

UNSEEN = "unseen_"
_HELD_OUT = "test", "validation"
_LOSSES = tuple(f"{prefix}loss" for prefix in PREFIXES)
_ASKED_AT_ONCE = 20_000
_ROUNDING = 1e-4
"""By this share, one model's loss on the same rows may differ when they are scored in other batches."""


@dataclass(frozen=True)
class Evaluation:
    headline: Metrics
    """The global model's metrics on the whole test set or, for a personalised method, the means over clients."""
    over_clients: Metrics = field(default_factory=dict)
    """`client_NAME`, `row_NAME`, `worst_client_NAME`, `client_NAME_std` and `within_site_NAME`."""
    clients: Columns = field(default_factory=dict)
    """The columns of clients.csv."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    """The rows of curves.csv."""
    measured: dict[str, Metrics] = field(default_factory=dict)
    """What each client's `measure` gave."""
    test_statistics: Statistics | None = None
    """The global model's, where the test rows are at hand. They give the exact curve and calibration."""


def evaluate(
    federation: Federation, runtime: Runtime, round: Round, each_client: bool, known: Evaluation | None = None
) -> Evaluation:
    """`known` is an evaluation of the same round without `each_client`, whose work need not be done again."""
    known = known or _evaluate_whole(federation, runtime, round)
    if not each_client and not federation.spec.personalised:
        return known
    headline, task = known.headline, federation.client.model.task
    plan = partial(hooks.plan_evaluation, federation.strategy, round, Op.EVALUATE, expected_metrics(task))
    metrics = runtime.score_together(round) or _ask_clients(federation, runtime.send, plan)
    over_clients = _summaries(federation, metrics)
    if metrics.counted == metrics.clients:
        over_clients |= _exact_ranking(federation.data, headline, over_clients)
    over_clients |= _within_sites(federation, metrics, over_clients)
    curve = task.curve(known.test_statistics) if known.test_statistics else []
    if not known.test_statistics and metrics.are_the_tasks_own:
        curve = task.curve(metrics.statistics, runtime.min_count or 1)
    if federation.spec.personalised:
        means = {name: over_clients[f"client_{name}"] for name in metrics.columns if name not in RESERVED_METRICS}
        headline = means | headline
    for client, measured in known.measured.items():
        metrics.enter(round.index_of(client), measured)
    clients = _client_table(federation, runtime, round, metrics)
    return Evaluation(headline, over_clients, clients, curve, test_statistics=known.test_statistics)


def _evaluate_whole(federation: Federation, runtime: Runtime, round: Round) -> Evaluation:
    whole = Evaluation({})
    if round.weights and not federation.spec.personalised:
        whole = score_globally(federation, runtime, round)
        if federation.client.model.task.mixes_rows and _simulates_sites(federation):
            # Real sites compare only their own rows, and this loss chooses the model that a run keeps.
            by_site = _score_at_clients(federation, runtime, round).headline
            whole.headline.update({name: by_site[name] for name in _LOSSES if name in by_site})
    if federation.unseen:
        whole = replace(
            whole, headline=whole.headline | _unseen_metrics(federation, federation.unseen.partition, round)
        )
    if "measure" not in federation.spec.client_hooks:
        return whole
    expected = expected_metrics(federation.client.model.task)
    request = hooks.plan_evaluation(federation.strategy, round, Op.MEASURE, expected)
    replies = request.collect(runtime.send(request), quorum=1)
    measured = {client: own for client in round.clients if (own := replies.each[METRICS].get(client))}
    if not measured:  # real sites may withhold theirs
        return whole
    try:
        combined = federation.client.combine(
            {c: {name: math.nan if v is None else v for name, v in own.items()} for c, own in measured.items()}
        )
        added = {name: as_metric(value) for name, value in combined.items() if name not in RESERVED_METRICS}
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: combining the clients' metrics failed: {describe(error)}") from error
    return replace(whole, headline=whole.headline | added, measured=measured)


def _unseen_metrics(federation: Federation, unseen: Partition, round: Round) -> Metrics:
    """As the headline is for the other clients: over all their test rows or, if personalised, a mean over them."""
    client = federation.client
    if not federation.spec.personalised:
        with hooks.calling(client, "score", round):
            scores = client.score(copy_parts({WEIGHTS: round.weights})[WEIGHTS], unseen.dataset.test)
        return {UNSEEN + name: as_metric(value) for name, value in scores.items()}
    plan = partial(hooks.plan_evaluation, federation.strategy, round, Op.EVALUATE, expected_metrics(client.model.task))
    newcomers = replace(federation, data=unseen)
    metrics = _ask_clients(newcomers, partial(send_to_unseen, federation), plan)
    found = _summaries(newcomers, metrics)
    means = {UNSEEN + name: found[f"client_{name}"] for name in metrics.columns}
    return means | {f"row_{UNSEEN}{name}": found[f"row_{name}"] for name in metrics.columns}


def _ask_clients(federation: Federation, send: Send, plan: Callable[[Sequence[str]], Request]) -> ClientMetrics:
    clients, total = federation.data.clients, PartialAggregate()
    metrics = ClientMetrics(len(clients), {})
    requests = math.ceil(len(clients) / _ASKED_AT_ONCE)
    for first, end in pairwise(len(clients) * index // requests for index in range(requests + 1)):
        request = plan(clients[first:end])
        replies = request.collect(send(request), quorum=1)
        for number, client in enumerate(clients[first:end], first):
            metrics.enter(number, replies.each[METRICS].get(client, {}))
        metrics.counted += len(replies.examples)
        total.add(PartialAggregate(sums=replies.sums))
    metrics.statistics = total.sums[STATISTICS]
    return metrics


def _summaries(federation: Federation, metrics: ClientMetrics) -> Metrics:
    task, sizes = federation.client.model.task, federation.data.sizes
    over_clients: Metrics = {}
    for name, column in metrics.columns.items():
        has_it, rows = ~np.isnan(column), sizes["validation" if name.startswith(VALIDATION) else "test"]
        over_clients |= _over_clients(name, column[has_it], rows[has_it])

    if metrics.are_the_tasks_own:
        for prefix in PREFIXES:
            pooled = task.metrics_from({name: metrics.statistics[prefix + name] for name in task.no_statistics()})
            if federation.spec.personalised:  # the scores of different models have no common order
                pooled = {name: value for name, value in pooled.items() if name not in RANKING}
            over_clients |= {f"row_{prefix}{name}": as_metric(value) for name, value in pooled.items()}
    return over_clients


def _exact_ranking(data: FederatedData, headline: Metrics, over_clients: Metrics) -> Metrics:
    """Summed histograms only estimate an AUC. If the clients scored the rows as the global model did, it has theirs."""
    exact: Metrics = {}
    for prefix, split in zip(PREFIXES, _HELD_OUT, strict=True):
        if data.splits and data.sizes[split].sum() < len(data.splits[SPLITS.index(split)]):  # some are no client's
            continue
        whole, summed = headline.get(f"{prefix}loss"), over_clients.get(f"row_{prefix}loss")
        if whole is not None and summed is not None and math.isclose(whole, summed, rel_tol=_ROUNDING):
            exact |= {f"row_{prefix}{name}": headline[prefix + name] for name in RANKING if prefix + name in headline}
    return {name: value for name, value in exact.items() if name in over_clients}


def _within_sites(federation: Federation, metrics: ClientMetrics, over_clients: Metrics) -> Metrics:
    """A metric that only the pooled rows define is None, as when each site has one label."""
    if len(federation.data.clients) < 2 or federation.settings.partition.name != "site":
        return {}
    found: dict[str, float] = {}
    for prefix, split in zip(PREFIXES, _HELD_OUT, strict=True):
        pooled = [prefix + name for name in WITHIN_SITE_METRICS if f"row_{prefix}{name}" in over_clients]
        found |= {WITHIN_SITE + name: math.nan for name in pooled}
        found |= within_sites(metrics.columns, federation.data.sizes[split], prefix)
    return {name: as_metric(value) for name, value in found.items()}


def score_globally(federation: Federation, runtime: Runtime, round: Round) -> Evaluation:
    """Where the runtime has no rows, the clients' test rows together are the test set."""
    try:
        scores = runtime.score(round)
        if scores is not None:
            headline = {name: as_metric(value) for name, value in scores.items() if name not in RESERVED_METRICS}
            return Evaluation(headline, test_statistics=scores.test_statistics if isinstance(scores, Scores) else None)
    except CODE_FAILURES as error:
        raise RunError(f"round {round.number}: evaluating the global model failed: {describe(error)}") from error
    return _score_at_clients(federation, runtime, round)


def _simulates_sites(federation: Federation) -> bool:
    data = federation.data
    return bool(data.splits) and federation.settings.partition.name == "site" and 1 < len(data.clients) <= MAX_SITES


def _score_at_clients(federation: Federation, runtime: Runtime, round: Round) -> Evaluation:
    def plan(clients: Sequence[str]) -> Request:
        instructions = {client: {WEIGHTS: round.weights} for client in clients}
        return Request(Op.SCORE, round, instructions, expected_metrics(federation.client.model.task))

    scoring = replace(federation, data=runtime.scored_clients(federation))
    over_clients = _summaries(scoring, _ask_clients(scoring, runtime.send, plan))
    pooled = {name.removeprefix("row_"): value for name, value in over_clients.items() if name.startswith("row_")}
    return Evaluation({name: value for name, value in pooled.items() if name not in RESERVED_METRICS})


def _over_clients(name: str, metrics: NDArray[np.float64], rows: NDArray[np.int64]) -> Metrics:
    """A value that is not finite makes all of these None: leaving that client out would flatter the result."""
    values = np.where(np.isfinite(metrics), metrics, np.nan)
    summary = {
        f"client_{name}": math.fsum(values) / len(values),
        f"row_{name}": math.fsum(values * rows) / rows.sum() if rows.any() else math.nan,
    }
    if name in HIGHER_IS_BETTER | LOWER_IS_BETTER:
        summary[f"worst_client_{name}"] = values.min() if name in HIGHER_IS_BETTER else values.max()
        summary[f"client_{name}_std"] = np.sort(values).std()
    return {key: as_metric(value) for key, value in summary.items()}


def _client_table(federation: Federation, runtime: Runtime, round: Round, metrics: ClientMetrics) -> Columns:
    settings, sizes, count = federation.settings, federation.data.sizes, metrics.clients
    table: Columns = {"client": round.clients, "train_rows": sizes["train"], "test_rows": sizes["test"]}
    if sizes["validation"].any():
        table["validation_rows"] = sizes["validation"]
    held_out = {
        "test_rows": settings.data.test != 0 or bool(settings.data.fold),
        "validation_rows": settings.data.validation > 0,
    }
    for name, is_held_out in held_out.items():
        if runtime.min_count and is_held_out and name in table:
            table[name] = [int(rows) or None for rows in table[name]]  # a site gives 0 for any number under its floor
    if settings.partition.concepts > 1:
        unseen = federation.unseen.indices if federation.unseen else np.empty(0, np.int64)
        table["concept"] = np.delete(np.arange(count + len(unseen)), unseen) % settings.partition.concepts
    described: Columns = {}
    owners: list[Strategy | Transform] = [federation.strategy, *federation.transforms]
    for owner in owners:
        for number, client in enumerate(round.clients):
            try:
                cells = dict(owner.describe(round, client))
            except CODE_FAILURES as error:
                raise RunError(f"{type(owner).__name__}.describe failed: {describe(error)}") from error
            for name, cell in cells.items():
                if name not in described:
                    own = metrics.columns.get(name)
                    described[name] = [None] * count if own is None else list(map(as_metric, own))
                described[name][number] = cell
    if not federation.data.preparation.has_rows:  # then only the clients know their sizes
        table |= {name: _counts(metrics.columns.get(name), count) for name in ("train_rows", "test_rows")}
    return table | metrics.columns | described | table


def _counts(column: NDArray[np.float64] | None, clients: int) -> list[int | None]:
    return [None] * clients if column is None else [int(rows) if np.isfinite(rows) else None for rows in column]
