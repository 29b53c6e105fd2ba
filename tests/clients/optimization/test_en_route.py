"""SARL at real flight levels and speeds."""

from dataclasses import replace

import numpy as np
import pytest

from fedsim.clients.optimization.sarl import EN_ROUTE, Airspace, Flights, Outcome, Shielded, fly, ring, scripted
from fedsim.clients.optimization.sarl.flying import returning
from fedsim.clients.optimization.sarl.shield import shield
from fedsim.clients.optimization.sarl.traffic import direction

KM = 450 * 1.852 / 600  # in a step


def head_on(km, aside=0, altitude=35_000):
    return Flights.between([[0, -km / 2], [aside, km / 2]], [[0, 60], [aside, -60]], altitude, EN_ROUTE)


def overtaking(km):
    """The one behind is 30 kt faster."""
    flights = Flights.between([[0, 0], [0, km]], [[0, 400], [0, 400 + km]], 35_000, EN_ROUTE)
    return replace(flights, speed=np.array([[480.0, 450.0]]))


@pytest.mark.parametrize(
    ("aside", "altitudes", "outcome"),
    [
        (0, [35_000, 36_000], Outcome.SUCCESS),
        (0, [35_000, 35_900], Outcome.COLLISION),
        (9.3, 35_000, Outcome.SUCCESS),  # 5 NM are 9.26 km
        (9.1, 35_000, Outcome.COLLISION),
    ],
)
def test_separation_is_five_miles_or_a_thousand_feet(aside, altitudes, outcome):
    assert fly(scripted, head_on(30, aside, altitudes)).outcome.tolist() == [outcome] * 2


def test_a_step_and_its_reward_by_hand():
    sky = Airspace(Flights.between([[0, 0]], [[0, 160]], 35_000, EN_ROUTE))
    step = sky.step([[0, 1, 0]])
    assert (*sky.position[0], sky.altitude[0]) == pytest.approx([0, KM, 35_300])
    # Distances count half. A whole level off costs 3, as in the paper, and 300 ft are 0.3 of one.
    assert step.reward[0] == pytest.approx(KM / 2 - 0.9 - 0.5 / 3)


@pytest.mark.parametrize(
    ("filed", "command", "reached"),
    [(35_000, 1, [37_000, 475]), (35_000, -1, [33_000, 425]), (40_000, 1, [41_000, 475])],
)
def test_an_aircraft_keeps_near_the_level_and_speed_that_it_filed(filed, command, reached):
    flights = Flights.between([[0, 0]], [[0, 30]], filed, EN_ROUTE)
    assert fly(lambda seen: [[command, command, 0]], flights, tracks=True).tracks[-1, 4:6].tolist() == reached


def test_a_conflict_looks_the_same_on_every_level():
    low, high = (Airspace(head_on(80, altitude=[level, level + 1000])).seen for level in (12_000, 35_000))
    assert low.neighbours[0, 0, :4].tolist() == pytest.approx([0, 40 / 100, 0, 1000 / 2000])
    assert (low.own == high.own).all() and (low.neighbours == high.neighbours).all()


def test_nearer_traffic_on_far_levels_does_not_hide_a_threat():
    start = [[0, -20], [0, 20], *[[1, -20]] * 5]
    flights = Flights.between(start, -np.array(start), [35_000, 35_000, *range(25_000, 30_000, 1000)], EN_ROUTE)
    assert shield(Airspace(flights).seen, np.zeros((7, 3))).overruled.tolist() == [True, True] + [False] * 5


# They close at 30 kt, or 1.852 km in two minutes, so the shield wakes at 9.26 + 1.852 = 11.11 km.
@pytest.mark.parametrize(("km", "fires"), [(11.2, False), (11.0, True)])
def test_the_shield_counts_the_time_until_separation_is_lost(km, fires):
    assert shield(Airspace(overtaking(km)).seen, np.zeros((2, 3))).overruled.tolist() == [fires] * 2


def test_the_shield_sends_the_higher_aircraft_up():
    seen = Airspace(head_on(40, altitude=[35_600, 35_000])).seen
    assert shield(seen, np.zeros((2, 3))).actions[:, 1].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("pilot", "shielding", "losses"),
    [(scripted, "none", 1), (scripted, "standard", 0), (returning, "standard", 1), (returning, "strict", 0)],
)
def test_two_airliners_at_a_crossing(pilot, shielding, losses):
    bearings = np.column_stack([np.zeros(50), np.radians(np.linspace(30, 330, 50))])
    flights = Flights.between(80 * direction(bearings), -80 * direction(bearings), 35_000, EN_ROUTE)
    assert fly(pilot, flights, shielding).figures()["collision"] == losses


def test_a_wrapped_policy_is_shielded_by_the_rules_of_its_traffic():
    assert fly(Shielded(scripted), head_on(80, aside=6)).figures()["success"] == 1


def test_drawn_traffic_flies_on_real_levels():
    flights = ring(np.random.default_rng(0), 40, rules=EN_ROUTE)
    assert set(flights.altitude.ravel()) == {33_000, 34_000, 35_000, 36_000}


def test_a_flight_outside_its_rules_is_refused():
    with pytest.raises(ValueError, match="under the paper rules, a flight's altitude_ft is from 20,000 to 21,000"):
        Airspace(Flights.between([[0, 0]], [[0, 80]], 35_000))
