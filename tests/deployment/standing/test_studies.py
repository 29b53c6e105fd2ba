"""A server and sites that stay up, as threads. Each study has real processes."""

import json
import shutil
import sqlite3
import zipfile
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
import yaml
from mapped import MAPPING, suggested, write_checkups
from standing import (
    FEDAVG,
    PRIVATE,
    SERVER,
    approve,
    at_server,
    at_site,
    deploy,
    enrol,
    parts_sent,
    reaches,
    set_limits,
    standing,
    submit,
    told,
    until,
)

import fedsim
from fedsim import InputError
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing import queue, server
from fedsim.deployment.standing.confinement import landlock_version
from fedsim.deployment.standing.readiness import Position
from fedsim.deployment.transport.superlink import SuperLink

from deploying import SITES, Threads, make_kits, sent_by, simulate, write_rows
from support import ROOT, visits, write

slow = pytest.mark.slow
IN_ADVANCE = "approve: built-in\n"
OWN = """
    from fedsim.strategies import FedAvg

    class Own(FedAvg):
        pass
"""
MARKING = f"""{OWN}
    if "/sites/" in __file__:
        open(__file__.partition("submitted")[0] + "imported", "w").close()
"""
FAILING = """
    import os
    from fedsim.strategies import FedAvg

    class Own(FedAvg):
        reads = "sum"

        def aggregate(self, updates):
            assert updates.round.number < 2 or os.path.exists("mended")
            return super().aggregate(updates)
"""
HANGING = """
    import os, subprocess, sys, time
    import fedsim

    class Own(fedsim.Client):
        def work(self, instruction, state, data):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            with open(f"../../../studies/study/child {child.pid}", "w"):
                time.sleep(600)
"""
TASK = """
    import fedsim, torch

    class Own(fedsim.Task):
        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

        def predict(self, model, batch):
            return model(batch[0])

    def lazy():
        return torch.nn.LazyLinear(2)
"""
DYING = """
    import os
    import fedsim

    class Own(fedsim.Transform):
        def on_client(self, reply, context, state):
            return self.on_server(reply)

        def on_server(self, updates):
            return os._exit(9) if "kits/{}" in __file__ else updates
"""
HOLDING = """
    import time
    from pathlib import Path
    from fedsim.strategies import FedAvg

    class Holding(FedAvg):
        reads, takes_newcomers = "sum", {}

        def aggregate(self, updates):
            while Path(f"hold {{updates.round.number}}").exists():
                Path("held").touch()
                time.sleep(0.05)
            return super().aggregate(updates)
"""


@pytest.fixture(autouse=True)
def _rows():
    write_rows()


def result(study):
    reaches(study, "finished")
    return fedsim.load(f"{SERVER}/studies/{study}")


def held_in_round(number, scenario=FEDAVG, takes_newcomers=True):
    """Gives the function that lets the study go on."""
    write("holding.py", HOLDING.format(takes_newcomers))
    (hold := Path(f"hold {number}")).touch()
    submit("study", scenario | {"strategy": "./holding.py:Holding"})
    approve("study")
    until(Path("held").exists)
    return hold.unlink


def add_site(federation, rows):
    said = deploy("add", "kits", "d")
    rows.to_csv("d.csv", index=False)
    set_limits("d", IN_ADVANCE)
    federation.site("d", "d.csv")
    return said


def test_a_study_runs_once_every_site_has_approved_it():
    enrol("ab")
    set_limits("a", "approve: [fedavg]")
    with standing("ab"):
        submit("study", scenario := FEDAVG | {"data": FEDAVG["data"] | {"source": "rows/[ab].csv"}})
        until(lambda: at_site("b", "study").get("state") == "awaiting approval")
        assert "'weights': 2 tensors" in deploy("status", "kits/sites/b")
        deploy("reject", "kits/sites/b", "study", "--reason", "Not before the board has met.")
        assert reaches("study", "refused")["sites"]["b"] == "it has rejected the study: Not before the board has met"
        assert not parts_sent("a", "study") and not parts_sent("b", "study")
        deploy("approve", "kits/sites/b", "study")
        assert result("study").model_sha256 == simulate(scenario).model_sha256
        until(lambda: at_site("b", "study")["state"] == "finished")
    assert fedsim.load("kits/sites/b/studies/study").model_sha256 == result("study").model_sha256
    decisions = {site: [line["task"] for line in sent_by(site) if "by" in line] for site in "ab"}
    assert decisions == {"a": ["approve"], "b": ["reject", "approve"]}


