import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

import fedsim
from fedsim import InputError
from fedsim.common.randomness import stream
from fedsim.data.assignment import hold_out
from fedsim.data.summaries import Holdings, Pool

from support import by_hospital, federation_of, visits


def dataset_of(table, **data):
    return federation_of(by_hospital(table, **data)).partition.dataset


def test_a_small_table_by_hand():
    train = pd.DataFrame({"n": [1, 3, None, 8], "c": ["b", "A", "?", "a"], "label": ["x", "y", "x", "y"]})
    test = pd.DataFrame({"C": ["new", "B"], "n": [4, None], "label": ["X", "y"], "extra": [1, 2]})
    data = federation_of({"data": {"source": train, "test": test}, "partition": {"clients": 2}}).partition.dataset
    # The inputs are: c is a, c is b, c is missing, n, n is missing. n has mean 4 and variance (9 + 1 + 16) / 3.
    unit = (26 / 3) ** -0.5
    expected = [[0, 1, 0, -3 * unit, 0], [1, 0, 0, -unit, 0], [0, 0, 1, 0, 1], [1, 0, 0, 4 * unit, 0]]
    torch.testing.assert_close(data.train.x, torch.tensor(expected))
    assert data.test.x.tolist() == [[0, 0, 0, 0, 0], [0, 1, 0, 0, 1]]


def test_kinds_are_inferred_and_the_site_and_group_are_no_features():
    table = visits().assign(
        note=[f"felt rather odd on day {n}" for n in range(100)], person=np.arange(100) // 2, blank=None
    )
    features = dataset_of(table, group="person", categorical="age").preparation.features
    kinds = {"age": "categorical", "dose": "numeric", "note": "text", "seen": "date", "smoker": "categorical"}
    assert {feature.name: feature.kind for feature in features} == kinds


def test_a_column_that_was_constant_in_training_is_ignored():
    data = dataset_of(visits().assign(age=0.1), test=visits())
    assert not data.train.x[:, 0].any()
    assert not data.test.x[:, 0].any()


def test_nothing_is_learned_from_test_rows():
    table, other = visits(), visits(seed=1).assign(age=1e6, smoker="pipe")
    assert dataset_of(table, test=table).preparation == dataset_of(table, test=other).preparation


@given(
    st.lists(st.tuples(st.floats(-1e3, 1e3) | st.just(np.nan), st.integers(0, 4)), min_size=2),
    st.sampled_from([0, 1e9]),
)
def test_the_clients_sums_give_the_pooled_scaling(cells, offset):
    values, owners = map(np.array, zip(*[(-1.0, 0), (1.0, 1), *cells], strict=True))
    scaler = StandardScaler().fit(values[:, None] + offset)
    mean, spread, _ = Holdings(np.arange(len(values)), owners, Pool()).scaling("x", values + offset)
    assert (mean, spread) == pytest.approx((scaler.mean_[0], scaler.scale_[0]), rel=1e-6, abs=1e-9)


def test_a_site_splits_its_rows_whoever_else_takes_part():
    def norths_test_ages(table):
        federation = federation_of(by_hospital(table, drop=["row_id", "dose", "seen", "smoker"]))
        (age,) = federation.partition.dataset.preparation.features
        return (federation.partition.data_of("North", 0).test.x[:, 0] * age.spread + age.mean).round().tolist()

    assert norths_test_ages(visits()) == norths_test_ages(visits().query("hospital != 'East'"))


@given(st.lists(st.integers(0, 4), min_size=2, max_size=100).map(np.array), st.floats(0.01, 0.99))
def test_the_split_is_stratified_and_leaves_rows_on_both_sides(labels, share):
    is_held = hold_out(labels, None, share, stream(0, "test"))
    assert 0 < is_held.sum() < len(labels)
    for label in set(labels):
        assert abs(is_held[labels == label].sum() - (labels == label).mean() * is_held.sum()) < 1


@pytest.mark.parametrize("partition", [{"name": "site", "column": "hospital"}, {"name": "iid", "clients": 3}], ids=str)
def test_a_person_stays_on_one_side_even_across_sites(partition):
    person = np.random.default_rng(0).integers(60, size=300)
    table = visits(300)[["hospital", "outcome"]].assign(person=person, trace=person)
    data = {"source": table, "label": "outcome", "group": "person", "validation": 0.2}
    dataset = federation_of({"data": data, "partition": partition}).partition.dataset
    people = [set(rows.x[:, -1].tolist()) for rows in (dataset.train, dataset.validation, dataset.test)]
    assert all(people)
    assert sum(map(len, people)) == len(set.union(*people)) == len(set(person))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0.5, 1.5, 2.25], "regression"),
        (range(25, 80), "regression"),
        ([1, 2, 5], "classification"),
        (range(30), "classification"),
        ([-0.5, 0.5], "classification"),
        ([True, False], "classification"),
    ],
)
def test_the_task_is_inferred_and_can_be_overridden(labels, task):
    table = visits(200).assign(outcome=np.resize(list(labels), 200))
    assert dataset_of(table).preparation.task == task
    assert dataset_of(table, task="classification").preparation.task == "classification"


