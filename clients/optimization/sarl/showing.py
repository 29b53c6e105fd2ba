"""What a sector's flights look like in the report and in its files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedsim import Chart, Exhibit, Table, Tracks
from fedsim.clients.optimization.sarl.airspace import Outcome
from fedsim.clients.optimization.sarl.flying import TRACK_COLUMNS, Logbook
from fedsim.clients.optimization.sarl.timetable import Timetable

_SHOWN = {
    "success": "success",
    "collision": "collision",
    "out_of_bounds": "out of bounds",
    "operating_cost": "operating cost",
    "extra_km": "extra km",
    "overruled": "steps overruled",
}
_FLIGHTS_IN_A_CHART = 10


def pilots_table(books: Mapping[str, Logbook], caption: str) -> Table:
    metrics = [book.figures() for book in books.values()]
    columns = {title: [each[name] for each in metrics] for name, title in _SHOWN.items()}
    return Table("Pilots on the same traffic", {"pilot": list(books), **columns}, caption)


def track_plots(title: str, book: Logbook, names: list[str]) -> Iterator[Exhibit]:
    """One episode from above, and its altitudes over time."""
    tracks = [book.tracks[book.tracks[:, 0] == flight] for flight in range(len(names))]
    labels = names if len(set(names)) == len(names) else [f"{name} ({index})" for index, name in enumerate(names, 1)]
    crashes = [
        track[-1, 2:4] for track, outcome in zip(tracks, book.outcome, strict=True) if outcome == Outcome.COLLISION
    ]
    arrived = f"{(book.outcome == Outcome.SUCCESS).sum()} of {len(names)} flights arrive."
    paths = {label: track[:, 2:4].round(2) for label, track in zip(labels, tracks, strict=True)}
    yield Tracks(f"Tracks: {title}", paths, f"{arrived} A dot is a start, and a cross a collision.", crashes, "km")

    shown = dict(list(zip(labels, tracks, strict=True))[:_FLIGHTS_IN_A_CHART])
    times = np.unique(np.concatenate([track[:, 1] for track in shown.values()]))
    heights = {
        f"flight {name}": np.interp(times, each[:, 1], each[:, 4], np.nan, np.nan) for name, each in shown.items()
    }
    yield Chart(f"Altitudes: {title}", {"seconds": times, **heights}, f"In feet, for the first {len(shown)} flights.")


def write_flights(book: Logbook, timetable: Timetable, folder: Path) -> None:
    labels = _labels(timetable)
    outcomes = [Outcome(each).name.lower() for each in book.outcome]
    metrics = {"operating_cost": book.cost, "extra_km": book.extra_km, "separation_km": book.separation_km}
    rounded = {name: values.round(3) for name, values in metrics.items()}
    table = Table("", {**labels, "outcome": outcomes, "steps_overruled": book.overruled.astype(int), **rounded})
    table.write_csv(folder / "flights.csv")


def write_tracks(book: Logbook, timetable: Timetable, folder: Path) -> None:
    track = dict(zip(TRACK_COLUMNS, book.tracks.T, strict=True))
    flights = track.pop("aircraft").astype(int)
    km = np.column_stack([track.pop("x_km"), track.pop("y_km")])
    places = timetable.located(np.nonzero(timetable.flights.exists)[0][flights], km)
    columns = {name: [values[flight] for flight in flights] for name, values in _labels(timetable).items()}
    numbers = {"time_s": track.pop("time_s")} | places | track
    whole = "time_s", "altitude_ft", "overruled"
    rounded = {name: each.astype(int) if name in whole else each.round(5) for name, each in numbers.items()}
    Table("", {**columns, **rounded}).write_csv(folder / "tracks.csv")


def _labels(timetable: Timetable) -> dict[str, list[str]]:
    pairs = [
        (episode, name) for episode, names in zip(timetable.episodes, timetable.names, strict=True) for name in names
    ]
    return {"episode": [episode for episode, _ in pairs], "flight": [name for _, name in pairs]}
