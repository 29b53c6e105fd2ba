"""Rows as the user wrote them, for a client that interprets them itself."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.common.files import absolute
from fedsim.data.indices import Indices
from fedsim.data.readers.files import PATH
from fedsim.data.readers.records import column_of
from fedsim.data.sheet import Reading, Sheet
from fedsim.data.spelling import name_key
from fedsim.data.table import Table
from fedsim.scenario.data import DataSettings

_PURPOSE = "the method reads"


@dataclass(frozen=True)
class AsWritten:
    """A client's request for its rows as the user wrote them, before any preprocessing.

    Set it as the client's `as_written`. Each `Rows` of that client then has `cells`, a `Written`.

    Args:
        columns: The columns that every file must have. The client can read any others too.
        files: Suffixes, such as `.wav`, of files that the client opens itself. Each such file becomes a row with the
            columns `path`, `file` and `folder`.
        paths: The columns that name files. The content of those files counts as data when a run resumes.
        prepared: Whether fedsim also makes the usual `x` and `y`. If not, both are zeros and a table needs no label.

    Examples:
        >>> import fedsim
        >>> class Listener(fedsim.Client):
        ...     as_written = fedsim.AsWritten(files=(".wav",))
    """

    columns: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    prepared: bool = False


@dataclass(frozen=True)
class Written:
    """Some rows of a table as the user wrote them, which a client gets as `rows.cells`.

    Column names ignore letter case, and `name in cells` says whether every file has a column. A cell that cannot be
    read raises an `InputError` with its file and line.

    Attributes:
        table: The whole table that the rows are from.
        rows: Each row's number in the source, which is the order in which they were written.
    """

    table: Table
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: str) -> bool:
        return all(name_key(column) in sheet.cells for sheet in self.table.sheets)

    @property
    def origin(self) -> str:
        """The name of the source, for messages."""
        return self.table.origin

    @property
    def columns(self) -> list[str]:
        """The headers of the columns that every file has."""
        return [header for header in self.table.sheets[0].headers.values() if header in self]

    def take(self, indices: Indices | Sequence[int]) -> "Written":
        """Give the rows at these indices."""
        return replace(self, rows=self.rows[np.asarray(indices, np.int64).reshape(-1)])

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Read a column as numbers, with no scaling or rounding. An empty cell is NaN."""
        return self.table.numbers(self.table.key(column, _PURPOSE))[self.rows]

    def texts(self, column: str, optional: bool = False) -> list[str]:
        """Read a column as text, with its leading and trailing spaces.

        Args:
            column: The column's name.
            optional: Whether a file may lack the column. Its rows then give empty text.

        Returns:
            A text for each row. An empty cell gives empty text, and a list or an object gives its JSON.
        """
        return [_as_text(cell) for cell in self._cells(column, optional)]

    def values(self, column: str) -> list[Any]:
        """Read a column as Python values. JSON lists and objects are parsed, and an empty cell is None."""
        return [_unpacked(cell) for cell in self._cells(column)]

    def vectors(self, column: str) -> NDArray[np.float64]:
        """Read a column as a matrix with a row for each cell. Each cell must list the same number of finite numbers."""
        packed = self._packed(column)
        cells = self.values(column) if packed is None else packed.take(self.rows).to_numpy(zero_copy_only=False)
        vectors: list[NDArray[np.float64]] = []
        for index, cell in enumerate(cells):
            is_numbers = isinstance(cell, list) and all(type(n) in (int, float) and abs(n) < 1e150 for n in cell)
            cell = np.asarray(cell if is_numbers or isinstance(cell, np.ndarray) else [], np.float64)
            if not len(cell) or not np.isfinite(cell).all():
                raise self.fault(index, column, "is not a list of finite numbers. Write it as [0.1, -2, 3].")
            if vectors and len(cell) != len(vectors[0]):
                problem = f"has {len(cell)} numbers, and another row {len(vectors[0])}. Give all rows the same length."
                raise self.fault(index, column, problem)
            vectors.append(cell)
        return np.stack(vectors) if vectors else np.empty((0, 0))

    def paths(self, column: str = PATH) -> list[Path]:
        """Read a column as absolute paths. A relative name starts from the folder of its table."""
        folders = (self.table.locate(row)[0].folder or Path.cwd() for row in self.rows.tolist())
        return [absolute(text.strip(), folder) for text, folder in zip(self.texts(column), folders, strict=True)]

    def contents(self, column: str) -> list[Path | bytes | None]:
        """Read a column in which each cell names a file or holds one.

        A cell may hold a file as binary, as a `data:` URI in base64, or as the `{bytes, path}` of a Hugging Face data
        set.

        Returns:
            For each row, an absolute path, the file's bytes, or None for an empty cell.
        """
        found: list[Path | bytes | None] = []
        for index, (row, cell) in enumerate(zip(self.rows.tolist(), self._cells(column, True), strict=True)):
            if isinstance(cell := _unpacked(cell), dict) and cell.keys() == {"bytes", "path"}:
                cell = cell["bytes"] or cell["path"]
            if isinstance(cell, list | dict):
                raise self.fault(index, column, "is not one file. Write a single path.")
            if isinstance(cell, str) and cell.lstrip().startswith("data:"):
                try:
                    cell = b64decode("".join(cell.split()).split(";base64,", 1)[1], validate=True)
                except (ValueError, IndexError):
                    raise self.fault(index, column, "is not a valid base64 data: URI. Write it again.") from None
            if not isinstance(cell, bytes | None):
                cell = absolute(str(cell).strip(), self.table.locate(row)[0].folder or Path.cwd())
            found.append(cell)
        return found

    def where(self, place: int) -> str:
        """Give the file and line of the row at the index `place`, for a message."""
        return self.table.where(int(self.rows[place]))

    def fault(self, place: int, column: str, problem: str) -> InputError:
        """Make an error about one cell, for the caller to raise.

        Args:
            place: The row's index among these rows.
            column: The column's name.
            problem: What follows the cell's value in the message, such as "is negative. Correct it."

        Returns:
            An error that names the file, line, column and value.
        """
        return self.table.fault_at(name_key(column), int(self.rows[place]), problem)

    def fingerprint(self, as_written: AsWritten, former: Callable[[str], str] = str) -> str:
        """Compute a digest of the cells, and of the content of the files that they name.

        The digest of the columns that only some files have follows after a `+`. A stored run, of format 1 or 2,
        may hold only the part before it.

        Args:
            as_written: Says which columns name files.
            former: Gives the path that a listed file had before its folder moved.
        """
        packed = {column: cells for column in self.columns if (cells := self._packed(column)) is not None}
        stored = self.stored(column for column in self.columns if column not in packed)
        if as_written.files and PATH in stored:
            stored[PATH] = [former(path) if isinstance(path, str) else path for path in stored[PATH]]
        digest = sha256(json.dumps(stored, default=str).encode())
        for column, cells in packed.items():  # as text, a column of embeddings would take minutes
            digest.update(column.encode())
            for values in (pc.list_value_length(own := cells.take(self.rows)), own.flatten()):
                digest.update(values.to_numpy(zero_copy_only=False).tobytes())
        for column in dict.fromkeys([*as_written.paths, *[PATH] * bool(as_written.files)]):
            for index, path in enumerate(self.contents(column)):
                if not isinstance(path, Path):
                    continue
                try:
                    with path.open("rb") as file:
                        digest.update(file_digest(file, "sha256").digest())
                except OSError as error:
                    raise self.fault(index, column, f"cannot be read: {error.strerror}. Check the path.") from None
        optional = self.stored(sorted(column for column in self.any_columns if column not in self))
        return f"{digest.hexdigest()}+{sha256(json.dumps(optional).encode()).hexdigest()}"

    @property
    def any_columns(self) -> list[str]:
        """The headers of the columns that at least one file has."""
        headers = {key: header for sheet in reversed(self.table.sheets) for key, header in sheet.headers.items()}
        return [*self.columns, *(header for header in headers.values() if header not in self)]

    def stored(self, names: Iterable[str]) -> dict[str, list[Any]]:
        """Give the cells of these columns as numbers, text and None. A file that lacks a column gives None."""
        columns = {column: self._cells(column, optional=True) for column in names}
        return {
            column: [cell if isinstance(cell, int | float | None) else _as_text(cell) for cell in cells]
            for column, cells in columns.items()
        }

    @classmethod
    def restored(cls, origin: str, stored: dict[str, list[Any]], folder: Path, settings: DataSettings) -> "Written":
        """Rebuild rows from the result of `stored`. Relative paths in them start from `folder`."""
        headers, rows = {name_key(column): column for column in stored}, max(map(len, stored.values()), default=0)
        cells = {key: column_of(stored[column], Reading(as_written=True)) for key, column in headers.items()}
        texts = {key: each.cast(pa.large_string()) for key, each in cells.items() if pa.types.is_string(each.type)}
        sheet = Sheet(origin, origin, rows, cells | texts, headers, folder=folder)
        return cls(Table([sheet], settings), np.arange(rows))

    def _packed(self, column: str) -> Any:
        """The whole column, if every file stores it alike as lists of floats."""
        first, *others = (sheet.cells[self.table.key(column, _PURPOSE)] for sheet in self.table.sheets)
        is_list = isinstance(first.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        if not is_list or not pa.types.is_floating(first.type.value_type) or any(o.type != first.type for o in others):
            return None
        return pa.concat_arrays([first, *others]) if others else first

    def _cells(self, column: str, optional: bool = False) -> list[Any]:
        key = name_key(column) if optional else self.table.key(column, _PURPOSE)
        numbers = self.table.sheet_of_row[self.rows]
        found: list[Any] = [None] * len(self)
        for number in np.unique(numbers).tolist():
            sheet, indices = self.table.sheets[number], np.flatnonzero(numbers == number)
            if key not in sheet.cells:
                continue
            own = self.rows[indices] - np.searchsorted(self.table.sheet_of_row, number)
            cells = sheet.untrimmed.get(key, sheet.cells[key]).take(own).to_pylist()
            for index, cell in zip(indices.tolist(), cells, strict=True):
                found[index] = cell
        return found


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=_as_text, ensure_ascii=False)
    if isinstance(cell, bytes):
        return f"data:;base64,{b64encode(cell).decode()}"
    return "" if cell is None else str(cell)


def _unpacked(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell) if cell.lstrip().startswith(("[", "{")) else cell if cell.strip() else None
    except (ValueError, RecursionError):
        return cell
