"""What an aircraft observes, and the index of each feature. Angles are given as sine and cosine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.optimization.sarl.rules import KM_PER_S_PER_KT, PAPER, Rules
from fedsim.clients.optimization.sarl.traffic import Flags, Floats, Integers

OWN_SIZE, NEIGHBOUR_SIZE, NEIGHBOURS = 20, 15, 5
RANGE_KM = 50.0
KT_SCALE, OFF_LEVEL_SCALE = 50.0, 3000.0

# An aircraft's own numbers and a neighbour's begin alike.
POSITION, SPEED, ALTITUDE, HEADING = slice(0, 2), 2, 3, slice(4, 6)
# Its own.
ROUTE, SHARE_FLOWN, CROSS_TRACK, GOAL_BEARING, TURN_TO_GOAL = slice(6, 10), 10, 11, slice(12, 14), slice(14, 16)
OFF_LEVEL, GOAL_AHEAD_AND_RIGHT = 16, slice(18, 20)
# A neighbour's. Its last three numbers are padding.
SAME_LEVEL, PRIORITY, OFFSET, BEARING = 6, 7, slice(8, 10), slice(10, 12)

Features = NDArray[np.float32]


@dataclass(frozen=True)
class Observation:
    """What a policy sees, with one row per aircraft in the air. It unpacks into its three arrays.

    Args:
        own: Each aircraft's own features.
        neighbours: The features of its nearest neighbours.
        mask: Which neighbours exist.
        rules: The rules of the airspace.
    """

    own: Features
    """Each aircraft's own features, with shape (aircraft, 20)."""
    neighbours: Features
    """The neighbours' features, with shape (aircraft, 5, 15), nearest first and padded with zeros."""
    mask: Flags
    """Which neighbours exist, with shape (aircraft, 5)."""
    rules: Rules = PAPER
    """The rules of the airspace, which set the features' units."""

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.own, self.neighbours, self.mask))

    def take(self, rows: Integers) -> "Observation":
        """The observation of only these rows."""
        return Observation(self.own[rows], self.neighbours[rows], self.mask[rows], self.rules)


def position_km(features: Features, rules: Rules) -> Floats:
    return np.asarray(features[..., POSITION].astype(float) * RANGE_KM * rules.scale)


def velocity_km_per_s(features: Features, rules: Rules) -> Floats:
    knots = features[..., SPEED, None].astype(float) * KT_SCALE * rules.scale + rules.cruise_kt
    return np.asarray(features[..., HEADING] * knots * KM_PER_S_PER_KT)


def height_ft(features: Features, rules: Rules) -> Floats:
    """Above the middle of the observer's own band, so that a conflict looks the same on every level."""
    return np.asarray(np.rint(features[..., ALTITUDE].astype(float) * rules.altitude_ft.reach))
