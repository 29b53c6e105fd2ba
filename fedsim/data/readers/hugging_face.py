"""One split of a Hugging Face data set. Its images stay in the Arrow files that the library has mapped."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from fedsim.data import mapping
from fedsim.data.readers.input_column import Batch, Stream, find_input_column, read_inputs, with_class_names
from fedsim.data.sheet import Reading, Sheet, make_sheet

_ROWS_AT_ONCE, _ROWS_EXAMINED = 64, 8


def read_dataset(dataset: Any, origin: str, reading: Reading) -> Sheet:
    rows, features = dataset.with_format("arrow"), dataset.features.to_dict()
    first = rows[:_ROWS_EXAMINED]
    if len(first) and (field := find_input_column(origin, first.schema, features, first.column, reading)):
        return read_inputs(Stream(origin, "data", "index {}".format, _batches(rows), features), field, reading)
    table = rows[:]
    columns = ((name, with_class_names(table[name], feature)) for name, feature in features.items())
    return make_sheet(origin, "data", columns, len(table))


def _batches(dataset: Any) -> Iterator[Batch]:
    """The library's own mapping keeps every page that has been read, so the files are mapped anew."""
    if not (paths := _exact_files(dataset)):
        for table in dataset.iter(_ROWS_AT_ONCE):
            yield from map(Batch, table.combine_chunks().to_batches())
    for path in paths:
        with open(path, "rb") as opened:
            file = mapping.map_file(opened)
        yield from (Batch(rows, file) for rows in pa.ipc.open_stream(pa.py_buffer(file)))


def _exact_files(dataset: Any) -> list[str]:
    """The files that hold just its rows and columns, in order. None do after a step such as `shuffle` or `cast`."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])
    is_exact = dataset._indices is None and all(
        not beside and hasattr(table, "path") and all(step[0] == "replace_schema_metadata" for step in table.replays)
        for table, *beside in blocks
    )
    return [table.path for (table,) in blocks] if is_exact else []
