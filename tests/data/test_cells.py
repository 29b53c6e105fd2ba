"""Cells as people write them give the clean file's values, or a question that names the setting."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim import InputError
from fedsim.cli.results import describe_federation
from fedsim.data.dates import looks_like_dates
from fedsim.data.readers.objects import read_object
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.table import Table
from fedsim.scenario.data import DataSettings

from support import by_hospital, federation_of, visits

CLEAN = visits(120)
NAN = float("nan")
MANY = [str(number) for number in range(20, 60)]


def table_of(*cells, **settings):
    pd.DataFrame({"a": cells, "b": "x"}).to_csv("t.csv", index=False)
    return Table(read_path(Path("t.csv"), Reading(("a",))).sheets, DataSettings(source="t.csv", **settings))


def numbers(*cells, **settings):
    return table_of(*cells, **settings).measurements("a").values.tolist()


def days(*cells, **settings):
    table = table_of(*cells, **settings)
    assert looks_like_dates(table.sheets[0], "a")
    seconds = table.measurements("a", "date").values * 86_400
    return [
        None if np.isnan(each) else str(np.datetime64(round(each), "s")).removesuffix("T00:00:00") for each in seconds
    ]


def saved(table, name="v.csv", **options):
    table.to_csv(name, index=False, **options)
    return name


def dataset_of(table, **data):
    return federation_of(by_hospital(saved(table), **data)).partition.dataset


def feature_of(values, name="extra", **data):
    features = dataset_of(CLEAN.assign(**{name: np.resize(values, len(CLEAN))}), **data).preparation.features
    return next(feature for feature in features if feature.name == name)


def shuffled(values):
    return np.random.default_rng(0).permutation(np.resize(values, len(CLEAN)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["27%", "27.3 %", "0", "-4%"], [0.27, 0.273, 0, -0.04]),
        (["27,3%", "5%"], [0.273, 0.05]),
        (["3‰"], [0.003]),
        (["110 mg/dL", "98mg/dl", "120"], [110, 98, 120]),
        (["1 year", "2 yrs", "3 Years"], [1, 2, 3]),
        (["37.2 °C", "36.9°C"], [37.2, 36.9]),
        (["25.1 kg/m²", "30 kg/m2"], [25.1, 30]),
        (["4.5 x10^9/L", "7 x10^9/L"], [4.5, 7]),
        (["72 /min", "80/min"], [72, 80]),
        (["1 bedroom", "3 bedrooms"], [1, 3]),
        (["-$2668.09", "$-5", "$1,200.50", "($30.00)", "$ (4.00)", "$ -"], [-2668.09, -5, 1200.5, -30, -4, 0]),
        (["1.200,50 €", "12 EUR", "€3"], [1200.5, 12, 3]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["₹1,23,456.50", "Rs. 900"], [123456.5, 900]),
        (["$1.2M", "$950k", "$300"], [1_200_000, 950_000, 300]),
        (["12.50-", "3.25"], [-12.5, 3.25]),
        (["<5", "> 90", "≤3", ">=7.5", "5+", "under 18", "65 and over", "6"], [5, 90, 3, 7.5, 5, 18, 65, 6]),
        (["<0.5 mg/L", "2 mg/L"], [0.5, 2]),
        (["1", "missing", "Not measured", "#DIV/0!", "\\N", "\N{EM DASH}"], [1, NAN, NAN, NAN, NAN, NAN]),
    ],
    ids=lambda value: str(value[0]),
)
def test_a_cell_is_read_as_its_number(cells, expected):
    np.testing.assert_array_equal(numbers(*cells), expected)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8), st.sampled_from(["${}", "{} €", "{} kg", "{}%"]))
def test_any_amount_survives_its_unit(cents, form):
    cells = [("-" if each < 0 else "") + form.format(f"{abs(each) / 100:,.2f}") for each in cents]
    expected = [each / (10_000 if "%" in form else 100) for each in cents]
    assert table_of(*cells).numbers("a").tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "$7", "¥500"], r"line 4, column 'a': '¥500' is in ¥, and the column's other values are in \$"),
        (
            [f"{each} kg" for each in MANY] + ["150 lb"],
            r"'150 lb' is in lb.*data\.units: \{'a': \{'kg': 1, 'lb': FACTOR",
        ),
        ([*MANY, "6 months"], "'6 months' is in months, and the column's other values are without a unit"),
        (["27%", "30%", "0.4"], "line 4, column 'a': '0.4' is without a unit"),
        (["2.668", "950"], r"line 2, column 'a': '2\.668' could have a decimal mark or a thousands mark"),
        (["950"] * 150 + ["2.000"], r"line 152, column 'a': '2\.000' could have a decimal mark"),
        ([*MANY, "pending"], r"'pending' is not a finite number.*data\.missing"),
        ([*MANY, "12B"], "'12B' is not a finite number"),
    ],
    ids=range(8),
)
def test_an_ambiguous_number_gets_a_question(cells, message):
    with pytest.raises(InputError, match=message):
        numbers(*cells)


def test_the_setting_that_a_question_names_settles_it():
    assert numbers("70 kg", "200 LBS", "80", units={"a": {"kg": 1, "lb": 0.5}}) == [70, 100, 80]
    assert numbers("27%", "0.4", units={"a": {"%": 0.01, "": 1}}) == [0.27, 0.4]
    assert numbers("5.5", "6", units={"a": {"": 18}}) == [99, 108]
    assert numbers("2.668", "950", decimal=",") == [2668, 950]
    assert numbers("2.668", "950", decimal=".") == [2.668, 950]


def test_three_decimals_are_no_thousands_where_the_file_has_other_fractions():
    Path("t.csv").write_text("a;b\n2.668;0.5\n950;0.25\n")
    assert Table(read_path(Path("t.csv"), Reading(("a",))).sheets).numbers("a").tolist() == [2.668, 950]


@pytest.mark.parametrize(
    "cell",
    [
        *("06MAR2023", "06-Mar-23", "6th March 2023", "March 6, 2023", "Mar. 6 2023", "Mon, 6 Mar 2023", "2023-Mar-06"),
        *(
            "6. März 2023",
            "6 mars 2023",
            "6 de marzo de 2023",
            "2023年3月6日",
            "20230306",
            "2023/3/6",
            "06MAR2023:00:00:00",
        ),
    ],
)
def test_a_date_is_read_in_any_spelling(cell):
    assert days(cell) == ["2023-03-06"]


def test_months_and_times_are_dates():
    assert days("2023-03", "2023-11") == days("Mar 2023", "November 2023") == ["2023-03-01", "2023-11-01"]
    assert days("3/13/2023 2:30 PM", "3/13/2023 12:05 am") == ["2023-03-13T14:30:00", "2023-03-13T00:05:00"]
    assert days("2023-03-06T14:30:10.5-05:00", "2023-03-06 14:30 UTC") == ["2023-03-06T19:30:10", "2023-03-06T14:30:00"]
    assert days("08:30", "17:05:30") == ["1970-01-01T08:30:00", "1970-01-01T17:05:30"]


@pytest.mark.parametrize("cells", [["2011-12", "2012-13"], ["20231301", "20230101"], ["Ward 2023"], ["1:80", "1:40"]])
def test_what_only_looks_like_a_date_is_none(cells):
    assert not looks_like_dates(table_of(*cells).sheets[0], "a")


def test_an_order_of_day_and_month_holds_only_for_dates_written_alike():
    with pytest.raises(InputError, match=r"line 3, column 'a': '10/01/2023' could have the day or the month first"):
        days("24.10.2023", "10/01/2023")
    assert days("24.10.2023", "10/01/2023", "10/31/2023") == ["2023-10-24", "2023-10-01", "2023-10-31"]


def test_a_two_digit_year_may_come_first():
    assert days("98-03-06", "99-12-31") == ["1998-03-06", "1999-12-31"]
    cells = [f"23-03-{day:02}" for day in range(1, 29)]
    with pytest.raises(InputError, match="could have the year first"):
        days(*cells)
    assert days(*cells, dates="year-first")[5] == "2023-03-06"


@pytest.mark.parametrize(("oldest", "youngest"), [(81, 38), (5, 0), (98, 15), (99, 60)])
def test_two_digit_years_are_not_in_the_future(oldest, youngest):
    now = datetime.date.today().year
    years = range(now - oldest, now - youngest + 1)
    assert days(*(f"13/01/{year % 100:02}" for year in years)) == [f"{year}-01-13" for year in years]


def test_two_digit_years_just_ahead_get_a_question():
    soon = datetime.date.today().year + 2
    with pytest.raises(InputError, match=rf"could be in {soon - 100} or in {soon}.*data\.first_year: \{{'a': YEAR\}}"):
        days(f"13/01/{soon % 100}")
    assert days(f"13/01/{soon % 100}", first_year={"a": 2000}) == [f"{soon}-01-13"]


def test_a_placeholder_for_a_date_is_missing():
    assert days("2023-03-06", "9999-12-31", "1900-01-01", "0000-00-00") == ["2023-03-06", None, None, None]
    assert days("1900-01-01", "1903-05-02") == ["1900-01-01", "1903-05-02"]


@pytest.mark.parametrize("others", [MANY, ["0", "1"] * 10, [f"{each}.5" for each in range(-20, 20)], ["0", "250000"]])
def test_minus_999_is_missing_where_it_lies_apart(others):
    assert np.isnan(numbers(*others, "-999", "-9999.0")).tolist() == [False] * len(others) + [True, True]


@pytest.mark.parametrize(
    ("others", "code"),
    [
        (MANY, "999"),
        (MANY, "-1"),
        (list("12345") * 5, "99"),
        (list("12") * 15, "9"),
        (list(map(str, range(150, 300))), "0"),
    ],
)
def test_another_customary_code_gets_a_question(others, code):
    with pytest.raises(
        InputError, match=rf"{code} may stand for a missing value.*data\.missing: \{{'a': \[{code}\]\}}"
    ):
        numbers(*others, *[code] * 3)
    assert numbers(*others, *[code] * 3, missing={"a": []})[-1] == float(code)


@pytest.mark.parametrize(
    "values",
    [
        range(-1200, 300, 3),
        range(1, 100),
        [-1, 0, 1] * 10,
        [-2, -1, 1, 2] * 10,
        [0] * 200 + list(range(1500, 2200, 20)),
        [0] * 200 + list(range(100, 41_000, 900)) + [99_999] * 5,
        [*range(40), 0, 0, 0],
    ],
    ids=range(7),
)
def test_a_real_value_is_not_taken_for_a_code(values):
    assert numbers(*map(str, values)) == list(values)


@pytest.mark.parametrize(
    "missing", [[-5, "Pending", "ask"], {"Age": -5, "dose": "pending", "smoker": "ask"}], ids=range(2)
)
def test_listed_values_are_missing_in_any_kind_of_column(missing):
    gaps = np.arange(len(CLEAN)) % 5 == 0
    coded = CLEAN.astype({"dose": object}).copy()
    coded.loc[gaps, ["age", "dose", "smoker"]] = [-5, "pending", "ask"]
    clean = CLEAN.assign(**{name: CLEAN[name].mask(gaps) for name in ("age", "dose", "smoker")})
    assert dataset_of(coded, missing=missing).train.x.equal(dataset_of(clean).train.x)


def test_a_setting_for_a_column_that_is_not_there_is_refused():
    with pytest.raises(InputError, match=r"data\.missing: .* has no column 'dosis'\. Did you mean 'dose'"):
        dataset_of(CLEAN, missing={"dosis": 0})


def test_a_label_of_minus_999_is_none():
    for outcome in (np.arange(120) % 2, CLEAN["age"] * 1.5):
        data = dataset_of(CLEAN.assign(outcome=np.where(np.arange(120) < 10, -999, outcome)), test=0)
        assert (len(data.train), data.classes) == (110, [0, 1] if outcome.max() == 1 else [])


def test_a_bound_is_its_number_with_a_mark():
    table = pd.DataFrame({"crp": ["<5", "5", "20", ">50"], "label": list("abab")})
    data = federation_of({"data": {"source": table, "test": 0}, "partition": {"clients": 1}}).partition.dataset
    # The values 5, 5, 20 and 50 have mean 20 and variance (225 + 225 + 0 + 900) / 4.
    unit = 337.5**-0.5
    expected = [[-15 * unit, 1, 0], [-15 * unit, 0, 0], [0, 0, 0], [30 * unit, 0, 1]]
    np.testing.assert_allclose(data.train.x, expected, rtol=1e-6)


def test_a_bound_is_no_target():
    with pytest.raises(InputError, match="line 2, column 'outcome': '<5' is a bound"):
        dataset_of(CLEAN.assign(outcome=["<5", *CLEAN["age"][1:] / 2]))


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3", "4", "5+"],
        ["18-24", "25-64", "65+"],
        ["<=50k", ">50k"],
        ["1st", "2nd", "3rd"],
        ["1 g", "500 mg"],
        ["1a", "2b", "3c"],
        ["001", "002", "017"],
    ],
    ids=lambda values: values[-1],
)
def test_bands_and_short_lists_are_categories(values):
    assert feature_of(shuffled(values)).categories == values


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["C", "c"], ["C", "c"]),
        (["038.9", "38.9", "V45.1"], ["038.9", "38.9", "v45.1"]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["250.0", "250.00"], ["250.0", "250.00"]),
        (["NA", "EU", "APAC"], ["apac", "eu", "na"]),
        (["Na", "K", "Ca"], ["ca", "k", "na"]),
        (["North", "north", "NORTH", "South"], ["north", "south"]),
        (["No", "NO", "no", "Yes"], ["no", "yes"]),
        (["M", "m", "F", "f"], ["f", "m"]),
        (["1", "1.0", "2"], ["1", "2"]),
        (["YES", "NO", "NA"], ["no", "yes"]),
        (["M", "F", "NA"], ["f", "m"]),
        (["AG", "GG", "NA"], ["ag", "gg"]),
        (["I", "II", "IIIB", "IV", "NA"], ["i", "ii", "iiib", "iv"]),
    ],
    ids=lambda values: "-".join(values),
)
def test_codes_stay_apart_and_spellings_merge(values, categories):
    assert feature_of(shuffled(values), categorical="extra").categories == categories


def test_a_slip_in_the_case_of_a_code_merges_unless_the_column_is_listed():
    states = ["ny", *["NY", "CA"] * 30]
    assert feature_of(states).categories == ["ca", "ny"]
    assert feature_of(states, codes="extra").categories == ["CA", "NY"]


def test_sites_and_labels_may_be_codes():
    table = CLEAN.assign(hospital=np.resize(["1.1", "1.10", "1.2"], 120), outcome=shuffled(["AA", "Aa", "aa"]))
    partition = federation_of(by_hospital(saved(table))).partition
    assert (partition.clients, partition.dataset.classes) == (("1.1", "1.10", "1.2"), ["AA", "Aa", "aa"])


def test_na_among_labels_like_it_gets_a_question():
    table = CLEAN.assign(outcome=shuffled(["AD", "CN", "NA"]))
    with pytest.raises(InputError, match="'NA' could be a class or a missing label"):
        dataset_of(table)
    assert dataset_of(table, codes="outcome").classes == ["AD", "CN", "NA"]
    assert dataset_of(table, missing={"outcome": "NA"}).classes == ["AD", "CN"]


def test_two_spellings_of_a_label_get_a_question():
    table = CLEAN.assign(outcome=shuffled(["yes", "no"] * 3 + ["Y", "N"]))
    with pytest.raises(InputError, match=r"looks like the label.*data\.labels: \{'[NY]': '(no|yes)', '[NY]'"):
        dataset_of(table)
    assert dataset_of(table, labels={"Y": "yes", "N": "no"}).classes == ["no", "yes"]


@pytest.mark.parametrize("form", ["1{}/{}", "{}'{}\"", "{} ft {} in", "{}h {}m", "{}.5 ± 0.{}"])
def test_several_numbers_in_a_cell_get_a_question(form):
    with pytest.raises(InputError, match=r"column 'extra': .* is not one number that can be read"):
        feature_of([form.format(10 + number, 70 + number % 17) for number in range(60)])


def test_many_bands_are_categories():
    assert feature_of([f"{age} to {age + 3}" for age in range(0, 96, 4)]).kind == "categorical"


@pytest.mark.parametrize(
    ("cells", "right"),
    [(["5.729", 950, "7.774"], [5729, 950, 7774]), ([2.668, "<0,5", 1.125], [2.668, 0.5, 1.125])],
    ids=["typed thousands", "stored fractions"],
)
def test_a_workbooks_stored_numbers_keep_their_values_among_typed_ones(cells, right):
    pd.DataFrame({"a": cells, "b": ["1.416,42", "984,75", "3,5"]}).to_excel("t.xlsx", index=False)
    assert Table(read_path(Path("t.xlsx"), Reading(("a",))).sheets).measurements("a").values.tolist() == right


@pytest.mark.parametrize("form", ["workbook", "DataFrame"])
def test_a_number_among_stored_dates_is_no_date(form):
    table = pd.DataFrame({"a": [datetime.date(2023, 3, 6), 45000, datetime.date(2023, 5, 20)], "b": "x"})
    table.to_excel("t.xlsx", index=False)
    source = read_path(Path("t.xlsx"), Reading(("a",))) if form == "workbook" else read_object(table, "t", Reading())
    with pytest.raises(InputError, match="'45000' is not a date"):
        Table(source.sheets).measurements("a", "date")


@pytest.mark.parametrize("form", ["workbook", "DataFrame"])
def test_format_1_still_reads_a_number_among_stored_dates_as_days_since_1970(form):
    table = pd.DataFrame({"a": [datetime.date(1970, 1, 11), 45000, datetime.date(1970, 2, 1)], "b": "x"})
    table.to_excel("t.xlsx", index=False)
    reading = Reading(("a",), as_format_1=True)
    source = read_path(Path("t.xlsx"), reading) if form == "workbook" else read_object(table, "t", reading)
    assert Table(source.sheets).measurements("a", "date").values.tolist() == [10, 45000, 31]


def test_a_code_that_a_workbook_stores_as_a_number_is_that_of_its_csv():
    table = CLEAN.assign(icd=np.resize(np.array([250, "V45.1", "038.9"], object), len(CLEAN)))
    table.to_excel("v.xlsx", index=False)
    for name in ("v.xlsx", saved(table)):
        features = federation_of(by_hospital(name)).partition.dataset.preparation.features
        assert sorted(next(each for each in features if each.name == "icd").categories) == ["038.9", "250", "v45.1"]


def test_a_workbooks_percentages_are_those_of_its_csv():
    share = CLEAN["age"] / 1000
    CLEAN.assign(share=share).to_excel("v.xlsx", index=False)
    saved(CLEAN.assign(share=share.map("{:.1%}".format)))
    runs = [fedsim.run(by_hospital(name)) for name in ("v.xlsx", "v.csv")]
    assert runs[0].model_sha256 == runs[1].model_sha256
    first, *others = (fedsim.predict(run, name)["p_well"] for run in runs for name in ("v.xlsx", "v.csv"))
    assert all(first.equals(other) for other in others)


WRITTEN = CLEAN.assign(
    age=CLEAN["age"].mask(np.arange(120) % 7 == 0, -999),
    born=[f"{13 + number % 15}/03/{45 + number % 40}" for number in range(120)],
    cost=[f"{1000 + 37 * (number % 50):,}.50" for number in range(120)],
    gene=shuffled(["AA", "Aa", "aa"]),
    region=shuffled(["NA", "EU"]),
    share=[f"{number % 60}%" for number in shuffled(range(120))],
    weight=[f"{50 + number % 41} kg" for number in shuffled(range(120))],
)
NEW = {"seen": "2021-05-01", "dose": 1000, "smoker": "no", "age": -999, "gene": "Aa", "region": "NA"}
NEW |= {"born": "01/02/30", "cost": "1,200", "share": "27%", "weight": "70"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return fedsim.run(by_hospital(saved(WRITTEN, folder / "v.csv")), folder / "run")


def prediction(run, overrides=(), **cells):
    return fedsim.predict(run, saved(pd.DataFrame([NEW | cells])), overrides=overrides)["p_well"].item()


def test_one_new_row_is_read_by_the_decisions_of_training(trained):
    plain = {"age": None, "born": "1930-02-01", "cost": 1200, "share": 0.27, "weight": "70 kg"}
    assert prediction(trained) == prediction(trained, **plain)
    assert len({prediction(trained, gene=gene) for gene in ("AA", "Aa", "aa")}) == 3
    assert prediction(trained) != prediction(trained, region=None)


def test_a_code_for_missing_that_training_never_saw_is_missing_too(trained):
    assert prediction(trained, dose=-9999) == prediction(trained, dose=None)


@pytest.mark.parametrize(
    ("cells", "message"), [({"weight": "154 lb"}, "is in lb"), ({"share": 27}, "'27' is without a unit")]
)
def test_a_new_row_in_another_unit_gets_a_question(trained, cells, message):
    with pytest.raises(InputError, match=message):
        prediction(trained, **cells)


def test_a_new_row_in_another_unit_can_be_converted(trained):
    assert prediction(trained, {"data.units.weight": {"lb": 0.5}}, weight="140 lb") == prediction(trained)


def test_a_test_file_in_another_unit_gets_a_question():
    saved(WRITTEN.assign(share=WRITTEN["share"].str.rstrip("%")), "test.csv")
    with pytest.raises(InputError, match=r"test\.csv, line \d+, column 'share': '59' is without a unit"):
        dataset_of(WRITTEN, test="test.csv")


def test_check_gives_each_columns_decisions_in_its_line():
    text = describe_federation("", federation_of(by_hospital(saved(WRITTEN), drop=[])))
    lines = {line.split()[0]: line for line in text.splitlines() if line.strip()}
    decisions = {
        "age": "-999 read as missing",
        "born": "day-first; two-digit years from 19",
        "gene": "letter case counts",
        "region": "NA is a value",
        "share": "in %, times 0.01",
        "weight": "in kg",
        "row_id": "no input     it numbers the rows",
    }
    assert {name: decision for name, decision in decisions.items() if decision in lines[name]} == decisions
