"""Arrays of inputs with their labels: `.npz` and `.npy` files, IDX files, and arrays in memory."""

import glob
import logging
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.data import mapping, sheet
from fedsim.data.conventions import PERSON_ID, is_named
from fedsim.data.lazy import LazyArray
from fedsim.data.readers.content import check_expansion, read_bytes
from fedsim.data.readers.splits import SPLITS, TRAIN, read_splits
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet, Source, make_sheet
from fedsim.data.spelling import name_key

logger = logging.getLogger("fedsim")

Members = dict[str, zipfile.ZipInfo]
_USUAL_ARRAYS = {"images": "x", "labels": ARRAY_LABEL, "label": ARRAY_LABEL}
_SAVE = "Save it with numpy.savez(path, x=inputs, y=labels)."
_UNCOMPRESSED = "If the file is valid, save it with numpy.savez, which does not compress, so that x stays on disk."
_SAVE_APART = "Save it with numpy.save: the inputs as x.npy, and the labels beside them as y.npy."
_X = re.compile(r"(?<![^\W_])x(?![^\W_])", re.IGNORECASE)
_BAD_HEADER = TokenError, SyntaxError, TypeError, OverflowError
_DAMAGE = OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, *_BAD_HEADER
_ZIP_LENGTHS = 26
"""Where a member's header has the lengths of its name and its extra field, which its content follows."""
_LARGEST = float(np.finfo(np.float32).max)
_CHANNELS = (1, 3, 4)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_npz(path: Path, reading: Reading) -> Source:
    with _reading(path, ".npz", _SAVE), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        splits = _by_split(members)
        if "x" not in members and "x" in splits.get(TRAIN, ()):

            def read(split: str, reading: Reading) -> list[Sheet]:
                return [_read_members(path, f"{path}, {split}", archive, splits[split], reading)]

            return read_splits(splits, read, reading)
        if "x" not in members and reading.as_written:
            check_expansion(path, sum(member.file_size for member in members.values()), _UNCOMPRESSED)
            return Source([_table_of(path, {name: _member(archive, member) for name, member in members.items()})])
        if unread := [member.filename.removesuffix(".npy") for own in splits.values() for member in own.values()]:
            logger.info(
                "%s: these arrays are not read, because splits need an x_train and no plain x: %s.",
                path,
                ", ".join(unread),
            )
        return Source([_read_members(path, str(path), archive, members, reading)])


def _by_split(members: Members) -> dict[str, Members]:
    """Keras's x_train and MedMNIST's train_images are both the `x` of the split `train`."""
    splits: dict[str, Members] = {}
    for name, member in members.items():
        for split, column in (name.lower().partition("_")[::2], name.lower().rpartition("_")[::-2]):
            if split in SPLITS and column:
                splits.setdefault(SPLITS[split], {})[_USUAL_ARRAYS.get(column, column)] = member
    return splits


def _read_members(path: Path, origin: str, archive: zipfile.ZipFile, members: Members, reading: Reading) -> Sheet:
    if "x" not in members:
        raise InputError(f"{origin}: it holds {sorted(members)[:10]}, but must hold 'x' and 'y'. {_SAVE}")
    used = {name: member for name, member in members.items() if name == "x" or _is_wanted(name, reading)}
    is_mapped = used["x"].compress_type == zipfile.ZIP_STORED and used["x"].file_size > mapping.LARGE
    mapped = used.pop("x") if is_mapped else None
    check_expansion(path, sum(member.file_size for member in used.values()), _UNCOMPRESSED)
    arrays = {"x": _mapped_member(path, archive, mapped)} if mapped else {}
    arrays |= {name: _member(archive, member) for name, member in used.items()}
    return array_sheet(origin, path.stem, arrays.pop("x"), arrays, reading.is_raw)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_columns(folder: Path, files: Sequence[Path]) -> Sheet:
    """A table with a column from each `.npy` file."""
    if sum(file.stat().st_size for file in files) > sheet.MAX_BYTES:
        raise sheet.too_large(folder)
    arrays = {}
    for file in files:
        with _reading(file, ".npy", "Save it with numpy.save."):
            arrays[file.stem] = _mapped(file, 0, file.stat().st_size)
    return _table_of(folder, arrays)


