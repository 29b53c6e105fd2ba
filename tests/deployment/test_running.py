"""Whole deployments over TLS on loopback. Here the sites are threads; test_processes.py has real processes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.deployment import issuing
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.server import Server
from fedsim.deployment.trial import describe_site
from fedsim.engine.observer import Observer

from deploying import SCENARIO, SITES, Threads, make_kits, sent_by, simulate, write_rows
from support import unbinned, write

COUNTING = """
    import os
    from fedsim import Client

    class Counting(Client):
        def reply(self, trained, instruction, state):
            state["rounds"] = state.get("rounds", 0) + 1
            return super().reply(trained, instruction, state)

        def work(self, instruction, state, data):
            if os.environ.get("SPOIL") == f"{data.client} {data.round}":
                raise ValueError("a secret from a row")
            return super().work(instruction, state, data)

        def evaluate(self, instruction, state, data):
            return super().evaluate(instruction, state, data) | {"trained": state.get("rounds", 0)}
"""


@pytest.fixture(autouse=True)
def _rows():
    write_rows()


@pytest.fixture
def counting():
    write("code/counting.py", COUNTING)
    return SCENARIO | {"strategy": "fedavg", "client": "./code/counting.py:Counting"}


class At(Observer):
    def __init__(self, number, action):
        self.number, self.action = number, action

    def round_ended(self, record):
        if record["round"] == self.number:
            self.action()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_an_interrupted_server_resumes_with_the_sites_still_waiting():
    make_kits(exact := SCENARIO | {"privacy": {"min_count": 1}})  # so that every metric can be compared
    threads = Threads()
    for name in reversed(SITES):
        threads.site(name)
    with pytest.raises(KeyboardInterrupt):
        threads.server(At(2, interrupt))
    deployed, simulated = threads.server(resume=True), simulate(exact)
    threads.join()
    assert not threads.errors
    assert deployed.model_sha256 == simulated.model_sha256
    # The sites score in other batches.
    assert unbinned(deployed.metrics) == pytest.approx(unbinned(simulated.metrics), rel=1e-6)
    assert deployed.metrics == pytest.approx(simulated.metrics, abs=0.01, rel=0.005)  # the slope is about 12
    columns = ["round", "clients", "bytes_up", "bytes_down", "train_loss", "accuracy"]
    pd.testing.assert_frame_equal(deployed.history[columns], simulated.history[columns])
    pd.testing.assert_frame_equal(deployed.clients, simulated.clients)

    (result,) = Path("kits/sites/b/runs").glob("2*")
    assert len(list((result / "state").iterdir())) <= 2
    assert fedsim.load(result).model_sha256 == simulated.model_sha256
    pd.testing.assert_frame_equal(fedsim.predict(result, "rows/b.csv"), fedsim.predict(simulated, "rows/b.csv"))
    trained = [line for line in sent_by("b") if line["task"] == "train"]
    assert [line["round"] for line in trained] == [1, 2, 3, 4]
    assert sum(part["bytes"] for part in trained[0]["parts"].values()) * 3 == deployed.history["bytes_up"][0]
    with pytest.raises(fedsim.InputError, match="Each site has its own"):
        fedsim.predict(deployed, "rows/b.csv", client="b")


def test_a_round_that_the_server_lost_counts_once(counting, monkeypatch):
    make_kits(counting)
    threads, close = Threads(), fedsim.engine.checkpointer.Checkpointer.commit
    for name in SITES:
        threads.site(name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        # The sites have trained in round 3, and were evaluated with their new states.
        patch.setattr(
            fedsim.engine.checkpointer.Checkpointer,
            "commit",
            lambda self, state, record: interrupt() if state.round == 3 else close(self, state, record),
        )
        threads.server()
    assert threads.server(resume=True).clients["trained"].tolist() == [4, 4, 4]
    threads.join()
    assert [line["round"] for line in sent_by("a") if line["task"] == "train"] == [1, 2, 3, 3, 4]


def test_an_exceptions_text_stays_at_the_site(counting, monkeypatch, caplog):
    monkeypatch.setenv("SPOIL", "b 2")
    make_kits(counting)
    shutil.rmtree("code")
    deployed = Threads().everyone()
    assert deployed.history["clients"].tolist() == [3, 2, 3, 3]
    assert deployed.clients["trained"].tolist() == [4, 3, 4]
    assert "Site b, round 2: ValueError: a secret from a row" in caplog.text
    stored = b"".join(path.read_bytes() for path in Path("deployed").rglob("*") if path.is_file())
    assert b"a secret" not in stored + json.dumps(sent_by("b")).encode()


def test_a_revoked_site_is_turned_away_and_a_quorum_goes_on():
    make_kits(SCENARIO | {"quorum": 2})
    threads = Threads()
    deployed = threads.everyone(At(2, lambda: issuing.revoke_site(Path("kits"), "c")))
    assert deployed.history["clients"].tolist() == [3, 3, 2, 2]
    assert deployed.history["dropped"][3] == {"c": "it is not connected"}
    assert list(threads.errors) == ["c"]
    assert "does not admit this key" in str(threads.errors["c"])


@pytest.mark.slow
def test_a_required_site_ends_the_run_and_a_quorum_resumes_it():
    make_kits()
    threads = Threads()
    with pytest.raises(fedsim.RunError, match="round 2: site c is required"):
        threads.everyone(At(1, lambda: issuing.revoke_site(Path("kits"), "c")), **{"runtime.timeout": 3})
    assert "failed at the server" in str(threads.errors["a"])
    assert fedsim.load("deployed").status == "failed"
    for name in "ab":
        threads.site(name)
    assert threads.server(resume=True, quorum=2, rounds=2).history["clients"].tolist() == [3, 2]
    threads.join()


@pytest.mark.slow
def test_the_server_waits_for_a_site_to_correct_its_file_and_its_kit(caplog):
    make_kits()
    pd.read_csv("rows/b.csv").drop(columns="age").to_csv("wrong.csv", index=False)
    shutil.copytree("kits/sites/b", "edited")
    Path("edited/scenario.yaml").write_text(Path("edited/scenario.yaml").read_text().replace("rounds: 4", "rounds: 5"))
    threads, errors = Threads(), []

    def site_b():
        for options in ({"kit": "edited"}, {"data": "wrong.csv"}, {}):
            threads.site("b", **options).join()
            errors.append(str(threads.errors.pop("b", "")))

    threads.site("a"), threads.site("c"), (thread := threads.start(site_b))
    deployed = threads.server()
    thread.join()
    assert "scenario.yaml or its files/ differ from the server's" in errors[0]
    assert "wrong.csv: there is no column 'age', which 2 of the 3 sites have" in errors[1]
    assert "Waiting for site b to start again: its data does not fit" in caplog.text
    assert "age" not in caplog.text.replace("again", "")
    assert deployed.model_sha256 == simulate().model_sha256


@pytest.mark.parametrize("change", ["rows", "state"])
def test_a_site_does_not_go_on_with_other_rows_or_without_its_state(change):
    make_kits(SCENARIO | {"rounds": 1, "quorum": 2})
    Threads().everyone()
    if change == "rows":
        pd.read_csv("rows/c.csv").assign(age=50).to_csv("rows/c.csv", index=False)
    for path in Path("kits/sites/c/runs").glob("*/state/*") if change == "state" else ():
        path.write_bytes(path.read_bytes()[:-1])
    threads = Threads()
    assert threads.everyone(resume=True, rounds=2).history["clients"].tolist() == [3, 2]
    assert {"rows": "began with other rows", "state": "missing or damaged"}[change] in str(threads.errors["c"])


@pytest.mark.parametrize("stopped_after", [0, 2])
@pytest.mark.slow
def test_the_server_waits_for_a_required_site_that_restarts_with_the_wrong_file(stopped_after):
    make_kits()
    pd.read_csv("rows/b.csv").assign(age=lambda rows: rows["age"][::-1].to_numpy()).to_csv("wrong.csv", index=False)

    class Failing(At):
        def started(self, federation, path, rounds_done):
            self.round_ended({"round": 0})

    with pytest.raises(fedsim.RunError):
        Threads().everyone(Failing(stopped_after, lambda: 1 / 0))
    threads = Threads()

    def site_b():
        threads.site("b", data="wrong.csv").join()
        threads.site("b").join()

    threads.site("a"), threads.site("c"), (thread := threads.start(site_b))
    deployed = threads.server(resume=True)
    thread.join()
    assert "began with other rows" in str(threads.errors["b"])
    assert deployed.model_sha256 == simulate().model_sha256


@pytest.mark.slow
def test_resuming_a_finished_run_releases_the_sites_that_still_wait(monkeypatch):
    make_kits(SCENARIO | {"rounds": 1})
    threads = Threads()
    sites = [threads.site(name) for name in SITES]
    with monkeypatch.context() as patch:  # what a kill just after the summary leaves: no farewell
        patch.setattr(Server, "_say_farewell", lambda *_: None)
        assert threads.server().status == "finished"
    assert all(site.is_alive() for site in sites)
    threads.server(resume=True)
    threads.join()
    assert not threads.errors and not any(site.is_alive() for site in sites)


def trial(site="a", data=None):
    own = Kit.open(Path(f"kits/sites/{site}"), "site")
    return describe_site(own, OwnRows(own, data or f"rows/{site}.csv"))


def test_the_check_lists_every_topic_that_then_leaves():
    make_kits(SCENARIO | {"rounds": 1})
    listed = trial()
    assert not Path("kits/sites/a/runs").exists()
    Threads().everyone()
    shares = [line["parts"]["summarise"]["shares"] for line in sent_by("a") if line["task"] == "summarise"]
    topics = [topic for share in shares for topic in share["sums"] | share["counts"]]
    assert len(topics) > 20
    assert all(f"  {topic}: " in listed for topic in topics)
    (trained,) = [line for line in sent_by("a") if line["task"] == "train"]
    assert all(repr(part) in listed for part in trained["parts"])
    assert f"column 'age': values: {trained['examples']}\n" in listed


def test_the_check_compares_the_columns_and_takes_a_single_label():
    make_kits()
    rows = pd.read_csv("rows/a.csv")
    rows[rows["outcome"] == "sick"].to_csv("sick.csv", index=False)
    assert "Columns read: 'age', 'dose', 'seen', 'smoker'." in trial(data="sick.csv")
    rows.assign(extra=1).to_csv("extra.csv", index=False)
    with pytest.raises(fedsim.InputError, match="does not use its column 'extra'"):
        trial(data="extra.csv")
    write("kits/sites/a/limits.yaml", "columns: [AGE, dose, seen, smoker, outcome]")
    assert "extra" not in trial(data="extra.csv").replace("extra.csv", "")
    write("kits/sites/a/limits.yaml", "columns: [age, dose, seen, outcome]")
    with pytest.raises(fedsim.InputError, match="no column 'smoker'"):
        trial()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_cuont: 3", "line 1: min_cuont: unknown key. Did you mean 'min_count'"),
        ("\nmin_count: 0", "line 2"),
        ("5", ""),
    ],
)
def test_bad_limits_are_refused(text, message):
    make_kits()
    Path("kits/sites/a/limits.yaml").write_text(text)
    with pytest.raises(fedsim.InputError, match=rf"limits\.yaml.*{message}"):
        trial()


@pytest.mark.slow
def test_a_server_restores_its_model_with_no_site_connected(monkeypatch):
    monkeypatch.setattr("fedsim.deployment.server._FAREWELL_SECONDS", 0.5)
    make_kits(rounds=1)
    model = Threads().everyone().path / "model.safetensors"
    before = model.read_bytes()
    model.unlink()
    Threads().server(resume=True)
    assert model.read_bytes() == before


def test_a_site_does_not_go_on_with_other_rows_as_written():
    write(
        "reader.py",
        """
        import fedsim

        class Reader(fedsim.Client):
            as_written, default_model = fedsim.AsWritten(), "none"

            def work(self, instruction, state, data):
                return fedsim.Reply({}, len(data.train))
        """,
    )
    data = {"source": "rows/*.csv", "test": 0}
    make_kits({"data": data, "partition": "site", "client": "./reader.py:Reader", "rounds": 1, "quorum": 2})
    Threads().everyone()
    pd.read_csv("rows/c.csv").assign(age=50).to_csv("rows/c.csv", index=False)
    threads = Threads()
    assert threads.everyone(resume=True, rounds=2).history["clients"].tolist() == [3, 2]
    assert "began with other rows" in str(threads.errors["c"])
