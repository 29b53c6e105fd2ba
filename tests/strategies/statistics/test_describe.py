import numpy as np
import pandas as pd
import pytest

from cohorts import analyse, heart, patients, redealt, said, with_only, written
from support import needs_data, visits


def table_one(run):
    keys = ["variable", "level", "statistic"]
    table = pd.read_csv(run.path / "table1.csv", dtype=dict.fromkeys(keys, str))
    return table.fillna(dict.fromkeys(keys, "")).set_index(keys).sort_index()


def assert_equals_pandas(run, table, label):
    ours, groups = table_one(run), {"overall": table}
    groups |= {f"{label}={value}": rows for value, rows in (table.groupby(label) if label else ())}
    groups |= {f"site {site}": rows for site, rows in table.groupby("site") if table["site"].nunique() > 1}
    assert {name for name in ours if not name.startswith("smd")} == set(groups)
    for name, rows in groups.items():
        expected = {("", "", "rows"): len(rows)}
        for column in table.columns.drop("site"):
            values = rows[column]
            expected[column, "", "missing"] = values.isna().sum()
            if column == label or not pd.api.types.is_numeric_dtype(values):
                for level in table[column].dropna().unique():
                    expected[column, str(level), "count"] = (values == level).sum()
                    expected[column, str(level), "percent"] = 100 * (values == level).mean()
            else:
                names = {"count": "count", "mean": "mean", "std": "sd", "25%": "q1", "50%": "median", "75%": "q3"}
                expected |= {(column, "", own): values.describe()[theirs] for theirs, own in names.items()}
        assert ours[name].to_dict() == pytest.approx(expected, rel=1e-10, abs=1e-10, nan_ok=True)


@needs_data("heart_disease")
@pytest.mark.parametrize(("sites", "label"), [(None, "disease"), (1, "cp"), (25, None)])
def test_four_hospitals_equal_pandas_however_they_are_dealt(sites, label):
    table = redealt(heart(), sites) if sites else heart()
    assert_equals_pandas(analyse(table, "describe", label=label), table, label)


def test_under_the_secure_sum_with_a_category_and_a_column_that_one_site_lacks():
    table = with_only(patients(), "sick").query("site != 'north' or arm != 'low'").copy()
    table.loc[table["site"] == "west", "dose"] = np.nan
    assert_equals_pandas(analyse(table, "describe", {"min_count": 1, "secure_sum": True}, label="sick"), table, "sick")


def test_standardised_differences_by_hand():
    # Means 2 and 6, variances 1 and 4: 4 / sqrt(2.5). Shares 2/3 and 0: (2/3) / sqrt((2/9) / 2).
    table = pd.DataFrame({"x": [1, 2, 3, 4, 6, 8], "arm": list("ppqqqq"), "sick": [0, 0, 0, 1, 1, 1]})
    ours = table_one(analyse(table.assign(site=list("aaabbb")), "describe", label="sick"))
    for column in "smd_outcome", "smd_sites":
        assert (ours[column]["x", "", "mean"], ours[column]["arm", "p", "count"]) == pytest.approx((4 / 2.5**0.5, 2))


def test_quantiles_of_many_rows_lie_within_a_bin():
    table = redealt(pd.DataFrame({"x": np.random.default_rng(0).lognormal(size=20_000) - 1}), 3)
    ours = table_one(analyse(table, "describe", {}))["overall"]["x", ""]
    ranks = [(table["x"] < ours[name]).mean() for name in ("q1", "median", "q3")]
    assert ranks == pytest.approx([0.25, 0.5, 0.75], abs=0.002)


def test_histograms_count_every_row_in_its_bar():
    table = with_only(patients())
    bars = written(analyse(table, "describe"), "histograms.csv")
    for name, own in bars.groupby("variable"):
        expected = np.histogram(table[name].dropna(), [-np.inf, *own["low"][1:], np.inf])[0]
        assert own["rows"].tolist() == expected.tolist() and 6 <= len(own) <= 18


def test_dates_are_described_as_dates():
    table = visits(101).rename(columns={"hospital": "site"})
    ours = table_one(analyse(table, "describe"))
    assert ours["overall"]["seen", "", "median"] == sorted(table["seen"])[50]
    assert "row_id" not in ours.index


@pytest.mark.parametrize(
    ("data", "columns", "variable"),
    [({"label": "died", "time": "day"}, ["died=censored", "died=event"], "day"), ({"label": "cost"}, [], "cost")],
)
def test_an_outcome_that_is_a_time_or_an_amount_is_described_too(data, columns, variable):
    table = with_only(patients(), *data.values())
    ours = table_one(analyse(table, "describe", **data))
    assert [name for name in ours if "=" in name] == columns
    assert ours["overall"][variable, "", "mean"] == pytest.approx(table[variable].mean())


def test_the_conclusion_names_the_columns_in_which_sites_differ():
    table = with_only(patients(600)).eval("age = age + 15 * (site == 'west')").drop(columns="dose")
    assert "standard deviations apart in 'age'." in said(analyse(table, "describe"))


def test_under_the_floor_a_median_among_many_zeros_is_zero():
    table = pd.DataFrame(
        {"x": np.tile([-2.6, *[0] * 40, *np.linspace(0.1, 4, 19)], 3), "site": np.repeat(list("abc"), 60)}
    )
    assert table_one(analyse(table, "describe", {})).loc["x", "", "median"].iloc[:4].tolist() == pytest.approx([0] * 4)
