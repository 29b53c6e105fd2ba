"""Tables as people save them: each form gives the clean file's model, or a message that names the place."""

import csv
import gzip
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim import InputError
from fedsim.data import sheet
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.table import Table
from fedsim.scenario.data import DataSettings

from support import by_hospital, clients_csv, federation_of, needs_data, visits, write

CLEAN = visits()
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")
LINES = TEXT.splitlines(keepends=True)


def as_csv(table=CLEAN, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def with_dates(form):
    return as_csv(CLEAN.assign(seen=pd.to_datetime(CLEAN["seen"]).dt.strftime(form)))


def with_doses(spell, **options):
    return as_csv(CLEAN.assign(dose=CLEAN["dose"].map(spell, na_action="ignore")), **options)


FORMS = {
    "semicolons": as_csv(sep=";"),
    "tabs": as_csv(sep="\t"),
    "bars": as_csv(sep="|"),
    "stated separator": "sep=;\n" + as_csv(sep=";"),
    "decimal commas": as_csv(sep=";", decimal=","),
    "quoted decimal commas": as_csv(decimal=","),
    "thousands commas": with_doses("{:,.2f}".format),
    "thousands points": with_doses(lambda dose: f"{dose:,.2f}".translate(str.maketrans(",.", ".,")), sep=";"),
    "exponents": with_doses("{:.6e}".format),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "quotes after spaces": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "BOM": TEXT.encode("utf-8-sig"),
    "Windows-1252": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": as_csv(sep="\t").encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "no last line end": TEXT.rstrip(),
    "blank rows": "\n" + "".join(LINES[:9]) + "\n  \n,,,,,,\n" + "".join(LINES[9:]) + ",,,,,,\n\n",
    "title": "Visits, by outcome\nExported on Monday\n\n" + TEXT,
    "padded title": "outcome;;;;;;\n;;;;;;\n" + as_csv(sep=";"),
    "empty last column": TEXT.replace("\n", ",\n"),
    "stray spaces": TEXT.replace(",", " , "),
    "capitals": TEXT.upper(),
    "mixed case": "".join(line.title() if number % 2 else line for number, line in enumerate(LINES)),
    "full stops": TEXT.replace("sick\n", "sick.\n", 5),
    "question marks": as_csv(na_rep="?"),
    "NA": as_csv(na_rep="NA"),
    "whole numbers as floats": as_csv(CLEAN.astype({"age": float})),
    "reversed columns": as_csv(CLEAN.iloc[:, ::-1]),
    "day first": with_dates("%d/%m/%Y"),
    "month first": with_dates("%m/%d/%Y"),
    "dotted dates": with_dates("%d.%m.%y"),
    "worded dates": with_dates("%d %b %Y"),
    "midnights": with_dates("%Y-%m-%d 00:00:00"),
}


@pytest.fixture(scope="module")
def clean_hash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return fedsim.run(by_hospital(write(folder / "v.csv", TEXT)), folder / "run").model_sha256


def save(content, name="v.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_a_table_runs_with_no_code_and_no_warning(caplog):
    rows = clients_csv(fedsim.run(by_hospital(save(TEXT))))
    assert [(row["client"], row["train_rows"]) for row in rows] == [
        (n, "20") for n in ("East", "North", "South", "Zürich")
    ]
    assert not caplog.messages


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_clean_model(form, clean_hash):
    assert fedsim.run(by_hospital(save(FORMS[form]))).model_sha256 == clean_hash


def to_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"note": ["see the next sheet"]}).to_excel(book, sheet_name="About")
        CLEAN.assign(seen=pd.to_datetime(CLEAN["seen"])).to_excel(book, index=False, startrow=3, startcol=1)


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("v.xlsx", to_workbook),
        ("v.parquet", CLEAN.assign(seen=pd.to_datetime(CLEAN["seen"])).astype({"smoker": "category"}).to_parquet),
        ("v.jsonl", lambda path: CLEAN.to_json(path, orient="records", lines=True)),
        ("v.json", lambda path: CLEAN.to_json(path, orient="records", indent=1)),
        ("V.TSV.GZ", lambda path: save(gzip.compress(FORMS["tabs"].encode()), path)),
    ],
    ids=range(5),
)
def test_every_format_gives_the_clean_model(name, writer, clean_hash):
    writer(name)
    assert fedsim.run(by_hospital(name)).model_sha256 == clean_hash


