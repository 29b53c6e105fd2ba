"""A small file that would fill the memory is refused. The floor is lowered, so that the files stay tiny."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from fedsim import InputError
from fedsim.data.readers import content
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading

LONG = "x" * 30_000


@pytest.fixture(autouse=True)
def _low_floor(monkeypatch):
    monkeypatch.setattr(content, "FLOOR", 1024**2)


def rows_of(name):
    return read_path(Path(name), Reading()).sheets[0].rows


def test_the_limit_is_a_ratio_between_a_floor_and_a_ceiling():
    assert [content.limit_for(size) for size in (100, 10_000, 10**9)] == [1024**2, 2_000_000, 16 * 1024**3]


def test_a_gzip_file_past_the_limit_is_refused():
    Path("t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 1_000_000))
    with pytest.raises(InputError, match=r"t\.csv\.gz: it expands to over 1 MiB and to over 200 times.*unpack it"):
        rows_of("t.csv.gz")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet"])
def test_a_one_hot_table_past_the_floor_is_read(name):
    table = pd.get_dummies(np.random.default_rng(0).integers(0, 50, 12_000), prefix="is", dtype=int)
    (table.to_parquet if name == "t.parquet" else table.to_csv)(name, index=False)
    assert rows_of(name) == 12_000


REPEATS = {
    "numbers": (np.zeros(500_000, "i1"), {}),
    "text": (pa.array([LONG] * 100), {}),
    "categories": (pa.array([LONG] * 100).dictionary_encode(), {}),
    "text in a list": (pa.array([[LONG] * 100]), {}),
    "text in an object": (pa.array([{"note": LONG, "number": 1}] * 100), {}),
    "shared beginnings": (pa.array([LONG] * 100), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    "bytes of one length": (pa.array([LONG.encode()] * 100, pa.binary(30_000)), {}),
}


@pytest.mark.parametrize("case", REPEATS)
def test_a_parquet_file_of_repeats_is_refused(case):
    values, options = REPEATS[case]
    parquet.write_table(pa.table({"a": values}), "t.parquet", **options)
    with pytest.raises(InputError, match=r"t\.parquet: it expands .* save it as CSV"):
        rows_of("t.parquet")


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_workbook_that_repeats_a_long_text_is_refused():
    workbook(["a"], *[[1]] * 100).save("numbers.xlsx")
    with zipfile.ZipFile("numbers.xlsx") as old, zipfile.ZipFile("t.xlsx", "w", zipfile.ZIP_DEFLATED) as new:
        for name in set(old.namelist()) - {"xl/sharedStrings.xml"}:  # each 1 now stands for the second shared text
            new.writestr(name, old.read(name).replace(b't="n"', b't="s"'))
        new.writestr("xl/sharedStrings.xml", f"<sst><si><t>a</t></si><si><t>{LONG}</t></si></sst>")
    assert sum(member.file_size for member in new.infolist()) < content.FLOOR
    with pytest.raises(InputError, match=r"t\.xlsx: it expands"):
        rows_of("t.xlsx")


def test_a_stray_cell_far_from_the_table_is_named():
    book = workbook(["a"], [1])
    book.active["XFD1048576"] = "oops"
    book.save("t.xlsx")
    with pytest.raises(InputError, match=r"reaches to column XFD and row 1048576\. Delete any stray cell"):
        rows_of("t.xlsx")


def test_a_far_cell_with_only_a_format_does_no_harm():
    book = workbook(["a"], [1])
    book.active["XFD1048576"].number_format = "0.00"
    book.save("t.xlsx")
    assert rows_of("t.xlsx") == 1
