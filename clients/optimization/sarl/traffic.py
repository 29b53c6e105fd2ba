"""Flight plans, and traffic that is drawn at random. x is east and y is north, in km."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.optimization.sarl.rules import PAPER, Rules

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MOST_FLIGHTS = 500
"""The most flights in one episode. A step compares every aircraft in the air with every other flight."""
RADIUS_KM = 40.0
_ARRAYS = ("start", "goal", "altitude", "speed", "departure", "exists")


@dataclass(frozen=True)
class Flights:
    """Independent episodes side by side. Each array starts with the axes (episode, aircraft)."""

    start: Floats
    goal: Floats
    altitude: Integers
    """The altitude in whole feet, so that two neighbouring levels are never a rounding error too close."""
    speed: Floats
    departure: Integers
    """The departure time in steps."""
    exists: Flags
    """False pads an episode that has fewer aircraft than another."""
    rules: Rules = PAPER

    @classmethod
    def between(cls, start: Floats, goal: Floats, altitude: Integers | int = 20_300, rules: Rules = PAPER) -> "Flights":
        """Flights that all leave at once, at cruising speed."""
        start, goal = np.array(start, float, ndmin=3), np.array(goal, float, ndmin=3)
        shape = start.shape[:2]
        levels = np.broadcast_to(altitude, shape).astype(np.int64)
        speed = np.full(shape, rules.cruise_kt)
        return cls(start, goal, levels, speed, np.zeros(shape, np.int64), np.ones(shape, bool), rules)

    @classmethod
    def joined(cls, parts: Sequence["Flights"]) -> "Flights":
        width = max(part.exists.shape[1] for part in parts)

        def padded(values: NDArray[Any]) -> NDArray[Any]:
            return np.pad(values, [(0, 0), (0, width - values.shape[1]), (0, 0)][: values.ndim])

        if any(part.rules != parts[0].rules for part in parts):
            raise ValueError("flights under different rules cannot be joined")
        arrays = {name: np.concatenate([padded(getattr(part, name)) for part in parts]) for name in _ARRAYS}
        return cls(**arrays, rules=parts[0].rules)

    def __len__(self) -> int:
        return len(self.exists)

    def __getitem__(self, episodes: slice | Integers) -> "Flights":
        return Flights(**{name: getattr(self, name)[episodes] for name in _ARRAYS}, rules=self.rules)


def direction(bearing: Floats) -> Floats:
    """The unit vector of a bearing, in radians clockwise from north."""
    return np.stack([np.sin(bearing), np.cos(bearing)], axis=-1)


def ring(rng: np.random.Generator, aircraft: int = 4, episodes: int = 1, rules: Rules = PAPER) -> Flights:
    """Draw traffic that starts on a circle and flies to the far side, so that all aircraft meet near the middle.

    Args:
        rng: The generator to draw with.
        aircraft: The number of aircraft in an episode.
        episodes: The number of independent episodes.
        rules: The rules of the airspace: the paper's, or `EN_ROUTE`.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.optimization.sarl import ring
        >>> ring(np.random.default_rng(0), aircraft=8, episodes=2).start.shape
        (2, 8, 2)
    """
    shape = (episodes, aircraft)
    angle = 2 * np.pi * (np.arange(aircraft) + rng.uniform(-0.25, 0.25, shape)) / aircraft
    start = direction(angle) * rng.uniform(RADIUS_KM - 2, RADIUS_KM + 2, (*shape, 1))
    goal = -RADIUS_KM * direction(angle) + direction(angle + np.pi / 2) * rng.uniform(-5, 5, (*shape, 1))
    return _on_drawn_levels(rng, start, goal, rules)


def crossing(
    rng: np.random.Generator, aircraft: int = 12, episodes: int = 1, routes: int = 3, rules: Rules = PAPER
) -> Flights:
    """Draw traffic on one-way routes through one point. Each route releases an aircraft every two to three minutes.

    Args:
        rng: The generator to draw with.
        aircraft: The number of aircraft in an episode.
        episodes: The number of independent episodes.
        routes: The number of routes.
        rules: The rules of the airspace: the paper's, or `EN_ROUTE`.
    """
    waves = -(-aircraft // routes)
    entry = RADIUS_KM * direction(np.pi * (np.arange(aircraft) % routes) / routes) * np.ones((episodes, 1, 1))
    flights = _on_drawn_levels(rng, entry, -entry, rules)
    leaving = rng.integers(20, 31, (episodes, waves, routes)).cumsum(axis=1) - 20
    flights.departure[:] = leaving.reshape(episodes, -1)[:, :aircraft]
    return flights


def _on_drawn_levels(rng: np.random.Generator, start: Floats, goal: Floats, rules: Rules) -> Flights:
    levels = rules.lowest_drawn_ft + rules.apart_ft * rng.integers(4, size=start.shape[:2])
    return Flights.between(rules.scale * start, rules.scale * goal, levels, rules)
