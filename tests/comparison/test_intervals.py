import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsim.comparison.intervals import Estimate, mean_and_margin


def test_by_hand():
    # The mean is 3, the variance (4 + 1 + 9) / 2 = 7, and t(0.975, 2) is 4.302653 in any table.
    estimate = Estimate.of([1, 2, 6])
    assert (estimate.mean, estimate.margin) == (3, pytest.approx(4.302653 * (7 / 3) ** 0.5))
    assert estimate.text() == "3.0000 ± 6.5724"
    assert Estimate(-3.7e-17, 0.05).text("+") == "+0.0000 ± 0.0500"
    assert Estimate(2e-7, 1e-8).text() == "2.00e-07 ± 1.00e-08"
    assert Estimate(99.281, 5.7858).text() == "99.28 ± 5.79"


def test_an_interval_is_cut_to_the_range():
    # The mean is 0.8, the standard error 0.1, and t(0.975, 1) is 12.7062.
    assert Estimate.of([0.7, 0.9], (0, 1)).text() == "0.8000 (0.0000 to 1.0000)"
    assert Estimate.of([0.7, 0.9], (-1, 3)).text() == "0.8000 ± 1.2706"


def test_too_few_values_give_no_interval():
    assert Estimate.of([]) == Estimate.of([None]) == Estimate(None, None)
    assert Estimate.of([None, 0.5]) == Estimate(0.5, None)


@given(st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=30, unique=True))
def test_each_row_matches_scipy(values):
    means, margins = mean_and_margin([[*values, None], [None, *(-value for value in values)]])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert means - margins == pytest.approx([low, -high], abs=1e-6)
    assert means + margins == pytest.approx([high, -low], abs=1e-6)
