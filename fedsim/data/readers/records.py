"""Tables whose cells have types: Excel and JSON Lines. Their size is found out before they are built."""

import io
import json
import logging
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fedsim.common.errors import InputError, suggest
from fedsim.data import sheet
from fedsim.data.quantities import plain_float
from fedsim.data.readers import header
from fedsim.data.readers.content import check_expansion, read_utf8, stem_of, utf8_blocks
from fedsim.data.sheet import Reading, Sheet, make_sheet
from fedsim.data.spelling import name_key

logger = logging.getLogger("fedsim")

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def column_of(values: Sequence[Any], reading: Reading) -> pa.Array:
    """Python values as one column. Mixed types become text, which is then read as a CSV's would be."""
    values = [None if isinstance(value, str) and not value else value for value in values]
    types = {type(value) for value in values} - {type(None)}
    # Beside dates, Arrow takes a number for the days since 1970, which only format 1 accepted.
    floats = (value for value in values if type(value) is float)
    if float in types and (reading.as_format_1 or types <= {int, float} or all(map(math.isnan, floats))):
        types.remove(float)
    # Arrow would give every object the keys of all the others, and make 1 into 1.0 beside a float.
    if len(types) <= 1 and not (reading.as_written and types & {list, dict}):
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            pass
    if not (reading.as_written or reading.as_format_1):
        values = [plain_float(value) if isinstance(value, float) else value for value in values]
    return pa.array([None if value is None else _as_text(value) for value in values], pa.large_string())


def _as_text(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, default=str, skipkeys=True, ensure_ascii=False) if is_nested else str(value)


def read_excel(path: Path, reading: Reading) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        check_workbook(path)
        book = CalamineWorkbook.from_path(path)
        if reading.sheet is not None and reading.sheet not in book.sheet_names:
            raise InputError(f"{path}: it has no sheet {reading.sheet!r}. {suggest(reading.sheet, book.sheet_names)}")
        titles = book.sheet_names if reading.sheet is None else [reading.sheet]
        pages = {title: page for title in titles if (page := book.get_sheet_by_name(title)).height}
        check_cells(path, sum(page.height * page.width for page in pages.values()))
        tops = {
            title: [list(map(str, row)) for row in page.to_python(nrows=header.ROWS_EXAMINED)]
            for title, page in pages.items()
        }
        hidden = {page.name for page in book.sheets_metadata if page.visible != SheetVisibleEnum.Visible}
        title = _choose_sheet(path, tops, hidden, reading)
        grid = pages[title].to_python()
    except (CalamineError, OSError, ValueError, OverflowError, *_ZIP_ERRORS) as error:
        raise InputError(f"{path}: not a whole, readable workbook ({error}). Save it again.") from None
    origin = f"{path}, sheet {title!r}"
    names, skipped = header.find_header(tops[title], reading, origin)
    top, left = pages[title].start or (0, 0)
    _fill_merged(grid, pages[title].merged_cell_ranges or [], top, left, skipped)
    rows, above = grid[skipped:], top + skipped
    columns = ((name, column_of([row[number] for row in rows], reading)) for number, name in enumerate(names))
    return make_sheet(origin, stem_of(path), columns, len(rows), place=lambda row: f"row {above + row + 1}")


def _choose_sheet(path: Path, tops: dict[str, list[list[str]]], hidden: set[str], reading: Reading) -> str:
    """The one sheet that holds the data, from each sheet's first rows. A hidden one counts only if no other does."""
    if not tops:
        raise InputError(f"{path}: it is empty. Save it again with its rows.")
    headers = {title: header.row_naming(top, reading.wanted) for title, top in tops.items()}
    titles = [title for title, row in headers.items() if row is not None] or list(tops)
    titles = [title for title in titles if title not in hidden] or titles
    if (row := headers[titles[0]]) is not None:
        # A site that calls the label something else still has most of the other columns.
        keys = {name_key(name) for name in tops[titles[0]][row] if name.strip()}
        titles += [
            title
            for title, top in tops.items()
            if title not in {*titles, *hidden}
            and any(2 * len(keys.intersection(map(name_key, cells))) > len(keys) for cells in top)
        ]
    if len(titles) > 1:
        raise InputError(
            f"{path}: the sheets {titles} could each be the data. Name one in data.sheet. If each is a site, save "
            "each as a file in one folder, and name that folder in data.source."
        )
    if others := [title for title in tops if title != titles[0]]:
        logger.info(
            "%s: the data is the sheet %r, and %s are skipped. data.sheet names another.", path, *titles, others
        )
    return titles[0]


def _fill_merged(grid: list[list[Any]], ranges: list[Any], top: int, left: int, skipped: int) -> None:
    """A cell that is merged downwards holds for each of its rows. The grid starts at the cell (top, left)."""
    for (first, column), (last, _) in ranges:
        first, last, column = first - top, last - top, column - left
        if skipped <= first < len(grid) and 0 <= column < len(grid[first]):
            for row in grid[first + 1 : last + 1]:
                if any(cell != "" for cell in row):  # a blank row between two others stays blank
                    row[column] = grid[first][column]


