"""A user's table of flights."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from fedsim import InputError, Written
from fedsim.clients.optimization.sarl.airspace import ARRIVAL_KM
from fedsim.clients.optimization.sarl.rules import EN_ROUTE, STEP_S, Rules
from fedsim.clients.optimization.sarl.traffic import MOST_FLIGHTS, Flights, Floats, Integers
from fedsim.toolkit.data import name_key, value_key

EPISODE, FLIGHT, ALTITUDE, LEVEL = "episode", "flight", "altitude_ft", "flight_level"
WIDEST_KM, LATEST_S = 500, 86_400
_KM_PER_DEGREE = 111.195


@dataclass(frozen=True)
class Timetable:
    flights: Flights
    """Each episode is moved so that its middle is at (0, 0), as in the traffic that a policy learns from."""
    episodes: list[str]
    names: list[list[str]]
    """The names of each episode's flights."""
    centres: Floats
    """Each episode's middle, in the table's own coordinates."""
    is_geographic: bool = False

    @classmethod
    def numbered(cls, flights: Flights, episodes: list[str]) -> "Timetable":
        names = [[str(index + 1) for index in np.flatnonzero(row)] for row in flights.exists]
        return cls(flights, episodes, names, np.zeros((len(flights), 2)))

    def first(self, count: int) -> "Timetable":
        kept = slice(count)
        return Timetable(
            self.flights[kept], self.episodes[kept], self.names[kept], self.centres[kept], self.is_geographic
        )

    def located(self, episodes: np.ndarray, km: Floats) -> dict[str, Floats]:
        """Positions in these episodes, as columns in the table's own coordinates."""
        centres = self.centres[episodes]
        if not self.is_geographic:
            return dict(zip(("x_km", "y_km"), (centres + km).T, strict=True))
        longitude, latitude = (centres + km / _km_per_degree(centres[:, 1])).T
        return {"lat": latitude, "lon": _wrapped(longitude)}

    def varied(self, rng: np.random.Generator, episodes: int) -> Flights:
        """Some of the episodes to train on, with each flight up to two minutes late, so that the conflicts vary."""
        drawn = self.flights[rng.integers(len(self.flights), size=episodes)]
        return replace(drawn, departure=drawn.departure + rng.integers(21, size=drawn.departure.shape))


def read_timetable(cells: Written, rules: Rules) -> Timetable:
    is_geographic = "start_lat" in cells and "start_x_km" not in cells
    limits = {"lon": 360, "lat": 85} if is_geographic else {"x_km": 1e5, "y_km": 1e5}
    ends = np.stack(
        [
            np.column_stack([_within(cells, f"{end}_{axis}", -most, most) for axis, most in limits.items()])
            for end in ("start", "goal")
        ]
    )
    altitude = _altitudes(cells, rules)
    speed = _within(
        cells, "speed_kt", rules.speed_kt.low, rules.speed_kt.high, rules.cruise_kt, _advice(rules, "knots")
    )
    departure = np.rint(_within(cells, "departure_s", 0, LATEST_S, default=0) / STEP_S).astype(np.int64)
    written = cells.texts(FLIGHT) if FLIGHT in cells else [""] * len(cells)

    parts, names, centres, episodes = [], [], [], episodes_of(cells)
    for rows in episodes.values():
        if len(rows) > MOST_FLIGHTS:
            raise InputError(
                f"{cells.where(rows[MOST_FLIGHTS])}: an episode has over {MOST_FLIGHTS} flights. "
                f"Divide them with a column {EPISODE!r}."
            )
        points = ends[:, rows]
        if is_geographic:  # so that an episode across the date line stays in one piece
            points[..., 0] = points[0, 0, 0] + _wrapped(points[..., 0] - points[0, 0, 0])
        centres.append((points.min(axis=(0, 1)) + points.max(axis=(0, 1))) / 2)
        start, goal = km = (points - centres[-1]) * (_km_per_degree(centres[-1][1]) if is_geographic else 1)
        if np.abs(km).max() > WIDEST_KM / 2:
            odd = rows[np.abs(km - np.median(km, axis=(0, 1))).max(axis=(0, 2)).argmax()]
            raise InputError(
                f"{cells.where(odd)}: with this flight its episode is over {WIDEST_KM} km across. "
                "Check its position and the units, or split the table into sectors."
            )
        if (is_short := np.linalg.norm(goal - start, axis=1) <= ARRIVAL_KM).any():
            place = cells.where(rows[is_short.argmax()])
            raise InputError(f"{place}: the flight starts within {ARRIVAL_KM:g} km of its goal. Correct or remove it.")
        plain = Flights.between(start, goal, altitude[rows], rules)
        parts.append(replace(plain, speed=speed[None, rows], departure=departure[None, rows]))
        names.append([written[row].strip() or str(cells.rows[row] + 1) for row in rows])
    return Timetable(Flights.joined(parts), list(episodes), names, np.array(centres), is_geographic)


