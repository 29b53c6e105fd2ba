"""SARL as a scenario, and its tables of flights."""

from functools import partial

import numpy as np
import pytest
import torch

import fedsim
from fedsim.clients.optimization.sarl import Agent, Learner, Learning, SavedPolicy, airspace, ring
from fedsim.common.randomness import keyed_globals, stream
from fedsim.testing import check_strategy

from support import clients_csv, federation_of, read_csv, refusal_of, run_of, write

PAPER = "papers/sarl"
LEARNING = {"batch_size": 16, "updates_per_episode": 3}
TINY = {"data.options.count": 3, "model.hidden": 8, "client": LEARNING | {"episodes": 1, "test_aircraft": []}}
FLIGHTS = """\
    flight,start_x_km,start_y_km,goal_x_km,goal_y_km,altitude_ft,speed_kt,departure_s
    =A1,1000,480,1000,520,20300,,0
    B2,980,500,1020,500,20300,250,0
    C3,985,485,1015,515,20900,300,60
    """


@pytest.fixture
def short_flights(monkeypatch):
    monkeypatch.setattr(airspace, "STEPS_ALLOWED", 12)
    monkeypatch.setattr(airspace, "STEPS_PER_KM", 0)


run, refusal = partial(run_of, PAPER), partial(refusal_of, PAPER)


def centralized(aircraft, client, rounds):
    with keyed_globals(0, "initial weights"):
        learner = Learner(Agent(8), Learning(**LEARNING))
    for number in range(1, rounds + 1):
        rng = stream(0, "sarl", client, number)
        transitions, _ = learner.learn(ring(rng, aircraft), rng)
    return learner.agent.state_dict(), transitions


@pytest.mark.slow
def test_one_sector_resumed_is_centralized_training_and_its_policy_can_be_flown_again(short_flights):
    run("out", **TINY, rounds=2)
    finished = run("out", resume=True, **TINY, rounds=3)
    torch.testing.assert_close(finished.weights, centralized(4, "0", 3)[0], rtol=0, atol=1.2e-7)
    saved = federation_of(PAPER, client={"pilot": {"name": "saved", "path": "out"}}).client.fixed_policy
    torch.testing.assert_close(saved.actor.heads.weight, finished.weights["actor.heads.weight"], rtol=0, atol=0)
    with pytest.raises(fedsim.InputError, match="no trained policy"):
        SavedPolicy("out/summary.json")


@pytest.mark.slow
def test_sectors_have_their_own_density_and_count_by_their_transitions(short_flights):
    finished = run(**TINY | {"data.options.count": 2}, rounds=1, partition={"clients": 2})
    (first, few), (second, many) = centralized(4, "0", 1), centralized(6, "1", 1)
    wanted = {name: (few * first[name] + many * second[name]) / (few + many) for name in first}
    torch.testing.assert_close(finished.weights, wanted, rtol=0, atol=1e-6)
    assert [float(row["flights"]) for row in clients_csv(finished)] == [4, 6]


def test_a_table_of_flights_gives_outcomes_and_tracks_in_its_own_frame(with_reports):
    write("flights.csv", FLIGHTS)
    write("mine.py", "import numpy\n\ndef straight(seen):\n    return numpy.zeros((len(seen.own), 3))\n")
    finished = run(data="flights.csv", client={"pilot": "./mine.py:straight", "shield": "none", "rules": "paper"})
    outcomes = [(row["flight"], row["outcome"]) for row in read_csv(finished.path / "flights" / "flights.csv")]
    assert outcomes == [("'=A1", "collision"), ("B2", "collision"), ("C3", "success")]
    assert (finished.metrics["success"], finished.metrics["client_success_shielded"]) == (1 / 3, 1)
    first = next(row for row in read_csv(finished.path / "flights" / "tracks.csv") if row["flight"] == "C3")
    assert [float(first[name]) for name in ("time_s", "x_km", "y_km", "speed_kt")] == [60, 985, 485, 300]
    assert "Tracks: no resolution" in (finished.path / "report.html").read_text()


