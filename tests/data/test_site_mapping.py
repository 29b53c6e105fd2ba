"""A site's mapping gives its file the study's names, units and codes."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from mapped import MAPPING, assert_same_rows, checkups, in_other_units, write_checkups

import fedsim
from fedsim import InputError
from fedsim.data.harmonising import rescaled
from fedsim.data.site_mapping import Column

from agreement import load
from support import write

AS_WRITTEN = {"task": "none", "test": 0.0}
DATA = {"label": "outcome"}


def mapped(text, mapping, **data):
    """One file's columns as a method would get them unscaled: numbers, or the names of categories."""
    write("b.csv", text)
    partition = load("b.csv", AS_WRITTEN | {"mappings": {"b": mapping}} | data, partition={"clients": 1})
    columns = {}
    for feature, cells in zip(partition.preparation.features, partition.dataset.train.x.T.tolist(), strict=True):
        name = (lambda cell, own=feature: own.categories[int(cell)]) if feature.categories else lambda x: round(x, 3)
        columns[feature.name] = [None if np.isnan(cell) else name(cell) for cell in cells]
    return columns


def clean(**data):
    return load(write_checkups("clean", odd=""), DATA | data)


def test_a_number_is_scaled_and_then_offset():
    mapping = {"columns": {"dose": {"from": "D", "scale": 18, "offset": 1}}}
    assert mapped("D,n\n5.5,1\n2,7\n,4\n", mapping)["dose"] == [100, 37, None]  # 5.5 * 18 + 1, 2 * 18 + 1


def test_two_columns_swap_names():
    assert mapped("a,b\n1,30\n5,10\n", {"columns": {"a": "b", "b": "a"}}) == {"a": [30, 10], "b": [1, 5]}


def test_values_match_in_any_spelling_and_the_others_stay():
    mapping = {"columns": {"sex": "S"}, "values": {"Sex": {"M": "male", 2: "female", "U": None, "": "unasked"}}}
    found = mapped("S,n\n m ,1\n2.0,3\nu,2\nother,9\n,5\n", mapping)
    assert found["sex"] == ["male", "female", None, "other", "unasked"]


def test_a_code_whose_case_counts_matches_only_itself():
    assert mapped("g\nAA\nAa\naa\n", {"values": {"g": {"AA": "wild"}}})["g"] == ["wild", "Aa", "aa"]


def test_values_are_recoded_before_they_are_converted():
    mapping = {"columns": {"x": {"scale": 10}}, "values": {"x": {"trace": 0.5}}}
    assert mapped("x\n2\ntrace\n7\n", mapping)["x"] == [20, 5, 70]


@pytest.mark.parametrize(
    ("cells", "data", "expected"),
    [
        (["5,5", "2", "1.000,5"], {}, [11, 4, 2001]),
        (["5.5 mmol/L", "2 mmol/L", "3 mmol/L"], {}, [11, 4, 6]),
        (["5.5 mmol/L", "2 mmol/L", "3 mmol/L"], {"units": {"x": {"mg/dL": 1}}}, [11, 4, 6]),
        (["1 kg", "500 g", "3"], {"units": {"x": {"kg": 1, "g": 0.001, "": 10}}}, [2, 1, 60]),
        (["5", "-999", "3"], {}, [10, None, 6]),
        (["5", "10", "3"], {"missing": {"x": 10}}, [10, None, 6]),
        (["5", "not measured", "3"], {}, [10, None, 6]),
        (["25%", "50%", "10%"], {}, [0.5, 1, 0.2]),
    ],
    ids=["commas", "a unit", "an unlisted unit", "data.units", "a code", "data.missing", "a word", "percent"],
)
def test_cells_are_read_as_usual_before_they_are_doubled(cells, data, expected):
    text = "X1;n\n" + "".join(f"{cell};{n}\n" for cell, n in zip(cells, (7, 1, 4), strict=True))
    assert mapped(text, {"columns": {"x": {"from": "X1", "scale": 2}}}, **data)["x"] == expected


def test_a_converted_column_still_shows_the_files_decimal_mark():
    assert mapped("x;cost\n5,25;2.668\n2,5;950\n", {"columns": {"x": {"scale": 3}}})["cost"] == [2668, 950]


def test_a_total_and_a_repeated_header_are_left_out():
    text = "W,A,B\nx,1.5,4\ny,2,9\nW,A,B\nz,6,3\nTotal,9.5,16\n"
    mapping = {"columns": {"a2": {"from": "A", "offset": 100}, "b2": {"from": "B", "offset": 1}}}
    assert mapped(text, mapping)["a2"] == [101.5, 102, 106]