def _table_of(path: Path, arrays: Mapping[str, NDArray[Any]]) -> Sheet:
    """A matrix becomes a column whose cells are its rows."""
    columns: dict[str, pa.Array] = {}
    rows = 0
    for name, values in arrays.items():
        is_matrix = values.ndim == 2 and values.shape[1] > 1
        if values.ndim not in (1, 2) or not values.size or (is_matrix and values.dtype.kind not in "biuf"):
            raise InputError(
                f"{path}: {name} holds {values.dtype.name} values in the shape {values.shape}. "
                "Give one value, or one vector of real numbers, for each row."
            )
        if columns and len(values) != rows:
            raise InputError(
                f"{path}: {name} has {len(values):,} rows, but {next(iter(columns))} has {rows:,}. "
                "Give every array the same rows, in one order."
            )
        rows = len(values)
        if is_matrix:
            flat = values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False).ravel()
            columns[name] = pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        else:
            columns[name] = _as_column(str(path), name, values, values)
    return make_sheet(str(path), path.stem, columns.items(), rows, place="index {}".format)


def _mapped_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as packed:
        while packed.read(2**22):  # at its end, zipfile tests the checksum
            pass
    with path.open("rb") as file:
        file.seek(member.header_offset + _ZIP_LENGTHS)
        start = sum(struct.unpack("<HH", file.read(4))) + file.tell()
    return _mapped(path, start, start + member.file_size)


def _mapped(path: Path, start: int, end: int) -> NDArray[Any]:
    """The array that these bytes of a file hold in numpy's format."""
    with path.open("rb") as file:
        file.seek(start)
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it needs allow_pickle")
        if (size := math.prod(shape) * dtype.itemsize) > end - file.tell():
            raise ValueError(f"its header promises {size:,} bytes of values, and it has {end - file.tell():,}")
        order: Any = "F" if is_fortran else "C"
        if size <= mapping.LARGE:
            return np.frombuffer(file.read(size), dtype).reshape(shape, order=order)
        return np.asarray(np.memmap(path, dtype, "r", file.tell(), shape, order))


def is_npy_inputs(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and _X.search(path.stem) is not None


def npy_name(path: Path) -> str:
    """What is left of its name without the x: `train` for x_train.npy, and the folder's name for x.npy."""
    return _X.sub("", path.stem, 1).strip("-_. ") or path.parent.name


def read_npy(path: Path, reading: Reading) -> Sheet:
    """Read a `.npy` file of inputs, such as x.npy. A large file is mapped, and not loaded.

    Each wanted column comes from the neighbouring file that has the column's name in place of the x, such as y.npy.

    Args:
        path: The file.
        reading: Which columns are wanted, and whether the inputs stay raw.

    Returns:
        A sheet whose `x` holds the array.
    """
    files = {"x": path} | {column: file for column, file in _beside(path).items() if _is_wanted(column, reading)}
    arrays = {}
    for name, file in files.items():
        with _reading(file, ".npy", _SAVE_APART):
            arrays[name] = _mapped(file, 0, file.stat().st_size)
    return array_sheet(str(path), npy_name(path), arrays.pop("x"), arrays, reading.is_raw)


def _beside(path: Path) -> dict[str, Path]:
    if not (found := _X.search(path.stem)):
        return {}
    before, after = path.stem[: found.start()], path.name[found.end() :]
    others = sorted(path.parent.glob(f"{glob.escape(before)}*{glob.escape(after)}"))
    return {other.name.removeprefix(before).removesuffix(after): other for other in others if other != path}


def _is_wanted(column: str, reading: Reading) -> bool:
    is_of_people = not reading.as_format_1 and is_named(column, PERSON_ID)
    return is_of_people or name_key(column) in (ARRAY_LABEL, *reading.wanted)


def companions(files: Sequence[Path], reading: Reading) -> tuple[set[Path], set[Path]]:
    """The files that hold the columns of these inputs: those that are read, and those that nothing asks for."""
    columns = [pair for path in files if is_npy_inputs(path) for pair in _beside(path).items()]
    used = {file for column, file in columns if _is_wanted(column, reading)}
    used |= {_idx_labels(path) for path in files if is_idx_images(path)}
    return used, {file for _, file in columns}.difference(used, files)


@contextmanager
def _reading(path: Path, form: str, fix: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path}: it holds Python objects, which are unsafe to load. Save x.astype(float) and y.astype(str)."
            ) from None
        raise InputError(f"{path}: not a whole, readable {form} file ({error}). {fix}") from None


