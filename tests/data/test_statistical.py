"""The files of Stata, SPSS and SAS give the table that their owner sees."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedsim
from fedsim import InputError
from fedsim.data.readers import content, readstat_child
from fedsim.data.readers.statistical import READERS
from fedsim.data.sheet import Reading

from support import by_hospital, visits, write

CLEAN = visits().replace({"Zürich": "West", "früher": "once"})  # a portable file holds only ASCII
WRITERS = {
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".zsav": lambda table, name: pyreadstat.write_sav(table, name, compress=True),
    ".por": pyreadstat.write_por,
    ".xpt": pyreadstat.write_xport,
}


def read(name, **reading):
    cells = READERS[Path(name).suffix](Path(name), Reading(**reading)).cells
    return {key: values.to_pylist() for key, values in cells.items()}


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_the_model_of_the_csv(suffix):
    CLEAN.to_csv("v.csv", index=False)
    WRITERS[suffix](CLEAN.assign(seen=CLEAN["seen"].map(datetime.date.fromisoformat)), f"v{suffix}")
    assert fedsim.run(by_hospital(f"v{suffix}")).model_sha256 == fedsim.run(by_hospital("v.csv")).model_sha256


def test_only_a_fully_labelled_column_gives_its_labels():
    table = pd.DataFrame({"sex": [1, 2, None], "pain": [0, 4, 10], "ward": ["a", "", "a"]})
    labels = {"sex": {1: "male", 2: "weiblich ♀"}, "pain": {0: "none", 10: "worst"}, "ward": {"a": "acute"}}
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels)
    assert read("t.sav") == {"sex": ["male", "weiblich ♀", None], "pain": [0, 4, 10], "ward": ["acute", None, "acute"]}


def test_missing_values_that_spss_declares_are_gaps():
    table = pd.DataFrame({"age": [30, 999, -2], "sex": [1, 9, 1], "visit": [1, 2, 3]})
    labels = {"age": {999: "refused"}, "sex": {1: "male", 9: "unknown"}}
    missing = {"age": [{"lo": -9, "hi": -1}, 999], "sex": [9]}
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels, missing_ranges=missing)
    assert read("t.sav") == {"age": [30, None, None], "sex": ["male", None, "male"], "visit": [1, 2, 3]}


def test_extended_missing_values_of_stata_are_gaps():
    table = pd.DataFrame({"age": [30, "a", 41], "visit": [1, 2, 3]})
    labels = {"age": {"a": "refused"}}
    pyreadstat.write_dta(table, "t.dta", missing_user_values={"age": ["a"]}, variable_value_labels=labels)
    assert read("t.dta")["age"] == [30, None, 41]


def test_a_short_float_of_stata_is_the_number_that_was_typed():
    pd.DataFrame({"dose": np.float32([0.1, 1234.56])}).to_stata("t.dta", write_index=False)
    assert read("t.dta") == {"dose": [0.1, 1234.56]}


def test_a_time_of_day_is_kept():
    pyreadstat.write_sav(pd.DataFrame({"seen": pd.to_datetime(["2024-02-01 12:30"])}), "t.sav")
    assert read("t.sav") == {"seen": ["2024-02-01 12:30:00"]}


def test_a_stated_encoding_is_used():
    pyreadstat.write_xport(pd.DataFrame({"site": ["Z#rich"]}), "t.xpt")
    Path("t.xpt").write_bytes(Path("t.xpt").read_bytes().replace(b"Z#rich", b"Z\xfcrich"))
    assert read("t.xpt", encoding="latin-1") == {"site": ["Zürich"]}


@pytest.mark.parametrize("suffix", [".dta", ".xpt", ".sas7bdat"])
def test_a_damaged_file_is_refused(suffix):
    WRITERS.get(suffix, pyreadstat.write_dta)(CLEAN, name := f"v{suffix}")
    Path(name).write_bytes(Path(name).read_bytes()[:-1001])
    with pytest.raises(InputError, match=rf"v\{suffix}: not a whole, readable S.* file .* save it again"):
        read(name)


def test_a_crash_of_the_library_is_a_message(monkeypatch):
    monkeypatch.setattr(readstat_child, "__file__", str(write("crash.py", "import os; os._exit(139)")))
    write("t.sav", "anything")
    with pytest.raises(InputError, match="the library that reads it crashed"):
        read("t.sav")


def test_a_compressed_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(content, "FLOOR", 1024**2)
    WRITERS[".zsav"](pd.DataFrame({"a": np.zeros(200_000)}), "t.zsav")
    with pytest.raises(InputError, match=r"t\.zsav: it expands .* export it as CSV"):
        read("t.zsav")
