"""Totals are no rows, ids are no inputs, and a person's rows stay in one split."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim import InputError
from fedsim.data.readers.objects import read_object
from fedsim.data.sheet import Reading
from fedsim.data.totals import without_totals

from agreement import assert_as_simulated, write_sites
from support import by_hospital, federation_of, needs_data, visits

CLEAN = visits(120).assign(outcome=lambda table: table["age"] * 10.5).sort_values("hospital", kind="stable")
AMOUNTS = ["age", "dose", "outcome"]
RNG = np.random.default_rng(1)


def dataset_of(table, **data):
    table.to_csv("v.csv", index=False)
    return federation_of(by_hospital("v.csv", **data)).partition.dataset


def summary(caption, rows=CLEAN, how="sum", column="hospital"):
    return pd.DataFrame([{column: caption, **rows[AMOUNTS].agg(how).round(2)}])


SUBTOTALS = [part for name, rows in CLEAN.groupby("hospital") for part in (rows, summary(f"{name} total", rows))]
WITH_TOTALS = {
    "below": [CLEAN, summary("Total")],
    "above": [summary("All sites"), CLEAN],
    "in German": [CLEAN, summary("Summe:")],
    "captioned among numbers": [CLEAN, summary("TOTAL", column="row_id").assign(hospital="North")],
    "with no caption": [CLEAN, summary("North")],
    "out of date": [CLEAN, summary("Total", CLEAN[10:])],
    "subtotals": [*SUBTOTALS, summary("Grand total")],
    "a block of summaries": [CLEAN, *(summary(how.title(), how=how) for how in ("mean", "std", "min", "max"))],
    "the header again": [CLEAN[:50], pd.DataFrame([list(CLEAN)], columns=list(CLEAN)), CLEAN[50:]],
}


@pytest.mark.parametrize("form", WITH_TOTALS)
def test_rows_that_sum_up_others_are_left_out(form):
    ours, clean = dataset_of(pd.concat(WITH_TOTALS[form])[list(CLEAN)]), dataset_of(CLEAN)
    assert ours.train.x.equal(clean.train.x)
    assert ours.train.y.equal(clean.train.y)


def test_a_total_is_named(caplog):
    dataset_of(pd.concat(WITH_TOTALS["below"]), drop=["row_id", "age"])
    assert caplog.messages == [f"{Path('v.csv').absolute()}, line 122: it sums up other rows, and is left out."]


@given(st.integers(0, 10**6), st.sampled_from([0.02, 0.3]), st.sampled_from(["total", "ALL", "average"]))
def test_a_value_that_is_called_total_is_kept(seed, share, word):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"kind": np.where(rng.random(60) < share, word, "partial"), "age": rng.integers(20, 80, 60)})
    table = table.assign(visits=rng.poisson(1, 60), cost=rng.lognormal(5, 0.4, 60).round(2))
    table.loc[59, "kind"] = word
    for rows in (table, table.sort_values("kind", key=lambda kinds: kinds == word)):
        assert without_totals(read_object(rows, "t", Reading()).sheets[0], None).rows == 60


def inputs_with(**columns):
    return {feature.name for feature in dataset_of(CLEAN.assign(**columns)).preparation.features} & columns.keys()


@pytest.mark.parametrize(
    "columns",
    [
        {"Unnamed: 0": RNG.permutation(1000)[:120]},
        {"n": np.arange(120)[::-1]},
        {"n": np.arange(120) % 30 + 1},
        {"n": RNG.permutation(120)},
        {"PatientID": RNG.integers(10**6, size=120)},
        {"MRN": RNG.integers(10**6, size=120)},
        {"case_no": RNG.permutation(10**5)[:120]},
        {"sample": [f"S-{number:04}" for number in RNG.permutation(5000)[:120]]},
        {"ticket": [f"{number:06}" for number in RNG.permutation(10**5)[:120]]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_row_numbers_and_ids_are_no_inputs(columns):
    assert not inputs_with(**columns)


def test_amounts_that_look_a_little_like_ids_are_inputs():
    columns = {
        "year": np.arange(1900, 2020),
        "income": RNG.permutation(200_000)[:120],
        "number_of_visits": RNG.poisson(4, 120),
        "visit_no": np.arange(120) % 4,
        "paid": RNG.permutation(5000)[:120],
        "body mass index": RNG.normal(25, 4, 120),
        "user": RNG.integers(40, size=120) / 4,
        "pipe ID": RNG.normal(30, 2, 120),
        "lines of code": RNG.permutation(5000)[:120],
        "PT": RNG.integers(10, 40, 120),
    }
    assert inputs_with(**columns) == columns.keys()


@pytest.mark.parametrize("setting", ["numeric", "keep"])
def test_a_listed_column_is_an_input_whatever_it_looks_like(setting):
    features = dataset_of(CLEAN.assign(n=np.arange(120)), **{setting: "n"}).preparation.features
    assert [feature.kind for feature in features if feature.name == "n"] == ["numeric"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RNG.integers(10**8, 10**9, 120), "could be an id"),
        ([f"{number:04}" for number in RNG.integers(40, size=120)], "begins with a zero"),
    ],
    ids=range(2),
)
def test_figures_that_may_be_no_amounts_get_a_question(values, message):
    with pytest.raises(InputError, match=rf"column 'extra': .* {message}.*data\.numeric"):
        inputs_with(extra=values)


@pytest.mark.parametrize("name", ["ZIP", "postal_code", "ward_id", "diagnosis code"])
def test_postcodes_and_other_codes_are_categories(name):
    features = dataset_of(CLEAN.assign(**{name: RNG.choice([10115, 20095, 80331], 120)})).preparation.features
    assert [feature.categories for feature in features if feature.name == name] == [["10115", "20095", "80331"]]


def test_an_index_that_only_some_sites_saved_is_no_input():
    for name, index in {"a": True, "b": False, "c": False}.items():
        visits(40, ord(name)).drop(columns=["row_id", "hospital"]).to_csv(f"{name}.csv", index=index)
    assert_as_simulated(list("abc"), {"label": "outcome"})
    features = federation_of({"data": {"source": "*.csv", "label": "outcome"}}).partition.dataset.preparation.features
    assert [feature.name for feature in features] == ["age", "dose", "seen", "smoker"]


def repeated(name, ids, people=60, seed=0):
    """Four visits a person. `trace` is the same in each, and tells the people apart."""
    rng = np.random.default_rng(seed)
    table = visits(people, seed).assign(trace=rng.normal(size=people), **{name: ids[:people]})
    return table.loc[rng.permutation(table.index.repeat(4))].assign(row_id=np.arange(4 * people))


def people_in_both_splits(dataset):
    return len(set(dataset.train.x[:, -1].tolist()) & set(dataset.test.x[:, -1].tolist()))


@pytest.mark.parametrize(
    ("name", "ids", "data"),
    [
        ("patient_id", np.arange(60) * 13, {}),
        ("patient_id", np.arange(60) * 13, {"drop": ["patient_id"]}),
        ("Subject", [f"S{number}" for number in range(60)], {}),
        ("household_id", np.arange(60) * 13, {}),
        ("mouse", [f"M{number}" for number in range(60)], {}),
        ("mouse", np.arange(60) * 13, {"drop": ["mouse"]}),
    ],
    ids=range(6),
)
def test_a_person_is_held_out_whole(name, ids, data):
    dataset = dataset_of(repeated(name, ids).assign(size=lambda table: table["age"] / 3), **data)
    assert (people_in_both_splits(dataset), len(dataset.test)) == (0, 48)
    assert name not in [feature.name for feature in dataset.preparation.features]


def test_holding_people_out_whole_can_be_turned_off():
    assert people_in_both_splits(dataset_of(repeated("patient_id", np.arange(60)), group=False)) > 20


def test_dp_sgd_says_that_it_protects_rows_where_people_repeat(caplog):
    federation_of(by_hospital(repeated("patient_id", np.arange(60))) | {"privacy": {"level": "example", "noise": 1}})
    assert "not people: a 'patient_id' with several has less protection" in caplog.text


def test_a_site_that_is_one_person_still_has_test_rows():
    table = visits(120).assign(user_id=np.arange(120) % 4)
    assert federation_of(by_hospital(table)).partition.test.sizes.tolist() == [6] * 4


def test_sites_that_number_their_own_people_split_as_they_would_alone():
    once = repeated("patient_id", np.arange(60), seed=2).drop_duplicates("patient_id")
    names = write_sites(
        a=repeated("patient_id", np.arange(60)), b=repeated("patient_id", np.arange(60), seed=1), c=once
    )
    assert_as_simulated(names, {"label": "outcome"})


def test_a_row_with_no_site_is_left_out_and_counted(caplog):
    table = visits().assign(hospital=lambda table: table["hospital"].mask(table.index == 3))
    assert len(dataset_of(table, test=0).train) == 99
    assert "line 5, column 'hospital': the row has no site. Rows without one are left out: 1 in all." in caplog.text


@needs_data("lung")
def test_the_lung_study_runs_by_institution():
    run = fedsim.run({"data": {"source": "lung", "label": "status"}, "partition": {"name": "site", "column": "inst"}})
    assert (len(run.clients), run.clients[["train_rows", "validation_rows", "test_rows"]].sum().sum()) == (18, 227)


def test_the_note_on_an_id_names_the_file_that_has_it(caplog):
    Path("sites").mkdir()
    for name, rows in CLEAN.drop(columns="row_id").groupby("hospital"):
        extra = {"Lfd": np.arange(len(rows))} if name == "South" else {}
        rows.drop(columns="hospital").assign(**extra).to_csv(f"sites/{name}.csv", index=False)
    federation_of({"data": {"source": "sites", "label": "outcome"}, "partition": "site"})
    assert "South.csv: column 'Lfd' numbers the rows" in caplog.text
