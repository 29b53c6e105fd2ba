"""Point-mass aircraft on a plane. Many episodes advance in one step."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fedsim.clients.optimization.sarl import observation as at
from fedsim.clients.optimization.sarl.observation import NEIGHBOURS, RANGE_KM, Observation
from fedsim.clients.optimization.sarl.rules import KM_PER_S_PER_KT, PAPER, STEP_DEGREES, STEP_FT, STEP_KT, STEP_S
from fedsim.clients.optimization.sarl.shield import Shielding, Verdict, shield
from fedsim.clients.optimization.sarl.traffic import Flags, Flights, Floats, Integers, direction

CORRIDOR_KM, ARRIVAL_KM = 20.0, 5.0
STEPS_ALLOWED, STEPS_PER_KM = 200, 2.4
"""A flight has 200 steps, or more on a route over 83 km."""


class Outcome(IntEnum):
    OPEN = 0
    SUCCESS = 1
    COLLISION = 2
    """Closer than the rules allow."""
    OUT_OF_BOUNDS = 3
    UNFINISHED = 4


_PRIZES = np.array([0.0, 200.0, -1000.0, -50.0, 0.0])


class Step(NamedTuple):
    """A row for each aircraft that moved."""

    aircraft: Integers
    """Each aircraft's number: episode * aircraft per episode + its index in the episode."""
    reward: Floats
    outcome: Integers
    overruled: Flags
    separation: Floats
    """The km to the nearest aircraft under a level away in height; infinite without one."""
    seen: Observation
    """What it sees after the step."""


