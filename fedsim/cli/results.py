"""What `check` tries of a single run, and the text that it and `run` print."""

import re
from typing import Any, TypeGuard

import numpy as np

from fedsim.common.errors import brief
from fedsim.common.exhibits import Exhibit, Note, restore
from fedsim.common.files import from_here
from fedsim.data.features import Feature
from fedsim.data.federated import Dataset, Partition
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.spelling import name_key
from fedsim.data.summaries import Pool
from fedsim.engine.build import build_federation
from fedsim.engine.trial import try_training
from fedsim.report.wording import count, is_count, one_line
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import runtime_named
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings
from fedsim.store.checkpoint import DIVERGED_ROUND
from fedsim.store.result import Run
from fedsim.tasks import OWN
from fedsim.tasks.within_sites import WITHIN_SITE

_CLIENTS_SHOWN = 20
_COLUMNS_SHOWN = 100
_LABELS_SHOWN = 5


def shown(value: float | None) -> str:
    if value is None:
        return "undefined"
    if is_count(value):
        return f"{value:.0f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def describe_run(run: Run) -> str:
    metrics, main = run.metrics, run.preparation.make_task().main_metric
    is_detail = re.compile(r"(row|client|worst_client|validation|within_site)_").match
    # Without a task, the metrics are the method's own, and one that is whole is a count.
    as_text = shown if main else _shown_or_count
    lines = {name: as_text(value) for name, value in metrics.items() if not is_detail(name)}
    for name in lines.keys() & run.intervals:
        lines[name] += " (95% interval {} to {})".format(*map(shown, run.intervals[name]))
    for name in [name for name in lines if WITHIN_SITE + name in metrics]:
        lines[name] += f", within sites {shown(metrics[WITHIN_SITE + name])}"
    lines |= {name: shown(metrics[name]) for name in [f"validation_{main}"] if name in metrics}
    if f"worst_client_{main}" in metrics:
        mean, worst, spread = (shown(metrics[key % main]) for key in ("client_%s", "worst_client_%s", "client_%s_std"))
        lines[f"{main} by client"] = f"mean {mean}, worst {worst}, standard deviation {spread}"
    if not lines:
        lines = {name: shown(value) for name, value in metrics.items() if value is not None}
    if (positive := run.preparation.positive_label) is not None:
        lines["positive label"] = repr(positive)
    if run.model_sha256:
        lines["model_sha256"] = run.model_sha256
    said = [one_line(note.text, 2000) for note in map(restore, run.details.get("exhibits", ())) if _concludes(note)]
    if run.settings["evaluate"].get("alone"):
        from fedsim.report.validation import joining_verdict  # it loads pandas

        said.append(joining_verdict(run))
    ending = "Diverged within" if DIVERGED_ROUND in metrics else "Finished"
    return "\n".join([f"{ending} {count(run.rounds, 'round')} in {from_here(run.path)}", *_aligned(lines), *said])


def _concludes(exhibit: Exhibit) -> TypeGuard[Note]:
    return isinstance(exhibit, Note) and exhibit.conclusion


def _shown_or_count(value: float | None) -> str:
    return f"{value:.0f}" if value in (0, 1) else shown(value)


