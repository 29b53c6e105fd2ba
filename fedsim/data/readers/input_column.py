"""Arrow rows in which one column holds the inputs, as image files or as vectors. They are read a batch at a time."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.common.errors import InputError
from fedsim.data import mapping
from fedsim.data.cells import as_mask
from fedsim.data.indices import Indices
from fedsim.data.mapping import Array
from fedsim.data.readers import image_file
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.readers.decoded import Images, open_images
from fedsim.data.readers.encoded import ImageFiles
from fedsim.data.readers.images import FILE
from fedsim.data.sheet import Reading, Sheet
from fedsim.data.spelling import name_key
from fedsim.data.spool import Spool, spooling


class Batch(NamedTuple):
    rows: Any
    file: Array | None = None
    """The mapped file that the rows lie in. Images that are in none are spooled."""


class Stream(NamedTuple):
    origin: str
    site: str
    place: Callable[[int], str]
    batches: Iterable[Batch]
    features: Mapping[str, Any]
    """Hugging Face's description of the columns, as JSON."""
    folder: Path = Path()
    """Where an image's relative path starts."""


def find_input_column(
    origin: str, schema: pa.Schema, features: Mapping[str, Any], first: Callable[[str], Any], reading: Reading
) -> pa.Field | None:
    """Find the column of images or vectors, if any. `first` gives a column's first cells, which reveal images."""

    def holds_images(field: pa.Field) -> bool:
        if (declared := _kind_of(features.get(field.name))) not in (None, "Value") or reading.as_written:
            return declared == "Image"  # sound and video have the same struct
        return _is_file_struct(field.type) or (_is_binary(field.type) and any(map(_is_image, first(field.name))))

    allowed = [field for field in schema if reading.may_be_input(field.name)]
    found = list(filter(holds_images, allowed))
    if not found and reading.takes_vectors and not reading.as_written:
        found = [field for field in allowed if _holds_vectors(field.type)]
    if len(found) > 1:
        names = ", ".join(repr(field.name) for field in found)
        raise InputError(f"{origin}: the columns {names} could each be the input. Name one in data.keep.")
    return found[0] if found else None


def is_beside_inputs(field: pa.Field, reading: Reading) -> bool:
    """Whether to read another column. A mask or a second image would fill the memory, and could be no label."""
    is_bulky = pa.types.is_nested(_stored(field.type)) or _is_binary(field.type)
    return not is_bulky or name_key(field.name) in reading.wanted


def read_inputs(stream: Stream, field: pa.Field, reading: Reading) -> Sheet:
    """`field` is the column of the inputs. The stream has at least one row."""
    others: dict[str, list[pa.Array]] = {}

    def cells() -> Iterator[_Cells]:
        start = 0
        for rows, file in stream.batches:
            for other, values in zip(rows.schema, rows.columns, strict=True):
                if other.name != field.name and is_beside_inputs(other, reading):
                    others.setdefault(other.name, []).append(pa.concat_arrays([values]))  # a copy frees the batch
            if len(rows):
                yield _Cells(rows[field.name], file, start)
            start += len(rows)

    def where(row: int) -> str:
        return f"{origin}, {place(row)}, column {field.name!r}"

    origin, place = stream.origin, stream.place  # `where` outlives the stream, and may be pickled
    x: Array | Images
    with spooling(origin) as spool:
        if _holds_vectors(field.type):
            x, depth, paths = _vectors(cells(), spool, where), None, None
        else:
            files, paths = _image_files(cells(), spool, where, stream.folder)
            (x,), depth = open_images([files], reading)
    columns = {name: with_class_names(pa.chunked_array(own), stream.features.get(name)) for name, own in others.items()}
    columns[field.name] = pa.nulls(len(x))
    if paths is not None and paths.null_count < len(paths) and FILE not in map(name_key, columns):
        columns[FILE] = paths
    is_raw = reading.is_raw and depth is None
    return array_sheet(origin, stream.site, x, columns, is_raw, place=place, depth=depth, x_column=field.name)


def with_class_names(numbers: Any, feature: Any) -> Any:
    """A Hugging Face ClassLabel numbers its names, and has -1 for a label that is withheld."""
    if _kind_of(feature) != "ClassLabel" or not pa.types.is_integer(numbers.type):
        return numbers
    return pa.array(feature["names"]).take(pc.if_else(pc.less(numbers, 0), None, numbers))