@slow
def test_a_study_that_waits_does_not_hold_up_the_next():
    enrol(limits="approve: [fedavg]")
    with standing():
        submit("first", FEDAVG | {"strategy": "scaffold"}), submit("second"), submit("third")
        result("second"), result("third")
        assert at_server("first")["state"] == "waiting"
        deploy("cancel", SERVER, "first")
        until(lambda: at_site("a", "first")["state"] == "cancelled")
    order = [line["study"] for line in sent_by("a") if line.get("parts")]
    assert order == sorted(order) and set(order) == {"second", "third"}


@slow
@pytest.mark.parametrize(
    ("change", "deed"),
    [
        ({"strategy": "./own.py:Own"}, "names the code ./files/own.py:Own"),
        ({"strategy": "fedsim.strategies.fedavg:FedAvg"}, "names the code fedsim.strategies.fedavg:FedAvg"),
        ({"strategy": "dsgd", "topology": {"edges": "edges.csv"}}, "carries files/edges.csv"),
        ({"privacy": {"min_count": 1}}, "lowers the disclosure floor to 1"),
    ],
)
def test_no_approval_in_advance_covers(change, deed):
    enrol(limits=IN_ADVANCE)
    write("own.py", OWN), write("edges.csv", "source,target\na,b\nb,c\n")
    with standing():
        submit("study", FEDAVG | change)
        assert deed in until(lambda: at_site("a", "study").get("needs_approval_because"))
        submit("later"), result("later")
        assert at_site("a", "study")["state"] == "awaiting approval" and not parts_sent("a", "study")
        approve("study")
        assert result("study").model_sha256 == simulate(FEDAVG | change).model_sha256


@slow
def test_code_is_not_imported_before_its_approval():
    enrol(limits=IN_ADVANCE + "confine: false")
    write("own.py", MARKING)
    with standing():
        submit("study", FEDAVG | {"strategy": "./own.py:Own"})
        until(lambda: all(at_site(site, "study").get("sends") for site in SITES))
        assert "Nothing confines it here" in deploy("status", "kits/sites/a", "study")
        approve("study", "a")
        told("study", "a", "has approved")
    assert [path.parts[2] for path in Path("kits").rglob("imported")] == ["a"]


@slow
def test_a_study_that_is_changed_after_its_approval_sends_nothing():
    enrol()
    with standing():
        submit("study")
        approve("study", "ab")
        told("study", "a", "has approved")
        path = Path(SERVER, "submitted/study/content/scenario.yaml")
        path.write_text(path.read_text().replace("rounds: 2", "rounds: 3"))
        told("study", "a", "has changed since it approved it")
        until(lambda: at_site("c", "study")["digest"] == at_server("study")["digest"])
        with pytest.raises(InputError, match="has changed since it arrived"):
            deploy("approve", "kits/sites/c", "study")
        deploy("approve", "kits/sites/c", "study")
        told("study", "c", "has approved")
        assert at_server("study")["state"] == "refused"
        assert not any(parts_sent(site, "study") for site in SITES)
        with pytest.raises(InputError, match="--digest: the digest of study"):
            deploy("approve", "kits/sites/a", "study", "--digest", "0" * 12)
        for site in "ab":
            until(lambda site=site: at_site(site, "study")["state"] == "awaiting approval")
            deploy("approve", f"kits/sites/{site}", "study", "--digest", at_server("study")["digest"])
        assert result("study").rounds == 3


