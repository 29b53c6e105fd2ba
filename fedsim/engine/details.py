"""What a report needs and the other files do not hold: who has which labels, and the method's own exhibits."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedsim.csv_text import Columns
from fedsim.data.partition import Partition
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, describe
from fedsim.exchange.round import Round
from fedsim.exhibits import Exhibit, Note, stored
from fedsim.parts import copy_parts
from fedsim.runtimes.conduct import outside_training
from fedsim.runtimes.sites import Sites

logger = logging.getLogger("fedsim")

_CLIENTS_AT_MOST = 60
_EXHIBITORS_AT_MOST = 4
_LABELS_AT_MOST = 10
_QUARTERS = 4


def collect_details(federation: Federation) -> dict[str, Any]:
    """Its size does not grow with the clients or the classes."""
    partition = federation.partition
    has_labels = partition.dataset.preparation.task in ("classification", "regression") and not partition.is_remote
    label_mix = _label_mix(partition) if has_labels else None
    return {"clients": len(partition.clients), "label_mix": label_mix, "outputs": list(federation.outputs)}


def _label_mix(partition: Partition) -> dict[str, Any]:
    targets, names = partition.dataset.train.y.numpy(), [str(label) for label in partition.dataset.classes]
    if not names:  # a regression, whose targets are shown by quarter
        targets = np.searchsorted(np.quantile(targets, np.arange(1, _QUARTERS) / _QUARTERS), targets)
        names = ["lowest quarter", "second", "third", "highest quarter"]
    count = len(partition.clients)
    numbers = np.linspace(0, count - 1, min(count, _CLIENTS_AT_MOST)).round().astype(int).tolist()
    rows = np.array([np.bincount(targets[partition.train.of(n)], minlength=len(names)) for n in numbers])
    if len(names) > _LABELS_AT_MOST:
        common = np.sort(np.argsort(-rows.sum(axis=0), kind="stable")[: _LABELS_AT_MOST - 1])
        rows = np.column_stack([rows[:, common], np.delete(rows, common, axis=1).sum(axis=1)])
        names = [*(names[label] for label in common), f"{len(names) - len(common):,} others"]
    return {"clients": [partition.clients[number] for number in numbers], "labels": names, "rows": rows.tolist()}


def collect_exhibits(federation: Federation, sites: Sites, round: Round) -> list[dict[str, Any]]:
    """Those that the server makes, and then those that need the clients' rows, which a deployment leaves out."""
    strategy, client = federation.strategy, federation.client

    def report() -> Sequence[Exhibit]:
        for name in round.clients if client.overrides("report") and not federation.partition.is_remote else ():
            round.reports |= copy_parts({name: client.report(sites.states.get(name).restore())})
        return strategy.report(round)

    def of_client(name: str) -> Sequence[Exhibit]:
        instruction, state = copy_parts(strategy.instruct_evaluation(round, name)), sites.states.get(name).restore()
        exhibits = client.exhibits(
            instruction, state, outside_training(client, sites.partition.data_of(name, round.number))
        )
        return exhibits if len(round.clients) == 1 else [_named_for(name, exhibit) for exhibit in exhibits]

    found = _exhibits_of(strategy, "report", round, report)
    found += _exhibits_of(client, "exhibits_of_all", round, partial(client.exhibits_of_all, round))
    if federation.partition.is_remote:
        return found
    for name in round.clients[:_EXHIBITORS_AT_MOST] if client.overrides("exhibits") else ():
        found += _exhibits_of(client, "exhibits", round, partial(of_client, name))
    rows = (outside_training(client, federation.partition.data_of(name, round.number)) for name in round.clients)
    pooled = partial(strategy.report_pooled, round, rows)
    return found + _exhibits_of(strategy, "report_pooled", round, pooled)


def note_withheld(federation: Federation, clients: Columns) -> list[dict[str, Any]]:
    """Which sites the final metrics of a deployment leave out. `clients` has the columns of clients.csv."""
    task, names = federation.client.model.task, federation.partition.clients
    if not federation.partition.is_remote or not task.main_figure or not federation.client.model.names:
        return []

    def lacking(metric: str) -> list[str]:
        values = clients.get(metric, [math.nan] * len(names))
        return [name for name, value in zip(names, values, strict=True) if value is None or math.isnan(value)]

    silent, sentences = lacking("loss"), []
    if silent:
        sentences.append(f"The metrics leave out {', '.join(silent)}, which gave none on test rows.")
    if task.metrics_by_label and (rare := [name for name in lacking(task.metrics_by_label[0]) if name not in silent]):
        sentences.append(
            f"A label has too few test rows at {', '.join(rare)}. Metrics by label, such as auc, leave out that label "
            "and one more there."
        )
    return [stored(Note(" ".join([*sentences, "See privacy.min_count."]), conclusion=True))] if sentences else []


def _named_for(client: str, exhibit: Exhibit) -> Exhibit:
    if isinstance(exhibit, Note):
        return Note(f"Client {client}: {exhibit.text}")
    named = copy.copy(exhibit)
    named.title = f"Client {client}: {exhibit.title}"
    return named


def _exhibits_of(owner: object, hook: str, round: Round, call: Callable[[], Sequence[Exhibit]]) -> list[dict[str, Any]]:
    """A fault in the hook costs its exhibits, not the finished run."""
    try:
        with round.seeding(hook):
            exhibits = list(call())
        if not all(isinstance(exhibit, Exhibit) for exhibit in exhibits):
            raise TypeError("it must return a list of exhibits, such as fedsim.Table and fedsim.Chart")
    except CODE_FAILURES as error:
        name = type(owner).__name__
        logger.warning("%s.%s failed, so the report lacks its tables and charts: %s.", name, hook, describe(error))
        return []
    return [stored(exhibit) for exhibit in exhibits]