def _kind_of(feature: Any) -> str | None:
    return feature.get("_type") if isinstance(feature, dict) else None


class _Cells(NamedTuple):
    values: pa.Array
    file: Array | None
    start: int
    """The number of its first row."""


def _vectors(batches: Iterable[_Cells], spool: Spool, where: Callable[[int], str]) -> Array:
    """Lists of lists give rows of more axes."""
    shape: list[int] = []
    for values, _, start in batches:
        values, axis = getattr(values, "storage", values), 0
        while _is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            shape += [int(lengths[0])] * (axis == len(shape))
            if (is_odd := (lengths != shape[axis]) | (lengths == 0)).any():
                odd = int(is_odd.argmax())
                problem = (
                    f"has {lengths[odd]} values, and the first row's {shape[axis]}" if lengths[odd] else "is empty"
                )
                raise InputError(
                    f"{where(start + odd // math.prod(shape[:axis]))}: its list {problem}. Give all rows the same "
                    "length or, if the column is not the input, list it under data.drop."
                )
            values, axis = values.flatten(), axis + 1
        numbers = values.to_numpy(zero_copy_only=False)
        if values.null_count or not np.isfinite(numbers).all():
            odd = pc.index(values.is_null(), True).as_py() if values.null_count else np.isfinite(numbers).argmin()
            row = start + odd // math.prod(shape)
            raise InputError(f"{where(row)}: it holds a gap, NaN or infinity. Fill that in, or remove the row.")
        spool.add(numbers)
    return np.reshape(spool.content().view(numbers.dtype), (-1, *shape))


def _image_files(
    batches: Iterable[_Cells], spool: Spool, where: Callable[[int], str], folder: Path
) -> tuple[ImageFiles, pa.Array]:
    """Locate each row's image, and give each row's path too. The spool is the first of the contents."""
    files: list[Array] = []
    spans, names = [], []
    for values, file, start in batches:
        parts = {"bytes": values, "path": pa.nulls(len(values))}
        if _is_file_struct(values.type):
            parts = {field.name: part for field, part in zip(values.type, values.flatten(), strict=True)}
        names.append(pa.concat_arrays([parts["path"].cast(pa.large_string())]))
        data, edges = _bytes_of(parts["bytes"])
        if (is_empty := (np.diff(edges) == 0) & as_mask(names[-1].is_null())).any():
            raise InputError(f"{where(start + int(is_empty.argmax()))}: it has no image. Add it, or remove the row.")
        if file is not None and np.may_share_memory(data, file):
            files += [file] * (not files or files[-1] is not file)
            number, edges = len(files), edges + (data.ctypes.data - file.ctypes.data)
            mapping.give_back(file)
        else:
            number, edges = 0, edges + spool.add(data)
        spans.append(np.stack([np.full(len(values), number), edges[:-1], edges[1:]], axis=1))
    paths = pa.concat_arrays(names)

    def path_of(row: int) -> Path:
        return folder / str(paths[row])

    def name_of(row: int) -> str:
        return f"{where(row)} ({paths[row]})" if paths[row].is_valid else where(row)

    return ImageFiles(len(paths), path_of, name_of, [spool.content(), *files], np.concatenate(spans)), paths


def _bytes_of(values: pa.Array) -> tuple[Array, Indices]:
    """The cells' bytes end to end, with no copy, and the edges between them."""
    values = values.cast(pa.large_binary())
    _, offsets, data = values.buffers()
    edges = np.frombuffer(offsets, np.int64)[values.offset : values.offset + len(values) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def _stored(kind: pa.DataType) -> pa.DataType:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _holds_vectors(kind: pa.DataType) -> bool:
    if not _is_list(kind := _stored(kind)):
        return False
    item = kind.value_type
    return pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item) or _holds_vectors(item)


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_file_struct(kind: pa.DataType) -> bool:
    parts = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    return parts.keys() == {"bytes", "path"} and (_is_binary(parts["bytes"]) or pa.types.is_null(parts["bytes"]))


def _is_image(cell: pa.Scalar) -> bool:
    with suppress(InputError), image_file.opened(io.BytesIO(cell.as_py() or b""), ""):
        return True
    return False
