"""Which rows a real site tests."""

import numpy as np
import pytest

from fedsim.clients.independence.moments import correlation, permutation_p, site_moments
from fedsim.clients.independence.sample import Standing, Variable, prepare
from fedsim.common.floor import Floor

NUMBERS = np.arange(60.0)


def prepared(x, y=NUMBERS, given=None, categories=0, selection=0, key=0, fewest=20):
    x, y = Variable(np.array(x, float)[:, None], [categories]), Variable(np.array(y, float)[:, None], [0])
    given = np.empty((len(y.values), 0)) if given is None else np.array(given, float)[:, None]
    return prepare(x, y, given, selection, str(key), Floor(5), fewest=fewest)


@pytest.mark.parametrize(("gaps", "told"), [(0, 0), (1, 5), (5, 5), (6, 10), (53, 55), (56, 60), (60, 60)])
def test_the_count_of_gaps_is_rounded_up(gaps, told):
    assert prepared(np.where(gaps > NUMBERS, np.nan, NUMBERS)).missing == told


def test_the_rows_of_a_rare_value_are_left_out_with_three_others():
    tested = prepared([2] * 2 + [0, 1] * 29).tested
    assert (len(tested), set(tested.x.values[:, 0])) == (55, {0, 1})


def test_a_category_is_rare_by_the_rows_that_the_test_has():
    site = prepared([2] * 6 + [0, 1] * 27, np.where(NUMBERS < 5, np.nan, NUMBERS), categories=3)
    assert (site.missing, len(site.tested), site.tested.x.values.max()) == (5, 50, 1)


def test_an_extreme_value_is_left_out():
    assert prepared([1e6, *NUMBERS[1:]]).tested.x.values.max() < 60


def test_a_lone_small_stratum_is_left_out():
    tested = prepared(NUMBERS, given=[1] * 3 + [0] * 57).tested
    assert (len(tested), tested.strata.max()) == (55, 0)


def test_matched_pairs_are_all_tested():
    assert len(prepared(NUMBERS, given=NUMBERS // 2).tested) == 60


def test_a_column_of_ids_leaves_no_rows():
    assert prepared(NUMBERS, categories=60).standing == Standing.WITHHELD


@pytest.mark.parametrize(("rows", "standing"), [(4, Standing.WITHHELD), (12, Standing.WITHHELD), (13, Standing.USED)])
def test_a_site_too_small_to_hide_its_values_sends_no_trend(rows, standing):
    assert prepared(NUMBERS[:rows], NUMBERS[:rows], fewest=2).standing == standing


@pytest.mark.slow
def test_leaving_rows_out_keeps_the_level():
    rng, p_values = np.random.default_rng(0), []
    for key in range(600):
        x, y = rng.poisson(1.5, (2, 80)).astype(float)
        x[rng.random(80) < 0.03] = np.nan
        tested = prepared(x, y, rng.random(80) < 0.05, key=key).tested
        p_values.append(permutation_p(correlation(site_moments(tested, 19, "sine", key + 1))))
    assert 16 <= np.count_nonzero(np.array(p_values) <= 0.05) <= 46  # 30, with a standard deviation of 5.3
