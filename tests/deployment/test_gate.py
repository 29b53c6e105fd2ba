"""What leaves a real site, on default settings."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.trial import describe_site

from deploying import SITES, Threads, make_kits, sent_by, simulate
from support import ROOT, federation_of, needs_data, read_csv, write

STUDY = {"data": {"source": "rows/*.csv", "label": "outcome"}, "partition": "site", "model": "linear", "rounds": 1}
CURIOUS = """
    from fedsim import Client, Part
    from fedsim.strategies import FedAvg

    def oldest(client, instruction, state, data):
        return {"oldest": float(data.train.x[:, 0].max())}

    class Measuring(Client):
        def measure(self, instruction, state, data):
            return {"test_labels": float(data.test.y.sum()), "train_labels": float(data.train.y.sum())}

        def report(self, state):
            return "a finding"

    class Asking(FedAvg):
        client = Measuring
        queries = {"oldest": oldest}

        def conclude(self, round, ask):
            round.record(answers=len(ask("oldest", {name: {} for name in round.clients}, {"oldest": Part()})))
"""


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(30, 85, rows), "sex": rng.choice(["male", "female"], rows)})
    return table.assign(outcome=np.where(table["age"] + rng.normal(0, 10, rows) > 57, "yes", "no"))


def write_rows(**tables):
    Path("rows").mkdir(exist_ok=True)
    for seed, site in enumerate(SITES):
        tables.get(site, patients(100, seed)).to_csv(f"rows/{site}.csv", index=False)


def deploy(scenario=STUDY):
    make_kits(scenario)
    return Threads().everyone()


def replies(site, task):
    return [line for line in sent_by(site) if line["task"] == task]


def test_nothing_about_one_test_row_leaves_and_the_site_trains(caplog):
    write_rows(a=patients(6, 0))
    deployed, simulated = deploy(), simulate(STUDY)
    assert deployed.model_sha256 == simulated.model_sha256 and deployed.history["clients"].tolist() == [3]
    assert [cell for cell in read_csv("deployed/clients.csv")[0].values() if cell] == ["a", "5"]
    assert replies("a", "summarise")[-1]["parts"]["summarise"]["facts"]["rows"] == [5, 0, 0]
    assert all(line["parts"]["metrics"] == {} for line in replies("a", "evaluate"))
    assert deployed.metrics["accuracy"] == pytest.approx(simulated.clients["accuracy"][1:].mean())
    assert len(read_csv("deployed/curves.csv")) <= 40 / 5
    assert "Site a withholds the number of its test rows, and every metric on them" in caplog.text
    assert "The metrics leave out a, which gave none" in json.dumps(deployed.details)


def test_a_rare_outcome_has_no_metric_of_its_own_and_its_rows_count_in_the_rest():
    write_rows(a=patients(100, 0).assign(outcome=["yes"] * 10 + ["no"] * 90))  # two of the test rows
    deployed, simulated = deploy(), simulate(STUDY)
    assert deployed.metrics["accuracy"] == pytest.approx(simulated.metrics["accuracy"])
    assert {name for line in replies("a", "evaluate") for name in line["parts"]["metrics"]} == {"accuracy", "loss"}
    positives = [federation_of(STUDY).partition.data_of(site, 0).test.y.sum().item() for site in "bc"]
    others = np.average(simulated.clients["sensitivity"][1:], weights=positives)
    assert deployed.metrics["sensitivity"] == pytest.approx(others)
    assert "A label has too few test rows at a." in json.dumps(deployed.details)


def test_a_site_of_four_rows_sends_its_update_and_nothing_else():
    write_rows(a=patients(4, 0))
    write("curious.py", CURIOUS)
    deployed = deploy(STUDY | {"strategy": "./curious.py:Asking"})
    (trained,) = replies("a", "train")
    assert list(trained["parts"]) == ["weights"] and "loss" not in trained
    assert deployed.metrics["answers"] == 2 and [line["parts"] for line in replies("a", "query")] == [{}]
    assert all(line["parts"]["metrics"] == {} for line in replies("a", "evaluate"))
    assert "a finding" not in json.dumps(sent_by("a")) and "a finding" in json.dumps(sent_by("b"))


def test_a_methods_own_metric_cannot_read_a_few_test_rows():
    write_rows(a=patients(10, 0).assign(outcome="yes"))
    write("curious.py", CURIOUS)
    own = deploy(STUDY | {"client": "./curious.py:Measuring"}).clients.iloc[0]
    assert (own["test_labels"], own["train_labels"]) == (0, 8)


def test_the_loss_of_a_few_rows_is_not_sent():
    write_rows()
    assert deploy(STUDY | {"train": {"steps": 2, "batch_size": 2}}).history["train_loss"].isna().all()


def test_no_metric_is_sent_on_rows_among_which_one_target_stands_out():
    write_rows(**{site: patients(40, seed).assign(outcome=np.arange(40) / 2) for seed, site in enumerate(SITES)})
    patients(10, 0).assign(outcome=[48213.5] + [0.0] * 9).to_csv("test.csv", index=False)
    make_kits(STUDY)
    threads = Threads()
    threads.site("a", test="test.csv"), threads.site("b"), threads.site("c")
    assert threads.server().clients["rmse"].isna().tolist() == [True, False, False]
    threads.join()


@pytest.mark.parametrize(("limit", "named"), [(1, {"six"}), (7, set())])
def test_a_sites_limits_can_only_raise_the_floor(limit, named):
    write_rows(a=patients(100, 0).assign(sex=["two"] * 2 + ["six"] * 6 + ["male"] * 92))
    own = Kit.open(make_kits(STUDY, **{"data.test": 0.0}) / "sites/a", "site")
    write("kits/sites/a/limits.yaml", f"min_count: {limit}")
    listed = describe_site(own, OwnRows(own, "rows/a.csv"))
    assert {value for value in ("two", "six") if repr(value) in listed} == named
    assert "Withheld:\n  a rare value of column 'sex'" in listed


def test_the_server_asks_for_the_classes_that_no_site_may_name():
    write_rows(a=patients(100, 0).assign(outcome=["huntington"] + ["no"] * 99))
    with pytest.raises(fedsim.InputError, match=r"data\.classes: a label is too rare at every site"):
        deploy()
    assert "huntington" not in json.dumps(sent_by("a"))


def test_a_site_with_names_stops_before_it_has_sent_one():
    write_rows(**dict.fromkeys(SITES, patients(120, 0).assign(sex=[f"Madeup{row % 20}" for row in range(120)])))
    make_kits(STUDY)
    threads = Threads()
    with pytest.raises(fedsim.InputError, match="no site's data fits"):
        threads.everyone()
    assert "rows/a.csv: a site has over 12 different values in column 'sex'" in str(threads.errors["a"])
    assert "madeup" not in json.dumps(sent_by("a")).lower()


def plant(seed, values):
    """Random tables, in which one row at site a has a value of its own in a column of each type."""
    rng = np.random.default_rng(seed)
    tables = {site: patients(int(rng.integers(30, 90)), seed + number) for number, site in enumerate(SITES)}
    usual = {"sparse": None, "constant": 0, "date": None, "category": "asthma", "code": 250, "notes": "seen today"}
    for table in tables.values():
        table["extreme"] = rng.integers(0, 50, len(table))
        for column, value in usual.items():
            table[column] = pd.Series([value] * len(table), dtype=object)
    row = rng.integers(len(tables["a"]))
    for column, value in values.items():
        tables["a"].loc[row, column] = value
    write_rows(**tables)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_unique_value_appears_in_nothing_that_a_rehearsed_site_sends(seed):
    rng = np.random.default_rng(seed)
    sparse, constant, extreme, code = rng.integers(10**8, 10**9, 4).tolist()
    day = int(rng.integers(-20000, -10000))
    values = {"sparse": sparse, "constant": constant, "extreme": extreme, "code": code}
    values |= {"date": str(np.datetime64(day, "D")), "category": "Huntington", "notes": "Madeupname was here"}
    plant(seed, values)
    listed = {"data.categorical": "code", "data.text": "notes", "data.text_features": 16}
    run = fedsim.run(STUDY, "out", overrides=listed | {"runtime": "deployment"})
    assert run.history["clients"].tolist() == [3]

    sent, numbers = Path("out/checkpoint/sites/a/sent.jsonl").read_text(), []
    for line in sent.splitlines():
        json.loads(line, parse_int=numbers.append, parse_float=numbers.append)
    numbers = np.array(numbers, float)
    assert len(numbers) > 50
    for number in (sparse, constant, extreme, day):  # alone, or as a sum of squares that it dominates
        assert not np.isclose(numbers, number, rtol=1e-3).any() and not np.isclose(numbers, number**2.0, rtol=0.1).any()
    held = sent + "".join(path.read_text(errors="ignore") for path in Path("out").rglob("*") if path.is_file())
    assert [value for value in [*map(str, values.values()), "madeupname"] if value.lower() in held.lower()] == []


@pytest.mark.slow
@needs_data("heart_disease")
def test_the_four_heart_disease_hospitals():
    files = f"{os.environ['FEDSIM_DATA']}/heart_disease/processed.*.data"
    scenario, overrides = ROOT / "examples/data/heart_disease.yaml", {"data.source": files, "runtime.threads": 1}
    deployed = fedsim.run(scenario, overrides=overrides | {"runtime.name": "deployment"})
    simulated = fedsim.run(scenario, overrides=overrides | {"runtime.vectorize": False})
    exact = fedsim.run(scenario, overrides=overrides | {"privacy.min_count": 1})
    assert deployed.model_sha256 == simulated.model_sha256
    assert [deployed.metrics["auc"], simulated.metrics["auc"]] == pytest.approx([exact.metrics["auc"]] * 2, abs=0.01)
