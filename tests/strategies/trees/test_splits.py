"""The search for a split, by hand and against trying every one."""

from itertools import product

import numpy as np
import pytest

from fedsim.clients.trees.columns import Binning, Column
from fedsim.strategies.trees.splits import Cells, SplitRule


def best(sums, rule, is_categorical=False):
    """For one node and one column. `sums` has the gradient, the Hessian and the rows of the gaps, then of each bin."""
    column = Column("a", [str(index) for index in range(1, len(sums))] if is_categorical else None)
    cells = Cells(Binning([column], Binning.pack([np.arange(len(sums) if is_categorical else len(sums) - 2)])))
    found = rule.best(np.array(sums, float).T[:, None], cells)
    return found.gain[0], found.right[0].astype(int).tolist(), found.left_sums[:, 0].tolist()


def test_a_number_is_cut_where_the_gain_is_largest_and_gaps_choose_their_side():
    # Left: -4 over 3, and right: 3 + 2 + 1 over 2 + 1 + 1. With l2 = 1: 16 / 4 + 36 / 5 - 4 / 8 = 10.7.
    sums = [(3, 2, 2), (-4, 3, 3), (2, 1, 1), (1, 1, 1)]
    assert best(sums, SplitRule(1, 1)) == (pytest.approx(10.7), [1, 0, 1, 1], [-4, 3, 3])


def test_too_few_gaps_go_with_the_larger_side():
    sums = [(9, 1, 1), (-4, 5, 5), (2, 3, 3)]
    assert best(sums, SplitRule(1, 0))[1] == [0, 1, 1]
    assert best(sums, SplitRule(2, 0))[1:] == ([0, 0, 1], [5, 6, 6])


def test_gaps_that_training_never_saw_go_with_the_larger_side():
    assert best([(0, 0, 0), (-4, 3, 3), (2, 5, 5)], SplitRule(1, 0))[1] == [1, 0, 1]
    assert best([(0, 0, 0), (-4, 5, 5), (2, 3, 3)], SplitRule(1, 0))[1] == [0, 0, 1]


def test_a_rare_category_goes_with_the_gaps_whatever_its_own_rows_say():
    sums = [(5, 5, 5), (-6, 6, 6), (-9, 2, 2), (7, 7, 7), (-5, 5, 5)]
    assert best(sums, SplitRule(2, 0), is_categorical=True)[1:] == ([0, 1, 1, 0, 1], [12, 12, 12])
    _, right, _ = best(sums, SplitRule(3, 0), is_categorical=True)
    assert right[2] == right[0] == 0 and right[1] == right[4] != right[3]


@pytest.mark.parametrize("is_categorical", [False, True])
def test_no_allowed_split_gains_more(is_categorical):
    rng = np.random.default_rng(0)
    for _ in range(60):
        rule = SplitRule(int(rng.integers(1, 12)), 0)
        # Categories of one size are in the same order with and without smoothing.
        rows = np.full(6, 12) if is_categorical else np.append(12, rng.integers(0, 9, 5))
        sums = np.column_stack([rng.integers(-9, 9, 6) * (rows > 0), rows, rows])
        sides = [np.array(side, bool) for side in product([0, 1], repeat=6)]
        sides = [side for side in sides if is_categorical or (np.diff(side[1:].astype(int)) >= 0).all()]
        gains = {
            tuple(side.astype(int)): sum(
                sign * part[:, 0].sum() ** 2 / part[:, 1].sum()
                for sign, part in ((1, sums[side]), (1, sums[~side]), (-1, sums))
            )
            for side in sides
            if min(rows[side].sum(), rows[~side].sum()) >= rule.min_leaf
        }
        gain, right, left_sums = best(sums, rule, is_categorical)
        if not gains:
            assert gain <= 0
            continue
        assert gain == pytest.approx(max(gains.values())) == pytest.approx(gains[tuple(right)])
        assert left_sums == sums[np.array(right) == 0].sum(axis=0).tolist()