def test_a_dataframe_and_a_file_with_no_header_give_the_clean_model(clean_hash):
    finished = fedsim.run(by_hospital(CLEAN))
    assert finished.model_sha256 == clean_hash
    with pytest.raises(InputError, match=r"given a DataFrame from Python\. Pass it again"):
        fedsim.run(finished.path / "scenario.yaml")
    for text in (as_csv(header=False), TEXT):
        assert fedsim.run(by_hospital(save(text), columns=list(CLEAN))).model_sha256 == clean_hash


@pytest.mark.parametrize(
    "source", ["sites [new]", "sites [new]/*.csv", ["sites [new]/[EN]*", "sites [new]/[SZ]*"]], ids=range(3)
)
def test_a_file_for_each_site_gives_the_clean_model(source, clean_hash):
    write("sites [new]/README.txt", "notes")
    for name, rows in CLEAN.groupby("hospital"):
        save(as_csv(rows.drop(columns="hospital"), sep=";" if name == "East" else ","), f"sites [new]/{name}.csv")
    assert fedsim.run(by_hospital(source) | {"partition": "site"}).model_sha256 == clean_hash


def edited(line, pattern, replacement):
    return "".join(
        re.sub(pattern, replacement, text, count=1) if n == line else text for n, text in enumerate(LINES, 1)
    )