def episodes_of(cells: Written) -> dict[str, list[int]]:
    """The indices of the rows that fly together, which share a file and an `episode`, in their written order."""
    labels = [value_key(text.strip()) for text in cells.texts(EPISODE)] if EPISODE in cells else ["1"] * len(cells)
    if "" in labels:
        raise cells.fault(labels.index(""), EPISODE, "names no episode. Fill it in, or remove the row.")
    episodes = defaultdict(list)
    for index in cells.rows.argsort().tolist():
        file = int(cells.table.sheet_of_row[cells.rows[index]])
        episodes[f"{file + 1}/{labels[index]}" if len(cells.table.sheets) > 1 else labels[index]].append(index)
    return dict(episodes)


def refuse_split_episodes(split: Written) -> None:
    """Refuse an episode that is only partly held out. It would have fewer conflicts, and flatter every metric."""
    whole = episodes_of(replace(split, rows=np.arange(len(split.table))))
    for episode, rows in episodes_of(split).items():
        if len(rows) < len(whole[episode]):
            raise InputError(
                f"{split.where(rows[0])}: some flights of this episode are held out, and others are not. "
                f"Set data.test to 0 or to another file, or set data.group to {EPISODE}."
            )


def _altitudes(cells: Written, rules: Rules) -> Integers:
    """Read altitudes in feet, from a column of feet or of flight levels, which are hundreds of feet."""
    low, high, _ = rules.altitude_ft
    if ALTITUDE in cells or LEVEL not in cells:
        advice = _advice(rules, f"feet, or call a column of flight levels {LEVEL}")
        return np.rint(_within(cells, ALTITUDE, low, high, advice=advice)).astype(np.int64)
    feet = []
    for index, text in enumerate(cells.texts(LEVEL)):
        level = re.fullmatch(r"(?:FL ?)?(\d{1,3})(?:\.0*)?", text.strip(), re.IGNORECASE)
        if not level or not low <= 100 * int(level[1]) <= high:
            advice = _advice(rules, "the form 350 or FL350")
            raise cells.fault(index, LEVEL, f"is not a flight level from {low // 100} to {high // 100}. {advice}")
        feet.append(100 * int(level[1]))
    return np.array(feet, np.int64)


def _advice(rules: Rules, unit: str) -> str:
    if rules == EN_ROUTE:
        return f"Write it in {unit}."
    return f"Correct it, or set client.rules to {EN_ROUTE.name} for real levels and speeds."


def _within(
    cells: Written, column: str, low: float, high: float, default: float | None = None, advice: str = "Correct it."
) -> Floats:
    if default is not None and column not in cells:
        stem = column.partition("_")[0]
        if alike := [name for name in cells.columns if name_key(name).startswith(stem)]:
            raise InputError(
                f"{cells.origin}: the column {alike[0]!r} would be ignored. Call it {column}, or remove it."
            )
        return np.full(len(cells), default, np.float64)
    values = cells.numbers(column)
    if default is not None:
        values = np.where(np.isnan(values), default, values)
    if not (is_fine := (values >= low) & (values <= high)).all():
        problem = f"is not a number from {low:,g} to {high:,g}, as the simulator needs. {advice}"
        raise cells.fault(int(is_fine.argmin()), column, problem)
    return values


def _km_per_degree(latitude: Floats) -> Floats:
    """East and north, on a plane that touches the Earth at this latitude."""
    return np.stack([np.cos(np.radians(latitude)), np.ones_like(latitude)], axis=-1, dtype=np.float64) * _KM_PER_DEGREE


def _wrapped(degrees: Floats) -> Floats:
    return (degrees + 180) % 360 - 180
