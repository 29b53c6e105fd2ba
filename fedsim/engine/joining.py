"""`evaluate.alone`: on a site's own test rows, the federation's model against one trained on its rows alone.

It runs where the site's rows are, and sends nothing.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.common.errors import CODE_FAILURES, InputError, held_warnings, wording_of
from fedsim.common.floor import DEFAULT_MIN_COUNT, Floor
from fedsim.common.parts import Parts
from fedsim.common.randomness import keyed_globals
from fedsim.core.scores import Scores
from fedsim.data.federated import SPLITS, ClientData, Rows
from fedsim.data.loader import Loaded
from fedsim.data.set_aside import part_of
from fedsim.engine.build import build_federation
from fedsim.engine.checkpointer import Checkpointer
from fedsim.engine.loop import run_rounds
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.local import LocalRuntime
from fedsim.store.codec import Snapshot
from fedsim.store.folder import claim
from fedsim.tasks import HIGHER_IS_BETTER, LOWER_IS_BETTER, SummedTask, is_lower_better
from fedsim.tasks.intervals import student, symmetric

logger = logging.getLogger("fedsim")

Score = Callable[[Rows], dict[str, float]]
_KEPT = "seed", "data", "model", "train", "client"
"""The blocks that a site would also have on its own. It would need no privacy, compression or choice of clients."""
_JACKKNIFE_GROUPS = 30


def gains_of_joining(
    federation: Federation, data: ClientData, instruction: Parts, state: Snapshot
) -> list[dict[str, Any]]:
    """One site's rows of joining.csv. The instruction is that of an evaluation."""
    about = {"client": data.client, "test_rows": len(data.test)}
    if not data.test:
        return [about]
    try:
        with held_warnings(), keyed_globals(data.seed, "joining", data.client):
            alone = _trained_alone(federation, data.client)
            joined = partial(federation.worker().evaluate_on, instruction, state.restore(), data)
            return [about | row for row in _compared(federation.client.model.task, joined, alone, data)] or [about]
    except CODE_FAILURES as error:
        logger.warning("Site %s gets no model from its rows alone: %s", data.client, wording_of(error))
        return [about]


def _trained_alone(federation: Federation, site: str) -> Score:
    """By the scenario's own method, in a federation of one."""
    try:
        alone = _of_one_site(federation, site, (*_KEPT, "strategy", "server"))
    except InputError:  # such as a robust rule, which needs several clients
        if federation.spec.pools_sums:  # such a method is the model, and no other can stand for it
            raise
        alone = _of_one_site(federation, site, _KEPT)
    alone.client.model.load()
    with tempfile.TemporaryDirectory() as scratch, claim(Path(scratch), resume=False) as folder:
        checkpointer, runtime = Checkpointer(alone, folder, None, is_eager=False), LocalRuntime()
        with runtime.started(alone, checkpointer.states, folder.path):
            run_rounds(alone, runtime, checkpointer, lambda _: None)
        last, state = alone.round(checkpointer.state.round, checkpointer.state.weights), checkpointer.states.get(site)
    instruction = alone.strategy.instruct_evaluation(last, site)
    return partial(alone.worker().evaluate_on, instruction, state.restore(), alone.data.data_of(site, last.number))


def _of_one_site(federation: Federation, site: str, blocks: tuple[str, ...]) -> Federation:
    settings, whole, document = federation.settings, federation.partition, federation.document
    own = part_of(whole, np.arange(len(whole.clients)) == whole.clients.numbers[site], SPLITS, with_strangers=False)
    watching = settings.evaluate.model_dump(include={"every", "keep", "patience"}, exclude_none=True)
    machine = settings.runtime.model_dump(include={"threads", "device", "precision", "autocast"})
    values = {key: value for key, value in document.values.items() if key in blocks} | {
        "rounds": settings.rounds,
        "evaluate": watching if own.dataset.validation else {"keep": "last"},
        "privacy": {"min_count": 1},
        "runtime": machine | {"vectorize": False},
    }
    loaded = Loaded(own, settings.data.model_copy(update={"server": None}), settings.partition, {})
    return build_federation(replace(document, values=values, inherited=set(document.inherited)), load=lambda *_: loaded)


def _compared(task: SummedTask, joined: Score, alone: Score, data: ClientData) -> Iterator[dict[str, Any]]:
    """The interval is the jackknife's, in which both models lose the same group of rows. So it suits any metric."""

    def metrics(score: Score, rows: Rows) -> dict[str, float]:
        found = score(rows)
        if isinstance(found, Scores) and found.test_statistics:
            estimates = task.estimates(task.detailed(found.test_statistics))
            return dict(found) | {name: estimate.value for name, estimate in estimates.items()}
        return found

    count = min(len(data.test), _JACKKNIFE_GROUPS)
    groups = data.rng("jackknife").permutation(len(data.test)) % count
    others = (data.test.select(np.flatnonzero(groups != group)) for group in range(count if count > 1 else 0))
    (ours, theirs), *partials = ((metrics(joined, rows), metrics(alone, rows)) for rows in chain([data.test], others))
    # With a few rows of a label, the jackknife cannot see how much a metric that rests on them varies.
    statistics = getattr(joined(data.test), "test_statistics", None)
    unsure = task.metrics_to_withhold(data.test.held.y, statistics, Floor(DEFAULT_MIN_COUNT)) if statistics else ()
    for name in ours:
        if name not in theirs or name not in HIGHER_IS_BETTER | LOWER_IS_BETTER | {task.main_metric}:
            continue
        gains = [first.get(name, np.nan) - second.get(name, np.nan) for first, second in partials]
        variance = (count - 1) * float(np.var(gains).round(24)) if gains and name not in unsure else 0
        gain = theirs[name] - ours[name] if is_lower_better(name) else ours[name] - theirs[name]
        _, low, high = symmetric(gain, variance, student(count - 1))
        found = {"federated": ours[name], "alone": theirs[name], "gain": gain, "gain_low": low, "gain_high": high}
        yield {"metric": name} | found