def is_idx_images(path: Path) -> bool:
    return "images" in path.name and "idx" in path.name


def read_idx(path: Path, reading: Reading) -> Sheet:
    """Images, with the labels from the file beside them that has `labels` and `idx1` in its name."""
    labels = _idx_labels(path)
    columns = {ARRAY_LABEL: _idx_array(labels)} if labels.is_file() else {}
    return array_sheet(str(path), path.name.partition("images")[0].strip("-_. "), _idx_array(path), columns)


def _idx_labels(path: Path) -> Path:
    return path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1").replace("idx4", "idx1"))


def _idx_array(path: Path) -> NDArray[Any]:
    content = read_bytes(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES or len(content) < 4 + 4 * content[3]:
        raise InputError(f"{path}: it does not begin as an IDX file does. Copy or download it again.")
    dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
    shape = np.frombuffer(content[4:start], ">u4").tolist()
    if (size := start + math.prod(shape) * dtype.itemsize) != len(content):
        raise InputError(f"{path}: it has {len(content):,} bytes, but its header promises {size:,}. Copy it again.")
    with _reading(path, "IDX", "Copy it again."):
        return np.frombuffer(content, dtype, offset=start).reshape(shape)


def array_sheet(
    origin: str, site: str, x: NDArray[Any] | LazyArray, columns: Mapping[str, Any], is_raw: bool = False, **more: Any
) -> Sheet:
    """With `is_raw`, `x` keeps its shape. Otherwise images get their channels first."""
    shaped = x
    if not isinstance(x, LazyArray):
        _check_values(origin, x)
        shaped = x if is_raw else channels_first(x)
    numeric = {
        name: each for name, each in columns.items() if isinstance(each, np.ndarray) and each.dtype.kind in "biuf"
    }
    several = {name for name, each in numeric.items() if each.shape[1:] not in ((), (1,)) and len(each) == len(x)}
    named = [(name, _as_column(origin, name, values, x)) for name, values in columns.items() if name not in several]
    more.setdefault("place", "index {}".format)
    more["arrays"] = {name_key(name): each for name, each in numeric.items() if is_raw or name in several}
    more["is_reshaped"] = shaped is not x
    return make_sheet(origin, site, named, len(x), x=shaped, is_raw=is_raw, **more)


def _check_values(origin: str, x: NDArray[Any]) -> None:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{origin}: x holds {x.dtype.name} values. Convert them to real numbers.")
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{origin}: x has shape {x.shape}, so it holds no values. Put the rows on its first axis.")
    done = 0
    for block in mapping.blocks(x) if x.dtype.kind == "f" else ():
        if not -_LARGEST <= float(block.min()) <= float(block.max()) <= _LARGEST:
            usable = (np.abs(block.reshape(len(block), -1), dtype=np.float64) <= _LARGEST).all(axis=1)
            row = done + usable.argmin()
            raise InputError(f"{origin}: x[{row}] holds NaN or infinity. Fill it in, or remove that row.")
        done += len(block)


def as_array(values: Any) -> Any:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)


def _as_column(origin: str, name: str, values: Any, x: NDArray[Any] | LazyArray) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = np.asarray(values)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise InputError(
                f"{origin}: x has shape {x.shape}, but {name} has {values.shape}. Give both the same rows."
            )
        try:
            values = _as_arrow(values)
        except (TypeError, ValueError, SystemError):
            raise InputError(
                f"{origin}: {name} holds {values.dtype.name} values that are neither numbers nor valid text. "
                "Convert them to one of those."
            ) from None
    if len(values) != len(x):
        raise InputError(
            f"{origin}: x has shape {x.shape}, but {name} has {len(values)} values. Give one for each row."
        )
    return values


def _as_arrow(values: NDArray[Any]) -> pa.Array:
    if values.dtype.kind == "S":
        return pa.array(np.char.decode(values, "utf-8", "backslashreplace"))
    if values.dtype.kind not in "biuf":
        return pa.array(values.astype(str))
    # Arrow has no long double, and only this machine's order of bytes.
    return pa.array(values.astype(np.float64 if values.itemsize > 8 else values.dtype.newbyteorder("="), copy=False))


def channels_first(x: NDArray[Any]) -> NDArray[Any]:
    if x.ndim in (1, 3):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        return x.transpose(0, 3, 1, 2)
    return x
