"""`predict` gives a row for each row, with its id, and flags those that the model knows nothing like."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import InputError
from fedsim.common.csv_text import csv_text
from fedsim.data import sheet
from fedsim.data.readers import formats

from support import by_hospital, command, visits, write

HEADER = "patient_id,seen,age,dose,smoker\n"
ROW = "2021-06-01,50,1200,yes"
TABLE = visits(40, seed=1).drop(columns=["hospital", "outcome"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its ages are uniform from 20 to 80: a mean near 50, and a standard deviation near 17."""
    return fedsim.run(by_hospital(visits()) | {"train": {"lr": 0.1}}, tmp_path_factory.mktemp("run"))


def predicted(finished, *lines, header=HEADER):
    Path("new.csv").write_bytes((header + "\n".join(lines) + "\n").encode())
    return fedsim.predict(finished, "new.csv")


@pytest.mark.parametrize("blank", [",,,,", ",,", " , , , , "])
def test_an_empty_row_keeps_its_place(finished, blank):
    found = predicted(finished, blank, f"a,{ROW}", blank, "b,2021-06-01,70,1200,no", blank)
    assert found["flag"].tolist() == ["the row is empty", ""] * 2 + ["the row is empty"]
    assert found["p_sick"].isna().tolist() == [True, False, True, False, True]
    assert found["p_sick"][3] == pytest.approx(predicted(finished, "b,2021-06-01,70,1200,no")["p_sick"][0])


@pytest.mark.parametrize("form", ["DataFrame", "xlsx", "parquet", "jsonl"])
def test_an_empty_row_keeps_its_place_in_any_form(finished, form):
    table = TABLE[:3].reindex([0, 9, 1, 2])
    (
        table.to_excel("t.xlsx", index=False),
        table.to_parquet("t.parquet"),
        table.to_json("t.jsonl", orient="records", lines=True),
    )
    found = fedsim.predict(finished, table if form == "DataFrame" else f"t.{form}")
    assert found["row_id"].tolist() == [1, pd.NA, 2, 3]


def test_a_blank_line_is_a_row_only_in_a_table_of_one_column(finished):
    assert len(predicted(finished, f"a,{ROW}", "", f"b,{ROW}")) == 2
    by_age = fedsim.run(by_hospital(visits(), keep=["age"]))
    assert predicted(by_age, "30", "", "70", header="age\n")["flag"].tolist() == ["", "the row is empty", ""]


def test_a_repeated_header_and_a_total_keep_their_places(finished):
    rows = ["a,2021-06-01,30,1000,yes", HEADER.strip(), "b,2021-06-01,40,1100,no", "c,2021-06-01,50,1200,no"]
    found = predicted(finished, *rows, "Total,,120,3300,")
    assert found["flag"].tolist() == ["", "the row repeats the header", "", "", "the row sums up other rows"]
    assert found["prediction"].isna().tolist() == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        ("2021-06-01,95,,YES", ""),
        ("2021-06-01,600,1200,yes", "age: '600' is far from the training rows' values"),
        ("1921-06-01,50,1200,yes", "seen: '1921-06-01' is far from the training rows' values"),
        ("2021-06-01,50,1200,pipe", "smoker: 'pipe' is not a category that the model knows"),
        (",,,", "every input is missing"),
    ],
)
def test_a_row_is_flagged_for_what_training_never_saw(finished, row, flag):
    assert predicted(finished, f"a,{row}")["flag"].tolist() == [flag]


def test_a_rare_one_among_zeros_is_not_flagged():
    table = visits(400).assign(rare=np.arange(400) % 80 == 0).astype({"rare": int})  # nine standard deviations out
    trained = fedsim.run(by_hospital(table, test=0) | {"partition": {"clients": 2}})
    assert fedsim.predict(trained, table[:2].assign(rare=[1, 2]))["flag"].map(bool).tolist() == [False, True]


@pytest.mark.parametrize("name", ["patient_id", "MRN", "Fallnummer"])
def test_ids_come_back_as_they_were_written(finished, name):
    ids = [*map(str, range(1, 120)), "007", "NA", "12345678901234567890", "1e3"]
    found = predicted(finished, *(f"{own},{ROW}" for own in ids), header=HEADER.replace("patient_id", name))
    assert found[name].tolist() == ids


@pytest.mark.parametrize("cell", ["a\rb", "a\nb", 'say "a, b"'])
def test_a_cell_of_text_stays_one_cell(cell):
    assert list(csv.reader(io.StringIO(csv_text(["id"], [[cell]]), newline=""))) == [["id"], [cell]]


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setattr(formats, "_SMALL_BYTES", 0)
    monkeypatch.setattr(sheet, "BLOCK_ROWS", 7)


SAVE = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "csv.gz": lambda table, path: path.write_bytes(gzip.compress(table.to_csv(index=False).encode("cp1252"))),
    "tsv": lambda table, path: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("form", SAVE)
def test_a_file_in_blocks_gives_what_it_gives_whole(finished, form, request):
    table = TABLE.assign(row_id=[f'line\n"{number}"' for number in range(40)]).reindex(range(-1, 60))
    SAVE[form](table, path := Path(f"new.{form}"))
    whole = fedsim.predict(finished, path)
    request.getfixturevalue("in_blocks")
    pd.testing.assert_frame_equal(fedsim.predict(finished, path), whole, rtol=1e-5)
    assert len(whole) == 61


def test_a_bad_cell_in_a_later_block_is_named_by_its_line(finished, in_blocks):
    with pytest.raises(InputError, match="line 22, column 'age': 'old'"):
        predicted(finished, *[f"a,{ROW}"] * 20, "b,2021-06-01,old,1200,yes")


def test_blocks_whose_dates_disagree_are_refused(finished, in_blocks):
    with pytest.raises(InputError, match=r"line 8, column 'seen'.* Set data\.dates"):
        predicted(finished, *["a,13/06/2021,50,1200,yes"] * 6, "b,06/13/2021,50,1200,yes")


@pytest.mark.slow
def test_the_command_writes_a_large_file_whole_or_not_at_all(finished):
    rows = "".join(f"=p{number},{ROW}\n" for number in range(70_000))
    done = command("predict", finished.path, write("new.csv", HEADER + rows))
    assert pd.read_csv(io.StringIO(done.stdout))["patient_id"].tolist() == [f"'=p{n}" for n in range(70_000)]
    failed = command("predict", finished.path, write("new.csv", f"{HEADER}{rows}b,2021-06-01,old,1200,yes\n"))
    assert (failed.returncode, failed.stdout) == (2, "")
