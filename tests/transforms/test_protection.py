"""Differential privacy in a simulation, on default settings."""

import shutil

import pytest

import fedsim
from fedsim.cli.results import describe_run

from support import run_of, write

EXAMPLE = {"level": "example", "noise": 1.0, "accountant": "rdp"}
CLIENT = {"level": "client", "noise": 1.0, "accountant": "rdp"}
SMALL = {"data": "wine", "partition": {"clients": 4}, "model": "linear", "train": {"batch_size": 100}, "rounds": 2}
each_level = pytest.mark.parametrize("privacy", [EXAMPLE, CLIENT], ids=["example", "client"])
READING = """
    from fedsim import Client, Note

    def mean(data):
        return float(data.train.x.mean())

    class Measuring(Client):
        def measure(self, instruction, state, data):
            return {"mean": mean(data)}

    class Evaluating(Client):
        def evaluate(self, instruction, state, data):
            return {"mean": mean(data)}

    class Exporting(Client):
        outputs = ("mean.txt",)

        def export(self, instruction, state, data, folder):
            (folder / "mean.txt").write_text(str(mean(data)))

    class Showing(Client):
        def exhibits(self, instruction, state, data):
            return [Note(f"The mean is {mean(data)}")]

    class Checking(Client):
        most = 0

        def check(self, rows):
            self.most = max(self.most, len(rows))

        def measure(self, instruction, state, data):
            return {"most": self.most, "test_rows": len(data.test.x)}
"""


@each_level
def test_the_noise_is_secret_unless_a_seed_is_stated(privacy):
    unseeded, seeded = ([run_of(SMALL | own, privacy=privacy) for _ in range(2)] for own in ({}, {"seed": 0}))
    assert len({run.model_sha256 for run in unseeded + seeded}) == 3
    assert seeded[0].model_sha256 == seeded[1].model_sha256


def test_the_stored_scenario_does_not_make_the_noise_follow_the_seed():
    stored = run_of(SMALL, privacy=EXAMPLE).path / "scenario.yaml"
    assert fedsim.run(stored).model_sha256 != fedsim.run(stored).model_sha256


def test_a_comparison_has_secret_noise_unless_it_states_its_seeds():
    scenario = SMALL | {"privacy": CLIENT, "rounds": 1, "compare": {"workers": 1, "arms": {"a": {}}}}
    first, second = (set(fedsim.compare(scenario).cells["model_sha256"]) for _ in range(2))
    assert len(first | second) == 6


@each_level
def test_secret_noise_resumes_exactly(privacy):
    run_of(SMALL, "a", privacy=privacy)
    shutil.copytree("a", "b")
    first = run_of(SMALL, "a", resume=True, privacy=privacy, rounds=4)
    assert run_of("b/scenario.yaml", "b", resume=True, rounds=4, seed=0).model_sha256 == first.model_sha256


@pytest.mark.parametrize("client", ["Measuring", "Evaluating", "Exporting"])
def test_no_other_hook_reads_the_training_rows(client):
    write("reading.py", READING)
    with pytest.raises(fedsim.RunError, match="only DP-SGD may read"):
        run_of(SMALL, privacy=EXAMPLE, client=f"./reading.py:{client}")


def test_the_report_has_no_exhibit_of_the_training_rows():
    write("reading.py", READING)
    assert "The mean is" not in str(run_of(SMALL, privacy=EXAMPLE, client="./reading.py:Showing").details)


def test_hooks_still_read_the_held_out_rows():
    write("reading.py", READING)
    metrics = run_of(SMALL, privacy=EXAMPLE, client="./reading.py:Checking").metrics
    assert (metrics["most"], metrics["test_rows"]) == (36, 36 / 4)  # a fifth of wine's 178


class Killing(fedsim.Callback):
    """A copy of the folder is what a kill would leave."""

    def round_ended(self, record):
        if record["round"] == 6:
            shutil.copytree("unbroken", "killed")


def test_a_kill_between_rounds_costs_no_budget():
    scenario = SMALL | {"rounds": 10, "privacy": {"level": "example", "epsilon": 4, "accountant": "rdp"}}
    unbroken = fedsim.run(scenario, "unbroken", callbacks=[Killing()])
    assert fedsim.load("killed").rounds == 6
    resumed = fedsim.run(scenario, "killed", resume=True)
    assert (resumed.rounds, resumed.model_sha256) == (10, unbroken.model_sha256)


def test_a_run_that_its_budget_stops_says_so():
    run = run_of(SMALL, rounds=50, privacy=EXAMPLE | {"noise": 4.0, "epsilon": 2})
    assert f"The privacy budget stopped the run after {run.rounds} of 50 rounds" in describe_run(run)