@slow
def test_a_server_that_ignores_the_answers_gets_nothing(monkeypatch):
    enrol()
    monkeypatch.setitem(queue._POSITIONS, "waiting", Position.READY)
    with standing():
        submit("study")
        told("study", "a", "declines to take part for now")
    assert {line.get("error") for line in sent_by("a") if line["task"] == "summarise"} == {"refused"}
    assert not any(parts_sent(site, "study") for site in SITES)


@slow
def test_the_budget_holds_across_studies():
    after_three = simulate(PRIVATE, rounds=3).clients.set_index("client")["epsilon"]["a"]
    enrol(limits=IN_ADVANCE)
    set_limits("a", IN_ADVANCE + f"max_epsilon: {after_three * 1.001}")
    with standing():
        submit("first", PRIVATE), submit("second", PRIVATE), submit("third", PRIVATE | {"rounds": 1})
        assert result("first").history["clients"].tolist() == [3, 3]
        assert result("third").history["clients"].tolist() == [3]
        assert reaches("second", "refused")["sites"]["a"] == "the study would pass its privacy budget"
        assert not any(parts_sent(site, "second") for site in SITES)
        budget = json.loads(deploy("status", "kits/sites/a", "--json"))["budget"]
        assert 0.8 * after_three < budget["epsilon"] <= after_three  # by the tighter accountant
        until(lambda: json.loads(deploy("status", SERVER, "--json"))["sites"]["a"]["epsilon"] == budget["epsilon"])
        set_limits("a", IN_ADVANCE + "max_epsilon: 100")
        result("second")


@slow
def test_a_budget_admits_no_study_without_an_epsilon_but_those_that_it_lists():
    enrol(limits=IN_ADVANCE + "max_epsilon: 8\nwithout_epsilon: [describe]")
    with standing():
        submit("plain"), submit("table", {"data": FEDAVG["data"], "partition": "site", "strategy": "describe"})
        told("plain", "a", "has no `privacy.level: example`")
        result("table")
    assert not parts_sent("a", "plain")


@slow
def test_a_quorum_goes_on_without_a_site_that_rejects():
    enrol(limits=IN_ADVANCE)
    set_limits("c", "")
    with standing():
        submit("study", FEDAVG | {"quorum": 2})
        until(lambda: at_site("c", "study").get("sends"))
        deploy("reject", "kits/sites/c", "study", "--reason", "no time")
        alone = simulate(FEDAVG, **{"data.source": "rows/[ab].csv"})
        assert result("study").model_sha256 == alone.model_sha256
    assert at_server("study")["sites"]["c"] == "it has rejected the study: no time" and not parts_sent("c", "study")


@slow
def test_a_site_that_rejects_a_running_study_sends_nothing_more():
    enrol()
    with standing():
        go_on = held_in_round(2, scenario := FEDAVG | {"rounds": 3})
        deploy("reject", "kits/sites/b", "study")
        sent = len(parts_sent("b", "study"))
        go_on()
        reaches("study", "refused")
        assert len(parts_sent("b", "study")) == sent
        deploy("approve", "kits/sites/b", "study")
        assert result("study").model_sha256 == simulate(scenario).model_sha256


@slow
def test_nothing_of_the_rows_is_told_before_an_approval():
    enrol()
    with standing():
        submit("study", FEDAVG | {"data": {"label": "diagnosis"}})
        assert "diagnosis" in until(lambda: at_site("a", "study").get("problem"))
        told("study", "a", "has yet to approve")
        approve("study")
        told("study", "a", "only the site's own output says why")


@slow
def test_a_site_refuses_a_study_that_names_another_of_its_files():
    enrol(limits=IN_ADVANCE)
    submit("study")
    path = Path(SERVER, "submitted/study/content/scenario.yaml")
    scenario = yaml.safe_load(path.read_text())
    scenario["data"]["test"] = str(Path("rows/b.csv").absolute())
    path.write_text(yaml.safe_dump(scenario))
    with standing():
        told("study", "a", "outside what the site offers")
        approve("study", "a")
        assert "data.test" in at_site("a", "study")["problem"] and at_site("a", "study")["state"] == "refused"
    assert not parts_sent("a", "study")


