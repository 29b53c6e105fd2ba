"""The report of one run."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath

import pandas

from fedsim.common.exhibits import Table
from fedsim.core.round import RESERVED_METRICS
from fedsim.data.sources import AT_THE_SITES
from fedsim.report import charts, sections, validation, wording
from fedsim.report.charts import Curve
from fedsim.report.page import Figure, Page, Section, write_page
from fedsim.report.sections import participation
from fedsim.store.checkpoint import BEST_ROUND, DIVERGED_ROUND
from fedsim.store.result import Run
from fedsim.tasks import HIGHER_IS_BETTER, LOWER_IS_BETTER
from fedsim.tasks.within_sites import WITHIN_SITE

_OVER_CLIENTS = "client_", "row_", "worst_client_", WITHIN_SITE
_WIDE_GAP = 0.05
_CURVES_AT_MOST = 9
_CLIENTS_LISTED = 20
_ONLY_IN_THE_FILE = "upload", "download", "times_asked"


def write_run_report(run: Run) -> Path:
    metric = run.headline
    fingerprint = [f"It gives the model with SHA-256 {run.model_sha256}."] * (
        run.status == "finished" and run.model_sha256 is not None
    )
    own, conclusion = list(sections.method_exhibits(run, "From the method", "method")), sections.conclusion(run)
    # A method that gives its metrics once, such as a statistical test, has no curves.
    is_one_shot = bool(conclusion) and metric in run.history and run.history[metric].count() == 1
    is_one_shot &= run.rounds == 1 or not run.weights
    is_own_first = bool(conclusion) or _is_alone(run)
    parts = [
        *(own if is_own_first else ()),  # the evidence follows the conclusion
        *validation.sections(run),
        *_within_sites(run),
        *(() if is_one_shot else _learning(run, metric)),
        *(() if _is_alone(run) else [_clients(run, metric)]),
        *participation(run),
        *_traffic(run.history, is_drawn=not is_one_shot),
        sections.dropped_clients({"": run}),
        *(() if is_own_first else own),
        *_final_metrics(run),
        sections.repeating("run", run.path, run.summary.get("versions", {}), *fingerprint),
    ]
    notes = [str(run.summary["error"])] if "error" in run.summary else []
    if run.status != "finished" and run.settings["data"]["source"] != AT_THE_SITES:  # else only its server can go on
        notes.append(f"To resume: {wording.command('run', run.path / 'scenario.yaml', '--out', run.path, '--resume')}")
    lead = conclusion or _lead(run, metric)
    if (positive := run.preparation.positive_label) is not None:
        lead += f" {wording.positive_label(positive)}"
    return write_page(Page(f"fedsim run: {run.path.name}", lead, parts, notes), run.path)


def _is_alone(run: Run) -> bool:
    return run.details.get("clients") == 1


def _lead(run: Run, metric: str | None) -> str:
    settings = run.settings
    strategy, source = (PurePath(str(name)).name for name in (settings["strategy"]["name"], settings["data"]["source"]))
    if _is_alone(run):  # with nothing to average, the method is the client's
        method = settings["client"]["name"] if strategy == "fedavg" else strategy
        subject = f"{PurePath(str(method)).name} on {source}"
    else:
        subject = f"{strategy} on {source}" + (f", with {run.details['clients']:,} clients," if run.details else "")
    rounds = wording.count(run.rounds, "round")
    if run.status != "finished":
        seen = run.history[metric].dropna().tolist() if metric and metric in run.history else []
        latest = f"; its latest {metric} was {wording.number(seen[-1])}" if seen else ""
        ending = "failed" if run.status == "failed" else "is unfinished"
        return f"{subject} {ending} after {run.rounds:,} of {settings['rounds']:,} rounds{latest}."
    if DIVERGED_ROUND in run.metrics:
        return f"{subject} diverged by round {run.metrics[DIVERGED_ROUND]:,.0f} of {settings['rounds']:,}."
    if metric is None or run.metrics.get(metric) is None:
        return f"{subject} finished {rounds}, with no metric on test rows."
    scope = " as the mean over the clients' own models" if run.is_personalised else ""
    worst = run.worst_client(metric, wording.is_lower_better(metric))
    tail = "" if worst is None or _is_alone(run) else f"; the worst client has {wording.number(worst)}"
    if settings["evaluate"].get("keep") == "best" and BEST_ROUND in run.metrics:
        rounds = f"round {run.metrics[BEST_ROUND]:,.0f}, the best of {run.rounds:,} on validation rows"
    return f"{subject} reached {metric} {wording.number(run.metrics[metric])}{scope} in {rounds}{tail}."


def _within_sites(run: Run) -> Iterator[Section]:
    """A personalised run has no pooled AUC or r2 to compare them with."""
    name = next((name for name in ("auc", "r2") if WITHIN_SITE + name in run.metrics), None)
    if name is None or run.is_personalised or (pooled := run.metrics.get(name)) is None:
        return
    within = run.metrics[WITHIN_SITE + name]
    meaning = (
        f"The pooled {name} compares rows of different sites, so a model gains by merely telling the sites apart, as "
        f"when their outcomes and their instruments differ. The within-site {name} compares a row only with those of "
        "its own site, and is what a site can expect on its own rows."
    )
    if within is None:
        found = f"The pooled {name} is {wording.number(pooled)}, and no site's own test rows give one."
    else:
        found = f"The {name} is {wording.number(pooled)} pooled and {wording.number(within)} within sites."
        if pooled - within > _WIDE_GAP:
            found += " The gap comes from differences between the sites, so rely on the within-site value."
        elif within - pooled > _WIDE_GAP:
            found += " The model orders each site's rows better than it accounts for the differences between sites."
    yield Section("Pooled and within sites", [found, meaning])


def _learning(run: Run, metric: str | None) -> Iterator[Section]:
    history = run.history
    own = [name for name in history.columns if name not in RESERVED_METRICS and not name.startswith(_OVER_CLIENTS)]
    # The task's other metrics follow the main one closely, so only the method's own get curves too.
    own = [
        name for name in own if not name.startswith("validation_") and name not in HIGHER_IS_BETTER | LOWER_IS_BETTER
    ]
    names = dict.fromkeys([metric, "loss", *(name for name in own if history[name].count() > 1)])
    figures: list[Figure] = []
    for name in filter(None, names):
        if name in history:
            columns = {"test": name, "validation": f"validation_{name}", "training": f"train_{name}"}
        else:
            columns = {"training": f"train_{name}"}
        curves = {label: curve for label, column in columns.items() if (curve := _curve(history, column))}
        if curves and len(figures) < _CURVES_AT_MOST:
            stem = f"curve-{len(figures) + 1}-{wording.slug(name)}".rstrip("-")
            figures.append(Figure(stem, name, "By round.", partial(charts.lines, curves=curves, x="round", y=name)))
    if figures:
        yield Section("Learning curves", figures=[*figures, *_against_costs(history, metric)])


def _against_costs(history: pandas.DataFrame, metric: str | None) -> Iterator[Figure]:
    if metric is None or metric not in history:
        return
    known = history[metric].notna()
    costs = {
        "clock": ("simulated seconds", "By simulated time.", history["clock"]),
        "bytes": (
            "bytes so far",
            "By the bytes sent both ways.",
            (history["bytes_up"] + history["bytes_down"]).cumsum(),
        ),
    }
    for stem, (axis, caption, spent) in costs.items():
        if known.sum() > 1 and spent.iloc[-1] > 0:
            curve = Curve(spent[known].to_numpy(), history[metric][known].to_numpy())
            draw = partial(charts.lines, curves={metric: curve}, x=axis, y=metric)
            yield Figure(f"by-{stem}", metric, caption, draw)


def _curve(history: pandas.DataFrame, column: str) -> Curve | None:
    if column not in history or not pandas.api.types.is_numeric_dtype(history[column]):
        return None
    known = history.dropna(subset=[column])
    return Curve(known["round"].to_numpy(), known[column].to_numpy()) if len(known) else None


def _clients(run: Run, metric: str | None) -> Section:
    figures, clients = list(sections.label_mix(run)), run.clients
    if clients.empty:
        return Section("Clients", ["Each client's results are measured when the run finishes."], figures)
    listed, caption = clients, ""
    if metric and metric in clients and clients[metric].notna().any():
        values = clients[metric].to_numpy()
        if len(clients) <= charts.NAMED_AT_MOST:
            draw = partial(charts.dots, rows=list(clients["client"]), series={"": (values, None)}, x=metric)
        else:
            draw = partial(charts.ranked, series={"": values}, y=metric)
        untested = int(clients[metric].isna().sum())
        remark = f" Clients without this metric: {untested:,}." if untested else ""
        figures.append(Figure("clients", f"{metric} by client", f"On each client's own test rows.{remark}", draw))
        listed = clients.sort_values(metric, ascending=not wording.is_lower_better(metric), kind="stable")
        caption = "The worst first. "
    if len(clients) > _CLIENTS_LISTED:
        caption += f"{_CLIENTS_LISTED} of {len(clients):,} clients; clients.csv has them all."
    names = [name for name in listed.columns if not name.startswith("validation_") and name not in _ONLY_IN_THE_FILE]
    columns = {name: listed[name].head(_CLIENTS_LISTED) for name in names}
    return Section("Clients", figures=figures, tables=[Table("", columns, caption)])


def _traffic(history: pandas.DataFrame, is_drawn: bool) -> Iterator[Section]:
    if history.empty:
        return
    up, down = history["bytes_up"].cumsum(), history["bytes_down"].cumsum()
    time = f"The rounds took {wording.duration(history['seconds'].sum())}, without evaluation."
    if not up.iloc[-1] + down.iloc[-1]:
        yield Section("Traffic", [f"No model was sent. {time}"])
        return
    sent, received = (wording.size_in_bytes(total.iloc[-1]) for total in (up, down))
    rounds = history["round"].to_numpy()
    curves = {"from the clients": Curve(rounds, up.to_numpy()), "to the clients": Curve(rounds, down.to_numpy())}
    draw = partial(charts.lines, curves=curves, x="round", y="bytes so far")
    figure = Figure("traffic", "Bytes sent", "Payloads of the training messages.", draw)
    yield Section("Traffic", [f"The clients sent {sent} and received {received}. {time}"], [figure] * is_drawn)


def _final_metrics(run: Run) -> Iterator[Section]:
    forms = {
        "value": "{}",
        "within sites": WITHIN_SITE + "{}",
        "validation": "validation_{}",
        "over all rows": "row_{}",
        "mean of clients": "client_{}",
        "worst client": "worst_client_{}",
        "std over clients": "client_{}_std",
    }
    bare = (re.sub(r"^(worst_client_|client_(.*)_std$|client_|row_|within_site_)", r"\2", name) for name in run.metrics)
    names = list(dict.fromkeys(name.removeprefix("validation_") for name in bare))
    metrics = {name: int(value) if wording.is_count(value) else value for name, value in run.metrics.items()}
    columns = {title: [metrics.get(form.format(name), "") for name in names] for title, form in forms.items()}
    if names:
        shown = {title: values for title, values in columns.items() if set(values) != {""}}
        yield Section("Final metrics", tables=[Table("", {"metric": names} | shown, "summary.json has them in full.")])