def test_labels_are_mapped_merged_and_dropped():
    table = visits().assign(outcome=np.resize([0, 1.0, 2, 3, 4], 100))
    data = dataset_of(table, labels={"0": "Well", "ill": [1, 2], 3: "ILL", 4: None}, test=0, positive="ill")
    assert (data.classes, data.preparation.positive) == (["ill", "Well"], 0)
    assert data.train.y.bincount().tolist() == [60, 20]
    with pytest.raises(InputError, match=r"data\.labels: there is no label '7'"):
        dataset_of(table, labels={7: "x"})


def test_merged_spellings_of_a_site_are_noted(caplog):
    caplog.set_level("INFO")
    table = visits()
    table.loc[0, "hospital"] = "NORTH"
    assert federation_of(by_hospital(table)).partition.clients == ("East", "North", "South", "Zürich")
    assert "count as one, such as 'North' and 'NORTH'" in caplog.text


def test_rows_without_a_label_are_left_out_and_counted(caplog):
    table = visits()
    table.loc[[3, 50], "outcome"] = ["?", None]
    assert len(dataset_of(table, test=0).train) == 98
    assert caplog.messages == ["data.source, index 3: no 'outcome'. Rows without one are left out: 2 in all."]


@pytest.mark.parametrize(
    ("column", "warning"),
    [
        (visits()["outcome"].map({"sick": "treated", "well": "sent home"}), "gives the label away"),
        ((visits()["outcome"] == "sick") + np.linspace(0, 0.5, 100), "gives the label away"),
    ],
    ids=range(2),
)
def test_a_suspect_column_is_named(column, warning, caplog):
    dataset_of(visits().assign(suspect=column))
    warnings = [message for message in caplog.messages if "privacy.min_count" not in message]
    assert warnings == [f"data.source: column 'suspect' {warning}. If that is leakage, list it under data.drop."]


def test_a_copy_of_a_regressions_target_is_named(caplog):
    dataset_of(visits().assign(outcome=lambda table: table["age"] * 1.1 + 3))
    assert caplog.messages == [
        "data.source: column 'age' gives the label away. If that is leakage, list it under data.drop."
    ]


def test_colour_images_are_normalised_by_their_training_rows():
    x = np.random.default_rng(0).integers(0, [60, 120, 250], size=(50, 6, 6, 3), dtype=np.uint8)
    data = federation_of({"data": (x, np.arange(50) % 2)}).partition.dataset
    assert data.train.x.mean(dim=(0, 2, 3)).abs().max() < 1e-5
    assert data.train.x.std(dim=(0, 2, 3), correction=0).tolist() == pytest.approx([1] * 3)
    assert data.preparation.array_mean == pytest.approx(np.array([30, 60, 125]) / 255, rel=0.05)


def test_text_is_cut_into_windows_that_predict_each_character_once():
    scenario = {"source": pd.DataFrame({"t": ["abcab", "", "ba"]}), "task": "next-character", "text": "t", "test": 0}
    data = federation_of({"data": scenario | {"window": 3}, "partition": {"clients": 1}}).partition.dataset
    assert data.preparation.characters[2:] == ["a", "b", "c"]
    assert data.train.x.tolist() == [[0, 2, 3], [4, 2, 0], [0, 3, 0]]
    assert data.train.y.tolist() == [[2, 3, 4], [2, 3, -100], [3, 2, -100]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.label": None}, "name the column of data.source to predict. Choose from: row_id, hospital"),
        ({"data.drop": "row"}, "has no column 'row'"),
        ({"data.positive": "ill"}, "there is no label 'ill'"),
        ({"data.task": "regression"}, "index 0, column 'outcome': '.*' is not a finite number"),
        ({"data.label": "dose", "train.class_weights": "balanced"}, "the task is regression"),
        ({"data.augment": True}, "only images"),
        ({"data.test": 1.5}, "a share from 0 up to 1"),
        ({"data.encoding": "klingon"}, "an encoding that Python knows"),
        ({"data.drop": ["row_id", "seen", "age", "dose", "smoker"]}, "no column is left"),
        ({"partition.column": None}, "a single file gives only one site"),
        ({"partition.rotate": 10}, "only images can be rotated"),
        ({"partition.concepts": 3}, "only 2 classes"),
        ({"evaluate.patience": 3, "data.validation": 0}, "it needs validation rows"),
        ({"train": {"steps": 3, "epochs": 2}}, "it replaces train.epochs"),
        ({"train.schedule": "cosin"}, "train.schedule.name: it is 'cosin'"),
        ({"model": "lstm"}, "Set data.task to next-character"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_settings_that_do_not_fit_the_data(overrides, message):
    with pytest.raises(InputError, match=message):
        federation_of(by_hospital(visits()), **overrides)


def test_a_changed_cell_or_site_forbids_resuming():
    fedsim.run(by_hospital(visits()), "out")
    for changed in (visits().assign(age=lambda table: table["age"] * 2), visits().replace("North", "Nord")):
        with pytest.raises(InputError, match="the data in <DataFrame> has changed"):
            fedsim.run(by_hospital(changed), "out", resume=True)
