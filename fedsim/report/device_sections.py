"""What a run on the virtual clock adds to its report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from fedsim.common.exhibits import Table
from fedsim.core.round import TIMELINE
from fedsim.report import charts, wording
from fedsim.report.page import ROWS_AT_MOST, Figure, Section
from fedsim.store.result import Run

_VISITS_DRAWN = 300
_CLIENTS_DRAWN = 60
_OUTCOMES = {
    "replied": 0,
    "partial": 6,
    "late": 1,
    "dropped out": 3,
    "went offline": 5,
    "not needed": 9,
    "rejected": 4,
}
"""The place of each one's colour."""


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
        caption = "No reply of theirs counted. clients.csv has every client's device and turns."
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
    yield Figure("timeline", "Timeline", caption, partial(_draw_timeline, rows=rows, visits=drawn))


def _draw_timeline(axes: Axes, rows: dict[str, int], visits: Sequence[list[Any]]) -> None:
    handles: dict[str, Any] = {}
    for outcome, place in _OUTCOMES.items():
        if own := [(rows[client], end - start, start) for client, start, end, its in visits if its == outcome]:
            heights, widths, starts = zip(*own, strict=True)
            handles[outcome] = axes.barh(heights, widths, 0.8, starts, color=charts.colour(place), ec="white", lw=0.2)
    axes.set(xlabel="simulated seconds", ylabel="client")
    axes.set_xlim(left=0)
    charts.name_rows(axes, list(rows))
    axes.figure.legend(
        list(handles.values()), list(handles), loc="outside upper center", ncols=3, columnspacing=1, handlelength=1
    )
