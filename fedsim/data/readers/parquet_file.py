"""Parquet files. Their size is found out before they are built, and a row group is never needed whole."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedsim.common.errors import InputError
from fedsim.data import sheet
from fedsim.data.readers.content import check_expansion, check_ratio, stem_of
from fedsim.data.readers.input_column import Batch, Stream, find_input_column, is_beside_inputs, read_inputs
from fedsim.data.readers.records import AS_CSV
from fedsim.data.sheet import Reading, Sheet, make_sheet

_STREAMING = {"buffer_size": 2**20, "pre_buffer": False}
"""Otherwise Arrow reads all of a row group's column before it gives the first row."""
_MOST_INPUTS_AT_ONCE, _ROWS_EXAMINED = 256, 8
_ROW_BYTES = 64
"""The bytes for a row's label, site and split, which outweigh the cells of a narrow table."""
_VALUE_BYTES = 4
"""What the smallest value takes once it is an input."""


def read_parquet(path: Path, reading: Reading) -> Sheet:
    with _opened(path) as file:
        if field := _input_column(path, file, reading):
            return _with_inputs(path, file, field, reading)
        _check_size(path, file.metadata)
        return _table_sheet(path, _columns(file), file.metadata.num_rows)


def parquet_blocks(path: Path, reading: Reading) -> Iterator[Sheet]:
    with _opened(path) as file:
        if field := _input_column(path, file, reading):
            yield _with_inputs(path, file, field, reading)
            return
        _check_size(path, file.metadata)
        above, cells_a_block = 0, sheet.BLOCK_BYTES // 8
        for batch in file.iter_batches(min(sheet.BLOCK_ROWS, cells_a_block // file.metadata.num_columns + 1)):
            columns = zip(batch.column_names, batch.columns, strict=True)
            yield _table_sheet(path, columns, len(batch), is_block=True, place=partial(_place, above=above))
            above += len(batch)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, **_STREAMING) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: not a whole, readable Parquet file ({error}). Save it again.") from None
    pa.default_memory_pool().release_unused()


def _place(row: int, above: int = 0) -> str:
    return f"row {above + row + 1}"


def _is_index(name: str) -> bool:
    """pandas's own."""
    return name.startswith("__index_level_")


def _columns(file: Any) -> Iterator[tuple[str, Any]]:
    """One at a time, so that only one is held both as it is stored and as it is used."""
    for name in dict.fromkeys(file.schema_arrow.names):
        table = file.read([name], use_threads=False)
        yield from (pair for pair in zip(table.column_names, table.columns, strict=True) if pair[0] == name)


def _table_sheet(path: Path, columns: Iterable[tuple[str, Any]], rows: int, **more: Any) -> Sheet:
    kept = ((name, _validated(values)) for name, values in columns if not _is_index(name))
    return make_sheet(str(path), stem_of(path), kept, rows, **more)


def _validated(values: Any) -> Any:
    values.validate(full=True)  # reading does not test that text is UTF-8
    return values


def _input_column(path: Path, file: Any, reading: Reading) -> pa.Field | None:
    """A method that reads the rows as written opens their images itself."""
    if reading.as_written or not file.metadata.num_rows:
        return None

    def first(name: str) -> Any:
        return next(file.iter_batches(_ROWS_EXAMINED, columns=[name]))[name]

    return find_input_column(str(path), file.schema_arrow, _features(file.schema_arrow), first, reading)


def _with_inputs(path: Path, file: Any, field: pa.Field, reading: Reading) -> Sheet:
    metadata, schema = file.metadata, file.schema_arrow
    beside = [own.name for own in schema if own != field and is_beside_inputs(own, reading) and not _is_index(own.name)]
    _check_size(path, metadata, unread=set(schema.names).difference(beside))
    stored = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    at_once = min(sheet.BLOCK_BYTES * metadata.num_rows // max(stored, 1) + 1, _MOST_INPUTS_AT_ONCE)

    def batches() -> Iterator[Batch]:
        unpacked = 0
        for rows in file.iter_batches(at_once, columns=[field.name, *beside], use_threads=False):
            unpacked += rows.nbytes
            check_ratio(path, unpacked, "If the file is valid, save it with no compression and no dictionary.")
            yield Batch(_validated(rows))

    stream = Stream(str(path), stem_of(path), _place, batches(), _features(schema), path.parent)
    return read_inputs(stream, field, reading)


def _features(schema: pa.Schema) -> dict[str, Any]:
    """Hugging Face notes in the file what the numbers of its classes stand for."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _check_size(path: Path, metadata: Any, unread: Collection[str] = ()) -> None:
    """A value that repeats takes no room in the file. The `unread` columns are never in memory together."""
    from pyarrow import parquet

    size, coded, prefixed = metadata.num_rows * _ROW_BYTES, set(), set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for number, chunk in enumerate(map(group.column, range(group.num_columns))):
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in unread):
                continue
            width = max(_VALUE_BYTES, metadata.schema.column(number).length)
            size += max(chunk.num_values * width, chunk.total_uncompressed_size)
            if chunk.physical_type == "BYTE_ARRAY" and "DELTA_BYTE_ARRAY" in chunk.encodings:
                prefixed.add(chunk.path_in_schema)
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                coded.add(chunk.path_in_schema)
    check_expansion(path, size, AS_CSV)
    with parquet.ParquetFile(path, read_dictionary=sorted(coded - prefixed), **_STREAMING) as file:
        # Text that is stored as what it adds to the text before it has no cheap form, so it comes in small batches.
        for names, rows in ((coded - prefixed, 1024**2), (prefixed, 64)):
            for group in range(metadata.num_row_groups) if names else []:
                for batch in file.iter_batches(rows, [group], sorted(names)):
                    size += sum(map(_text_bytes, batch.columns))
                    check_expansion(path, size, AS_CSV)


def _text_bytes(values: Any) -> int:
    """The length of all the text in a column, with each repeat written out."""
    if isinstance(values, pa.ExtensionArray):
        return _text_bytes(values.storage)
    if pa.types.is_dictionary(values.type):
        return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_text_bytes, values.flatten()))
    return _text_bytes(values.values) if pa.types.is_nested(values.type) else int(values.nbytes)
