"""`predict` with a threshold."""

import numpy as np
import pytest
from sklearn.metrics import roc_curve

import fedsim

from support import by_hospital, run_of, visits

TEST = visits(150, 1)
IS_SICK = TEST["outcome"] == "sick"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_of(by_hospital(visits(), test=TEST), tmp_path_factory.mktemp("run"))


def rates(finished, threshold):
    is_flagged = fedsim.predict(finished, TEST, threshold=threshold)["prediction"] == "sick"
    return is_flagged[IS_SICK].mean(), 1 - is_flagged[~IS_SICK].mean()


def test_a_number_is_the_probability_from_which_a_row_is_positive(finished):
    usual, cut = fedsim.predict(finished, TEST), fedsim.predict(finished, TEST, threshold=0.45)
    assert cut["prediction"].tolist() == np.where(usual["p_sick"] >= 0.45, "sick", "well").tolist()
    assert cut["p_sick"].equals(usual["p_sick"]) and not cut["prediction"].equals(usual["prediction"])


def test_a_threshold_from_the_curve_gives_the_rates_that_the_curve_promises(finished):
    for row in finished.table("curves.csv")[::25].itertuples():
        assert rates(finished, repr(row.threshold)) == pytest.approx((row.sensitivity, row.specificity))


def test_a_rule_chooses_the_best_point_that_meets_it(finished):
    false, true, _ = roc_curve(IS_SICK, fedsim.predict(finished, TEST)["p_sick"], drop_intermediate=False)
    sensitivity, specificity = rates(finished, "sensitivity=0.9")
    assert sensitivity >= 0.9 and specificity == pytest.approx(1 - false[true >= 0.9].min())
    sensitivity, specificity = rates(finished, "specificity=0.8")
    assert specificity >= 0.8 and sensitivity == pytest.approx(true[false <= 0.2].max())
    assert sum(rates(finished, "youden")) - 1 == pytest.approx((true - false).max())


def test_below_the_threshold_a_row_has_the_likeliest_of_the_other_classes():
    several = run_of(by_hospital(visits(), label="smoker", positive="yes"))
    predicted = fedsim.predict(several, TEST, threshold=1)
    assert (
        predicted["prediction"].tolist() == np.where(predicted["p_no"] > predicted["p_früher"], "no", "früher").tolist()
    )


@pytest.mark.parametrize("threshold", [30, -0.1, "nan", "high", "recall=0.9", "sensitivity=90", True])
def test_what_is_no_threshold_is_refused(finished, threshold):
    with pytest.raises(fedsim.InputError, match="Give a probability from 0 to 1, youden, or a target"):
        fedsim.predict(finished, TEST, threshold=threshold)


def test_a_run_with_no_curve_takes_only_a_number():
    with pytest.raises(fedsim.InputError, match=r"has no curves\.csv to choose one from"):
        fedsim.predict(run_of(by_hospital(visits(), test=0)), TEST, threshold="youden")


def test_a_regression_takes_none():
    with pytest.raises(fedsim.InputError, match="has no positive label"):
        fedsim.predict(run_of(by_hospital(visits(), label="age")), TEST, threshold=0.5)
