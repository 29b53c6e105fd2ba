"""Cross-validation: one fold as an ordinary run, and all of them as a comparison."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedsim
from fedsim.comparison.intervals import Estimate, Repeats

from support import by_hospital, federation_of, refusal_of, run_of, visits


def numbered(rows=103):
    """A row's dose says which row it is."""
    return visits(rows).assign(dose=np.arange(rows) + 0.5)


def rows_of(federation, split):
    features = federation.data.preparation.features
    index = next(number for number, feature in enumerate(features) if feature.name == "dose")
    column = getattr(federation.partition.dataset, split).x[:, sum(feature.width for feature in features[:index])]
    return np.floor(column.numpy() * features[index].spread + features[index].mean).astype(int)


def folds_of(table, count, **data):
    scenario = by_hospital(table, **data)
    return [rows_of(federation_of(scenario, **{"data.fold": f"{n + 1}/{count}"}), "test") for n in range(count)]


def test_every_row_is_tested_once_and_each_fold_has_its_share_of_each_sites_labels():
    table = numbered()
    folds = folds_of(table, 4)
    assert sorted(np.concatenate(folds)) == list(range(len(table)))
    sizes = pd.concat([table.iloc[rows].value_counts(["hospital", "outcome"]) for rows in folds], axis=1).fillna(0)
    assert (sizes.max(axis=1) - sizes.min(axis=1)).max() <= 1


def test_a_persons_rows_are_in_one_fold_even_at_several_sites():
    table = numbered(120).assign(person=np.arange(120) % 27)
    folds = folds_of(table, 3, group="person")
    assert sorted(np.concatenate(folds)) == list(range(120))
    assert sum(table["person"].iloc[rows].nunique() for rows in folds) == 27


def test_a_site_that_is_left_out_has_all_the_test_rows_and_no_part_in_the_model():
    table = numbered()
    scenario, is_east = by_hospital(table, test_site="east"), table["hospital"] == "East"
    assert sorted(rows_of(federation_of(scenario), "test")) == np.flatnonzero(is_east).tolist()
    assert run_of(scenario).model_sha256 == run_of(by_hospital(table[~is_east], test=0)).model_sha256


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.fold": "6/5"}, "data.fold: it is '6/5'. Make it I/K, such as 2/5"),
        ({"data.fold": 5}, "Make it I/K"),
        ({"data.test_site": "Nort"}, "there is no site 'Nort'. Did you mean 'North'?"),
        ({"data.test_site": "North", "data.fold": "1/2"}, "each choose the test rows"),
        ({"data.test_site": "North", "strategy": "local"}, "local has no one model to test"),
    ],
)
def test_a_fold_that_cannot_be_made_is_refused(overrides, message):
    assert message in refusal_of(by_hospital(visits()), **overrides)


def test_the_interval_over_folds_has_the_correction_of_nadeau_and_bengio():
    values = [0.7, 0.8, 0.75, 0.9, 0.85]
    margin = stats.t.ppf(0.975, 4) * np.sqrt((1 / 5 + 1 / 4) * np.var(values, ddof=1))
    assert Estimate.of(values, repeats=Repeats(5)).margin == pytest.approx(margin)


def test_more_seeds_do_not_narrow_the_interval_over_sites():
    values = [0.7, 0.8, 0.75, 0.9]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    for seeds in (1, 3):
        assert Estimate.of(values * seeds, repeats=Repeats(4, are_sites=True)).ends == pytest.approx(interval)


def test_arms_are_paired_by_fold_and_each_cell_is_an_ordinary_run():
    scenario = by_hospital(visits())
    compared = fedsim.compare(scenario | {"compare": {"folds": 3, "arms": {"a": {}, "b": {"train.lr": 0.001}}}}, "out")
    cells = compared.cells.set_index(["arm", "fold"])
    assert len(cells) == 6
    assert cells["model_sha256"]["a", "2/3"] == run_of(scenario, **{"data.fold": "2/3"}).model_sha256
    assert compared.table["difference"][1] == pytest.approx((cells["accuracy"]["b"] - cells["accuracy"]["a"]).mean())
    brier = compared.folds.set_index(["arm", "metric"]).loc["b", "brier"]
    assert (brier["mean"], brier["std"]) == pytest.approx((cells["brier"]["b"].mean(), cells["brier"]["b"].std()))
    assert "over 3 folds. The folds share training rows" in repr(fedsim.load("out"))


def test_each_site_is_left_out_in_turn_with_no_arms():
    visits().to_csv("visits.csv", index=False)
    scenario = by_hospital("visits.csv") | {"compare": {"folds": "site", "workers": 1}}
    compared = fedsim.compare(scenario, "out")
    assert list(compared.cells["fold"]) == ["East", "North", "South", "Zürich"]
    assert "over 4 left-out sites" in repr(compared)
    assert fedsim.compare("out/scenario.yaml", "out", resume=True).cells.equals(compared.cells)


def test_only_sites_can_be_left_out():
    with pytest.raises(fedsim.InputError, match="`site` needs partition: site"):
        fedsim.compare({"data": "digits", "compare": {"folds": "site"}})
