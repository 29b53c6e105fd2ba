"""Where the devices' figures come from, and when they are online."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.runtimes.devices.availability import Availability
from fedsim.runtimes.devices.fleet import Fleet
from fedsim.scenario import schema
from fedsim.scenario.train import TrainSettings
from fedsim.training.minibatches import count_steps, rows_in_steps, steps_in_rows

from support import run, write


def fleet(clients=3, seed=0, **devices):
    block = schema.validate({"data": {"source": "digits"}, "devices": devices}).devices
    return Fleet(block, [str(number) for number in range(clients)], seed)


def test_distributions():
    drawn = fleet(2000, speed={"low": 10, "high": 1000}, upload={"median": 50, "sigma": 0.5}, availability=0.3)
    assert np.quantile(np.log10(drawn.speed), [0, 0.25, 0.5, 1]) == pytest.approx([1, 1.5, 2, 3], abs=0.06)
    assert (np.median(drawn.upload), np.log(drawn.upload).std()) == pytest.approx((50, 0.5), rel=0.05)
    assert np.isinf(drawn.download).all()
    assert [drawn.availability.online(time).mean() for time in (0, 1e6)] == pytest.approx([0.3, 0.3], abs=0.03)


def test_the_trace_wins_over_the_tier_and_the_tier_over_the_block(caplog):
    write("trace.csv", "Client;Speed;Notes\n7;2,5;x\n")
    tiers = {"phone": 3, "mine": {"share": 1, "dropout": 0.5}}
    mixed = fleet(8, speed=1, tiers=tiers, trace="trace.csv")
    assert Counter(mixed.tiers) == {"phone": 6, "mine": 2}
    assert mixed.speed.tolist() == [{"phone": 100, "mine": 1}[tier] for tier in mixed.tiers[:7]] + [2.5]
    assert mixed.dropout.tolist() == [0.5 * (tier == "mine") for tier in mixed.tiers]
    assert ("'Notes' is not read" in caplog.text, "no row for 7 of the clients" in caplog.text) == (True, True)


def test_spans_that_touch_are_one_even_across_the_period():
    availability = Availability(2, {0: ([(8, 10), (0, 2), (2, 3), (5, 5)], 10), 1: ([(4, math.inf)], None)})
    assert [availability.until(time).tolist() for time in (1, 3, 19)] == [[3, 1], [3, 3], [23, math.inf]]
    assert [availability.next_return(time) for time in (3, 4, 8)] == [4, 8, 18]


@settings(max_examples=50)
@given(st.floats(0, 1, exclude_max=True), st.floats(0.01, 0.99), st.floats(1e-3, 1e5), st.floats(0, 1e7))
def test_a_client_is_online_when_it_is_said_to_return(phase, share, period, time):
    availability = Availability(1, {0: ([(phase * period, (phase + share) * period)], period)})
    back = availability.next_return(time)
    assert time < back <= time + period * 1.001
    assert availability.until(back)[0] - back == pytest.approx(share * period, rel=1e-3)


@settings(max_examples=50)
@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 100))
def test_steps_and_rows_agree_with_counting_batches(rows, size, budget):
    train = TrainSettings(batch_size=size, epochs=100)
    seen = np.cumsum([0] + [len(range(rows)[start : start + size]) for start in range(0, rows, size)] * 100)
    steps = steps_in_rows(budget, rows, train)
    assert (steps, count_steps(rows, train)) == (np.count_nonzero(seen <= budget) - 1, len(seen) - 1)
    assert rows_in_steps(steps, rows, train) == seen[steps]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,speed\n0,1\n9,1\n", "line 3, column 'client': '9' is not one of the clients"),
        ("client,speed\n0,fast\n", "line 2, column 'speed': 'fast' is not a number above 0"),
        ("client,speed\n0,0\n", "is not a number above 0"),
        ("client,speed\n0,1\n0,2\n", "differs from this client's earlier 1"),
        ("client,start,end\n0,5,4\n", "is before the start"),
        ("client,start,end\n0,5,40\n", "is beyond devices.period"),
        ("client,sped\n0,1\n", "Give it the column client, and any of speed"),
        ("", "the file is empty"),
    ],
    ids=range(8),
)
def test_a_bad_trace(text, message):
    write("trace.csv", text)
    with pytest.raises(InputError, match=message):
        fleet(trace="trace.csv", period=10)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"speed": 0}, "devices.speed: it is 0"),
        ({"speed": {"low": 9, "high": 1}}, "devices.speed: it is"),
        ({"upload": "fast"}, "devices.upload: it is 'fast'"),
        ({"dropout": 2}, "devices.dropout: it is 2"),
        ({"tiers": ["fone"]}, "Did you mean 'phone'"),
        ({"tiers": {"mine": {"sped": 1}}}, "devices.tiers.mine.sped: unknown key"),
        ({"partial_work": True}, "it needs devices.deadline"),
        ({"trace": "gone.csv"}, "there is no file"),
    ],
    ids=range(8),
)
def test_bad_settings(devices, message):
    with pytest.raises(InputError, match=message):
        fleet(**devices)


def test_a_run_does_not_resume_on_another_trace():
    settings = {"out": "out", "resume": True, "data": "wine", "devices": {"trace": "trace.csv"}}
    write("trace.csv", "client,speed\n0,1\n")
    run(**settings, rounds=1)
    write("trace.csv", "client,speed\n0,2\n")
    with pytest.raises(InputError, match=r"trace\.csv has changed"):
        run(**settings, rounds=2)
