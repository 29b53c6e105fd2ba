"""What a Parquet file or a workbook will take in memory, found out before a library builds it."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.readers.content import check_expansion

_AS_CSV = "If it is sound, save it as CSV."
_ROW_BYTES = 64
"""For a row's label, site and place in the splits, which outweigh the cells of a narrow table."""
_VALUE_BYTES = 4
"""What the smallest value takes once it is an input."""
_WORKBOOK_CELL_BYTES = 32
"""The library holds each sheet as a full rectangle, in which an empty cell takes this too."""
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\b[^<>]*? r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>(?!</)')
_SHARED_CELL = re.compile(rb' t="s"[^<>]*><(?:\w+:)?v>(\d{1,9})<')
_SHARED_TEXT_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")


def check_parquet(path: Path) -> None:
    """A value that repeats takes no room in the file."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    size, coded, prefixed = metadata.num_rows * _ROW_BYTES, set(), set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for number, chunk in enumerate(map(group.column, range(group.num_columns))):
            width = max(_VALUE_BYTES, metadata.schema.column(number).length)
            size += max(chunk.num_values * width, chunk.total_uncompressed_size)
            if chunk.physical_type == "BYTE_ARRAY" and "DELTA_BYTE_ARRAY" in chunk.encodings:
                prefixed.add(chunk.path_in_schema)
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                coded.add(chunk.path_in_schema)
    check_expansion(path, size, _AS_CSV)
    with parquet.ParquetFile(path, read_dictionary=sorted(coded - prefixed)) as file:
        # Text that is stored as what it adds to the text before it has no cheap form, so it comes in small batches.
        for names, rows in ((coded - prefixed, 1024**2), (prefixed, 64)):
            for group in range(metadata.num_row_groups) if names else []:
                for batch in file.iter_batches(rows, [group], sorted(names)):
                    size += sum(map(_text_bytes, batch.columns))
                    check_expansion(path, size, _AS_CSV)


def _text_bytes(values: Any) -> int:
    """The length of all the text in a column, with each repeat written out."""
    if isinstance(values, pa.ExtensionArray):
        return _text_bytes(values.storage)
    if pa.types.is_dictionary(values.type):
        return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_text_bytes, values.flatten()))
    return _text_bytes(values.values) if pa.types.is_nested(values.type) else int(values.nbytes)


def check_workbook(path: Path) -> None:
    """Measure the archive and, in Excel's own format, each sheet's rectangle and its uses of shared text."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(member.file_size for member in archive.infolist()), _AS_CSV)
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
                    check_expansion(path, text, _AS_CSV)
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
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