@pytest.mark.slow
def test_a_bound_stays_a_bound():
    def times(factor):
        return lambda own: own.assign(age=(own["age"] * factor).astype(str).mask(own["age"] < 30, f"<{30 * factor}"))

    expected, source = load(write_checkups("clean", times(1)), DATA), write_checkups("rows", times(12))
    assert_same_rows(load(source, DATA | {"mappings": {"b": {"columns": {"age": {"scale": "1/12"}}}}}), expected)


def test_no_float_litter_is_left():
    assert rescaled(np.array([0.07, 0.29]), Column(scale=100)).tolist() == [7, 29]
    assert rescaled(np.array([32, 98.6]), Column(scale=5 / 9, offset=-160 / 9)).tolist() == [0, 37]


@settings(max_examples=60, derandomize=True)
@given(*(st.decimals(-1000, 1000, places=3) for _ in range(3)))
def test_a_conversion_gives_the_float_of_the_exact_decimal(value, scale, offset):
    scale = scale or Decimal(1)
    column = Column(scale=float(scale), offset=float(offset))
    assert rescaled(np.array([float(value)]), column)[0] == float(value * scale + offset)


SAVED = {
    "b.csv": lambda table, path: path.write_text("Export;;;;\n" + table.to_csv(index=False, sep=";", decimal=",")),
    "b.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "b.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_mapped_site_gives_the_clean_rows(name):
    write_checkups(sites="ac")
    SAVED[name](in_other_units(checkups("b")), Path("rows", name))
    assert_same_rows(load("rows", DATA | {"mappings": {"B": MAPPING}}), clean())


def test_the_labels_name_in_the_file_chooses_the_sheet():
    write_checkups(sites="ac")
    with pd.ExcelWriter("rows/b.xlsx") as book:
        pd.DataFrame({"note": ["exported"], "by": ["lab"]}).to_excel(book, sheet_name="about", index=False)
        in_other_units(checkups("b")).to_excel(book, sheet_name="rows", index=False)
    assert_same_rows(load("rows", DATA | {"mappings": {"b": MAPPING}}), clean())


def test_every_split_of_a_site_is_mapped():
    def source(change):
        splits = {split: change(checkups(split)) for split in ("train", "validation", "test")}
        for split, table in splits.items():
            table.to_csv(f"{split}.csv", index=False)
        checkups("a").to_csv("a.csv", index=False)
        return {"a": "a.csv", "b": {split: f"{split}.csv" for split in splits}}

    assert_same_rows(
        load(source(in_other_units), DATA | {"mappings": {"b": MAPPING}}), load(source(pd.DataFrame), DATA)
    )


def test_the_time_the_event_and_the_group_are_mapped():
    def followed(table):
        return table.assign(days=table["age"] * 7, outcome=(table["outcome"] == "sick") * 1, who=table.index // 2)

    def otherwise(table):
        own = followed(table)
        return own.assign(days=own["days"] / 7, outcome=own["outcome"] + 1).rename(columns={"days": "W", "who": "P"})

    data = DATA | {"time": "days", "group": "who"}
    expected = load(write_checkups("clean", followed, "abc"), data)
    write_checkups("rows", followed, "abc"), write_checkups("rows", otherwise, sites="b")
    mapping = {"columns": {"days": {"from": "W", "scale": 7}, "outcome": {"offset": -1}, "who": "P"}}
    assert_same_rows(load("rows", data | {"mappings": {"b": mapping}}), expected)


def test_a_test_file_of_no_site_gets_a_warning(caplog):
    checkups("x").to_csv("later.csv", index=False)
    load(write_checkups(), DATA | {"mappings": {"b": MAPPING}, "test": "later.csv"})
    assert "later.csv: it is not named after a site, so no mapping applies" in caplog.text


MISTAKES = {
    "column: {}": r"line 1: column: unknown key\. Did you mean 'columns'",
    "columns:\n  age: {scal: 2}": r"line 2: columns\.age\.scal: unknown key\. Did you mean 'scale'",
    "columns:\n  age: {scale: 0}": r"line 2: columns\.age\.scale: it is 0\. Make it a number other than 0",
    "columns:\n  age: {scale: 1/0}": r"line 2: columns\.age\.scale: it is '1/0'\. Make it a number",
    "columns: [age]": r"line 1: columns: it is \['age'\]\. Make it a block such as",
    "columns:\n  age:": r"line 2: columns\.age: it is empty",
    "columns:\n  years: agee": r"line 2: columns\.years: .*b\.csv has no column 'agee'\. Did you mean 'age'",
    "columns:\n  age: glucose": r"line 2: columns\.age: .*b\.csv has a column 'age' as well as 'glucose'",
    "columns:\n  x: age\n  y: AGE": r"line 3: columns\.y: it and 'x' both come from 'AGE'",
    "columns:\n  sex: {scale: 2}": r"line 2: columns\.sex: .*b\.csv, line 2, column 'sex': '.*male' is not a number",
    "columns: {s: sex}\nvalues:\n  sex: {a: b}": r"line 3: values\.sex: .* after renaming\. Write 's' here",
    "values:\n  sex: male": r"line 2: values\.sex: it is 'male'\. Make it a block",
    "values:\n  sex: {male: [M, m]}": r"line 2: values\.sex\.male: it is \['M', 'm'\]\. Make it the one value",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named_with_its_line(text):
    write("own.yaml", text)
    with pytest.raises(InputError, match=rf"own\.yaml, {MISTAKES[text]}"):
        load(write_checkups(odd="", sites="ab"), DATA | {"mappings": {"b": "own.yaml"}})


def test_a_mistake_in_the_scenario_is_named_with_its_line():
    write("study.yaml", f"data:\n  source: {write_checkups()}\n  mappings:\n    d: {{columns: {{x: y}}}}\n")
    with pytest.raises(InputError, match=r"study\.yaml, line 4: data\.mappings\.d: there is no site 'd'\. Choose from"):
        fedsim.run("study.yaml")


def test_sites_that_share_a_file_are_refused():
    checkups("a").assign(clinic=["x", "y"] * 40).to_csv("all.csv", index=False)
    with pytest.raises(InputError, match=r"the sites are in column 'clinic'. Save each site's rows as a file"):
        load("all.csv", DATA | {"mappings": {"x": MAPPING}}, partition={"name": "site", "column": "clinic"})


def test_arrays_are_refused():
    for site in "ab":
        np.savez(f"{site}.npz", x=np.ones((6, 2)), y=np.arange(6) % 2)
    with pytest.raises(InputError, match=r"b\.npz holds arrays or images, and only a table can be mapped"):
        load("*.npz", {"mappings": {"b": {"values": {"y": {0: 1}}}}})


def study(mapping=MAPPING, change=in_other_units):
    write("b.yaml", yaml.safe_dump(mapping))
    data = DATA | {"source": write_checkups(change=change), "mappings": {"b": "b.yaml"}}
    return {"data": data, "partition": "site", "model": "linear", "rounds": 1}


@pytest.mark.slow
def test_a_run_stores_the_mapping_and_does_not_resume_with_another():
    finished = fedsim.run(scenario := study(), "run")
    assert finished.settings["data"]["mappings"]["b"]["columns"]["glucose"] == {"from": "GLU", "scale": 18}
    study(MAPPING | {"columns": MAPPING["columns"] | {"age": {"offset": 1}}})
    with pytest.raises(InputError, match=r"cannot resume, because data\.mappings\.b\.columns\.age\.offset was empty"):
        fedsim.run(scenario, "run", resume=True)
    Path("b.yaml").unlink()
    assert fedsim.run("run/scenario.yaml", "run", resume=True, overrides={"rounds": 2}).rounds == 2


def test_new_rows_are_read_through_the_mapping_that_fits():
    finished, raw = fedsim.run(study()), in_other_units(checkups("b")).drop(columns="STATUS")
    expected = fedsim.predict(finished, checkups("b"), mapping="none")
    for data, options in [
        ("rows/b.csv", {}),
        (raw, {"client": "b"}),
        (raw, {"mapping": "b"}),
        (raw, {"mapping": "b.yaml"}),
    ]:
        pd.testing.assert_frame_equal(fedsim.predict(finished, data, **options), expected)
    with pytest.raises(InputError, match=r"it has the columns of site b. To read it as that site's, give --mapping b"):
        fedsim.predict(finished, raw)
    with pytest.raises(InputError, match=r"there is no column 'GLU', which data.mappings.b needs.* --mapping none"):
        fedsim.predict(finished, checkups("b"), client="b")
    with pytest.raises(InputError, match="--mapping: 'x' is no site and no file"):
        fedsim.predict(finished, raw, mapping="x")


@pytest.mark.slow
def test_rows_that_could_be_in_a_sites_units_get_a_warning(caplog):
    finished = fedsim.run(study({"columns": {"age": {"scale": 0.5}}}, lambda own: own.assign(age=own["age"] * 2)))
    fedsim.predict(finished, "rows/a.csv")
    assert "--mapping" not in caplog.text
    fedsim.predict(finished, checkups("b"))
    assert "If it has those of site b, give --mapping b" in caplog.text


@pytest.mark.slow
def test_a_large_file_is_mapped_in_every_block():
    finished, table = fedsim.run(study()), checkups("b", 150_000)
    in_other_units(table).to_csv("b.csv", index=False)
    pd.testing.assert_frame_equal(fedsim.predict(finished, "b.csv"), fedsim.predict(finished, table, mapping="none"))


@pytest.mark.slow
def test_an_export_says_what_a_site_must_convert():
    assert "at site b, 'glucose' is the file's 'GLU', times 18" in fedsim.export(fedsim.run(study()), "model.onnx")
