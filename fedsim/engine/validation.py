"""The final model's intervals, calibration and metrics by subgroup."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fedsim.common.floor import MAX_SITES, Floor
from fedsim.common.parts import WEIGHTS, map_tensors, own
from fedsim.common.randomness import keyed_globals
from fedsim.core import hooks
from fedsim.core.replies import Part
from fedsim.core.round import Metrics, Op, Request, Round, as_metric
from fedsim.core.scores import METRICS, STATISTICS
from fedsim.core.validation import ALL, ROWS, Sums, Validator
from fedsim.engine.evaluation import Evaluation
from fedsim.engine.joining import gains_of_joining
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.store.checkpoint import ClientStates
from fedsim.store.folder import CALIBRATION, CURVES, INTERVALS, SUBGROUPS
from fedsim.tasks import RANKING, Statistics
from fedsim.tasks.intervals import Estimate

logger = logging.getLogger("fedsim")


@dataclass(frozen=True)
class Validation:
    metrics: Metrics = field(default_factory=dict)
    intervals: dict[str, list[float | None]] = field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The rows of each file."""


def validate(federation: Federation, runtime: Runtime, round: Round, final: Evaluation) -> Validation:
    task = federation.client.model.task
    validator = Validator(task, federation.data.preparation.subgroups)
    with np.errstate(all="ignore"):  # a model that has diverged gives metrics that are None
        sums = _sums(validator, federation, runtime, round, final) if validator.is_needed else {}
        if not (sums and sums[ALL][ROWS]):
            if validator.subgroups:
                logger.warning("There is no %s, because no test rows give the task's own metrics.", SUBGROUPS)
            return Validation()
        # A personalised run's plain names are means over clients, and these are over rows.
        prefix = "row_" if federation.spec.personalised else ""
        found = {
            prefix + name if prefix + name in final.over_clients else name: estimate
            for name, estimate in _estimates(federation, sums[ALL]).items()
        }
        tables = {
            INTERVALS: [{"metric": name} | estimate._asdict() for name, estimate in found.items()],
            CALIBRATION: task.calibration(sums[ALL], federation.settings.min_count),
            SUBGROUPS: list(_subgroup_rows(validator, federation, sums)),
        }
        if federation.settings.data.test_site and not final.curve:  # a real one is no client, and so gave none
            tables[CURVES] = task.curve(sums[ALL], federation.settings.min_count)
    intervals = {name: ends for name, (_, *ends) in found.items() if None not in ends}
    return Validation({name: estimate.value for name, estimate in found.items()}, intervals, tables)


def gains_of_each(federation: Federation, runtime: Runtime, round: Round, states: ClientStates) -> list[dict[str, Any]]:
    """The rows of a simulation's joining.csv. A real site makes and keeps its own."""
    if not federation.settings.evaluate.alone or runtime.min_count:
        return []
    logger.info("Training each client alone, to compare.")
    instructions = hooks.plan_evaluation(federation.strategy, round, Op.FINISH, {}).instructions
    return [
        row
        for client, instruction in instructions.items()
        for row in gains_of_joining(
            federation, federation.data.data_of(client, round.number), instruction, states.get(client)
        )
    ]


def _sums(validator: Validator, federation: Federation, runtime: Runtime, round: Round, final: Evaluation) -> Sums:
    """Real sites hold their subgroups to the floor themselves. Simulated ones are held to it together."""
    if runtime.min_count:
        return _ask_clients(validator, federation, runtime, round)
    data = federation.partition.dataset
    if federation.spec.personalised:
        if len(round.clients) > MAX_SITES and not validator.subgroups:  # asking them all again would slow the run
            return {}
        sums, rows = _ask_clients(validator, federation, runtime, round), federation.partition.test.rows
    elif final.test_statistics:
        score, rows = partial(federation.client.score, map_tensors(own, round.weights)), np.arange(len(data.test))
        with keyed_globals(round.seed, "score", round=round.number):
            sums = validator.sums(score, data.test, data.subgroups, final.test_statistics)
    else:
        return {}
    if not all(tensor.isfinite().all() for tensor in sums.get(ALL, {}).values()):
        return {}
    floor = Floor(federation.settings.min_count)
    return validator.with_safe_subgroups(sums, data.test.held.y[rows], data.subgroups_of(rows), floor)


def _ask_clients(validator: Validator, federation: Federation, runtime: Runtime, round: Round) -> Sums:
    data = runtime.scored_clients(federation)
    expected = {METRICS: Part(), STATISTICS: Part(validator.packed({}), "sum", weighted=False)}
    tested = [client for client, rows in zip(data.clients, data.sizes["test"], strict=True) if rows]
    if federation.spec.personalised:
        request = hooks.plan_evaluation(federation.strategy, round, Op.VALIDATE, expected, tested)
    else:
        request = Request(Op.VALIDATE, round, {client: {WEIGHTS: round.weights} for client in tested}, expected)
    if not (tested and federation.client.model.names and (round.weights or federation.spec.personalised)):
        return {}
    return validator.unpacked(request.collect(runtime.send(request), quorum=0).sums.get(STATISTICS, {}))


def _estimates(federation: Federation, statistics: Statistics) -> dict[str, Estimate]:
    """The scores of different clients' models have no common order, so those give no AUC."""
    return {
        name: Estimate(float(value), *(None if end is None else as_metric(end) for end in ends))
        for name, (value, *ends) in federation.client.model.task.estimates(statistics).items()
        if as_metric(value) is not None and not (federation.spec.personalised and name in RANKING)
    }


def _subgroup_rows(validator: Validator, federation: Federation, sums: Sums) -> Iterator[dict[str, Any]]:
    """`rows` is empty for a group that has no test rows or is withheld, and the two cannot be told apart."""
    if not validator.subgroups:
        return
    for number, (column, group) in [(ALL, ("(all)", "(all)")), *enumerate(validator.names)]:
        row: dict[str, Any] = {"column": column, "group": group, "rows": None}
        if number in sums and (rows := round(sums[number][ROWS].item())):
            row["rows"], estimates = rows, _estimates(federation, sums[number])
            for name, (value, low, high) in estimates.items():
                row |= {name: value, f"{name}_low": low, f"{name}_high": high}
            for name, value in validator.task.metrics_from(sums[number]).items():
                if name not in row and not (federation.spec.personalised and name in RANKING):
                    row[name] = as_metric(value)
        if row["rows"] or group != validator.subgroups[column][-1]:
            yield row