@slow
@pytest.mark.skipif(not landlock_version(), reason="the kernel has no Landlock")
@pytest.mark.parametrize("deed", ["open('{}/rows/b.csv')", "open('{}/left', 'w')", "open('{}/kits/sites/a/site.key')"])
def test_approved_code_is_held_to_what_the_site_offers(deed):
    enrol()
    code = f"from fedsim.strategies import FedAvg\nif 'sites/a' in __file__:\n    {deed.format(Path.cwd())}\n"
    write("own.py", code + "class Own(FedAvg): pass")
    with standing():
        submit("study", FEDAVG | {"strategy": "./own.py:Own"})
        approve("study")
        told("study", "a", "cannot run the study")
        assert "Permission denied" in at_site("a", "study")["problem"] and not Path("left").exists()
        if "rows" in deed:
            set_limits("a", "may_read: ../../../rows")
            result("study")


@slow
def test_studies_with_modules_of_one_name_each_get_their_own():
    enrol()
    code = "import helper\nfrom fedsim.strategies import FedAvg\nclass Own(FedAvg):\n"
    write("own.py", code + "    def conclude(self, round, ask): round.record(value=helper.VALUE)")
    with standing():
        for value in (1, 2):
            write("helper.py", f"VALUE = {value}")
            submit(f"study-{value}", FEDAVG | {"strategy": "./own.py:Own"})
            approve(f"study-{value}")
        assert [result(f"study-{value}").metrics["value"] for value in (1, 2)] == [1, 2]


@slow
def test_a_site_offers_several_files():
    enrol(limits=IN_ADVANCE)
    scenario = {"data": {"source": write_checkups("labs"), "label": "outcome", "mappings": {"b": MAPPING}}}
    write("kits/sites/b/mapping.labs.yaml", yaml.safe_dump(MAPPING))
    write("kits/sites/a/mapping.yaml", "values: {smoker: {never: 'no'}}")  # labs has no such column
    with standing("") as federation:
        for site in SITES:
            federation.site(site, f"rows/{site}.csv", f"labs=labs/{site}.csv")
        submit("labs", FEDAVG | scenario, "--data", "labs"), submit("usual"), submit("other", FEDAVG, "--data", "x")
        assert result("labs").model_sha256 == simulate(FEDAVG | scenario).model_sha256
        assert result("usual").model_sha256 == fedsim.run(FEDAVG, overrides={"runtime.vectorize": False}).model_sha256
        told("other", "a", "offers no data under the name")
        assert "also offers labs" in deploy("status", SERVER)


@slow
def test_a_study_goes_on_when_a_site_adds_the_lines_that_its_stop_suggests():
    enrol(limits=IN_ADVANCE)
    table = pd.read_csv("rows/c.csv")
    table.assign(dose=table["dose"] * 1000).to_csv("c.csv", index=False)
    with standing("ab") as federation:
        federation.site("c", "c.csv")
        submit("study")
        told("study", "c", "other units or codes")
        assert at_site("c", "study")["state"] == "refused"
        write("kits/sites/c/mapping.yaml", yaml.safe_dump(suggested(at_site("c", "study")["problem"])))
        torch.testing.assert_close(result("study").weights, simulate(FEDAVG).weights)


@slow
def test_a_site_that_only_evaluates():
    enrol(limits=IN_ADVANCE)
    set_limits("c", IN_ADVANCE + "only_evaluates: true")
    with standing():
        submit("inside"), submit("outside", scenario := FEDAVG | {"data": FEDAVG["data"] | {"test_site": "c"}})
        assert result("inside").clients["client"].tolist() == ["a", "b"]
        assert result("outside").metrics["accuracy"] == pytest.approx(simulate(scenario).metrics["accuracy"])
    assert {line["task"] for line in sent_by("c") if line.get("parts")} == {"evaluate"}
    assert not parts_sent("c", "inside")