REFUSALS = {
    "too many cells": (edited(7, "\n", ",extra\n"), "v.csv, line 7: the table has 7 columns, but this row has 8"),
    "after blank lines": ("T\n\n" + edited(7, "\n", ",1\n").replace("\n3,", "\n\n3,"), "v.csv, line 10: the table has"),
    "no label": (
        as_csv(CLEAN.rename(columns={"outcome": "outcomes"})),
        "no column 'outcome', which data.label names. Did",
    ),
    "no header": (as_csv(header=False), "name its columns in data.columns"),
    "numbers for a header": ("1,1,0\n2,1,1\n", "v.csv: its first row holds numbers, not names"),
    "the label's name as a value": (
        edited(20, "sick|well", "outcome").replace("hospital,", "a,").replace("outcome", "b", 1),
        "no column 'outcome'",
    ),
    "empty": ("", "v.csv: the file is empty"),
    "header only": (LINES[0], "v.csv: it holds no rows of data"),
    "cut in a row": (TEXT[:-20], "v.csv, line 101: the table has 7 columns, but this row has"),
    "cut in the label": (TEXT[:-3], "v.csv, line 101, column 'outcome': '"),
    "cut in quotes": (FORMS["all quoted"][:-3], "v.csv, line 101: a quoted cell that starts here does not end"),
    "cut gzip": (FORMS["gzip"][:-40], "v.csv: it is cut off or damaged"),
    "cut UTF-16": (FORMS["UTF-16"][:-1], "it is UTF-16 that is cut off"),
    "text in numbers": (edited(5, r",\d\d,", ",forty,"), "v.csv, line 5, column 'age': 'forty' is not a finite number"),
    "infinity": (edited(5, r",\d\d,", ",inf,"), "line 5, column 'age': 'inf' is not a finite number"),
    "not a date": (edited(3, r"\d{4}-\d\d-\d\d", "2021-02-30"), "line 3, column 'seen': '2021-02-30' is not a date"),
    "one class": (TEXT.replace("sick", "Well"), "v.csv, column 'outcome': every label is"),
    "two encodings": (TEXT.encode() + LINES[4].encode("cp1252"), "the file is not whole UTF-8 text"),
    "same header twice": (TEXT.replace("dose", "Age"), "two columns are called 'Age'"),
    "unclear comma": (as_csv(CLEAN.assign(dose="1,234")), "line 2, column 'dose': '1,234' could have a decimal mark"),
    "unclear date": (as_csv(CLEAN.assign(seen="01/02/2024")), "'01/02/2024' could have the day or the month first"),
    "binary": (b"PK\x03\x04\x00\x00abcdefghijklmnopqrstuvwxyz", "not plain text"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_fault_is_named_with_its_place(case):
    content, message = REFUSALS[case]
    with pytest.raises(InputError) as caught:
        federation_of(by_hospital(save(content)))
    assert message in str(caught.value)


def column(*cells, other="1", kind="numeric", **options):
    save("a;b\n" + "".join(f"{cell};{other}\n" for cell in cells))
    table = Table(read_path(Path("v.csv"), Reading(("a",))).sheets, DataSettings(source="v.csv", **options))
    return table.measurements("a", kind).values.tolist()


def test_what_settles_an_ambiguous_number():
    assert column("1,234", "0,5") == [1.234, 0.5]
    assert column("1,234", "1,234.5") == [1234, 1234.5]
    assert column("1,234", other="0,5") == [1.234]
    assert column("1.234", other="0,5") == [1234]
    assert column("1.234") == [1.234]
    assert column("1,234", decimal=".") == [1234]
    assert column("$5", "1 000", "\N{MINUS SIGN}2") == [5, 1000, -2]
    with pytest.raises(InputError, match=r"Set data\.decimal"):
        column("1.234", "0,5", "0.5")


def test_what_settles_an_ambiguous_date():
    assert column("01/02/1970", "13/01/1970", kind="date") == [31, 12]
    assert column("01/02/1970", "01/13/1970", kind="date") == [1, 12]
    assert column("01/02/1970", "1970-01-02T12:00:00Z", kind="date", dates="day-first") == [31, 1.5]
    with pytest.raises(InputError, match="line 3"):
        column("13/01/1970", "01/13/1970", kind="date")


CELL = st.text(alphabet='ab ,;"\n\té', min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_what_pythons_csv_writes_is_read_back(rows, separator):
    with open("v.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("first", "second"), *rows])
    table = Table(read_path(Path("v.csv"), Reading(("first",))).sheets)
    assert list(zip(table.texts("first"), table.texts("second"), strict=True)) == [
        (a.strip(), b.strip()) for a, b in rows
    ]


@settings(max_examples=150)
@given(
    st.integers(0, 900), st.integers(0, 30), st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n", b";", b"?"])
)
def test_a_damaged_table_gives_a_result_or_a_message(start, length, insert):
    content = "".join(LINES[:25]).encode()
    try:
        dataset = federation_of(
            by_hospital(save(content[:start] + insert + content[start + length :]))
        ).partition.dataset
    except InputError as error:
        assert "v.csv" in str(error)
    else:
        assert dataset.train.x.isfinite().all()


def test_a_tsv_with_bare_quotation_marks_loses_no_row():
    save('label\ttext\n1\t" opened\n0\tplain\n1\tclosed "\n', "v.tsv")
    assert Table(read_path(Path("v.tsv"), Reading()).sheets).texts("text") == ['" opened', "plain", 'closed "']


@needs_data("mrpc")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("mrpc/train.tsv.gz", 3668),
        ("mrpc/dev.tsv", 408),
        ("qnli/dev.tsv.gz", 5463),
        ("imdb/test.csv.gz", 500),
        ("dolly/dolly.jsonl.gz", 3200),
    ],
)
def test_real_files_keep_every_row(name, rows):
    assert read_path(Path(os.environ["FEDSIM_DATA"], name), Reading()).sheets[0].rows == rows


def test_limits(monkeypatch):
    save(gzip.compress(b"a,b\n" + b"1,2\n" * 10_000), "v.csv.gz")
    monkeypatch.setattr(sheet, "MAX_BYTES", 20_000)
    with pytest.raises(InputError, match="the limit"):
        federation_of({"data": "v.csv.gz"})
    with pytest.raises(InputError, match=r"100 rows of 4,\d+ inputs would pass the limit"):
        federation_of(by_hospital(CLEAN, text="smoker"))
    monkeypatch.setattr(sheet, "MAX_COLUMNS", 3)
    with pytest.raises(InputError, match="over 3 columns"):
        federation_of(by_hospital(CLEAN))


def test_other_formats_name_their_faults():
    with pd.ExcelWriter("two.xlsx") as book:
        for title in ("2023", "2024"):
            CLEAN.to_excel(book, sheet_name=title, index=False)
    assert len(federation_of(by_hospital("two.xlsx", sheet=2024)).partition.dataset.train) == 80
    nested = CLEAN.assign(codes=[[1, 2]] * 100)
    for source, message in [
        ("two.xlsx", "Name one in data.sheet"),
        (save(Path("two.xlsx").read_bytes()[:999], "cut.xlsx"), "not a whole, readable workbook"),
        (save(CLEAN.to_parquet()[:-9], "cut.parquet"), "not a whole, readable Parquet"),
        (save('{"a": 1}\n\n{"a": ', "cut.jsonl"), "cut.jsonl, line 3: not valid JSON"),
        (save("x", "v.pdf"), "no reader for its suffix"),
        (nested, "column 'codes' holds lists or objects"),
        (np.float64, "is not data that can be read"),
    ]:
        with pytest.raises(InputError, match=message):
            federation_of(by_hospital(source))
