"""Workbooks with merged cells, hidden sheets and several sheets."""

from pathlib import Path

import openpyxl
import pytest

from fedsim import InputError
from fedsim.data.readers.records import read_excel
from fedsim.data.sheet import Reading

HEADER = ["site", "age", "outcome"]


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    return book


def column(book, key, **reading):
    book.save("t.xlsx")
    return read_excel(Path("t.xlsx"), Reading(wanted=("outcome",), **reading)).cells[key].to_pylist()


def test_a_cell_merged_downwards_fills_its_rows():
    book = book_of(Data=[HEADER, ["North", 30, "a"], [None, 40, "b"], [None, 50, "a"], ["South", 60, "b"]])
    book["Data"].move_range("A1:C5", rows=2, cols=1)
    book["Data"].merge_cells("B4:B5")
    assert column(book, "site") == ["North", "North", None, "South"]


def test_a_header_merged_downwards_is_no_value():
    book = book_of(Data=[HEADER, [], ["North", 30, "a"]])
    book["Data"].merge_cells("A1:A2")
    assert column(book, "site") == ["North"]


@pytest.fixture
def with_hidden_copy():
    book = book_of(New=[HEADER, ["North", 30, "a"]], Old=[HEADER, ["North", 29, "a"]])
    book["Old"].sheet_state = "hidden"
    return book


def test_a_hidden_sheet_is_skipped_with_a_note(with_hidden_copy, caplog):
    caplog.set_level("INFO", "fedsim")
    assert column(with_hidden_copy, "age") == [30]
    assert "the data is the sheet 'New', and ['Old'] are skipped" in caplog.text


def test_a_hidden_sheet_can_be_named(with_hidden_copy):
    assert column(with_hidden_copy, "age", sheet="Old") == [29]


@pytest.mark.parametrize("label", ["outcome", "result"])
def test_a_sheet_for_each_site_is_not_skipped(label):
    book = book_of(North=[HEADER, ["N", 30, "a"]], South=[["site", "age", label], ["S", 40, "b"]])
    with pytest.raises(InputError, match=r"\['North', 'South'\] could each be the data.*If each is a site"):
        column(book, "age")