def read_json(path: Path, reading: Reading) -> Sheet:
    """An object on each line, or one list of objects."""
    return read_records(_json_records(read_utf8(path, reading.encoding), path), str(path), stem_of(path), reading)


def json_blocks(path: Path, reading: Reading) -> Iterator[Sheet]:
    """A list of objects is one value, and so one block. An object may lack keys that earlier ones have."""
    names: dict[str, None] = {}
    for content, above in utf8_blocks(path, reading.encoding):
        if not above and content.lstrip().startswith(b"["):
            yield read_json(path, reading)
            return
        records = _json_records(content, path, above)
        block = read_records(records, str(path), stem_of(path), reading, names)
        names |= dict.fromkeys(name for record in records.values() for name in record)
        yield block


def _json_records(content: bytes, path: Path, lines_above: int = 0) -> dict[str, Any]:
    text = content.decode()
    if not lines_above and text.lstrip().startswith("["):
        records = {f"item {number}": item for number, item in enumerate(_parse_json(text, path, 1), start=1)}
    else:
        lines = enumerate(io.StringIO(text, newline=None), start=lines_above + 1)
        records = {f"line {number}": _parse_json(line.strip(), path, number) for number, line in lines if line.strip()}
    if _SURROGATE.search(text):
        refuse_half_characters(records, path)
    return records


def refuse_half_characters(records: dict[str, Any], path: Path) -> None:
    """JSON writes an emoji as two escapes, and a text that was cut to a length may keep only one."""
    for place, record in records.items():
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = json.dumps(error.object[error.start])
            raise InputError(f"{path}, {place}: the escape {half} is half of a character. Remove it.") from None


def read_records(
    records: dict[str, Any], origin: str, site: str, reading: Reading, earlier: Collection[str] = ()
) -> Sheet:
    """A dict for each row, by what a message calls its place. `earlier` has the keys of a file's blocks above."""
    for place, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f'{origin}, {place}: not an object. Write each row as one, such as {{"age": 5}}.')
    places, names = list(records), dict.fromkeys(name for record in (earlier, *records.values()) for name in record)
    if len(names) > sheet.MAX_COLUMNS:  # at once, because each column takes a pass over the rows
        raise sheet.too_wide(origin)
    columns = ((name, column_of([row.get(name) for row in records.values()], reading)) for name in names)
    return make_sheet(origin, site, columns, len(records), is_block=bool(earlier), place=places.__getitem__)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        raise InputError(f"{path}, line {line}: not valid JSON ({cause}). Put one whole object on each line.") from None


AS_CSV = "If the file is valid, save it as CSV."
_WORKBOOK_CELL_BYTES = 32
"""The library holds each sheet as a full rectangle, in which an empty cell takes this too."""
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\b[^<>]*? r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>(?!</)')
_SHARED_CELL = re.compile(rb' t="s"[^<>]*><(?:\w+:)?v>(\d{1,9})<')
_SHARED_TEXT_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")


def check_workbook(path: Path) -> None:
    """Measure the archive and, in Excel's own format, each sheet's rectangle and its uses of shared text."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(member.file_size for member in archive.infolist()), AS_CSV)
        shared = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
        lengths = dict(enumerate(map(len, _SHARED_TEXT_END.split(archive.read(shared[0]))))) if shared else {}
        text = cells = 0
        for name in archive.namelist():
            if not re.search(r"worksheets/[^/]+\.xml$", name):
                continue
            columns, last_row = {b"A"}, 0
            with archive.open(name) as file:
                for block in _blocks(file):
                    filled = _FILLED_CELL.findall(block)
                    columns.update(column for column, _ in filled)
                    last_row = max(last_row, int(filled[-1][1]) if filled else 0)
                    uses = Counter(_SHARED_CELL.findall(block))
                    text += sum(lengths.get(int(number), 0) * count for number, count in uses.items())
                    check_expansion(path, text, AS_CSV)
            last_column = max(columns, key=_column_number)
            cells += last_row * _column_number(last_column)
            check_cells(path, cells, f"A sheet reaches to column {last_column.decode()} and row {last_row}. ")


def check_cells(path: Path, cells: int, place: str = "") -> None:
    """`cells` counts the empty cells between the filled ones too."""
    fix = f"{place}Delete any stray cell far from the table, or save the table as CSV."
    check_expansion(path, cells * _WORKBOOK_CELL_BYTES, fix)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """A sheet's XML in pieces that end with a row. A parser would take several times as long as reading the sheet."""
    rest = b""
    while block := file.read(4 * 1024**2):
        rows, end, rest = (rest + block).rpartition(b"row>")
        yield rows + end


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**index for index, letter in enumerate(reversed(letters)))