@slow
def test_a_new_site_joins_a_running_study():
    enrol()
    with standing() as federation:
        go_on = held_in_round(2, FEDAVG | {"rounds": 3, "train": {"batch_size": 1000, "lr": 0.5}})
        assert "can join study study" in add_site(federation, visits(90, 7))
        assert "joins it from the round after" in until(lambda: at_site("d", "study").get("remark"))
        approve("study", "d")
        told("study", "d", "has approved")
        go_on()
        run = result("study")
        until(lambda: at_site("d", "study")["state"] == "finished")
    assert run.history["clients"].tolist() == [3, 3, 4]
    assert run.clients["client"].tolist() == [*SITES, "d"]
    assert fedsim.load("kits/sites/d/studies/study").model_sha256 == run.model_sha256
    # The loss of the last round is the mean of four sites' own, weighted by their rows.
    last = [line for site in "abcd" for line in sent_by(site) if (line["task"], line.get("round")) == ("train", 3)]
    mean = sum(line["loss"] * line["examples"] for line in last) / sum(line["examples"] for line in last)
    assert len(last) == 4 and run.history["train_loss"].iloc[-1] == pytest.approx(mean)
    (opening,) = (line["parts"]["summarise"] for line in sent_by("d") if line["task"] == "summarise")
    assert opening["shares"] == {"sums": {}, "counts": {}}


@slow
def test_a_new_site_in_other_units_does_not_join():
    enrol()
    with standing() as federation:
        go_on = held_in_round(2, scenario := FEDAVG | {"rounds": 3})
        add_site(federation, (rows := visits(90, 7)).assign(dose=rows["dose"] * 1000))
        approve("study", "d")
        told("study", "d", "has approved")
        go_on()
        assert result("study").model_sha256 == simulate(scenario).model_sha256
    assert "other units" in at_server("study")["sites"]["d"]


@slow
def test_a_new_site_joins_the_next_study_where_the_method_needs_its_sites():
    enrol(limits=IN_ADVANCE)
    with standing() as federation:
        go_on = held_in_round(2, FEDAVG | {"rounds": 3}, takes_newcomers=False)
        assert "cannot join study study" in add_site(federation, visits(90, 7))
        assert "This site joins the next" in until(lambda: at_site("d", "study").get("remark"))
        submit("next")
        go_on()
        assert [len(result(name).clients) for name in ("study", "next")] == [3, 4]
    assert not parts_sent("d", "study")


@slow
def test_a_study_gives_up_its_turn_while_a_site_is_away(monkeypatch):
    monkeypatch.setattr(server, "ABSENCE_SECONDS", 0)
    enrol(limits=IN_ADVANCE)
    with standing("ab") as federation:
        stop = federation.site("c")
        go_on = held_in_round(2, scenario := FEDAVG | {"rounds": 3})
        stop(), go_on()
        submit("other", FEDAVG, "--sites", "a,b")
        result("other")
        assert at_server("study")["sites"]["c"] == "it is not connected"
        federation.site("c")
        assert result("study").model_sha256 == simulate(scenario).model_sha256


@slow
def test_a_failed_study_is_tried_again_with_its_approvals():
    enrol()
    write("own.py", FAILING)
    with standing():
        submit("study", FEDAVG | {"strategy": "./own.py:Own"})
        approve("study")
        assert "AssertionError" in reaches("study", "failed")["error"]
        until(lambda: at_site("a", "study")["state"] == "failed")
        Path("mended").touch()
        deploy("retry", SERVER, "study")
        assert result("study").model_sha256 == simulate(FEDAVG).model_sha256


