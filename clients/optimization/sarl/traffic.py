"""Flight plans, and traffic that is drawn at random. x is east and y is north, in km."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

STEP_S = 6.0
KM_PER_S_PER_KT = 1.852 / 3600
FLOOR_FT, CEILING_FT, LEVEL_FT = 20_000, 21_000, 300
SLOWEST_KT, CRUISE_KT, FASTEST_KT = 200.0, 250.0, 300.0
MOST_FLIGHTS = 500
"""In one episode. A step compares every aircraft in the air with every other flight."""
RADIUS_KM = 40.0


@dataclass(frozen=True)
class Flights:
    """Independent episodes side by side. Each array starts with the axes (episode, aircraft)."""

    start: Floats
    goal: Floats
    altitude: Integers
    """In whole feet, so that two neighbouring levels are never a rounding error too close."""
    speed: Floats
    departure: Integers
    """In steps."""
    exists: Flags
    """False pads an episode that has fewer aircraft than another."""

    @classmethod
    def between(cls, start: Floats, goal: Floats, altitude: Integers | int = FLOOR_FT + LEVEL_FT) -> "Flights":
        """Flights that all leave at once, at cruising speed."""
        start, goal = np.array(start, float, ndmin=3), np.array(goal, float, ndmin=3)
        shape = start.shape[:2]
        levels = np.broadcast_to(altitude, shape).astype(np.int64)
        return cls(start, goal, levels, np.full(shape, CRUISE_KT), np.zeros(shape, np.int64), np.ones(shape, bool))

    @classmethod
    def joined(cls, parts: Sequence["Flights"]) -> "Flights":
        width = max(part.exists.shape[1] for part in parts)

        def padded(values: NDArray[Any]) -> NDArray[Any]:
            return np.pad(values, [(0, 0), (0, width - values.shape[1]), (0, 0)][: values.ndim])

        return cls(*(np.concatenate([padded(getattr(part, each.name)) for part in parts]) for each in fields(cls)))

    def __len__(self) -> int:
        return len(self.exists)

    def __getitem__(self, episodes: slice | Integers) -> "Flights":
        return Flights(*(getattr(self, each.name)[episodes] for each in fields(self)))


def direction(bearing: Floats) -> Floats:
    """The unit vector of a bearing, in radians clockwise from north."""
    return np.stack([np.sin(bearing), np.cos(bearing)], axis=-1)


def ring(rng: np.random.Generator, aircraft: int = 4, episodes: int = 1) -> Flights:
    """Aircraft around a circle, which all make for its far side at once and so meet near the middle."""
    shape = (episodes, aircraft)
    angle = 2 * np.pi * (np.arange(aircraft) + rng.uniform(-0.25, 0.25, shape)) / aircraft
    start = direction(angle) * rng.uniform(RADIUS_KM - 2, RADIUS_KM + 2, (*shape, 1))
    goal = -RADIUS_KM * direction(angle) + direction(angle + np.pi / 2) * rng.uniform(-5, 5, (*shape, 1))
    return Flights.between(start, goal, FLOOR_FT + LEVEL_FT * rng.integers(4, size=shape))


def crossing(rng: np.random.Generator, aircraft: int = 12, episodes: int = 1, routes: int = 3) -> Flights:
    """One-way routes through one point. Each releases an aircraft every two to three minutes."""
    shape, waves = (episodes, aircraft), -(-aircraft // routes)
    entry = RADIUS_KM * direction(np.pi * (np.arange(aircraft) % routes) / routes) * np.ones((episodes, 1, 1))
    flights = Flights.between(entry, -entry, FLOOR_FT + LEVEL_FT * rng.integers(4, size=shape))
    leaving = rng.integers(20, 31, (episodes, waves, routes)).cumsum(axis=1) - 20
    flights.departure[:] = leaving.reshape(episodes, -1)[:, :aircraft]
    return flights
