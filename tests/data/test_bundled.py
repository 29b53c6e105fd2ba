"""The sets that are read from scikit-learn's files are what its own loaders give."""

import numpy as np
import pytest
from sklearn import datasets

from fedsim.data import named
from fedsim.data.sheet import ARRAY_LABEL


def test_digits():
    (sheet,), theirs = named.DIGITS.bundled().sheets, datasets.load_digits()
    np.testing.assert_array_equal(np.squeeze(sheet.x), theirs.images / 16)
    np.testing.assert_array_equal(sheet.cells[ARRAY_LABEL].to_numpy(), theirs.target, strict=True)


@pytest.mark.parametrize(("name", "options"), [("wine", {}), ("diabetes", {"scaled": False})])
def test_tables(name, options):
    (sheet,) = getattr(named, name.upper()).bundled().sheets
    theirs = getattr(datasets, f"load_{name}")(**options)
    *features, target = (column.to_numpy() for column in sheet.cells.values())
    assert list(sheet.headers.values()) == [*theirs.feature_names, "target"]
    np.testing.assert_array_equal(np.column_stack(features), theirs.data, strict=True)
    np.testing.assert_array_equal(target, theirs.target, strict=True)
