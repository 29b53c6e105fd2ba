import csv
import datetime
import gzip
import io
import json
import uuid
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fuzz.inputs import NUMBERS, clearly_refused, damaged, fuzz, nests
from hypothesis import assume
from hypothesis import strategies as st
from pyarrow import parquet

from fedsim import InputError
from fedsim.data.loader import load_partition
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.table import Table
from fedsim.scenario.document import read_document
from fedsim.scenario.schema import validate

from support import visits

ROWS = 12
LABELS = ["a", "b"] * (ROWS // 2)
WORDS = [
    *("", " ", "?", "NA", "-", ".", "0", "1", "-0", "1.0", "1,5", "1,234", "1.234", "1 234,5", "1.2.3", "0x1F", "1_0"),
    *("1e149", "-1e149", "1e-320", "1e39", "1e999", "inf", "nan", "9" * 400, "²", "١٢", "½", "$5", "5%", "true"),
    *("2024-01-31", "01/02/2024", "31.12.99", "0000-00-00", "0001-01-01", "9999-12-31 23:59-23:59", "3 Sept 24"),
    *("2024-01-31 25:61", "2024-01-31T10:00:00.123456789Z", "2024-01-31 1:00 EST", "1 jan 000", "٢/٣/٢٠٢٤"),
    *('"', "a,b", "a\nb", "sep=;", "label", "three plain words", "\ufeff", "\x1c", "ß"),
]
CELLS = st.sampled_from(WORDS) | st.text(max_size=4)
OPTIONS = st.sampled_from(
    [{}] * 6
    + [{"task": task} for task in ("regression", "classification", "none")]
    + [{key: "b"} for key in ("label", "text", "categorical", "group")]
    + [{"decimal": ","}, {"dates": "day-first"}, {"encoding": "utf-16"}, {"columns": ["b", "label"]}]
)
PIECES = [*b'" , ; | { } [ ] ( ) - 9 e9 \\ud800 \xef\xbb\xbf \x1f\x8b'.split(), b"\t", b"\r", b"\n", b" "]


def prepared(name, content, **options):
    Path(name).write_bytes(content)
    document = read_document({"data": {"source": name, "text_features": 8} | options, "partition": {"clients": 2}})
    return load_partition(validate(document.values), document).partition.dataset


def prepare_or_refuse(name, content, **options):
    with clearly_refused():
        dataset = prepared(name, content, **options)
        dataset.preparation.model_dump_json()
        for rows in dataset.splits:
            assert options.get("task") == "none" or (rows.x.isfinite().all() and rows.y.isfinite().all())


def as_csv(rows, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def saved(save, *values, **named):
    file = io.BytesIO()
    save(file, *values, **named)
    return file.getvalue()


def as_parquet(**columns):
    return saved(lambda file: parquet.write_table(pa.table(columns), file, compression="none"))


def table_of(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return Table(read_path(Path("t.csv"), Reading(wanted=("first", "second"), verbatim=("first", "second"))).sheets)


def columns_of(cells):
    """Mostly one value or two, as a column's kind is settled by most of its cells."""

    def column(usual, odd, place):
        return [odd if row == place else usual[row % len(usual)] for row in range(ROWS)]

    return st.builds(column, st.lists(cells, min_size=1, max_size=3), cells, st.integers(0, ROWS - 1))


TEXTS = st.text(st.sampled_from('ab1 ,;|\t"\n\r\\é'), max_size=5)
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\r\n", "\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)


@fuzz(20, st.lists(st.tuples(TEXTS, TEXTS), max_size=4), DIALECTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_cells_are_those_that_the_csv_module_reads(rows, dialect, encoding):
    text = as_csv([("first", "second"), *rows, ("last", "row")], **dialect)
    _, *expected = (row for row in csv.reader(io.StringIO(text, newline=""), **dialect) if "".join(row).strip())
    has_two_readings = dialect["delimiter"] == "\t" and all(line.count("\t") == 1 for line in text.splitlines() if line)
    assume(not (has_two_readings and any(set(cell) & set("\t\r\n") for row in rows for cell in row)))
    if all(len(row) == 2 for row in expected):  # older Pythons leave a line end of another kind unquoted
        table = table_of(text, encoding)
        found = zip(table.texts("first"), table.texts("second"), strict=True)
        assert list(found) == [(first.strip(), second.strip()) for first, second in expected]


@fuzz(15, st.lists(st.integers(-(10**11), 10**11), max_size=5), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_numbers_are_read_in_any_notation(cents, marks):
    values = [amount / 100 for amount in (*cents, 5)]
    written = [f"{value:,.2f}".translate(str.maketrans(".,", marks)) for value in values]
    table = table_of(as_csv([("first", "second"), *((cell, "a") for cell in written)]))
    assert table.numbers("first").tolist() == values


DATES = st.lists(st.dates(datetime.date(1000, 1, 1)), max_size=4)


@fuzz(8, DATES, st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"]))
def test_dates_are_read_in_any_notation(dates, notation):
    dates = [*dates, datetime.date(2024, 1, 31)]
    table = table_of(as_csv([("first", "second"), *((date.strftime(notation), "a") for date in dates)]))
    assert table.measurements("first", "date").values.tolist() == [
        (date - datetime.date(1970, 1, 1)).days for date in dates
    ]


@fuzz(20, columns_of(CELLS), OPTIONS)
def test_any_cells_are_prepared_or_refused(cells, options):
    rows = zip(range(ROWS), cells, LABELS, strict=True)
    prepare_or_refuse("t.csv", as_csv([("a", "b", "label"), *rows]).encode(), **options)


VALUES = NUMBERS | CELLS | st.sampled_from([None, True, "\ud800", 10**400, 2**53 + 1])
KEYS = st.sampled_from(["b", "b", "b", "", "A", "\ud800"])


@fuzz(15, columns_of(VALUES | nests(VALUES, KEYS)), KEYS, OPTIONS)
def test_any_json_is_prepared_or_refused(cells, key, options):
    lines = (json.dumps({"a": row, key: cell, "label": LABELS[row]}) for row, cell in enumerate(cells))
    prepare_or_refuse("t.jsonl", "\n".join(lines).encode(), **options)


ARROW_TYPES = [pa.uint64(), pa.float16(), pa.date32(), pa.time64("us"), pa.duration("s"), pa.decimal128(38, 2)]
ARROW_TYPES += [pa.timestamp("ms"), pa.timestamp("ms", "Europe/Zurich"), pa.timestamp("ms", "Nowhere"), pa.null()]
ARROW_TYPES += [pa.binary(8), pa.uuid(), pa.bool_()]


@fuzz(15, st.sampled_from(ARROW_TYPES), st.binary(min_size=1, max_size=9), OPTIONS)
def test_a_parquet_column_of_any_type_is_prepared_or_refused(kind, pattern, options):
    buffers = [None, pa.py_buffer(pattern * 16 * ROWS)][: kind.num_buffers or 2 - (kind == pa.null())]
    cells = pa.Array.from_buffers(kind, ROWS, buffers)
    prepare_or_refuse("t.parquet", as_parquet(a=range(ROWS), b=cells, label=LABELS), **options)


DTYPES = st.sampled_from(["f4", ">f8", "f2", "g", "?", "u1", ">u8", "c8", "U2", "S3", "M8[s]", "m8[s]", "V2", "i1,i1"])
SHAPES = st.sampled_from([(ROWS,), (ROWS,), (ROWS, 1), (ROWS, 2), (ROWS, 2, 2), (ROWS, 2, 2, 3), (ROWS, 0), (), (1,)])
ARRAYS = st.builds(
    lambda dtype, shape, pattern: np.frombuffer(pattern * 16 * 144, dtype, int(np.prod(shape))).reshape(shape),
    DTYPES,
    SHAPES,
    st.binary(min_size=1, max_size=9),
)
X, Y = np.arange(ROWS * 2.0).reshape(ROWS, 2), np.arange(ROWS) % 2


@fuzz(20, st.tuples(ARRAYS, st.just(Y)) | st.tuples(st.just(X), ARRAYS), OPTIONS)
def test_any_arrays_are_prepared_or_refused(arrays, options):
    np.save("y.npy", arrays[1])
    prepare_or_refuse("x.npy", saved(np.save, arrays[0]), **options)


@cache
def sample(name):
    frame = visits(ROWS).rename(columns={"outcome": "label"})
    match name:
        case "t.csv" | "t.tsv":
            return frame.to_csv(index=False, sep="," if name == "t.csv" else "\t").encode()
        case "t.csv.gz":
            return gzip.compress(sample("t.csv"), mtime=0)
        case "t.jsonl" | "t.json":
            return frame.to_json(orient="records", lines=name == "t.jsonl").encode()
        case "t.parquet":
            return as_parquet(a=X[:, 0], label=LABELS)
        case "t.xlsx":
            return saved(frame.to_excel, index=False)
        case "t.npz":
            return saved(np.savez_compressed, x=X, y=Y)
        case "x.npy":
            return saved(np.save, X.astype("u1"))
        case "t-images-idx3":
            return bytes([0, 0, 8, 3]) + np.array([ROWS, 1, 2], ">u4").tobytes() + bytes(range(ROWS * 2))


def with_member(content, name, change):
    """An archive whose checksums still hold."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return packed.getvalue()


FILES = ["t.csv", "t.tsv", "t.csv.gz", "t.jsonl", "t.json", "t.parquet", "t.xlsx", "t.npz", "x.npy", "t-images-idx3"]
MEMBERS = {"t.xlsx": "xl/worksheets/sheet1.xml", "t.npz": "x.npy"}


def put_labels_beside():
    np.save("y.npy", Y)
    Path("t-labels-idx1").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, ROWS, *Y]))


@pytest.mark.parametrize("name", FILES)
def test_the_samples_are_whole(name):
    put_labels_beside()
    assert sum(map(len, prepared(name, sample(name)).splits)) == ROWS


@fuzz(35, st.sampled_from(FILES), st.data())
def test_a_damaged_file_is_prepared_or_refused(name, data):
    def damage(content):
        return data.draw(damaged(st.just(content), PIECES))

    put_labels_beside()
    is_inside = name in MEMBERS and data.draw(st.booleans())
    prepare_or_refuse(name, with_member(sample(name), MEMBERS[name], damage) if is_inside else damage(sample(name)))


def with_later_zip_version(content):
    place = content.index(b"PK\x01\x02") + 6
    return content[:place] + b"\xff" + content[place + 1 :]


FAULTY_FILES = [
    ("t.csv", b"\xef\xbb\xbf", "the file is empty"),
    ("t.csv", "sep=é\naélabel\n1é2\n".encode(), "line 1: 'é' cannot be the separator"),
    ("t.jsonl", b'{"a": 1}\n{"a": "cut \\ud83d"}', r'line 2: the escape "\\ud83d" is half of a character'),
    ("t.jsonl", b'{"\\ud83d": 1}', "line 1: the escape"),
    ("t.json", json.dumps([dict.fromkeys(range(20_001), 1)]).encode(), "over 20,000 columns"),
    ("t.parquet", as_parquet(label=LABELS).replace(b"label", b"\xe2abel"), "not a whole, readable Parquet"),
    ("t.parquet", as_parquet(label=["word"]).replace(b"word", b"w\xffrd"), "not a whole, readable Parquet"),
    ("t.xlsx", with_later_zip_version(saved(np.savez, x=X)), "not a whole, readable workbook"),
    ("t.npz", saved(np.savez, x=X, y=np.zeros(ROWS, "i1,i1")), "y holds void16 values that are neither"),
    ("t.npz", saved(np.savez, x=X, y=np.frombuffer(b"\x01" * 4 * ROWS, "U1")), "y holds str32 values that are neither"),
    ("x.npy", saved(np.save, X).replace(b"'shape'", b"b'shap'"), "not a whole, readable .npy"),
    ("t-images-idx3", bytes([0, 0, 8, 70]) + b"\0\0\0\1" * 70 + b"a", "not a whole, readable IDX"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTY_FILES, ids=[name for name, *_ in FAULTY_FILES])
def test_a_faulty_file_is_refused(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepared(name, content)


def test_half_of_a_character_is_refused_in_any_encoding():
    with pytest.raises(InputError, match="line 2: this is not whole utf-7 text"):
        prepared("t.csv", b"a,label\n+2AA-,1\n", encoding="utf-7")


def test_a_parquet_file_is_measured_by_its_cells_too(monkeypatch):
    monkeypatch.setattr("fedsim.data.sheet.MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="the limit"):
        prepared("t.parquet", as_parquet(label=np.zeros(20_000, "i1")))


@pytest.mark.parametrize(("row", "column"), [("1e149,0.5", "a"), ("1,1e149", "label")])
def test_a_test_cell_that_would_become_infinite_is_refused(row, column):
    Path("held.csv").write_text(f"a,label\n1,0.5\n{row}\n")
    training = as_csv([("a", "label"), *((number, number / 4) for number in range(ROWS))]).encode()
    with pytest.raises(InputError, match=f"held.csv, line 3, column '{column}': 1e.149 is too far .* for float32"):
        prepared("t.csv", training, test="held.csv")


def test_uuids_and_long_doubles_are_read():
    names = [uuid.UUID(int=2**128 - 1), uuid.UUID(int=1)]
    labels = pa.array([name.bytes for name in names] * (ROWS // 2), pa.uuid())
    assert prepared("t.parquet", as_parquet(a=range(ROWS), label=labels)).classes == sorted(map(str, names))
    assert prepared("t.npz", saved(np.savez, x=X, y=Y.astype(np.longdouble))).classes == [0, 1]


def test_a_tsv_file_with_two_readings_gets_a_warning(caplog):
    caplog.set_level("WARNING", "fedsim")
    assert table_of('first\tsecond\n"a\t1\nb"\t2\n').texts("first") == ['"a', 'b"']
    assert "quotation marks could enclose tabs or line ends" in caplog.text
