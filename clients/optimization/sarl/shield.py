"""The Kinematic Safety Shield. It reads only the observation, so it fits around any policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedsim.clients.optimization.sarl.observation import (
    PRIORITY,
    Observation,
    height_ft,
    position_km,
    velocity_km_per_s,
)
from fedsim.clients.optimization.sarl.rules import STEP_FT
from fedsim.clients.optimization.sarl.traffic import Flags, Floats

Policy = Callable[[Observation], Floats]
"""Gives each aircraft a change of speed, altitude and heading, each in [-1, 1]. A positive heading turns right."""
Shielding = Literal["none", "standard", "strict"]

CLIMB = 1
HORIZON_S, URGENT_S = 120.0, 30.0


class Verdict(NamedTuple):
    actions: Floats
    overruled: Flags
    """Where a conflict changed the action."""


def closest_approach(offset: Floats, velocity: Floats) -> tuple[Floats, Floats]:
    """When two aircraft are nearest, and how near: t = -r.v / |v|^2 and |r + t v|. At equal velocity t is 0."""
    time = -(offset * velocity).sum(-1) / np.maximum((velocity * velocity).sum(-1), 1e-12)
    return time, np.linalg.norm(offset + time[..., None] * velocity, axis=-1)


def shield(seen: Observation, actions: Floats, strict: bool = False) -> Verdict:
    """Overrule the aircraft whose nearest miss on their own level is within the rules' `safe_km` and two minutes.

    `strict` is our addition: it also refuses a policy's change of level towards a conflict.
    """
    own, others, rules = seen.own[:, None], seen.neighbours, seen.rules
    offset = position_km(others, rules) - position_km(own, rules)
    velocity = velocity_km_per_s(others, rules) - velocity_km_per_s(own, rules)
    nearest_in, miss = closest_approach(offset, velocity)
    # One that overtakes slowly loses separation many minutes before it is nearest.
    inside_km = np.sqrt(np.maximum(rules.guard_km**2 - miss**2, 0))
    time = nearest_in - inside_km / np.maximum(np.linalg.norm(velocity, axis=-1), 1e-6)
    above = height_ft(others, rules) - height_ft(own, rules)
    converging = seen.mask & (nearest_in > 0) & (time < HORIZON_S) & (miss < rules.safe_km)
    threats = converging & (np.abs(above) < rules.apart_ft)
    worst = np.arange(len(actions)), np.where(threats, miss, np.inf).argmin(axis=1)
    overruled = threats[worst]
    urgent = overruled & ((miss[worst] < rules.apart_km / 2) | (time[worst] < URGENT_S))

    safe = np.array(actions, float)
    if strict:
        gap = np.abs(above - np.rint(safe[:, CLIMB, None] * STEP_FT))
        # Both of a pair may make for the space between them in one step, so the smaller id leaves a step spare.
        needed = np.where(others[..., PRIORITY] > 0, rules.apart_ft, rules.apart_ft + STEP_FT)
        near = converging | (seen.mask & (np.linalg.norm(offset, axis=-1) < rules.safe_km))
        refused = (near & (gap < needed) & (gap < np.abs(above))).any(axis=1)
        safe[refused, CLIMB] = 0
    safe[overruled, 0], safe[overruled, 2] = -0.2, 1
    safe[urgent] = 0
    # The larger id climbs. A pair that is already a step apart moves further apart, and does not cross.
    away = np.where(np.abs(above) < STEP_FT, others[..., PRIORITY], -np.sign(above))
    safe[urgent, CLIMB] = away[worst][urgent]
    target = height_ft(seen.own, rules) + np.rint(safe[:, CLIMB] * STEP_FT)
    safe[np.abs(target) > rules.altitude_ft.reach, CLIMB] = 0
    return Verdict(safe, overruled | refused if strict else overruled)


@dataclass(frozen=True)
class Shielded:
    """A policy behind SARL's safety shield, which overrules it near a conflict.

    Args:
        policy: A function from an `Observation` to one row of three actions per aircraft.
        strict: Whether the shield also refuses a change of level towards a conflict.
    """

    policy: Policy
    strict: bool = False

    def __call__(self, seen: Observation) -> Floats:
        return shield(seen, self.policy(seen), self.strict).actions
