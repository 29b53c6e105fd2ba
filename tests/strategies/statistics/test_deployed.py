"""Each analysis at real sites, under the secure sum that a deployment gives it by default."""

from pathlib import Path

import pytest
import yaml

import fedsim
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.trial import describe_site
from fedsim.transforms.secure_sum import SecureSum

from cohorts import patients
from deploying import SITES, Threads, make_kits, run_through_kills, sent_by
from support import write

INPUTS = {"keep": ["age", "arm", "dose"]}
ANALYSES = {
    "describe": ({"label": "sick"} | INPUTS, {}, "table1.csv"),
    "glm": ({"label": "visits"} | INPUTS, {}, "coefficients.csv"),
    "cox": ({"label": "died", "time": "day"} | INPUTS, {}, "coefficients.csv"),
    "kaplan-meier": ({"label": "died", "time": "day"}, {"by": "arm"}, "survival.csv"),
}
HOLDING = """
    import time
    from pathlib import Path
    import fedsim

    class Holding(fedsim.Transform):
        # A site waits in its second reply, and later in its third, for as long as the test says.
        def on_client(self, reply, context, state):
            with (counter := Path(f"replies {context.data.client}")).open("a") as file:
                file.write(".")
            if (hold := Path(f"hold {context.data.client} {counter.stat().st_size}")).exists():
                Path(f"held {context.data.client}").touch()
                while hold.exists():
                    time.sleep(0.05)
            return reply
"""


def study(name):
    Path("rows").mkdir(exist_ok=True)
    for site, (_, rows) in zip(SITES, patients(300).groupby("site"), strict=True):
        rows.drop(columns="site").to_csv(f"rows/{site}.csv", index=False)
    data, options, _ = ANALYSES[name]
    return {"data": {"source": "rows/*.csv"} | data, "partition": "site", "strategy": {"name": name} | options}


def assert_as_simulated(name):
    simulated, deployed, result = fedsim.run(study(name), "simulated"), fedsim.load("deployed"), ANALYSES[name][2]
    assert (deployed.path / result).read_text() == (simulated.path / result).read_text()
    assert deployed.model_sha256 == simulated.model_sha256
    assert deployed.settings["privacy"]["secure_sum"]
    for site in SITES:
        parts = {part for line in sent_by(site) if line["task"] == "train" for part in line["parts"]}
        assert parts == {"secure-sum"}


@pytest.mark.parametrize(("sites", "stated", "expected"), [(3, None, True), (2, None, False), (3, False, False)])
def test_the_kits_state_whether_there_is_a_secure_sum(sites, stated, expected):
    make_kits(study("glm") | {"privacy": {"secure_sum": stated}}, sites=SITES[:sites])
    assert yaml.safe_load(Path("kits/sites/a/scenario.yaml").read_text())["privacy"]["secure_sum"] is expected


def test_a_sum_that_a_site_breaks_off_is_not_opened_and_is_asked_for_again(monkeypatch):
    scenario, answer, phases = study("glm") | {"privacy": {"secure_sum": True}}, SecureSum.answer, []

    def failing_once(self, phase, message, client):
        phases.append(phase)
        if phases.count("mask") == 5 and phase == "mask":
            raise LookupError("the site has restarted")
        return answer(self, phase, message, client)

    unbroken = fedsim.run(scenario, "unbroken")
    monkeypatch.setattr(SecureSum, "answer", failing_once)
    assert fedsim.run(scenario, "broken", overrides={"runtime.workers": 1}).model_sha256 == unbroken.model_sha256
    assert phases.count("unmask") == phases.count("mask") - 3


def test_a_client_that_never_answers_ends_the_run_with_its_reason():
    class Refusing(fedsim.Transform):
        def on_client(self, reply, context, state):
            if context.data.client == "b":
                raise fedsim.Refusal("it is closed")
            return reply

    with pytest.raises(fedsim.RunError, match=r"needs the sums of every client\. Client b: it is closed"):
        fedsim.run(study("glm") | {"transforms": [Refusing]}, "out")


@pytest.mark.slow
def test_real_sites_give_the_simulations_regression():
    make_kits(study("glm"))
    (threads := Threads()).everyone()
    assert not threads.errors
    assert_as_simulated("glm")


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_separate_processes_survive_the_kill_of_a_site_and_of_the_server(name):
    write("holding.py", HOLDING)
    make_kits(study(name) | {"transforms": ["./holding.py:Holding"]})
    run_through_kills()
    assert_as_simulated(name)


def test_a_sites_check_says_what_the_later_steps_send():
    own = Kit.open(make_kits(study("cox")) / "sites/a", "site")
    assert "the information matrix" in describe_site(own, OwnRows(own, "rows/a.csv"))


@pytest.mark.slow
def test_a_survival_network_under_the_secure_sum_survives_those_kills_too():
    write("holding.py", HOLDING)
    network = {"strategy": "fedavg", "rounds": 12, "privacy": {"secure_sum": True}}
    make_kits(study("cox") | network | {"transforms": ["./holding.py:Holding"]})
    run_through_kills()
    simulated = fedsim.run(study("cox") | network, "simulated")
    assert fedsim.load("deployed").metrics["c_index"] == pytest.approx(simulated.metrics["row_c_index"], abs=0.03)
