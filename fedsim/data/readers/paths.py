"""Choosing the reader for a file, a folder or a pattern."""

import glob
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedsim.data.readers import arrays, images, records
from fedsim.data.readers.content import stem_of, suffix_of
from fedsim.data.readers.delimited import read_delimited
from fedsim.data.readers.files import files_in, has_suffix, list_files
from fedsim.data.readers.objects import TEST_NAMES, like_training, read_object
from fedsim.data.sheet import Reading, Sheet, Source
from fedsim.errors import InputError, import_optional

Reader = Callable[[Path, Reading], Sheet]
_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".data", ".dat", ".tab"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), records.read_excel),
    **dict.fromkeys((".jsonl", ".ndjson"), records.read_json),
    ".parquet": records.read_parquet,
    ".npz": arrays.read_npz,
}
# A folder's notes and settings have these suffixes too, so such a file is read only when it is asked for.
_ON_REQUEST: dict[str, Reader] = {".txt": read_delimited, ".test": read_delimited, ".json": records.read_json}
_ON_REQUEST |= {".npy": arrays.read_npy}


def matches(path: Path) -> list[Path]:
    """What a path or a pattern stands for. Only the part that does not exist is a pattern."""
    if os.path.exists(path):
        return [path]
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    return sorted(folder / name for name in glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True))


def read_path(path: Path, reading: Reading) -> Source:
    if path.is_dir():
        return _read_folder(path, reading)
    found = matches(path)
    if listed := [match for match in found if has_suffix(match, reading.files) and match.is_file()]:
        return Source([list_files(Path(os.path.commonpath([match.parent for match in listed])), listed)])
    if any(map(arrays.is_npy_inputs, found)):  # the other arrays are their columns
        found = [match for match in found if match.suffix.lower() != ".npy" or arrays.is_npy_inputs(match)]
    return Source([sheet for match in found for sheet in _read_entry(match, reading)])


def _reader_for(path: Path) -> Reader | None:
    if arrays.is_npy_inputs(path):
        return arrays.read_npy
    return arrays.read_idx if arrays.is_idx_images(path) else _READERS.get(suffix_of(path))


def _read_entry(path: Path, reading: Reading) -> list[Sheet]:
    if path.is_dir():
        return _read_folder(path, reading).sheets
    if path.suffix.lower() in images.SUFFIXES:
        return [images.read_images(path.parent, [path], reading)]
    reader = _reader_for(path) or _ON_REQUEST.get(suffix_of(path))
    if reader is None:
        known = ", ".join([*_READERS, *_ON_REQUEST, *reading.files])
        raise InputError(f"{path}: there is no reader for its suffix. Save it as one of {known}.")
    return [replace(reader(path, reading), folder=path.parent)]


def _read_folder(folder: Path, reading: Reading) -> Source:
    if any((folder / name).is_file() for name in ("dataset_dict.json", "dataset_info.json")):
        try:
            stored = import_optional("datasets", str(folder)).load_from_disk(str(folder))
        except (OSError, ValueError) as error:
            raise InputError(f"{folder}: not a whole Hugging Face data set ({error}). Save it again.") from None
        return read_object(stored, str(folder), reading)
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}. Check its permissions.") from None
    files = [path for path in entries if path.is_file() and _reader_for(path)]
    splits = {_split_name(path): path for path in [*filter(Path.is_dir, entries), *files]}
    if "train" in splits:
        training = _read_entry(splits["train"], reading)
        test = next((splits[name] for name in TEST_NAMES if name in splits), None)
        return Source(training, _read_entry(test, like_training(reading, training)) if test else [])
    if listed := files_in(folder, reading.files):
        return Source([list_files(folder, listed)])
    pictures = images.image_files(folder)
    if len(pictures) > len(files):
        return Source([images.read_images(folder, pictures, reading)])
    columns = [path for path in entries if path.suffix.lower() == ".npy" and path.is_file()]
    if columns and reading.as_written and not files:
        return Source([arrays.read_columns(folder, columns)])
    if not files:
        wanted = f"{' or '.join(reading.files)} files" if reading.files else "tables, .npz files or images"
        raise InputError(f"{folder}: it holds no {wanted}. Name a data file, or a pattern.")
    return Source([sheet for path in files for sheet in _read_entry(path, reading)])


def _split_name(path: Path) -> str:
    if arrays.is_npy_inputs(path):
        return arrays.npy_name(path).lower()
    return (path.name.partition("-images")[0] if arrays.is_idx_images(path) else stem_of(path)).lower()
