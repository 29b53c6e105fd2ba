"""Which label is positive, and which whole numbers may be counts."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.api import write_report
from fedsim.cli.results import describe_run

from agreement import agree, assert_as_simulated, write_sites
from support import by_hospital, federation_of, refusal_of, visits


def table_of(labels):
    return pd.DataFrame({"x": np.random.default_rng(0).normal(size=len(labels)), "label": labels})


def scenario_of(labels, **data):
    return {"data": {"source": table_of(labels)} | data, "partition": {"clients": 2}, "model": "linear"}


def positive_of(labels, **data):
    preparation = federation_of(scenario_of(labels, **data)).partition.dataset.preparation
    return str(preparation.classes[preparation.positive])


@pytest.mark.parametrize(
    "pair",
    [
        *("1/0", "1/-1", "yes/no", "Y/N", "True/False", "ja/nein", "oui/non", ">50K/<=50K", "event/no event"),
        *("smoker/non-smoker", "fraud/not_fraud", "Demented/Nondemented", "Tumor/kein Tumor", "HIV+/HIV-"),
        *("tested_positive/tested_negative", "died/survived", "non-survivor/survivor", "cancer/normal"),
    ],
)
def test_a_label_that_names_the_event_is_positive_even_if_common(pair):
    event, other = pair.split("/")
    assert positive_of([event] * 20 + [other] * 10) == event


@pytest.mark.parametrize("pair", ["1/2", "2/4", "F/M", "bad/good", "type 1/type 2"])
def test_otherwise_the_rarer_label_is_positive(pair):
    for rare, common in (pair.split("/"), pair.split("/")[::-1]):
        assert positive_of([rare] * 10 + [common] * 20) == rare


def test_the_second_of_two_equally_common_labels_is_positive():
    assert positive_of(["cat", "dog"] * 15) == "dog"


def test_a_stated_positive_label_is_obeyed():
    assert positive_of(["died"] * 10 + ["survived"] * 20, positive="survived") == "survived"


def test_a_model_that_finds_no_death_has_no_sensitivity_and_the_outputs_say_so():
    table = visits(400).assign(outcome=np.where(np.arange(400) % 11 == 0, "died", "survived"))
    finished = fedsim.run(by_hospital(table) | {"rounds": 3, "train": {"lr": 0.1}})
    assert (finished.metrics["sensitivity"], finished.metrics["specificity"]) == (0, 1)
    assert json.loads((finished.path / "summary.json").read_text())["positive"] == "died"
    assert "positive label 'died'" in " ".join(describe_run(finished).split())
    assert "The positive label is &#39;died&#39;." in write_report(finished.path).read_text("utf-8")


def sites_with(*counts):
    """A file for each pair of numbers of the labels A and B."""
    return write_sites(**{f"s{site}": table_of(["A"] * a + ["B"] * b) for site, (a, b) in enumerate(counts)})


@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(8, 90), st.integers(8, 90)), min_size=2, max_size=4))
def test_real_sites_choose_the_positive_label_of_their_simulation(counts):
    assert_as_simulated(sites_with(*counts), {"label": "label"})


def test_one_large_site_outweighs_two_small_ones():
    # A has 20 + 2 * 30 = 80 rows, and B has 180 + 2 * 10 = 200.
    prepared, _ = agree(sites_with((20, 180), (30, 10), (30, 10)), {"label": "label"})
    assert {own.dataset.preparation.positive for own in prepared.values()} == {0}


def test_the_choice_gives_no_count_away():
    totals = [agree(sites_with((a, 100 - a), (50, 50)), {"label": "label", "test": 0})[1] for a in range(11, 16)]
    told = [{topic: total for topic, total in own.sums.items() if "label" in topic} for own in totals]
    assert told == [told[0]] * 5


def admissions(seed, rows=900):
    rng = np.random.default_rng(seed)
    return rng.poisson(np.exp(rng.uniform(0.2, 1.6, rows)))


@pytest.mark.parametrize(("seed", "rows"), [(0, 300), (1, 900), (2, 900), (3, 20_000)])
def test_a_count_gets_a_question(seed, rows):
    assert "data.task: 'label' holds whole numbers that thin out" in refusal_of(scenario_of(admissions(seed, rows)))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_stated_task_answers_it(task):
    assert federation_of(scenario_of(admissions(0), task=task)).settings.data.task == task


@pytest.mark.parametrize(
    ("first", "sizes"),
    [
        pytest.param(0, [30] * 10, id="digits"),
        pytest.param(3, [30, 216, 2138, 2836, 1079, 193, 5], id="wine quality"),
        pytest.param(1, [2, 9, 25, 50, 70, 66, 44, 22, 8, 3], id="a bell on a scale"),
        pytest.param(0, [3, 2, 4, 6, 9, 20, 25, 50, 80, 60, 90], id="a scale with most at the top"),
        pytest.param(0, [200, 90, 70, 50, 40, 30, 20, 15, 12, 6, 8], id="a scale with most at the bottom"),
        pytest.param(0, [round(500 * 0.6**rank) for rank in range(10)], id="classes, the last 100 times rarer"),
        pytest.param(0, [90 // rank for rank in range(1, 31)], id="classes by Zipf's law"),
        pytest.param(0, [400, 7, 150, 3, 90, 40, 12, 2], id="long-tailed classes in no order"),
    ],
)
def test_classes_and_scales_get_none(first, sizes):
    labels = np.repeat(np.arange(len(sizes)) + first, sizes)
    assert federation_of(scenario_of(labels)).settings.data.task == "classification"


def test_a_count_with_extra_zeros_gets_the_question():
    assert "thin out" in refusal_of(scenario_of([0] * 900 + np.random.default_rng(0).poisson(4, 900).tolist()))


def test_a_label_that_is_called_a_class_is_no_count():
    data = {"source": table_of(admissions(0)).rename(columns={"label": "ClassID"}), "label": "ClassID"}
    assert federation_of({"data": data}).settings.data.task == "classification"


def test_the_labels_of_images_are_never_counts():
    np.savez("images.npz", x=np.zeros((900, 2, 2), np.uint8), y=admissions(0))
    assert federation_of({"data": "images.npz", "model": "linear"}).settings.data.task == "classification"


def test_real_sites_ask_about_a_count_too():
    with pytest.raises(fedsim.InputError, match=r"data\.task: 'label' holds whole numbers that thin out"):
        agree(write_sites(a=table_of(admissions(0)), b=table_of(admissions(1))), {"label": "label"})


def stored_scenario(label):
    """Of the run and the comparison in the archive, which format 1 stored."""
    with zipfile.ZipFile(Path(__file__).with_name("format-1-labels.zip")) as archive:
        archive.extractall()
    data = {"source": pd.read_csv("labels/rows.csv"), "label": label}
    return {"data": data, "partition": {"clients": 2}, "model": "linear", "rounds": 2, "train": {"lr": 0.03}}


def test_a_stored_run_on_a_count_resumes_unasked():
    assert "thin out" in refusal_of(scenario := stored_scenario("admissions"))
    assert fedsim.run(scenario, "labels/counts", resume=True).rounds == 2


def test_a_stored_run_keeps_its_positive_label():
    resumed = fedsim.run(stored_scenario("outcome"), "labels/comparison/cells/a-seed0", resume=True)
    assert (resumed.rounds, resumed.summary["positive"]) == (2, "survived")


@pytest.mark.slow
def test_a_stored_comparison_gives_its_positive_label_to_new_seeds_and_arms():
    scenario = stored_scenario("outcome") | {"compare": {"seeds": [0, 1], "arms": {"a": {}, "b": {}}}}
    for _ in range(2):  # the second time, the new runs resume too
        runs = fedsim.compare(scenario, "labels/comparison", resume=True).runs
    assert [run.summary["positive"] for run in runs.values()] == ["survived"] * 4


def test_a_stored_comparison_trains_new_seeds_by_the_defaults_that_it_began_with():
    scenario = stored_scenario("outcome") | {"compare": {"arms": {"a": {}}, "seeds": [0, 1], "workers": 1}}
    del scenario["train"]
    for _ in range(2):  # the second time it has been migrated
        runs = fedsim.compare(scenario, "labels/comparison", resume=True).runs.values()
        assert [(run.settings["train"]["lr"], run.settings["model"].get("zero_head")) for run in runs] == [
            (0.03, None)
        ] * 2
