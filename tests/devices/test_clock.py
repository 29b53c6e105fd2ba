"""Rounds on the virtual clock."""

from pathlib import Path

import pytest
import torch

import fedsim
from fedsim import Client, RunError
from fedsim.api import write_report
from fedsim.common.parts import tensors_sha256

from quadratics import quadratic, solve
from support import build, refusal, run, sites, write

# The model has 72 bytes. Down, work and up take 1 + 1 + 1, 1 + 4 + 2 and 1 + 15 + 4 seconds: 3, 7 and 20.
THREE = {"speed": [10, 5, 2], "download": 72, "upload": [72, 36, 18]}


def three(devices=(), **overrides):
    settings = sites(10, 20, 30) | {"train": {"batch_size": 4}, "evaluate": {"every": 0}}
    return run(**settings | {"devices": THREE | dict(devices)} | overrides)


def column(finished, name):
    return finished.history[name].tolist()


def fedbuff(buffer):
    return {"name": "fedbuff", "buffer": buffer}


def test_a_synchronous_round_waits_for_the_slowest_and_changes_no_weight():
    finished = three()
    assert column(finished, "clock") == [20, 40, 60]
    assert finished.model_sha256 == run(**sites(10, 20, 30), train={"batch_size": 4}).model_sha256
    assert finished.clients["speed"].tolist() == [10, 5, 2]


def test_a_deadline_cuts_off_the_straggler():
    finished = three({"deadline": 7})  # a reply at the deadline is in time
    assert (column(finished, "clock"), column(finished, "clients")) == ([7, 14, 21], [2, 2, 2])
    assert column(finished, "timeline")[1] == [["0", 7, 10, "replied"], ["1", 7, 14, "replied"], ["2", 7, 14, "late"]]
    assert (column(finished, "bytes_down"), column(finished, "bytes_up")) == ([3 * 72] * 3, [2 * 72] * 3)


def test_partial_work_is_the_steps_that_fit():
    # The straggler has 10 - 5 seconds, for 10 rows: two batches of 4, which take 4 s.
    assert column(three({"deadline": 10, "partial_work": True}), "clock") == [9, 18, 27]
    # One step from 0 towards 4, and two of its three towards 8.
    devices = {"speed": 1, "deadline": 2.5, "partial_work": True}
    for vectorize in (True, False):
        settings = {"rounds": 1, "train.batch_size": 1, "runtime.vectorize": vectorize}
        assert solve(devices=devices, **settings).metrics["value"] == (2 + 3 * 6) / 4


def test_a_large_straggler_batches_with_smaller_clients_that_take_more_steps():
    devices, exact = {"deadline": 10, "partial_work": True}, {"precision": "float64"}
    for strategy in ("fedavg", "ditto"):
        batched, plain = (three(devices, strategy=strategy, runtime=exact | {"vectorize": v}) for v in (True, False))
        torch.testing.assert_close(batched.weights, plain.weights, rtol=0, atol=1e-12)


def test_over_selection_keeps_the_first_replies():
    finished = three({"over_select": 0.5}, clients_per_round=2)
    assert column(finished, "clock") == [7, 14, 21]
    assert column(finished, "timeline")[0][2] == ["2", 0, 7, "not needed"]


def test_a_buffered_run():
    finished = three(strategy=fedbuff(2), rounds=4)
    # Replies at 3 and 7; 10 and 14; 17 and the straggler's 20; then the one sent at 14, and 23.
    assert column(finished, "clock") == [7, 14, 20, 23]
    assert column(finished, "staleness") == [0, 0, (0 + 2) / 2, (1 + 0) / 2]
    assert column(finished, "bytes_down") == [3 * 72, 2 * 72, 2 * 72, 2 * 72]


def test_updates_on_arrival_do_not_wait():
    finished = run(**sites(10, 10), devices={"speed": [10, 1]}, strategy="fedasync", rounds=15)
    assert column(finished, "clock")[:3] == [1, 2, 3]
    assert finished.rounds == 15
    assert finished.history["staleness"].max() == 9  # the slow reply at 10 s was sent before the fast one of 10 s


@pytest.mark.parametrize("strategy", ["scaffold", fedbuff(2)], ids=["synchronous", "buffered"])
def test_when_everyone_drops_out_nothing_changes_and_the_run_fails(strategy):
    with pytest.raises(RunError, match="no round applied an update"):
        three({"dropout": 1}, strategy=strategy)
    (failed,) = map(fedsim.load, Path("runs").iterdir())
    assert column(failed, "clients") == [0, 0, 0]
    assert failed.model_sha256 == tensors_sha256(build(**sites(10, 20, 30)).initial_weights())