def test_degrees_across_the_date_line_and_training_on_a_table():
    write("far.csv", "start_lat,start_lon,goal_lat,goal_lon,altitude_ft\n60,179.8,60,-179.8,20000\n")
    federation = federation_of(PAPER, data="far.csv", **{name: TINY[name] for name in ("model.hidden", "client")})
    sector, data = federation.client, federation.partition.data_of("0", 1)
    timetable = sector._judged(data)
    # At 60 degrees north, 0.2 degrees east are 0.1 degrees of a great circle.
    assert timetable.flights.goal[0, 0] == pytest.approx([11.1195, 0])
    assert timetable.located(np.array([0]), timetable.flights.goal[0])["lon"] == pytest.approx([-179.8])
    # It arrives after 22.2 - 5 km, at 1.39 km a step.
    assert sector.work({"weights": sector.model.initial_weights()}, {}, data).examples == 13


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20900", "350", "or call a column of flight levels flight_level"),
        ("20900", "43000", "line 4, column 'altitude_ft'"),
        ("250,0", "0.78,0", "Write it in knots"),
        ("altitude_ft", "flight_level", "is not a flight level from 10 to 410"),
        ("980,500", ",500", "line 3, column 'start_x_km'"),
        ("980,500", "98000,500", "line 3: with this flight its episode is over 500 km across"),
        ("1020,500", "981,500", "line 3: the flight starts within 5 km of its goal"),
        ("speed_kt", "speed", "'speed' would be ignored. Call it speed_kt"),
        ("goal_y_km", "goal_y", "no column 'goal_y_km'"),
    ],
)
def test_a_bad_table_is_refused(old, new, message):
    write("flights.csv", FLIGHTS.replace(old, new))
    assert message in refusal(data="flights.csv")


def test_a_table_is_flown_under_the_en_route_rules():
    # A and B cross 1,000 ft apart. C and D pass 6 km apart on one level, which the paper's 2 km would allow.
    write(
        "flights.csv",
        """\
        flight,start_x_km,start_y_km,goal_x_km,goal_y_km,flight_level,speed_kt
        A,0,-40,0,40,FL350,460
        B,-40,0,40,0,360,460
        C,0,-40,0,40,240,
        D,6,40,6,-40,240,280
        """,
    )
    finished = run(data="flights.csv", client={"pilot": "scripted", "shield": "none"})
    outcomes = [row["outcome"] for row in read_csv(finished.path / "flights" / "flights.csv")]
    assert outcomes == ["success", "success", "collision", "collision"]
    starts = [row for row in read_csv(finished.path / "flights" / "tracks.csv") if row["time_s"] == "0"]
    found = [(float(row["altitude_ft"]), float(row["speed_kt"])) for row in starts]
    assert found == [(35_000, 460), (36_000, 460), (24_000, 450), (24_000, 280)]


def test_the_papers_rules_send_a_real_level_to_the_en_route_ones():
    write("flights.csv", FLIGHTS.replace("20900", "35000"))
    assert "set client.rules to en-route" in refusal(data="flights.csv", client={"rules": "paper"})


def test_an_episode_is_never_thinned_by_the_test_split():
    write("flights.csv", FLIGHTS)
    assert "some flights of this episode are held out" in refusal(data={"source": "flights.csv", "test": 0.3})


def test_traffic_that_would_fill_the_memory_is_refused():
    assert "101 episodes of up to 500 aircraft" in refusal(client={"test_aircraft": [500], "episodes": 101})


@pytest.mark.slow
def test_conformance(short_flights):
    data = {"source": "fedsim.clients.optimization.sarl.client:episodes", "options": {"count": 2}}
    overrides = {"data": data, "partition": {"name": "iid", "clients": 2}, "clients_per_round": 2, "rounds": 2}
    check_strategy("fedavg", overrides=overrides | {"model.hidden": 8, "client": TINY["client"] | {"name": "sarl"}})
