"""Tables whose cells have types: Excel, Parquet and JSON Lines."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedsim.data import sheet
from fedsim.data.readers import header
from fedsim.data.readers.content import read_utf8, stem_of
from fedsim.data.sheet import Reading, Sheet, make_sheet
from fedsim.errors import InputError, suggest

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def column_of(values: Sequence[Any], as_written: bool = False) -> pa.Array:
    """Python values as one column. Mixed types become text, which is then read as a CSV's would be."""
    values = [None if isinstance(value, str) and not value else value for value in values]
    types = {type(value) for value in values} - {type(None), float}
    # Arrow would give every object the keys of all the others, and make 1 into 1.0 beside a float.
    if len(types) <= 1 and not (as_written and types & {list, dict}):
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            pass
    return pa.array([None if value is None else _as_text(value) for value in values], pa.large_string())


def _as_text(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, default=str, skipkeys=True, ensure_ascii=False) if is_nested else str(value)


def read_excel(path: Path, reading: Reading) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > sheet.MAX_BYTES:
                    raise sheet.too_large(path)
        book = CalamineWorkbook.from_path(path)
        if reading.sheet is not None and reading.sheet not in book.sheet_names:
            raise InputError(f"{path}: it has no sheet {reading.sheet!r}. {suggest(reading.sheet, book.sheet_names)}")
        titles = book.sheet_names if reading.sheet is None else [reading.sheet]
        pages = {title: book.get_sheet_by_name(title) for title in titles}
        tables = {title: page.to_python() for title, page in pages.items() if page.height}
    except (CalamineError, OSError, ValueError, OverflowError, NotImplementedError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a whole, readable workbook ({error}). Save it again.") from None
    tops = {title: [list(map(str, row)) for row in rows[: header.ROWS_EXAMINED]] for title, rows in tables.items()}
    titles = [title for title, top in tops.items() if header.row_naming(top, reading.wanted) is not None] or list(tops)
    if len(titles) != 1:
        problem = f"the sheets {titles} could each be the data. Name one in data.sheet" if titles else "it is empty"
        raise InputError(f"{path}: {problem}.")
    (title,) = titles
    origin = f"{path}, sheet {title!r}"
    names, skipped = header.find_header(tops[title], reading, origin)
    rows, above = tables[title][skipped:], (pages[title].start or (0, 0))[0] + skipped
    columns = ((name, column_of([row[number] for row in rows])) for number, name in enumerate(names))
    return make_sheet(origin, stem_of(path), columns, len(rows), place=lambda row: f"row {above + row + 1}")


def read_parquet(path: Path, reading: Reading) -> Sheet:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # A value that repeats takes no room in the file, and at least a byte in memory.
            cells = file.metadata.num_rows * file.metadata.num_columns
            if max(cells, sum(group.total_byte_size for group in groups)) > sheet.MAX_BYTES:
                raise sheet.too_large(path)
            table = file.read()
        table.validate(full=True)  # reading does not test that text is UTF-8
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: not a whole, readable Parquet file ({error}). Save it again.") from None
    columns = zip(table.column_names, table.columns, strict=True)
    kept = [(name, values) for name, values in columns if not name.startswith("__index_level_")]  # pandas's own
    return make_sheet(str(path), stem_of(path), kept, len(table))


def read_json(path: Path, reading: Reading) -> Sheet:
    """An object on each line, or one list of objects."""
    text = read_utf8(path, reading.encoding).decode()
    if text.lstrip().startswith("["):
        records = {f"item {number}": item for number, item in enumerate(_parse_json(text, path, 1), start=1)}
    else:
        lines = enumerate(io.StringIO(text, newline=None), start=1)
        records = {f"line {number}": _parse_json(line.strip(), path, number) for number, line in lines if line.strip()}
    if _SURROGATE.search(text):
        _refuse_half_characters(records, path)
    return read_records(records, str(path), stem_of(path), reading)


def _refuse_half_characters(records: dict[str, Any], path: Path) -> None:
    """JSON writes an emoji as two escapes, and a text that was cut to a length may keep only one."""
    for place, record in records.items():
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = json.dumps(error.object[error.start])
            raise InputError(f"{path}, {place}: the escape {half} is half of a character. Remove it.") from None


def read_records(records: dict[str, Any], origin: str, site: str, reading: Reading) -> Sheet:
    """A dict for each row, by what a message calls its place."""
    for place, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f'{origin}, {place}: not an object. Write each row as one, such as {{"age": 5}}.')
    places, names = list(records), dict.fromkeys(name for record in records.values() for name in record)
    if len(names) > sheet.MAX_COLUMNS:  # at once, because each column takes a pass over the rows
        raise sheet.too_wide(origin)
    columns = ((name, column_of([row.get(name) for row in records.values()], reading.as_written)) for name in names)
    return make_sheet(origin, site, columns, len(records), place=places.__getitem__)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        raise InputError(f"{path}, line {line}: not valid JSON ({cause}). Put one whole object on each line.") from None
