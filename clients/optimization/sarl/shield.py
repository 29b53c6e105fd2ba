"""The Kinematic Safety Shield. It reads only the observation, so it fits around any policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedsim.clients.optimization.sarl.observation import (
    PRIORITY,
    Observation,
    altitude_ft,
    position_km,
    velocity_km_per_s,
)
from fedsim.clients.optimization.sarl.traffic import CEILING_FT, FLOOR_FT, LEVEL_FT, Flags, Floats

Policy = Callable[[Observation], Floats]
"""Gives each aircraft a change of speed, altitude and heading, each in [-1, 1]. A positive heading turns right."""
Shielding = Literal["none", "standard", "strict"]

CLIMB = 1
HORIZON_S, URGENT_S = 120.0, 30.0
SAFE_KM, URGENT_KM = 5.0, 1.0


class Verdict(NamedTuple):
    actions: Floats
    overruled: Flags
    """Where a conflict changed the action."""


def closest_approach(offset: Floats, velocity: Floats) -> tuple[Floats, Floats]:
    """When two aircraft are nearest, and how near: t = -r.v / |v|^2 and |r + t v|. At equal velocity t is 0."""
    time = -(offset * velocity).sum(-1) / np.maximum((velocity * velocity).sum(-1), 1e-12)
    return time, np.linalg.norm(offset + time[..., None] * velocity, axis=-1)


def shield(seen: Observation, actions: Floats, strict: bool = False) -> Verdict:
    """Overrule the aircraft whose nearest miss on their own level is within 5 km and two minutes.

    `strict` is our addition: it also refuses a policy's change of level towards a conflict.
    """
    own, others = seen.own[:, None], seen.neighbours
    offset = position_km(others) - position_km(own)
    time, miss = closest_approach(offset, velocity_km_per_s(others) - velocity_km_per_s(own))
    altitude, above = altitude_ft(seen.own), altitude_ft(others) - altitude_ft(own)
    converging = seen.mask & (time > 0) & (time < HORIZON_S) & (miss < SAFE_KM)
    threats = converging & (np.abs(above) < LEVEL_FT)
    worst = np.arange(len(actions)), np.where(threats, miss, np.inf).argmin(axis=1)
    overruled = threats[worst]
    urgent = overruled & ((miss[worst] < URGENT_KM) | (time[worst] < URGENT_S))

    safe = np.array(actions, float)
    if strict:
        gap = np.abs(above - np.rint(safe[:, CLIMB, None] * LEVEL_FT))
        # Both of a pair may make for the level between them in one step, so the smaller id leaves a level spare.
        needed = np.where(others[..., PRIORITY] > 0, LEVEL_FT, 2 * LEVEL_FT)
        near = converging | (seen.mask & (np.linalg.norm(offset, axis=-1) < SAFE_KM))
        refused = (near & (gap < needed) & (gap < np.abs(above))).any(axis=1)
        safe[refused, CLIMB] = 0
    safe[overruled, 0], safe[overruled, 2] = -0.2, 1
    safe[urgent] = 0
    safe[urgent, CLIMB] = others[..., PRIORITY][worst][urgent]
    target = altitude + np.rint(safe[:, CLIMB] * LEVEL_FT)
    safe[(target < FLOOR_FT) | (target > CEILING_FT), CLIMB] = 0
    return Verdict(safe, overruled | refused if strict else overruled)


@dataclass(frozen=True)
class Shielded:
    """Any policy, behind the shield."""

    policy: Policy
    strict: bool = False

    def __call__(self, seen: Observation) -> Floats:
        return shield(seen, self.policy(seen), self.strict).actions
