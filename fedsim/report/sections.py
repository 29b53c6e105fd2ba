"""The sections that the reports of a run and of a comparison share, and those of a run on the virtual clock."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.common import exhibits
from fedsim.common.exhibits import (
    Chart,
    Exhibit,
    Forest,
    Graph,
    Histogram,
    Images,
    Note,
    SurvivalCurves,
    Table,
    Tracks,
    Tree,
    Words,
)
from fedsim.core.round import TIMELINE
from fedsim.report import charts, study_charts, wording
from fedsim.report.charts import graph, images, tracks, tree
from fedsim.report.page import ROWS_AT_MOST, Figure, Listing, Section
from fedsim.store.folder import SCENARIO
from fedsim.store.result import Run

_DRAWN: dict[type[Exhibit], Callable[..., None]] = {
    Chart: charts.chart,
    Forest: study_charts.forest,
    SurvivalCurves: study_charts.survival_curves,
    Histogram: study_charts.histogram,
    Graph: graph,
    Tracks: tracks,
    Tree: tree,
    Images: images,
}


def label_mix(run: Run, remark: str = "", suffix: str = "") -> Iterator[Figure]:
    if mix := run.details.get("label_mix"):
        shown, total = len(mix["clients"]), run.details["clients"]
        which = f"{shown} of the {total:,} clients, evenly spaced" if shown < total else "each client"
        caption = f"The labels of the training rows at {which}{remark}."
        yield Figure(f"label-mix{suffix}", "Label mix", caption, partial(charts.label_mix, **mix))


def dropped_clients(runs: Mapping[str, Run]) -> Section:
    """`runs` are by the name that tells them apart, which is empty for a run on its own."""
    rounds: dict[tuple[str, str], list[int]] = {}
    reasons: dict[tuple[str, str], str] = {}
    for name, run in runs.items():
        for number, dropped in run.history[["round", "dropped"]].dropna().values if "dropped" in run.history else ():
            for client, reason in dropped.items():
                rounds.setdefault((name, client), []).append(number)
                reasons.setdefault((name, client), reason)
    if not rounds:
        return Section("Dropped clients", ["No client was left out of a round."])
    keys = sorted(rounds, key=lambda key: -len(rounds[key]))[:ROWS_AT_MOST]
    columns: dict[str, list[object]] = {"run": [name for name, _ in keys]} if any(runs) else {}
    columns |= {
        "client": [client for _, client in keys],
        "rounds": [len(rounds[key]) for key in keys],
        "first in": [rounds[key][0] for key in keys],
        "first reason": [reasons[key] for key in keys],
    }
    caption = f"The {len(keys)} most often left out, of {len(rounds):,}. " if len(keys) < len(rounds) else ""
    text = f"Replies left out of a round: {sum(map(len, rounds.values())):,}."
    return Section("Dropped clients", [text], tables=[Table("", columns, f"{caption}rounds.jsonl has every reason.")])


def method_exhibits(run: Run, title: str, prefix: str) -> Iterator[Section]:
    text, figures, tables, words = [], [], [], []
    for index, exhibit in enumerate(_exhibits(run), start=1):
        if isinstance(exhibit, Note):
            text += [exhibit.text] * (not exhibit.conclusion)
        elif type(exhibit) in _DRAWN:
            name = f"{prefix}-{index}-{wording.slug(exhibit.title)}".rstrip("-")
            draw = partial(_DRAWN[type(exhibit)], exhibit=exhibit)
            figures.append(Figure(name, exhibit.title, exhibit.caption, draw))
        elif isinstance(exhibit, Table):
            tables.append(exhibit)
        elif isinstance(exhibit, Words):
            words.append(exhibit)
    if text or figures or tables or words:
        yield Section(title, text, figures, tables, words=words)


def conclusion(run: Run) -> str:
    """The method's own summing up, if it gave one."""
    return " ".join(exhibit.text for exhibit in _exhibits(run) if isinstance(exhibit, Note) and exhibit.conclusion)


def _exhibits(run: Run) -> Iterator[Exhibit]:
    return map(exhibits.restore, run.details.get("exhibits", ()))


def repeating(verb: str, folder: Path, versions: Mapping[str, str], *remarks: str) -> Section:
    scenario = folder / SCENARIO
    listings = [Listing("Command", wording.command(verb, scenario))]
    if scenario.is_file():
        listings.append(Listing(SCENARIO, scenario.read_text("utf-8", errors="replace"), is_folded=True))
    made_with = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Section("Repeat it", [*remarks, *[f"Run with {made_with}."] * bool(versions)], listings=listings)


_VISITS_DRAWN = 300
_CLIENTS_DRAWN = 60


def participation(run: Run) -> Iterator[Section]:
    if TIMELINE not in run.history:
        return
    visits = [visit for own in run.history[TIMELINE] for visit in own]
    clock, outcomes = float(run.history["clock"].iloc[-1]), Counter(outcome for *_, outcome in visits)
    text = [f"The run took {wording.duration(clock)} of simulated time."] * (clock > 0)
    if outcomes:
        counts = ", ".join(f"{outcome} {count:,}" for outcome, count in outcomes.most_common())
        text.append(f"How the clients' {wording.count(len(visits), 'turn')} ended: {counts}.")
    figures = list(_timeline(run, visits)) if clock > 0 and visits else []
    tables = []
    if "times_counted" in run.clients:
        absent = run.clients[run.clients["times_counted"] == 0]
        share = absent["train_rows"].sum() / run.clients["train_rows"].sum()
        text.append(
            f"{len(absent):,} of the {len(run.clients):,} clients never took part. They hold {share:.1%} of the rows."
            if len(absent)
            else "Every client took part at least once."
        )
        names = ["client", "train_rows", "tier", "speed", "times_asked", run.headline]
        columns = {name: absent[name].head(ROWS_AT_MOST) for name in names if name and name in absent}
        caption = "None of their replies counted. clients.csv has every client's device and turns."
        tables = [Table("Who never took part", columns, caption)] * bool(len(absent))
    yield Section("Devices and participation", text, figures, tables)


def _timeline(run: Run, visits: list[list[Any]]) -> Iterator[Figure]:
    asked = list(dict.fromkeys(client for client, *_ in visits))
    has_speeds = "speed" in run.clients
    if not run.clients.empty:
        ordered = run.clients.sort_values("speed", ascending=False, kind="stable") if has_speeds else run.clients
        shown = set(asked[:_CLIENTS_DRAWN]) if len(ordered) > _CLIENTS_DRAWN else set(ordered["client"])
        asked = [client for client in ordered["client"] if client in shown]
    rows = {client: row for row, client in enumerate(asked[:_CLIENTS_DRAWN])}
    drawn = [visit for visit in visits if visit[0] in rows][:_VISITS_DRAWN]
    caption = "From a client's instruction to the end of its turn" + (
        ", the fastest at the top." if has_speeds else "."
    )
    if len(drawn) < len(visits):
        caption += f" The first {len(drawn):,} turns of {len(rows):,} clients; rounds.jsonl has them all."
    yield Figure("timeline", "Timeline", caption, partial(charts.timeline, rows=rows, visits=drawn))