def describe_federation(label: str, federation: Federation) -> str:
    settings, partition, plan = federation.settings, federation.partition, federation.plan
    data, sizes = partition.dataset, partition.train.sizes
    weights = federation.client.model.initial_weights()
    parameters = sum(weights[name].numel() for name in federation.client.model.parameters)
    path = f"up to {count(plan.chunk, 'client')} in a batch" if plan.is_batched else "one client at a time"
    path += f", because {plan.fallback_reason}" if plan.fallback_reason else ""
    workers = "the cluster's workers" if (asked := settings.runtime.workers) == "auto" else count(asked, "worker")
    shifted = settings.partition.model_dump(exclude_defaults=True, exclude_none=True)
    validation = f", {len(data.validation):,} validation" if data.validation else ""
    train = settings.train.model_dump(exclude_defaults=True) | settings.train.model_dump(include={"lr", "batch_size"})
    optimizer = train.pop("optimizer", "sgd")
    lines = {
        "data": f"{settings.data.source}: {len(data.train):,} training{validation} and {len(data.test):,} test rows"
        + f" of shape {data.shape}" * bool(data.shape and not data.preparation.tokenized)
        + ", read as they are used" * (data.train.held is not data.train),
        "task": _task(data.preparation),
        **({"tokens": _tokens(data.preparation)} if data.preparation.tokenized else {}),
        "partition": f"{_block(shifted)}: {sizes.min():,} to {sizes.max():,} training rows "
        f"a client, median {np.median(sizes):,.0f}",
        **({"unseen": count(len(unseen.indices), "more client")} if (unseen := federation.unseen) else {}),
        **({"server": count(len(rows), "row")} if (rows := federation.start.data) else {}),
        "model": f"{_block(settings.model.model_dump())}: {count(parameters, 'parameter')}",
        **federation.client.model.facts(settings.train),
        **({"export": f"none, because {federation.spec.unsavable}"} if federation.spec.unsavable else {}),
        "train": _block({"name": "the client's own loop" if federation.spec.has_opaque_loop else optimizer} | train),
        "strategy": _block(settings.strategy.model_dump()),
        "client": _block(settings.client.model_dump()),
        **{name: text for transform in federation.transforms for name, text in transform.facts().items()},
        "rounds": _rounds(settings),
        "runtime": f"{settings.runtime.name}: {path}; {workers} of {count(plan.threads, 'thread')}",
    }
    if federation.spec.pools_sums:  # no gradient step is taken
        del lines["train"]
    tables = [*_column_table(data), "", *_client_table(partition)]
    if not data.preparation.has_rows:
        lines |= {"data": "each client loads its own", "partition": count(len(partition.clients), "client")}
        tables, _ = [], lines.pop("task")
    return "\n".join([f"{label} is valid", *_aligned(lines), *tables, *_disclosure(federation.pool)])


def _rounds(settings: Settings) -> str:
    parts = [f"{settings.rounds:,}, with {count(int(settings.clients_per_round), 'client')} each"]
    if patience := settings.evaluate.patience:
        parts.append(f"it stops after {count(patience, 'evaluation')} with no lower validation loss")
    if settings.evaluate.keep == "best":
        parts.append("the model with the lowest validation loss is kept")
    return "; ".join(parts)


def _disclosure(pool: Pool) -> list[str]:
    lines = []
    if pool.floor and pool.floor.withheld:
        lines += [
            "",
            f"As in a deployment, these are withheld, having under {pool.floor.min_count} rows at a site:",
        ]
        lines += [f"  {_printable(what)}" for what in pool.floor.withheld[:_COLUMNS_SHOWN]]
    if pool.needs:
        lines += ["", "A deployment would stop and ask for:"]
        lines += [f"  {key}: {problem}" for key, problem in pool.needs[:_COLUMNS_SHOWN]]
    return lines


def _aligned(lines: dict[str, str], *heading: tuple[str, str]) -> list[str]:
    pairs = [*heading, *lines.items()]
    width = max((len(name) for name, _ in pairs), default=0)
    return [f"  {name:<{width}}  {text}".rstrip() for name, text in pairs]


def _block(values: dict[str, Any]) -> str:
    options = ", ".join(f"{key}={value}" for key, value in values.items() if key != "name" and value is not None)
    return f"{values['name']} ({options})" if options else str(values["name"])


def _task(preparation: Preprocessor) -> str:
    if preparation.task == "generation":
        return "generation of " + (repr(preparation.label) if preparation.label else "the assistant's turns")
    if preparation.task == "none":
        return "none: the rows have no label"
    if preparation.task == OWN:
        return f"your own, with the metrics {', '.join(preparation.metrics)}"
    if follow_up := preparation.follow_up:
        ends = _some([f"{end:g}" for end in follow_up.intervals], 12)
        intervals = f", in intervals that end at {ends}" if ends else ""
        return f"survival until {preparation.label!r}, over the time {follow_up.time!r}{intervals}"
    if targets := preparation.targets:
        named = f": {_some(list(map(repr, targets.names)), 12)}" if targets.names else ""
        return f"{preparation.task}, with targets of shape {tuple(targets.shape)}{named}"
    if preparation.text:
        return f"the next of {len(preparation.characters) - 2} characters in {preparation.text!r}"
    of_label = f" of {preparation.label!r}" if preparation.label else ""
    if not preparation.classes:
        spread = f"mean {preparation.target_mean:.4g}, standard deviation {preparation.target_spread:.4g}"
        return f"regression{of_label}" + f": {spread}" * (not preparation.is_raw)
    positive = "" if preparation.positive is None else f"; {preparation.positive_label!r} is positive"
    return f"classification{of_label}: {_some(list(map(repr, preparation.classes)), 12)}{positive}"