class Airspace:
    """A simulator of point-mass aircraft, which advances many episodes at once.

    Args:
        flights: The flight plans, such as from `ring` or `crossing`.
        shielding: `none`, `standard` or `strict`.

    Attributes:
        flying: The numbers of the aircraft in the air.
        seen: Their `Observation`, with one row for each.
        rules: The flights' rules of separation.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.optimization.sarl import Airspace, ring
        >>> sky = Airspace(ring(np.random.default_rng(0), aircraft=3))
        >>> sky.step(np.zeros((3, 3))).reward.shape, sky.is_over
        ((3,), False)
    """

    def __init__(self, flights: Flights, shielding: Shielding = "none") -> None:
        if shielding not in ("none", "standard", "strict"):
            raise ValueError(f"the shield is 'none', 'standard' or 'strict', not {shielding!r}")
        self.shielding, self.width, self.time = shielding, flights.exists.shape[1], 0
        self.rules, self.filed_speed = flights.rules, flights.speed.ravel()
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
        for name, filed in {"altitude_ft": self.assigned, "speed_kt": self.filed_speed}.items():
            low, high, _ = getattr(self.rules, name)
            if ((filed < low) | (filed > high))[self.is_open].any():
                raise ValueError(f"under the {self.rules.name} rules, a flight's {name} is from {low:,} to {high:,}")
        self._release()
        self.seen = self._observe(self.flying)

    @property
    def is_over(self) -> bool:
        """Whether every flight has ended."""
        return not len(self.flying)

    def step(self, actions: Floats) -> Step:
        """Advance by 6 seconds.

        The shield may overrule an action, but the reward is charged for the action that was requested.

        Args:
            actions: For each aircraft in `flying`, a change of speed, altitude and heading, each from -1 to 1.

        Returns:
            For each aircraft that moved, its `reward`, `outcome`, whether it was `overruled`, its `separation` in km,
            and its next observation as `seen`.
        """
        moved, asked = self.flying, np.asarray(actions, float)
        if asked.shape != (len(moved), 3) or not np.isfinite(asked).all():
            raise ValueError(f"a policy must give 3 finite numbers for each of the {len(moved)} aircraft in the air")
        asked = asked.clip(-1, 1)
        verdict = Verdict(asked, np.zeros(len(moved), bool))
        if self.shielding != "none":
            verdict = shield(self.seen, asked, self.shielding == "strict")
        gained = self._move(moved, verdict.actions) / self.rules.scale
        self.time += 1

        rules = self.rules
        others, _, distance = self._around(moved)
        is_level = np.abs(self.altitude[others] - self.altitude[moved, None]) < rules.apart_ft
        separation = np.where(is_level, distance, np.inf).min(axis=1)
        # The corridor and the reward are in the paper's km and ft, so that their terms keep their balance.
        _, across = _in_frame((self.position[moved] - self.start[moved]) / rules.scale, self.forward[moved])
        off_level = np.abs(self.altitude[moved] - self.assigned[moved]) * PAPER.apart_ft / rules.apart_ft
        outcome = np.where(self.time >= self.deadline[moved], Outcome.UNFINISHED, Outcome.OPEN)
        outcome[np.linalg.norm(self.goal[moved] - self.position[moved], axis=1) < ARRIVAL_KM] = Outcome.SUCCESS
        outcome[np.abs(across) > CORRIDOR_KM] = Outcome.OUT_OF_BOUNDS
        outcome[separation < rules.apart_km] = Outcome.COLLISION

        astray = self.heading[moved] - self.course[moved] - np.arctan(-5 * across)
        reward = _PRIZES[outcome] - 5 * verdict.overruled - 0.5 * np.abs(asked).mean(axis=1)
        reward -= np.abs(across) + 0.1 * across**2 + off_level / 100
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
        """Let due flights depart. If the sky is empty, time skips to the next departure."""
        if self.is_open.any():
            self.time = max(self.time, int(self.departure[self.is_open].min()))
        self.in_air = self.is_open & (self.departure <= self.time)
        self.flying = np.flatnonzero(self.in_air)

    def _move(self, aircraft: Integers, actions: Floats) -> Floats:
        """Apply the actions, and return the km that each aircraft gained along its route."""
        speed = self.speed[aircraft] + STEP_KT * actions[:, 0]
        altitude = self.altitude[aircraft] + np.rint(STEP_FT * actions[:, 1])
        self.speed[aircraft] = self.rules.speed_kt.held(speed, self.filed_speed[aircraft])
        self.altitude[aircraft] = self.rules.altitude_ft.held(altitude, self.assigned[aircraft])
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

    def _describe(self, aircraft: Integers, observers: Integers, features: at.Features) -> None:
        rules, band = self.rules, self.rules.altitude_ft
        features[..., at.POSITION] = self.position[aircraft] / (RANGE_KM * rules.scale)
        features[..., at.SPEED] = (self.speed[aircraft] - rules.cruise_kt) / (at.KT_SCALE * rules.scale)
        features[..., at.ALTITUDE] = (self.altitude[aircraft] - band.middle(self.assigned[observers])) / band.reach
        features[..., at.HEADING] = direction(self.heading[aircraft])

    def _observe(self, aircraft: Integers) -> Observation:
        own, rules = np.zeros((len(aircraft), at.OWN_SIZE), np.float32), self.rules
        self._describe(aircraft, aircraft, own)
        position, start, goal = (km[aircraft] / rules.scale for km in (self.position, self.start, self.goal))
        along, across = _in_frame(position - start, self.forward[aircraft])
        bearing = np.arctan2(*(goal - position).T)
        turn = direction(bearing - self.heading[aircraft])
        ahead_and_right = np.linalg.norm(goal - position, axis=1, keepdims=True) * turn[:, ::-1]
        own[:, at.ROUTE] = np.hstack([start, goal]) / RANGE_KM
        own[:, at.SHARE_FLOWN] = along * rules.scale / self.length[aircraft]
        own[:, at.CROSS_TRACK] = across / CORRIDOR_KM
        own[:, at.GOAL_BEARING], own[:, at.TURN_TO_GOAL] = direction(bearing), turn
        own[:, at.OFF_LEVEL] = (self.altitude[aircraft] - self.assigned[aircraft]) / at.OFF_LEVEL_SCALE
        own[:, at.GOAL_AHEAD_AND_RIGHT] = np.copysign(
            np.minimum(np.log1p(np.abs(ahead_and_right)) / np.log(51), 1), ahead_and_right
        )

        others, offset, distance = self._around(aircraft)
        apart_ft = np.abs(self.altitude[others] - self.altitude[aircraft, None])
        offset, distance = offset / rules.scale, np.where(apart_ft < rules.sight_ft, distance / rules.scale, np.inf)
        nearest = np.arange(len(aircraft))[:, None], distance.argsort(axis=1, kind="stable")[:, :NEIGHBOURS]
        others, offset, count = others[nearest], offset[nearest], min(NEIGHBOURS, self.width)
        mask = np.zeros((len(aircraft), NEIGHBOURS), bool)
        mask[:, :count] = distance[nearest] <= RANGE_KM
        neighbours = np.zeros((len(aircraft), NEIGHBOURS, at.NEIGHBOUR_SIZE), np.float32)
        found = neighbours[:, :count]
        self._describe(others, aircraft[:, None], found)
        found[..., at.SAME_LEVEL] = apart_ft[nearest] < rules.apart_ft
        found[..., at.PRIORITY] = np.sign(aircraft[:, None] - others)
        found[..., at.OFFSET] = (np.stack(_in_frame(offset, self.forward[aircraft, None]), -1) / 33.3).clip(-3, 3)
        found[..., at.BEARING] = direction(np.arctan2(offset[..., 0], offset[..., 1]))
        neighbours[~mask] = 0
        return Observation(own, neighbours, mask, rules)


def _in_frame(offset: Floats, forward: Floats) -> tuple[Floats, Floats]:
    """How far an offset leads ahead, and to the right."""
    east, north = offset[..., 0], offset[..., 1]
    return east * forward[..., 0] + north * forward[..., 1], east * forward[..., 1] - north * forward[..., 0]
