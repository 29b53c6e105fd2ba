"""Point-mass aircraft on a plane. Many episodes advance in one step."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fedsim.clients.optimization.sarl import observation as at
from fedsim.clients.optimization.sarl.observation import NEIGHBOURS, RANGE_KM, Observation
from fedsim.clients.optimization.sarl.shield import Shielding, Verdict, shield
from fedsim.clients.optimization.sarl.traffic import (
    CEILING_FT,
    CRUISE_KT,
    FASTEST_KT,
    FLOOR_FT,
    KM_PER_S_PER_KT,
    LEVEL_FT,
    SLOWEST_KT,
    STEP_S,
    Flags,
    Flights,
    Floats,
    Integers,
    direction,
)

STEP_KT, STEP_DEGREES = 4.5, 5.0
COLLISION_KM, CORRIDOR_KM, ARRIVAL_KM = 2.0, 20.0, 5.0
STEPS_ALLOWED, STEPS_PER_KM = 200, 2.4
"""A flight has 200 steps, or more on a route over 83 km."""


class Outcome(IntEnum):
    OPEN = 0
    SUCCESS = 1
    COLLISION = 2
    OUT_OF_BOUNDS = 3
    UNFINISHED = 4


_PRIZES = np.array([0.0, 200.0, -1000.0, -50.0, 0.0])


class Step(NamedTuple):
    """A row for each aircraft that moved."""

    aircraft: Integers
    """Its number: episode * aircraft per episode + its place in the episode."""
    reward: Floats
    outcome: Integers
    overruled: Flags
    separation: Floats
    """The km to the nearest aircraft under 300 ft away in height; infinite without one."""
    seen: Observation
    """What it sees after the step."""


class Airspace:
    """`seen` has a row for each aircraft in `flying`, and `step` takes an action for each."""

    def __init__(self, flights: Flights, shielding: Shielding = "none") -> None:
        if shielding not in ("none", "standard", "strict"):
            raise ValueError(f"the shield is 'none', 'standard' or 'strict', not {shielding!r}")
        self.shielding, self.width, self.time = shielding, flights.exists.shape[1], 0
        self.start, self.goal = flights.start.reshape(-1, 2), flights.goal.reshape(-1, 2)
        self.length = np.linalg.norm(self.goal - self.start, axis=1)
        self.course = np.arctan2(*(self.goal - self.start).T)
        self.forward = direction(self.course)
        self.assigned, self.departure = flights.altitude.ravel(), flights.departure.ravel()
        self.deadline = self.departure + np.maximum(STEPS_ALLOWED, STEPS_PER_KM * self.length).astype(int)
        self.position, self.heading = self.start.copy(), self.course.copy()
        self.altitude, self.speed = self.assigned.copy(), flights.speed.flatten()
        self.distance = np.zeros(len(self.length))
        self.is_open = flights.exists.flatten()
        self._release()
        self.seen = self._observe(self.flying)

    @property
    def is_over(self) -> bool:
        return not len(self.flying)

    def step(self, actions: Floats) -> Step:
        """The shield decides what is flown, and the reward charges for what was asked."""
        moved, asked = self.flying, np.asarray(actions, float)
        if asked.shape != (len(moved), 3) or not np.isfinite(asked).all():
            raise ValueError(f"a policy must give 3 finite numbers for each of the {len(moved)} aircraft in the air")
        asked = asked.clip(-1, 1)
        verdict = Verdict(asked, np.zeros(len(moved), bool))
        if self.shielding != "none":
            verdict = shield(self.seen, asked, self.shielding == "strict")
        gained = self._move(moved, verdict.actions)
        self.time += 1

        others, _, distance = self._around(moved)
        is_level = np.abs(self.altitude[others] - self.altitude[moved, None]) < LEVEL_FT
        separation = np.where(is_level, distance, np.inf).min(axis=1)
        _, across = _in_frame(self.position[moved] - self.start[moved], self.forward[moved])
        outcome = np.where(self.time >= self.deadline[moved], Outcome.UNFINISHED, Outcome.OPEN)
        outcome[np.linalg.norm(self.goal[moved] - self.position[moved], axis=1) < ARRIVAL_KM] = Outcome.SUCCESS
        outcome[np.abs(across) > CORRIDOR_KM] = Outcome.OUT_OF_BOUNDS
        outcome[separation < COLLISION_KM] = Outcome.COLLISION

        astray = self.heading[moved] - self.course[moved] - np.arctan(-5 * across)
        reward = _PRIZES[outcome] - 5 * verdict.overruled - 0.5 * np.abs(asked).mean(axis=1)
        reward -= np.abs(across) + 0.1 * across**2 + np.abs(self.altitude[moved] - self.assigned[moved]) / 100
        reward -= np.abs((astray + np.pi) % (2 * np.pi) - np.pi) / np.pi
        reward += np.where(gained > 0, np.minimum(gained, 5), 0.5 * gained)

        self.is_open[moved] = outcome == Outcome.OPEN
        self._release()
        both = np.union1d(moved, self.flying)
        seen = self._observe(both)
        self.seen = seen.take(np.searchsorted(both, self.flying))
        after = seen.take(np.searchsorted(both, moved))
        return Step(moved, reward.clip(-500, 200), outcome, verdict.overruled, separation, after)

    def _release(self) -> None:
        """An empty sky skips to the next departure."""
        if self.is_open.any():
            self.time = max(self.time, int(self.departure[self.is_open].min()))
        self.in_air = self.is_open & (self.departure <= self.time)
        self.flying = np.flatnonzero(self.in_air)

    def _move(self, aircraft: Integers, actions: Floats) -> Floats:
        """The km that each gained along its route."""
        self.speed[aircraft] = (self.speed[aircraft] + STEP_KT * actions[:, 0]).clip(SLOWEST_KT, FASTEST_KT)
        self.altitude[aircraft] = (self.altitude[aircraft] + np.rint(LEVEL_FT * actions[:, 1])).clip(
            FLOOR_FT, CEILING_FT
        )
        self.heading[aircraft] += np.radians(STEP_DEGREES) * actions[:, 2]
        covered = self.speed[aircraft] * KM_PER_S_PER_KT * STEP_S
        shift = covered[:, None] * direction(self.heading[aircraft])
        self.position[aircraft] += shift
        self.distance[aircraft] += covered
        return _in_frame(shift, self.forward[aircraft])[0]

    def _around(self, aircraft: Integers) -> tuple[Integers, Floats, Floats]:
        """The flights of each one's episode, their offsets, and their distances: infinite if not in the air."""
        others = (aircraft - aircraft % self.width)[:, None] + np.arange(self.width)
        offset = self.position[others] - self.position[aircraft, None]
        is_there = self.in_air[others] & (others != aircraft[:, None])
        return others, offset, np.where(is_there, np.sqrt(offset[..., 0] ** 2 + offset[..., 1] ** 2), np.inf)

    def _describe(self, aircraft: Integers, features: at.Features) -> None:
        features[..., at.POSITION] = self.position[aircraft] / RANGE_KM
        features[..., at.SPEED] = (self.speed[aircraft] - CRUISE_KT) / at.KT_SCALE
        features[..., at.ALTITUDE] = (self.altitude[aircraft] - at.MIDDLE_FT) / at.FT_SCALE
        features[..., at.HEADING] = direction(self.heading[aircraft])

    def _observe(self, aircraft: Integers) -> Observation:
        own = np.zeros((len(aircraft), at.OWN_SIZE), np.float32)
        self._describe(aircraft, own)
        position, start, goal = self.position[aircraft], self.start[aircraft], self.goal[aircraft]
        along, across = _in_frame(position - start, self.forward[aircraft])
        bearing = np.arctan2(*(goal - position).T)
        turn = direction(bearing - self.heading[aircraft])
        ahead_and_right = np.linalg.norm(goal - position, axis=1, keepdims=True) * turn[:, ::-1]
        own[:, at.ROUTE] = np.hstack([start, goal]) / RANGE_KM
        own[:, at.SHARE_FLOWN], own[:, at.CROSS_TRACK] = along / self.length[aircraft], across / CORRIDOR_KM
        own[:, at.GOAL_BEARING], own[:, at.TURN_TO_GOAL] = direction(bearing), turn
        own[:, at.OFF_LEVEL] = (self.altitude[aircraft] - self.assigned[aircraft]) / at.OFF_LEVEL_SCALE
        own[:, at.GOAL_AHEAD_AND_RIGHT] = np.copysign(
            np.minimum(np.log1p(np.abs(ahead_and_right)) / np.log(51), 1), ahead_and_right
        )

        others, offset, distance = self._around(aircraft)
        nearest = np.arange(len(aircraft))[:, None], distance.argsort(axis=1, kind="stable")[:, :NEIGHBOURS]
        others, offset, count = others[nearest], offset[nearest], min(NEIGHBOURS, self.width)
        mask = np.zeros((len(aircraft), NEIGHBOURS), bool)
        mask[:, :count] = distance[nearest] <= RANGE_KM
        neighbours = np.zeros((len(aircraft), NEIGHBOURS, at.NEIGHBOUR_SIZE), np.float32)
        found = neighbours[:, :count]
        self._describe(others, found)
        found[..., at.SAME_LEVEL] = np.abs(self.altitude[others] - self.altitude[aircraft, None]) < LEVEL_FT
        found[..., at.PRIORITY] = np.sign(aircraft[:, None] - others)
        found[..., at.OFFSET] = (np.stack(_in_frame(offset, self.forward[aircraft, None]), -1) / 33.3).clip(-3, 3)
        found[..., at.BEARING] = direction(np.arctan2(offset[..., 0], offset[..., 1]))
        neighbours[~mask] = 0
        return Observation(own, neighbours, mask)


def _in_frame(offset: Floats, forward: Floats) -> tuple[Floats, Floats]:
    """How far an offset leads ahead, and to the right."""
    east, north = offset[..., 0], offset[..., 1]
    return east * forward[..., 0] + north * forward[..., 1], east * forward[..., 1] - north * forward[..., 0]
