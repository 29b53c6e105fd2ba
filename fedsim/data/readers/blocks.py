"""Reading a large table a block of rows at a time, so that memory does not grow with the file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedsim.data.readers import delimited, records
from fedsim.data.readers.formats import reader_for
from fedsim.data.sheet import Reading, Sheet

_SMALL_BYTES = 1024**2
_IN_BLOCKS = {
    delimited.read_delimited: delimited.delimited_blocks,
    records.read_parquet: records.parquet_blocks,
    records.read_json: records.json_blocks,
}


def read_blocks(path: Path, reading: Reading) -> Iterator[Sheet] | None:
    """None for what is read whole: a small file, a folder, or a format that allows nothing else."""
    if not os.path.isfile(path) or path.stat().st_size <= _SMALL_BYTES:
        return None
    blocks = next((blocks for whole, blocks in _IN_BLOCKS.items() if whole is reader_for(path)), None)
    return blocks and (replace(sheet, folder=path.parent) for sheet in blocks(path, reading))
