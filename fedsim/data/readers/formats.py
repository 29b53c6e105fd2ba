"""Choosing the reader for one file of rows, and reading a large table a block at a time."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from fedsim.common.errors import InputError, import_optional
from fedsim.data.readers import arrays, delimited, leaf, parquet_file, records, statistical
from fedsim.data.readers.content import stem_of, suffix_of
from fedsim.data.readers.delimited import read_delimited
from fedsim.data.readers.objects import read_object
from fedsim.data.sheet import Reading, Sheet, Source

Reader = Callable[[Path, Reading], Sheet | Source]
_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".data", ".dat", ".tab", ".txt", ".test"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), records.read_excel),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_json),
    **statistical.READERS,
    ".parquet": parquet_file.read_parquet,
    ".npz": arrays.read_npz,
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?$")
"""How the Hugging Face hub numbers the files of a split."""


def reader_for(path: Path) -> Reader | None:
    if arrays.is_npy_inputs(path):
        return arrays.read_npy
    if leaf.is_leaf(path):
        return leaf.read_leaf
    return arrays.read_idx if arrays.is_idx_images(path) else _READERS.get(suffix_of(path))


def read_file(path: Path, reading: Reading) -> Source:
    """The folder of a stored Hugging Face data set counts as a file."""
    if path.is_dir():
        return _read_stored_set(path, reading)
    reader = reader_for(path) or (arrays.read_npy if path.suffix.lower() == ".npy" else None)
    if reader is None:
        known = ", ".join([*_READERS, ".npy", *reading.files])
        raise InputError(f"{path}: there is no reader for its suffix. Save it as one of {known}.")
    found = reader(path, reading)
    return (Source([found]) if isinstance(found, Sheet) else found).changed(folder=path.parent)


def _read_stored_set(folder: Path, reading: Reading) -> Source:
    try:
        stored = import_optional("datasets", str(folder)).load_from_disk(str(folder))
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: not a whole Hugging Face data set ({error}). Save it again.") from None
    return read_object(stored, str(folder), reading).changed(site=folder.name)


def own_name(path: Path) -> str:
    """A file's name without its format: `train` for train.csv.gz, x_train.npy and train-00000-of-00002.parquet."""
    if arrays.is_npy_inputs(path):
        return arrays.npy_name(path)
    return path.name.partition("-images")[0] if arrays.is_idx_images(path) else without_shard(stem_of(path))


def without_shard(stem: str) -> str:
    return _SHARD.sub("", stem)


_SMALL_BYTES = 1024**2
_IN_BLOCKS = {
    delimited.read_delimited: delimited.delimited_blocks,
    parquet_file.read_parquet: parquet_file.parquet_blocks,
    records.read_json: records.json_blocks,
}


def read_blocks(path: Path, reading: Reading) -> Iterator[Sheet] | None:
    """None for what is read whole: a small file, a folder, or a format that allows nothing else."""
    if not os.path.isfile(path) or path.stat().st_size <= _SMALL_BYTES:
        return None
    blocks = next((blocks for whole, blocks in _IN_BLOCKS.items() if whole is reader_for(path)), None)
    return blocks and (replace(sheet, folder=path.parent) for sheet in blocks(path, reading))