@slow
@pytest.mark.parametrize(("place", "state"), [("sites/b", "refused"), ("server", "failed")])
def test_a_study_whose_process_dies_takes_nothing_else_with_it(place, state):
    enrol(limits=IN_ADVANCE)
    write("own.py", DYING.format(place))
    with standing():
        submit("study", FEDAVG | {"transforms": ["./own.py:Own"]})
        approve("study")
        found = reaches("study", state)
        assert "process" in found["error"] + found["sites"]["b"]
        submit("next"), result("next")


@slow
def test_cancelling_frees_a_site_whose_work_hangs():
    enrol(limits=IN_ADVANCE)
    write("own.py", HANGING)
    with standing():
        submit("study", FEDAVG | {"client": "./own.py:Own"})
        approve("study")
        (mark,) = until(lambda: list(Path("kits/sites/a/studies/study").glob("child *")))
        child = psutil.Process(int(mark.name.split()[1]))
        deploy("cancel", SERVER, "study")
        submit("next"), result("next")
        assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


@slow
def test_a_new_site_takes_the_place_of_a_revoked_one():
    enrol()
    with standing("ab") as federation:
        stop = federation.site("c")
        go_on = held_in_round(2, FEDAVG | {"rounds": 3, "quorum": 2})
        stop(), deploy("revoke", "kits", "c"), add_site(federation, visits(90, 7))
        approve("study", "d")
        told("study", "d", "has approved")
        go_on()
        assert list(result("study").history["dropped"][2]) == ["c"]
    assert [line["round"] for line in parts_sent("d", "study") if line["task"] == "train"] == [3]


@slow
def test_a_quorum_given_later_lets_a_study_go_on_without_a_revoked_site():
    enrol()
    with standing("ab") as federation:
        stop = federation.site("c")
        go_on = held_in_round(2, FEDAVG | {"rounds": 3})
        stop(), deploy("revoke", "kits", "c")
        reaches("study", "refused"), go_on()
        deploy("retry", SERVER, "study", "quorum=2")
        assert result("study").history["clients"].tolist() == [3, 2, 2]


@slow
def test_the_servers_result_finds_the_studys_own_task():
    enrol()
    write("own.py", TASK)
    with standing():
        submit("study", scenario := FEDAVG | {"data": FEDAVG["data"] | {"task": "./own.py:Own"}})
        submit("lazy", scenario | {"model": "./own.py:lazy"})
        approve("study"), approve("lazy")
        run, simulated = result("study"), simulate(scenario)
        assert "it has lazy layers" in reaches("lazy", "failed")["error"]
    pd.testing.assert_frame_equal(fedsim.predict(run, "rows/a.csv"), fedsim.predict(simulated, "rows/a.csv"))


@slow
def test_a_client_that_loads_its_own_data_runs_beside_a_mapping():
    enrol()
    write("kits/sites/a/mapping.yaml", "columns: {years: age}")
    with standing():
        deploy("submit", SERVER, ROOT / "examples/flower-quickstart/scenario.yaml", "rounds=1", "--name", "study")
        approve("study")
        assert result("study").history["clients"].tolist() == [3]


@slow
def test_the_coordinator_is_told_when_the_study_and_not_the_data_is_at_fault():
    enrol("ab", IN_ADVANCE)
    with standing("ab"):
        submit("study", {"data": {"label": "outcome", "drop": ["row_id", "hospital"]}, "strategy": "boosted-trees"})
        told("study", "a", "the scenario's method, model or code fails there")
        assert deploy("status", "kits/sites/a", "study").count("Method: ") == 1


@slow
def test_no_round_is_trained_while_the_ledger_cannot_be_read():
    enrol()
    with standing():
        go_on = held_in_round(1, PRIVATE | {"rounds": 3, "quorum": 2})
        write("kits/sites/a/runs/privacy.sqlite", "damaged" * 100)
        go_on()
        assert result("study").history["clients"].tolist() == [3, 2, 2]
    assert [line["round"] for line in parts_sent("a", "study") if line["task"] == "train"] == [1]


