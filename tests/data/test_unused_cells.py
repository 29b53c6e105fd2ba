"""What a run can leave unread: the columns outside data.keep, and unlabelled rows with no site."""

import pytest

import fedsim

from support import by_hospital, federation_of, visits, write


def test_columns_that_are_not_kept_may_hold_anything():
    visits().assign(seen="01/02/2024", dose=["unknown"] + ["5"] * 99).to_csv("visits.csv", index=False)
    preparation = federation_of(by_hospital("visits.csv", keep=["Smoker", "age"])).partition.dataset.preparation
    assert [feature.name for feature in preparation.features] == ["age", "smoker"]
    with pytest.raises(fedsim.InputError, match=r"no column 'ag'.*Did you mean 'age'"):
        federation_of(by_hospital("visits.csv", keep="ag"))
    with pytest.raises(fedsim.InputError, match=r"Check data\.keep and data\.drop"):
        federation_of(by_hospital("visits.csv", keep="outcome"))


def test_unlabelled_rows_with_no_site_are_counted_unless_that_is_all_of_them(caplog):
    scenario = {"data": "rows.csv", "partition": {"name": "site", "column": "site"}, "strategy": "fedit"}
    scenario["privacy"] = {"min_count": 1}
    write("rows.csv", "site,a,b\nNA,1,2\n,3,4\nEU,5,6\n,7,8\n")
    assert federation_of(scenario).partition.dataset.train.x.tolist() == [[1, 2], [5, 6]]
    assert caplog.messages[0].endswith(
        "line 3, column 'site': the row has no site. Rows without one are left out: 2 in all."
    )
    write("rows.csv", "site,a,b\n,1,2\n,3,4\n")
    with pytest.raises(fedsim.InputError, match="line 2, column 'site': the row has no site"):
        federation_of(scenario)
