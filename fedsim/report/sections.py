"""The sections that the reports of a run and of a comparison share."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.common import exhibits
from fedsim.common.exhibits import Chart, Exhibit, Graph, Images, Note, Table, Tracks, Tree, Words
from fedsim.report import charts, wording
from fedsim.report.charts import graph, images, tracks, tree
from fedsim.report.page import ROWS_AT_MOST, Figure, Listing, Section
from fedsim.store.folder import SCENARIO
from fedsim.store.result import Run

_DRAWN: dict[type[Exhibit], Callable[..., None]] = {
    Chart: charts.exhibit,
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
    for place, exhibit in enumerate(_exhibits(run), start=1):
        if isinstance(exhibit, Note):
            text += [exhibit.text] * (not exhibit.conclusion)
        elif type(exhibit) in _DRAWN:
            name = f"{prefix}-{place}-{wording.slug(exhibit.title)}".rstrip("-")
            figures.append(Figure(name, exhibit.title, exhibit.caption, partial(_draw, exhibit)))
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


def _draw(exhibit: Exhibit, axes: Any) -> None:
    _DRAWN[type(exhibit)](axes, exhibit)


def repeating(verb: str, folder: Path, versions: Mapping[str, str], *remarks: str) -> Section:
    scenario = folder / SCENARIO
    listings = [Listing("Command", wording.command(verb, scenario))]
    if scenario.is_file():
        listings.append(Listing(SCENARIO, scenario.read_text("utf-8", errors="replace"), is_folded=True))
    made_with = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Section("Repeat it", [*remarks, *[f"Run with {made_with}."] * bool(versions)], listings=listings)
