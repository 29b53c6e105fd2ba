"""The disclosure floor on the sites' summaries, at real sites and in their simulation."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.cli.results import describe_federation

from agreement import agree, assert_as_simulated, load, write_sites
from support import federation_of, refusal_of, visits

WHOLE = {"label": "outcome", "test": 0}
BY_FILE = {"data": {"source": "*.csv", "label": "outcome"}, "partition": "site"}


def shares_of(site, names, data=WHOLE, **more):
    agree(names, data, sent=(sent := {}), **more)
    return sent[site]


def topics(shares):
    return {topic: value for own in shares for topic, value in (own["sums"] | own["counts"]).items()}


def feature(partition, name):
    return next(each for each in partition.dataset.preparation.features if each.name == name)


def simulated(data=WHOLE, **more):
    return load("*.csv", data, **more)


PLANTS = {
    "a sparse number": (lambda rng, n: np.full(n, np.nan), (48213, 7919.5)),
    "a constant number": (lambda rng, n: np.zeros(n), (48213, 1)),
    "an extreme number": (lambda rng, n: rng.integers(0, 50, n).astype(float), (48213, -91577)),
    "a sparse date": (lambda rng, n: np.full(n, ""), ("1947-03-19", "2011-11-23")),
    "a constant date": (lambda rng, n: np.full(n, "2020-01-31"), ("1947-03-19", "2011-11-23")),
    "a category": (lambda rng, n: rng.choice(["asthma", "gout"], n), ("Huntington", "Fabry")),
    "a sparse category": (lambda rng, n: np.full(n, ""), ("Huntington", "Fabry")),
}


@pytest.mark.parametrize("kind", PLANTS)
@settings(max_examples=3)
@given(st.integers(0, 10**6))
def test_no_share_depends_on_one_rows_unique_value(kind, seed):
    rng, (usual, planted) = np.random.default_rng(seed), PLANTS[kind]
    tables = {name: visits(int(rng.integers(25, 60)), seed + number) for number, name in enumerate("ab")}
    tables = {name: table.assign(extra=usual(rng, len(table)).astype(object)) for name, table in tables.items()}
    row, sent = rng.integers(len(tables["a"])), []
    for value in planted:
        tables["a"].loc[row, "extra"] = value
        sent.append(shares_of("a", write_sites(**tables), {"label": "outcome"}))
    assert sent[0] == sent[1]
    assert_as_simulated(["a", "b"], {"label": "outcome"})


def test_a_site_with_few_values_trains_as_if_they_were_missing():
    a, b = visits(40).assign(load=np.nan), visits(40, 1).assign(load=np.arange(40.0) % 20 * 2 + 0.5)
    write_sites(a=a, b=b)
    blank = simulated()
    a.loc[:3, "load"] = [5, 6, 7, 8]
    write_sites(a=a)
    assert torch.equal(simulated().dataset.train.x, blank.dataset.train.x)
    assert feature(blank, "load").mean == 19.5


def test_a_category_that_no_site_names_is_missing_in_training_and_in_predictions():
    a = visits(60)
    a.loc[:9, "smoker"] = None
    write_sites(a=a, b=visits(60, 1))
    blank = fedsim.run(BY_FILE | {"rounds": 1})
    a.loc[:2, "smoker"] = "pipe"
    write_sites(a=a)
    assert fedsim.run(BY_FILE | {"rounds": 1}).model_sha256 == blank.model_sha256
    assert fedsim.predict(blank, a)["p_sick"].equals(fedsim.predict(blank, a.replace("pipe", None))["p_sick"])


def test_a_category_that_another_site_names_is_an_input_everywhere():
    a, b = visits(60), visits(60, 1)
    a.loc[:1, "smoker"], b.loc[:4, "smoker"] = "pipe", "pipe"
    assert "pipe" not in json.dumps(shares_of("a", write_sites(a=a, b=b)))
    partition = simulated()
    assert feature(partition, "smoker").categories == ["früher", "no", "pipe", "yes"]
    assert partition.data_of("a", 0).train.x[:, -2].sum() == 2


def test_an_exception_that_other_sites_show_to_be_ordinary_stays_an_input():
    a, b = visits(40).assign(zinc=[1] * 2 + [0] * 38), visits(40, 1).assign(zinc=[0, 1] * 20)
    sent = topics(shares_of("a", write_sites(a=a, b=b)))
    assert (sent["column 'zinc': values"], sent["column 'zinc': sum"]) == (40, 0)
    # The mean is 20 / 80, and the variance 0.25 * 0.75.
    assert simulated().data_of("a", 0).train.x[:3, -1].tolist() == pytest.approx([3**0.5, 3**0.5, -(3**-0.5)])


def test_a_count_of_values_does_not_show_a_few_gaps():
    a = visits(10).assign(zinc=[1, 2, 3, 4, 5, 6, 7, 8, None, None])
    sent = topics(shares_of("a", write_sites(a=a, b=visits(40, 1).assign(zinc=np.arange(40) % 9))))
    assert [sent[f"column 'zinc': {topic}"] for topic in ("values", "sum", "gaps")] == [10, 10 * 4.5, 0]


def test_a_site_with_three_rows_sends_no_sum_and_still_has_rows_to_train_on():
    names = write_sites(a=visits(3), b=visits(40, 1))
    sent = topics(shares_of("a", names))
    assert not any(value for topic, value in sent.items() if topic.startswith(("column '", "labels")))
    assert_as_simulated(names, WHOLE)
    assert simulated().train_rows("a") == 3


def test_two_cases_of_an_outcome_are_neither_named_nor_counted_and_still_train():
    a = visits(40).assign(outcome=["sick"] * 2 + ["well"] * 38)
    b = visits(40, 1).assign(outcome=["sick"] * 10 + ["well"] * 30)
    names, balanced = write_sites(a=a, b=b), {"train": {"class_weights": "balanced"}}
    sent = topics(shares_of("a", names, **balanced))
    assert list(sent["labels"]) == ['"well"']
    assert [sent[f"label {label!r}: training rows"] for label in ("sick", "well")] == [0, 40]
    partition = simulated(**balanced)
    assert partition.dataset.preparation.class_weights == pytest.approx([80 / 2 / 10, 80 / 2 / 70])
    assert partition.data_of("a", 0).train.y.bincount().tolist() == [2, 38]
    assert_as_simulated(names, WHOLE, **balanced)


@pytest.mark.parametrize(("rare", "usual"), [("Sick", "well"), (1, 0)])
def test_a_class_that_no_site_may_name_trains_once_it_is_listed(rare, usual):
    names = write_sites(**{name: visits(40, 1).assign(outcome=[rare] * 2 + [usual] * 38) for name in "ab"})
    with pytest.raises(fedsim.InputError, match=r"List every label in data\.classes"):
        agree(names, WHOLE)
    listed = WHOLE | {"classes": [usual, rare]}
    assert "labels" not in topics(shares_of("a", names, listed))
    assert_as_simulated(names, listed)
    assert simulated(listed).dataset.preparation == simulated().dataset.preparation


def test_a_label_outside_the_list_is_refused_with_its_line():
    write_sites(a=visits(20).assign(outcome=["well", "sick", "il"] + ["well"] * 17), b=visits(20))
    message = refusal_of(BY_FILE, **{"data.classes": ["well", "sick"]})
    assert "a.csv, line 4, column 'outcome': 'il' is a label that data.classes does not list" in message


def test_an_extreme_target_is_in_no_sum_and_cannot_make_training_diverge():
    a, b = (visits(50, seed).assign(outcome=np.arange(50) / 2) for seed in range(2))
    a.loc[49, "outcome"] = 48213.5
    assert topics(shares_of("a", write_sites(a=a, b=b)))["the label: sum"] == pytest.approx(50 * 12)
    assert simulated().dataset.train.y.max() == 100**0.5


def test_a_target_that_no_site_may_summarise_is_refused():
    write_sites(**{name: visits(30).assign(outcome=[0.5, 900.5] + [0] * 28) for name in "ab"})
    assert "at no site do 5 training rows show how the label varies" in refusal_of(BY_FILE)


def test_sites_that_are_all_tiny_are_refused_with_the_cause():
    write_sites(a=visits(4), b=visits(4, 1))
    assert "privacy.min_count: no site has 5 training rows with a value" in refusal_of(BY_FILE)


@pytest.mark.parametrize("visits_each", [1, 3, 8])
def test_names_stop_a_site_however_many_rows_a_person_has(visits_each):
    a = visits(20 * visits_each).assign(patient=[f"Name{row % 20}" for row in range(20 * visits_each)])
    names, sent = write_sites(a=a, b=visits(40, 1).assign(patient=["Few", "Names"] * 20)), {}
    with pytest.raises(fedsim.InputError, match=r"a\.csv: a site has over 12 different values in column 'patient'"):
        agree(names[::-1], WHOLE, sent=sent)
    assert "few" not in json.dumps(sent).lower()  # the other site has not yet named its own


def test_a_listed_column_names_its_common_values():
    names = write_sites(**{name: visits(78).assign(ward=[f"w{row % 13}" for row in range(78)]) for name in "ab"})
    assert len(topics(shares_of("a", names, WHOLE | {"categorical": "ward"}))["column 'ward': categories"]) == 13


def test_free_text_stops_a_site_unless_it_is_listed():
    names = write_sites(**{name: visits(30).assign(notes=[f"seen by Name{n}" for n in range(30)]) for name in "ab"})
    with pytest.raises(fedsim.InputError, match="free text in column 'notes'"):
        agree(names, WHOLE)
    assert_as_simulated(names, WHOLE | {"text": "notes", "text_features": 8})


def test_a_character_of_few_rows_is_not_named():
    names = write_sites(a=pd.DataFrame({"line": ["abab"] * 5 + ["žžžž"] * 2}), b=pd.DataFrame({"line": ["cdcd"] * 5}))
    data = {"task": "next-character", "text": "line", "window": 4, "test": 0}
    assert topics(shares_of("a", names, data))["characters"] == {"a": 10, "b": 10}
    assert_as_simulated(names, data)


def test_an_exception_among_arrays_is_in_no_sum():
    x = np.column_stack([np.arange(20.0), [48213] + [0] * 19])
    for name in "ab":
        np.savez(f"{name}.npz", x=x, y=np.arange(20) % 2)
    sent = topics(shares_of("a", ["a", "b"], {"normalize": True, "test": 0}, suffix="npz"))
    assert (sent["channel 0: sum"], sent["channel 1: sum"]) == (190, 0)


@pytest.mark.parametrize(
    ("sites", "overrides", "is_named"),
    [
        (200, {}, False),
        (201, {}, True),
        (3, {"partition": {"name": "iid", "clients": 3}}, True),
        (3, {"privacy.min_count": 1}, True),
    ],
)
def test_which_simulations_have_the_floor(sites, overrides, is_named):
    table = visits(10 * sites).assign(hospital=np.arange(10 * sites) % sites)
    table.loc[0, "smoker"] = "pipe"
    scenario = {"data": WHOLE | {"source": table}, "partition": {"name": "site", "column": "hospital"}}
    assert ("pipe" in feature(federation_of(scenario, **overrides).partition, "smoker").categories) == is_named


def test_check_says_what_a_deployment_would_withhold_and_ask_for():
    a = visits(40).assign(patient=[f"p{n}" for n in range(40)], notes=[f"seen on day {n}" for n in range(40)])
    a.loc[0, "outcome"] = "odd"
    write_sites(a=a, b=a)
    withheld, asked = describe_federation("", federation_of(BY_FILE)).split("A deployment would stop and ask for:")
    assert "a rare value of column 'patient'" in withheld
    assert sorted(line.split(":")[0].strip() for line in asked.strip().splitlines()) == [
        "data.categorical",
        "data.classes",
        "data.text",
    ]