def test_dropout_has_its_rate():
    finished = run(data="wine", partition={"clients": 50}, rounds=10, devices={"dropout": 0.2}, evaluate={"every": 0})
    assert finished.history["clients"].mean() == pytest.approx(40, abs=3)


def test_a_buffer_larger_than_the_federation_is_fedavg():
    buffered = solve(fedbuff(50), devices={"speed": [1, 2]})
    assert (buffered.metrics["value"], column(buffered, "clock")) == (5.25, [1.5, 3])


@pytest.mark.parametrize("strategy", ["fedavg", fedbuff(2)], ids=["synchronous", "buffered"])
def test_a_trace_with_gaps(strategy, caplog):
    write("trace.csv", "client,speed,start,end\n0,1,10,11\n1,1,10,12\n1,,100,103\n")
    finished = solve(strategy, devices={"trace": "trace.csv"}, rounds=9)
    # Nobody is on before 10 s. Client 1 needs 3 s, so only its second span is enough. Then nobody returns.
    assert (column(finished, "clock"), column(finished, "clients")) == ([12, 103, 103], [1, 1, 0])
    assert column(finished, "timeline")[0] == [["0", 10, 11, "replied"], ["1", 10, 12, "went offline"]]
    assert (finished.status, finished.metrics["value"]) == ("finished", (2 + 8) / 2)
    assert "too few clients are ever online after 103" in caplog.text


def test_a_quorum_that_is_never_online_ends_the_run():
    write("trace.csv", "client,start,end\n0,0,5\n1,5,10\n")
    with pytest.raises(fedsim.RunError, match="no round applied an update"):
        solve(devices={"trace": "trace.csv", "period": 10}, quorum=2, rounds=50)
    (folder,) = Path("runs").iterdir()
    assert (fedsim.load(folder).status, fedsim.load(folder).rounds) == ("failed", 1)


def test_a_bad_client_costs_its_update_but_divergence_ends_the_run():
    class Spoilt(quadratic()):
        def loss(self, weights, batch, instruction, state):
            return super().loss(weights, batch, instruction, state) / (batch.x[:, 1] - 4)

    settings = {"devices": {"speed": [1, 1]}, "client": Spoilt, "rounds": 4}
    assert column(solve(fedbuff(1), **settings), "clients") == [0, 0, 1, 0]
    with pytest.raises(RunError, match="every reply is bad"):
        solve(fedbuff(1), optima=(4, 4), **settings)


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_resume_is_exact_with_updates_in_flight(runtime):
    settings = {"strategy": fedbuff(2), "server": "adam", "runtime": runtime, "model": "mlp"}
    unbroken = three({"dropout": 0.2}, **settings, rounds=6)
    for rounds in (1, 3, 6):
        resumed = three({"dropout": 0.2}, **settings, rounds=rounds, out="out", resume=True)
    assert unbroken.history["staleness"].max() > 0
    assert (resumed.model_sha256, resumed.clients.equals(unbroken.clients)) == (unbroken.model_sha256, True)
    for name in ("clock", "timeline", "bytes_down"):
        assert column(resumed, name) == column(unbroken, name)


def test_fedbuff_is_sooner_at_the_target_with_a_tenfold_spread():
    def seconds(strategy, rounds):
        overrides = {
            "strategy": strategy,
            "rounds": rounds,
            "devices.dropout": 0,
            "train.batch_size": 30,
            "train.lr": 0.5,
        }
        history = fedsim.run("devices", overrides=overrides).history
        return history["clock"][history["accuracy"] >= 0.8].iloc[0]

    assert seconds(fedbuff(5), 40) < seconds("fedavg", 20) / 1.5


def test_the_report_shows_the_clock_the_timeline_and_who_never_took_part():
    finished = run(devices={"speed": [1000, 1], "deadline": 5})
    write_report(finished.path)
    assert {"by-clock", "by-bytes", "timeline"} <= {path.stem for path in (finished.path / "figures").iterdir()}
    page = (finished.path / "report.html").read_text("utf-8")
    assert "2 of the 4 clients never took part. They hold 50.0% of the rows." in page
    assert "replied 6, late 6" in page


class OwnWork(Client):
    def work(self, instruction, state, data): ...


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"devices": {"deadline": 1, "partial_work": True}, "client": OwnWork}, "sets its own number of steps"),
        ({"devices": {"over_select": 1}, "strategy": "fedbuff"}, "waits for no cohort"),
        ({"strategy": "fedasync", "quorum": 2}, "the server updates at 1"),
    ],
    ids=range(3),
)
def test_an_unsound_pair_is_refused(change, message):
    assert message in refusal(data="wine", **change)