def _tokens(preparation: Preprocessor) -> str:
    columns, cut = " and ".join(map(repr, preparation.tokenized)), count(preparation.truncated_rows, "row")
    return f"from {columns}: up to {preparation.shape[-1]:,} a row; {cut} cut"


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most] + [f"{len(items) - most:,} more"] * (len(items) > most))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _column_table(dataset: Dataset) -> list[str]:
    """A line for each input and for each other column that something was decided about. Those come first if many."""
    preparation, lines = dataset.preparation, {}
    decisions = {name_key(header): (header, notes) for header, notes in dataset.decisions.items()}
    for feature in preparation.features:
        _, notes = decisions.pop(name_key(feature.name), ("", []))
        lines[feature.name] = f"{feature.kind:<13}{'; '.join([*_facts(feature), *notes])}", bool(notes)
    for key, (header, notes) in decisions.items():
        role = "label" if key == name_key(preparation.label or "") else "no input"
        lines[header] = f"{role:<13}{'; '.join(notes)}", True
    if not lines:
        return []
    shown = set(sorted(lines, key=lambda name: not lines[name][1])[:_COLUMNS_SHOWN])
    listed = {_printable(name): _printable(text) for name, (text, _) in lines.items() if name in shown}
    return ["", *_listed(listed, "column", "type", len(lines))]


def _facts(feature: Feature) -> list[str]:
    if feature.kind == "text":
        return [f"{feature.width:,} hashed inputs"]
    if feature.kind == "categorical":
        facts = _some(list(map(brief, feature.categories)), 5)
    elif feature.kind == "date":
        day, time = str(np.datetime64(round(feature.mean * 24 * 60), "m")).split("T")
        facts = f"around {time if 0 <= feature.mean < 1 else day}"
    else:
        facts = f"mean {feature.mean:.4g}, standard deviation {feature.spread:.4g}"
    bounds = [
        f"a bound such as {'<5' if side == 'below' else '>5'} is its number, with a mark" for side in feature.bounds
    ]
    return [facts, *bounds, *(["some missing"] if feature.marks_missing else [])]


def _client_table(partition: Partition) -> list[str]:
    lines = {}
    for client in partition.clients[:_CLIENTS_SHOWN]:
        sizes = f"{partition.train_rows(client):>7}{partition.row_counts(client)[2]:>7}"
        lines[_printable(client)] = f"{sizes}  {_mix(partition, client)}"
    return _listed(lines, "client", "  train   test  labels", len(partition.clients))


def _listed(lines: dict[str, str], noun: str, heading: str, total: int) -> list[str]:
    """The first of `total` things under a heading, and how many more there are."""
    hidden = total - len(lines)
    return _aligned(lines, (noun, heading)) + ([f"  and {count(hidden, f'more {noun}')}"] if hidden else [])


def _mix(partition: Partition, client: str) -> str:
    preparation = partition.dataset.preparation
    if preparation.targets and not preparation.follow_up:
        return ""
    y = partition.dataset.train.held.y.numpy()[partition.train.of(partition.clients.numbers[client])]
    if preparation.follow_up:
        return count(int(y[:, 1].sum()), "event")
    if not preparation.classes:
        is_number = preparation.task == "regression"
        return f"mean {y.mean() * preparation.target_spread + preparation.target_mean:.4g}" if is_number else ""
    counts = np.bincount(y)
    present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return _some([f"{preparation.classes[label]!r}: {counts[label] / len(y):.0%}" for label in present], _LABELS_SHOWN)


def check_federation(document: Document) -> Federation:
    federation = build_federation(document)
    runtime_named(federation.settings.runtime.name).check_federation(document, federation)
    with document.locating():
        try_training(federation)
    return federation
