"""What a reader returns: the rows of one file or object, not yet interpreted."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.common.errors import InputError, describe
from fedsim.data.lazy import LazyArray, is_mapped
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.spelling import name_key

MAX_BYTES = 16 * 1024**3
"""The limit on one unpacked file, and on all the preprocessed rows. Arrays that are mapped from disk have none."""
MAX_COLUMNS = 20_000
BLOCK_ROWS, BLOCK_BYTES = 2**16, 8 * 1024**2
"""A block of a file ends when it reaches either size."""
ARRAY_LABEL = "y"
"""The name of the label column beside arrays and images."""


@dataclass(frozen=True)
class Reading:
    """The options for reading a source. `Reading()` has the defaults.

    A key is a column's name as `name_key` gives it. A method mostly needs only the attributes below.

    Attributes:
        wanted: Keys of columns that the header should hold. They tell the header from a title above it.
        verbatim: Keys of columns that hold names or text, even where they look like numbers.
        columns: The names of the columns, for a file with no header.
        sheet: The sheet of a workbook.
        encoding: The encoding of a text file.
        decimal: The decimal mark.
        image_shape: The shape to resize images to: (height, width), or (channels, height, width).
        stretches: Whether an image of other proportions is stretched to that shape, and not padded.
        as_written: Whether every column is verbatim, and lists and objects keep their exact form as JSON text.
    """

    wanted: tuple[str, ...] = ()
    verbatim: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    optional: str | None = None
    """The one of `columns` that a file may lack."""
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    image_shape: tuple[int, ...] = ()
    stretches: bool = False
    as_format_1: bool = False
    """Whether images and cells are read as they were for a stored run of that format."""
    needs_classes: bool = False
    """Whether the folders of images are to give their labels."""
    classes: tuple[str, ...] = ()
    """Labels that the scenario names, by which folders of classes are told from folders of sites."""
    by_site: bool = False
    """Whether the files and folders are to give the sites."""
    as_written: bool = False
    files: tuple[str, ...] = ()
    """Suffixes of files that are listed, not read."""
    is_for_predicting: bool = False
    """Whether every column that is not wanted is verbatim, and a line with no values is a row where it can be one."""
    is_raw: bool = False
    """Whether arrays keep their own types and shapes."""
    keeps_datasets: bool = False
    """Whether a torch Dataset stays unread."""
    has_collate: bool = False
    """Like `has_own_task`, it makes a list of dicts a Dataset and no table."""
    has_own_task: bool = False
    kept: tuple[str, ...] | None = None
    """Keys of the only columns that may be inputs."""
    dropped: tuple[str, ...] = ()
    takes_vectors: bool = True
    """Whether a column of lists may be the input."""

    def may_be_input(self, header: str) -> bool:
        """Say whether a column of images or vectors may be the model's input."""
        key = name_key(header)
        return key not in (*self.wanted, self.optional, *self.dropped) and (self.kept is None or key in self.kept)


class GivenDataset(NamedTuple):
    examples: Any
    collate: Callable[[list[Any]], Any] | None = None
    """The collate function of its DataLoader. `batch_size` is the DataLoader's too."""
    batch_size: int | None = None


