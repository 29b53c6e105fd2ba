"""Flying a policy through some traffic, and the resulting metrics."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedsim.clients.optimization.sarl import observation as at
from fedsim.clients.optimization.sarl.airspace import Airspace, Outcome
from fedsim.clients.optimization.sarl.observation import Observation
from fedsim.clients.optimization.sarl.rules import STEP_DEGREES, STEP_FT, STEP_S
from fedsim.clients.optimization.sarl.shield import CLIMB, Policy, Shielding
from fedsim.clients.optimization.sarl.traffic import Flights, Floats, Integers

TRACK_COLUMNS = ("aircraft", "time_s", "x_km", "y_km", "altitude_ft", "speed_kt", "heading_deg", "overruled")


def scripted(seen: Observation) -> Floats:
    """A pilot who turns to the goal when it is over 2 degrees off, and does nothing else."""
    off = np.degrees(np.arctan2(*seen.own[:, at.TURN_TO_GOAL].T))
    actions = np.zeros((len(off), 3))
    actions[:, 2] = np.where(np.abs(off) > 2, (off / STEP_DEGREES).clip(-1, 1), 0)
    return actions


def returning(seen: Observation) -> Floats:
    """`scripted`, but back to the assigned level at the first chance. It defeats the standard shield."""
    actions = scripted(seen)
    actions[:, CLIMB] = (-np.rint(seen.own[:, at.OFF_LEVEL] * at.OFF_LEVEL_SCALE) / STEP_FT).clip(-1, 1)
    return actions


@dataclass(frozen=True)
class Logbook:
    """The results of some flights. Each array has one value per flight, in the order of the episodes."""

    outcome: Integers
    reward: Floats
    cost: Floats
    """The sum of the norms of its actions before the shield."""
    extra_km: Floats
    overruled: Floats
    """The number of steps in which the shield overruled it."""
    separation_km: Floats
    """The least distance to an aircraft less than a level away in height. It is infinite without one."""
    tracks: Floats = field(repr=False)
    """Rows of `TRACK_COLUMNS`, if they were requested. `aircraft` is an index into the other arrays."""

    def figures(self) -> dict[str, float]:
        """The metrics by name: means over flights, and the counts that `pooled` weights them by."""
        arrived, met = self.outcome == Outcome.SUCCESS, np.isfinite(self.separation_km)
        values = {each.name.lower(): self.outcome == each for each in Outcome if each}
        values |= {"operating_cost": self.cost[arrived], "extra_km": self.extra_km[arrived]}
        values |= {"separation_km": self.separation_km[met], "overruled": self.overruled, "reward": self.reward}
        means = {name: float(each.mean()) if len(each) else math.nan for name, each in values.items()}
        return means | {"flights": len(arrived), "arrivals": int(arrived.sum()), "encounters": int(met.sum())}


def pooled(sectors: Collection[Mapping[str, float]]) -> dict[str, float]:
    """Combine the metrics of several logbooks, as if all their flights were in one."""
    counted_over = {"operating_cost": "arrivals", "extra_km": "arrivals", "separation_km": "encounters"}
    counts = {name: sum(each[name] for each in sectors) for name in ("flights", "arrivals", "encounters")}

    def mean(name: str, count: str) -> float:
        total = math.fsum(each[name] * each[count] for each in sectors if each[count])
        return total / counts[count] if counts[count] else math.nan

    names = [name for name in next(iter(sectors), ()) if name not in counts]
    return {name: mean(name, counted_over.get(name, "flights")) for name in names} | counts


def fly(policy: Policy, flights: Flights, shielding: Shielding = "none", tracks: bool = False) -> Logbook:
    """Run a policy through every episode of some traffic.

    Args:
        policy: A function from an `Observation` to one row of three actions per aircraft.
        flights: The flight plans, such as from `ring` or `crossing`.
        shielding: `none`, `standard` or `strict`.
        tracks: Whether to record every position.

    Returns:
        Each flight's `outcome`, `reward`, `cost` and other results. Its `figures()` gives their means, such as
        `success` and `collision`.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.optimization.sarl import fly, ring
        >>> alone = ring(np.random.default_rng(0), aircraft=1)
        >>> fly(lambda seen: np.zeros((len(seen.own), 3)), alone).figures()["success"]
        1.0
    """
    sky, real = Airspace(flights, shielding), flights.exists.ravel()
    reward, cost, overruled = np.zeros((3, len(real)))
    outcome, separation = np.zeros(len(real), np.int64), np.full(len(real), np.inf)
    indices = real.cumsum() - 1

    def fixes(aircraft: Integers, time: Integers | int, was_overruled: Floats) -> Floats:
        state = sky.position[aircraft], sky.altitude[aircraft], sky.speed[aircraft]
        seconds, heading = np.broadcast_to(time * STEP_S, len(aircraft)), np.degrees(sky.heading[aircraft]) % 360
        return np.column_stack([indices[aircraft], seconds, *state, heading, was_overruled])

    rows = [fixes(np.flatnonzero(real), sky.departure[real], overruled[real])[: None if tracks else 0]]
    while not sky.is_over:
        actions, arriving = np.asarray(policy(sky.seen), float), sky.time + 1
        step = sky.step(actions)
        moved = step.aircraft
        outcome[moved], separation[moved] = step.outcome, np.minimum(separation[moved], step.separation)
        reward[moved] += step.reward
        cost[moved] += np.linalg.norm(actions.clip(-1, 1), axis=1)
        overruled[moved] += step.overruled
        if tracks:
            rows.append(fixes(moved, arriving, step.overruled.astype(float)))
    extra = (sky.distance + np.linalg.norm(sky.goal - sky.position, axis=1) - sky.length).round(9)
    track = np.concatenate(rows)
    by_flight = track[track[:, 0].argsort(kind="stable")]
    return Logbook(outcome[real], reward[real], cost[real], extra[real], overruled[real], separation[real], by_flight)
