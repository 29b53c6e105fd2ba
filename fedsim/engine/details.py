"""What a report needs and the other files do not hold: who has which labels, and the method's own exhibits."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedsim.base.strategy import Strategy
from fedsim.data.partition import Partition
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, describe
from fedsim.exchange.round import Round
from fedsim.exhibits import Exhibit, stored
from fedsim.parts import copy_parts
from fedsim.randomness import keyed_globals
from fedsim.runtimes.sites import Sites

logger = logging.getLogger("fedsim")

_CLIENTS_AT_MOST = 60
_LABELS_AT_MOST = 10
_QUARTERS = 4


def collect_details(federation: Federation) -> dict[str, Any]:
    """Its size does not grow with the clients or the classes."""
    partition = federation.partition
    has_labels = partition.dataset.preparation.task in ("classification", "regression") and not partition.is_remote
    return {"clients": len(partition.clients), "label_mix": _label_mix(partition) if has_labels else None}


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
    """Those of `report`, and then those of `report_pooled`, which a run without the clients' rows must leave out."""
    strategy, client = federation.strategy, federation.client

    def report() -> Sequence[Exhibit]:
        for name in round.clients if client.overrides("report") and not federation.partition.is_remote else ():
            round.reports |= copy_parts({name: client.report(sites.states.get(name).restore())})
        return strategy.report(round)

    if federation.partition.is_remote:
        return _exhibits_of(strategy, "report", round, report)
    rows = (federation.partition.data_of(name, round.number) for name in round.clients)
    pooled = partial(strategy.report_pooled, round, rows)
    return _exhibits_of(strategy, "report", round, report) + _exhibits_of(strategy, "report_pooled", round, pooled)


def _exhibits_of(
    strategy: Strategy, hook: str, round: Round, call: Callable[[], Sequence[Exhibit]]
) -> list[dict[str, Any]]:
    """A fault in the hook costs its exhibits, not the finished run."""
    try:
        with keyed_globals(round.seed, hook, round=round.number):
            exhibits = list(call())
        if not all(isinstance(exhibit, Exhibit) for exhibit in exhibits):
            raise TypeError("it must return a list of exhibits, such as fedsim.Table and fedsim.Chart")
    except CODE_FAILURES as error:
        name = type(strategy).__name__
        logger.warning("%s.%s failed, so the report lacks its tables and charts: %s.", name, hook, describe(error))
        return []
    return [stored(exhibit) for exhibit in exhibits]