@slow
def test_a_damaged_file_of_one_study_holds_up_no_other():
    enrol(limits=IN_ADVANCE)
    for name in ("decision", "record", "outcome"):
        submit(name)
        write(f"{SERVER if name == 'outcome' else 'kits/sites/a'}/submitted/{name}/{name}.json", "{")
    Path(SERVER, "submitted/study copy").mkdir()
    with standing():
        submit("next"), result("next")
        assert [at_server(name)["state"] for name in ("decision", "record", "outcome")] == ["refused"] * 2 + ["failed"]


@slow
def test_a_reply_past_the_limit_is_left_out(monkeypatch):
    enrol(limits=IN_ADVANCE)
    take = SuperLink.take

    def refusing(link, site):
        envelope = take(link, site)
        if site == "c" and b'"weights"' in envelope.head:
            raise ValueError("it is larger than the limit")
        return envelope

    monkeypatch.setattr(SuperLink, "take", refusing)
    with standing():
        submit("study", FEDAVG | {"quorum": 2})
        assert result("study").history["dropped"][0] == {"c": "its reply cannot be read: it is larger than the limit"}


@slow
def test_the_report_and_the_status_follow_a_running_study():
    enrol()
    with standing(reports=True):
        go_on = held_in_round(3, FEDAVG | {"rounds": 4})
        report = Path(SERVER, "studies/study/report.html")
        until(lambda: report.exists() and "after 2 of 4 rounds" in report.read_text())
        found = at_server("study")
        assert (found["state"], found["round"], found["rounds"]) == ("running", 2, 4)
        assert found["metrics"]["accuracy"] == simulate(FEDAVG).history["accuracy"][1]
        assert "Study study: running. Round 3" in deploy("status", "kits/sites/a")
        go_on()
        result("study")
        assert "unfinished" not in report.read_text()


@slow
def test_kits_of_format_1_become_standing_ones_with_their_ledger():
    fresh = Kit.open(make_kits() / "server").manifest.address  # the archive has no keys
    with zipfile.ZipFile(ROOT / "tests/released/format-1.zip") as stored:
        stored.extractall(members=[name for name in stored.namelist() if name.startswith(("kits/", "rows/"))])
    for path in Path("kits").rglob("kit.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"address": fresh}))
    (earlier,), log = Path("kits/sites/a/runs").glob("2*"), sent_by("a")
    # As format 1 has it: a count of rounds under the noise, the rate and the steps.
    with sqlite3.connect("kits/sites/a/runs/privacy.sqlite") as ledger:
        ledger.execute("CREATE TABLE spent (name TEXT PRIMARY KEY, rounds INTEGER)")
        ledger.execute("INSERT INTO spent VALUES ('[1.0, 1.0, 1]', 30)")
    for path in Path("kits").glob("**/kit.json"):
        path.with_name("scenario.yaml").unlink()
    for site in SITES:
        set_limits(site, IN_ADVANCE + "max_epsilon: 10\nwithout_epsilon: fedavg")
    with standing():
        submit("private", PRIVATE), submit("plain")
        told("private", "a", "would pass its privacy budget"), told("private", "b", "has approved")
        assert result("plain").model_sha256 == simulate(FEDAVG).model_sha256
    assert sent_by("a")[: len(log)] == log and fedsim.load(earlier).rounds == 2


@slow
def test_status_follows_a_kit_with_its_own_scenario():
    make_kits(PRIVATE)
    run = Threads().everyone()
    at_the_server, at_a = (json.loads(deploy("status", kit, "--json")) for kit in (SERVER, "kits/sites/a"))
    assert (at_the_server["run"]["round"], at_the_server["run"]["metrics"]) == (2, run.metrics)
    assert at_a["run"]["round"] == 2 and 0 < at_a["budget"]["epsilon"] <= run.metrics["epsilon"]
    assert "Run: Round 2" in deploy("status", SERVER)
    shutil.rmtree("deployed")
    assert "not running" in deploy("status", SERVER)
