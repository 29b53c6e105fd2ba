"""What a finished run writes beside its model and metrics: the report's details, and the method's own files."""

import json
import logging
import math
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.common.csv_text import Columns
from fedsim.common.errors import CODE_FAILURES, InputError, RunError, describe
from fedsim.common.exhibits import Exhibit, Note, stored
from fedsim.common.files import write_atomically
from fedsim.core import hooks
from fedsim.core.round import Round
from fedsim.data.federated import Partition
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.store.folder import OWN_NAMES

logger = logging.getLogger("fedsim")

_CLIENTS_AT_MOST = 60
_LABELS_AT_MOST = 10
_QUARTERS = 4


def collect_details(federation: Federation) -> dict[str, Any]:
    """Its size does not grow with the clients or the classes. A method under the floor shows no counts of labels."""
    data = federation.data
    has_labels = (
        data.splits and data.preparation.task in ("classification", "regression") and not data.preparation.targets
    )
    label_mix = _label_mix(federation.partition) if has_labels and not federation.spec.pools_sums else None
    details = {"clients": len(data.clients), "label_mix": label_mix, "outputs": list(federation.outputs)}
    return details | ({"has_groups": True} if data.group or federation.settings.data.group else {})


def _label_mix(partition: Partition) -> dict[str, Any]:
    targets, names = partition.dataset.train.held.y.numpy(), [str(label) for label in partition.dataset.classes]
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


def collect_exhibits(federation: Federation, runtime: Runtime, round: Round, clients: Columns) -> list[dict[str, Any]]:
    """Those that the server makes, and then those that need the clients' rows."""
    strategy, client = federation.strategy, federation.client

    def report() -> Sequence[Exhibit]:
        round.reports = runtime.reports(round)
        return strategy.report(round)

    found = hooks.exhibits_of(strategy, "report", round, report)
    for transform in federation.transforms:
        found += hooks.exhibits_of(transform, "report", round, partial(transform.report, round))
    found += hooks.exhibits_of(client, "exhibits_of_all", round, partial(client.exhibits_of_all, round))
    return found + runtime.exhibits(round) + _note_withheld(federation, runtime, clients)


def _note_withheld(federation: Federation, runtime: Runtime, clients: Columns) -> list[dict[str, Any]]:
    """Which sites the final metrics of a deployment leave out. `clients` has the columns of clients.csv."""
    task, names = federation.client.model.task, federation.data.clients
    has_test_rows = federation.settings.data.test != 0 or federation.settings.data.fold
    if not (runtime.min_count and has_test_rows and task.main_metric and federation.client.model.names):
        return []

    def lacking(metric: str) -> list[str]:
        values = clients.get(metric, [math.nan] * len(names))
        return [name for name, value in zip(names, values, strict=True) if value is None or math.isnan(value)]

    silent, sentences = lacking("loss"), []
    if silent:
        sentences.append(f"The metrics leave out {', '.join(silent)}, which gave none on test rows.")
    if task.metrics_by_label and (rare := [name for name in lacking(task.metrics_by_label[0]) if name not in silent]):
        sentences.append(task.rare_label_note.format(sites=", ".join(rare)))
    return [stored(Note(" ".join([*sentences, "See privacy.min_count."]), conclusion=True))] if sentences else []


_STAGING, _EXPORTED = "checkpoint/export", "checkpoint/exported.json"
GLOBAL = "global"


def refuse_to_replace(federation: Federation, folder: Path) -> None:
    for name in federation.outputs:
        if name in OWN_NAMES or name != Path(name).name or name.startswith("."):
            raise InputError(f"the method lists {name!r} under `outputs`. List plain names that no run folder has.")
        if os.path.lexists(folder / name):
            raise InputError(f"{folder}: it already holds {name}, which a run would overwrite. Choose another --out.")


def export(federation: Federation, runtime: Runtime, round: Round, folder: Path) -> None:
    """The method writes into an empty folder, so a failure leaves no half-written file among the results."""
    if not federation.outputs:
        return
    staging, model, spec = folder / _STAGING, federation.client.model, federation.spec
    shutil.rmtree(staging, ignore_errors=True)
    (made := staging / "new").mkdir(parents=True)
    try:
        with round.seeding("export"):
            federation.strategy.export(round, made)
            if model.output and not (spec.unsavable or spec.personalised):
                model.save(round.weights, made / model.output / GLOBAL)
            runtime.export(round, made)
    except OSError:
        raise
    except CODE_FAILURES as error:
        raise RunError(f"writing {', '.join(federation.outputs)} failed: {describe(error)}") from error
    _move_in(made, federation.outputs, folder)
    shutil.rmtree(staging)


def missing_exports(federation: Federation, folder: Path) -> list[str]:
    listed = _exported(folder)
    return [name for name in (federation.outputs if listed is None else listed) if not (folder / name).exists()]


def _exported(folder: Path) -> list[str] | None:
    """What the last export wrote, if the folder has the list."""
    try:
        return list(json.loads((folder / _EXPORTED).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _move_in(made: Path, outputs: Collection[str], folder: Path) -> None:
    """Replace the export from before the run was extended, file by file, so that what a user has put in it stays."""
    paths = [path for name in outputs for path in (made / name, *(made / name).rglob("*")) if path.exists()]
    names = sorted(path.relative_to(made).as_posix() for path in paths)
    earlier = set(_exported(folder) or ())
    for name in sorted(earlier.difference(names), reverse=True):  # a folder comes after what it holds
        if Path(name).parts[0] in outputs and ".." not in Path(name).parts:
            with suppress(OSError):  # it is gone, or holds a user's file
                (Path.rmdir if (folder / name).is_dir() else Path.unlink)(folder / name)
    write_atomically(folder / _EXPORTED, json.dumps(names).encode())
    for name in names:
        if (made / name).is_dir():
            (folder / name).mkdir(exist_ok=True)
        else:
            (made / name).replace(folder / name)
