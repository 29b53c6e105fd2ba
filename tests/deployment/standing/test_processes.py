"""A standing server and three sites, each started once by its own command."""

import signal
from pathlib import Path

import psutil
import pytest
import yaml
from mapped import MAPPING, write_checkups
from standing import FEDAVG, SERVER, approve, at_server, at_site, enrol, reaches, submit, told, until

import fedsim

from deploying import SITES, log_of, machines, write_rows
from support import write

pytestmark = pytest.mark.slow
OWN = """
    import fedsim

    class Median(fedsim.Strategy):
        def aggregate(self, updates):
            return {name: stack.median(dim=0).values for name, stack in updates.stacked().items()}
"""
SLOW = """
    import time
    from fedsim.clients.scaffold import ScaffoldClient

    class Slow(ScaffoldClient):
        def reply(self, *arguments):
            time.sleep(0.2 * ("sites" in __file__))
            return super().reply(*arguments)
"""


def start(running, *names):
    for name in names:
        running.start("server", "server", SERVER) if name == "server" else running.site(name)


def simulated(name):
    return fedsim.run(f"{name}.yaml", f"simulated-{name}", overrides={"runtime.vectorize": False})


def test_four_studies_run_in_turn_and_each_equals_its_simulation():
    enrol()
    write("own.py", OWN), write("kits/sites/b/mapping.yaml", yaml.safe_dump(MAPPING))
    shared = {"data": {"source": write_checkups(), "label": "outcome", "mappings": {"b": MAPPING}}, "partition": "site"}
    # With whole batches and next to no noise, what is secret in DP-SGD changes only the last digits.
    private = {"privacy": {"level": "example", "noise": 1e-6, "accountant": "rdp"}, "train": {"batch_size": 1000}}
    studies = {
        "describe": {"strategy": "describe"},
        "glm": {"strategy": "glm"},
        "private": {"rounds": 5, "privacy": {"level": "example", "epsilon": 4}},
        "almost-exact": {"rounds": 5} | private,
        "own": {"rounds": 5, "strategy": "./own.py:Median"},
    }
    with machines() as running:
        start(running, "server", *SITES)
        for name, method in studies.items():
            submit(name, shared | method)
        for name in studies:
            approve(name)
        for name in studies:
            reaches(name, "finished")
        assert all(process.poll() is None for process in running.running.values())
        for process in running.running.values():
            process.send_signal(signal.SIGTERM)
        assert set(running.codes().values()) == {143}
    pairs = {name: (fedsim.load(f"{SERVER}/studies/{name}"), simulated(name)) for name in studies}
    for name, table in {"describe": "table1.csv", "glm": "coefficients.csv"}.items():
        assert len({(run.path / table).read_bytes() for run in pairs[name]}) == 1
    assert pairs["own"][0].model_sha256 == pairs["own"][1].model_sha256
    assert pairs["private"][0].metrics["epsilon"] == pairs["private"][1].metrics["epsilon"] <= 4
    assert pairs["private"][0].model_sha256 != pairs["private"][1].model_sha256
    for name, tensor in pairs["almost-exact"][0].weights.items():
        assert (tensor - pairs["almost-exact"][1].weights[name]).abs().max() < 1e-5
    assert not any("Traceback" in log_of(name) for name in ("server", *SITES))


def test_kills_lose_no_study_and_no_approval():
    write_rows(), enrol(), write("slow.py", SLOW)
    long = FEDAVG | {"strategy": "scaffold", "client": "./slow.py:Slow", "rounds": 30}

    def kill_and_start(*names):
        families = [psutil.Process(running.running[name].pid).children(recursive=True) for name in names]
        for name in names:
            running.kill(name)
        left = [process for family in families for process in family]
        until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in left), 20)
        start(running, *names)

    with machines() as running:
        start(running, "server", *SITES)
        submit("long", long), submit("queued"), submit("later")
        approve("long"), approve("queued"), approve("later", "ab")
        for round, names in {3: ["b"], 10: ["server"], 17: ["server", "a", "c"]}.items():
            until(lambda round=round: at_server("long")["round"] >= round, 280)
            assert at_server("long")["state"] == "running"
            kill_and_start(*names)
        reaches("long", "finished"), reaches("queued", "finished")
        kill_and_start("server", "a")  # between two studies
        submit("while-down")
        told("later", "a", "has approved")
        approve("later", "c"), approve("while-down")
        reaches("later", "finished"), reaches("while-down", "finished")
        until(lambda: at_site("a", "long")["state"] == "finished")
    for name in ("long", "queued", "later", "while-down"):
        assert fedsim.load(f"{SERVER}/studies/{name}").model_sha256 == simulated(name).model_sha256
        assert Path(f"kits/sites/a/studies/{name}/model.safetensors").exists()
    assert not any("Traceback" in log_of(name) for name in ("server", *SITES))