@dataclass(frozen=True)
class Sheet:
    origin: str
    """The name of the file or object, for messages."""
    site: str
    rows: int
    cells: dict[str, pa.Array]
    """The columns by `name_key`. Each holds trimmed text, integers or floats, unless its type cannot be used."""
    headers: dict[str, str]
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    x: NDArray[Any] | LazyArray | None = None
    """Images or vectors. With them the columns are labels and sites, and no features."""
    x_column: str | None = None
    """The header of the column that `x` is from. It stays among the `cells`, empty, so that a site can remove it."""
    may_be_cut: bool = False
    """Whether the file ends without a line end."""
    untrimmed: dict[str, pa.Array] = field(default_factory=dict)
    """The text columns that had spaces around a cell, with them."""
    folder: Path | None = None
    """The folder that holds the file."""
    shares_site: bool = False
    """Whether its site is a folder, in which other files may lie."""
    depth: int | None = None
    """The bit depth of the image files that `x` is from, as in `pixels.DEPTHS`."""
    rows_of_x: NDArray[np.int64] | None = None
    """The rows of `x` that remain, if some have been left out. `x` itself may be too large to copy."""
    given_rows: int = 0
    """How many the reader found, with the blank ones and any others that have been left out since."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    """By key, the arrays beside `x` that may be targets as they are. `rows_of_x` holds for them too."""
    is_raw: bool = False
    """Whether `x` is to reach the model as it is."""
    is_reshaped: bool = False
    """Whether `x` has other axes than it was given with."""
    dataset: GivenDataset | None = None
    """The torch Dataset that the sheet stands for, while that is unread."""
    some_targets: list[NDArray[Any]] = field(default_factory=list)
    """A sample of a Dataset's targets, where they are too large to hold."""
    mapping: SiteMapping | None = None
    """The site's mapping. It is empty, and not None, wherever the user could write one."""
    file_headers: dict[str, str] = field(default_factory=dict)
    """By key, what the file calls the columns that the mapping names."""
    file_cells: dict[str, pa.Array] = field(default_factory=dict)
    """The columns that the mapping has changed, as they were. They still show the file's decimal mark."""
    converted: frozenset[str] = frozenset()
    """The keys of the columns that the mapping has converted to the study's units."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "given_rows", self.given_rows or self.rows)

    def header_in_file(self, key: str) -> str:
        return self.file_headers.get(key, self.headers[key])

    def take(self, keep: NDArray[np.bool_]) -> "Sheet":
        if keep.all():
            return self
        kept, place = np.flatnonzero(keep), self.place
        return replace(
            self,
            rows=len(kept),
            cells={key: cells.take(kept) for key, cells in self.cells.items()},
            untrimmed={key: cells.take(kept) for key, cells in self.untrimmed.items()},
            file_cells={key: cells.take(kept) for key, cells in self.file_cells.items()},
            place=lambda row: place(int(kept[row])),
            rows_of_x=kept if self.rows_of_x is None else self.rows_of_x[kept],
            may_be_cut=self.may_be_cut and bool(keep[-1]),
        )


@dataclass(frozen=True)
class Source:
    sheets: list[Sheet]
    test: list[Sheet] = field(default_factory=list)
    """The publisher's own test split."""
    validation: list[Sheet] = field(default_factory=list)
    """The publisher's validation split, if it also has a test split."""
    untested: frozenset[str] = frozenset()
    """The sites that have no test split, where others have."""

    def changed(self, **facts: Any) -> "Source":
        """Copy the source, with these fields of every sheet replaced."""
        splits = self.sheets, self.test, self.validation
        sheets, test, validation = ([replace(sheet, **facts) for sheet in split] for split in splits)
        return Source(sheets, test, validation)

    @property
    def is_mapped(self) -> bool:
        sheets = *self.sheets, *self.test, *self.validation
        return any(sheet.x is not None and is_mapped(sheet.x) for sheet in sheets)


def make_sheet(
    origin: str, site: str, columns: Iterable[tuple[str, Any]], rows: int, is_block: bool = False, **more: Any
) -> Sheet:
    """A sheet from named Arrow columns, without its blank rows and its blank unnamed columns.

    A block is a part of a file, and so may have no row left.
    """
    cells: dict[str, pa.Array] = {}
    headers: dict[str, str] = {}
    untrimmed: dict[str, pa.Array] = {}
    is_filled = np.zeros(rows, bool) if more.get("x") is None else np.ones(rows, bool)
    for number, (header, given) in enumerate(columns, start=1):
        if number > MAX_COLUMNS:
            raise too_wide(origin)
        try:
            values = _simplified(given)
        except pa.ArrowException as error:
            raise InputError(
                f"{origin}: column {header!r}, of type {given.type}, cannot be read ({describe(error)}). "
                "Save it as text or numbers."
            ) from None
        if not header.strip() and values.null_count == rows:
            continue
        header = header.strip() or f"column {number}"
        if (key := name_key(header)) in cells:
            raise InputError(f"{origin}: two columns are called {header!r}. Rename one of them.")
        cells[key], headers[key] = values, header
        if given.type in (pa.string(), pa.large_string()) and _text_bytes(given) != _text_bytes(values):
            untrimmed[key] = given.combine_chunks() if isinstance(given, pa.ChunkedArray) else given
        if not is_filled.all():
            is_filled |= values.is_valid().to_numpy(zero_copy_only=False)
    if not (is_filled.any() or is_block):
        raise InputError(f"{origin}: it holds no rows of data. Save it again with its rows.")
    return Sheet(origin, site, rows, cells, headers, untrimmed=untrimmed, **more).take(is_filled)


def _text_bytes(values: Any) -> int:
    return int(pc.sum(pc.binary_length(values)).as_py() or 0)


def _simplified(values: Any) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if getattr(values.type, "extension_name", None) == "arrow.uuid":  # its bytes are no text
        values = pa.array([value and str(value) for value in values.to_pylist()], pa.large_string())
    kind = values.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        values = values.cast(pa.float64())
    elif pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp("s"), safe=False).cast(pa.large_string())
    elif not (pa.types.is_integer(kind) or pa.types.is_nested(kind) or "binary" in str(kind)):
        text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        is_blank = pc.equal(pc.binary_length(text), 0)
        values = pc.if_else(is_blank, None, text) if pc.any(is_blank).as_py() else text
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def too_wide(origin: object) -> InputError:
    return InputError(f"{origin}: it has over {MAX_COLUMNS:,} columns, the limit. Save it as an .npz file.")


def too_large(origin: object) -> InputError:
    return InputError(f"{origin}: it unpacks to over {MAX_BYTES >> 30} GiB, the limit. Use fewer rows.")
