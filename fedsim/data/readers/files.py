"""Files that the client opens itself, as a row for each."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa

from fedsim.data.sheet import Sheet, make_sheet

PATH = "path"
"""The column with each file's absolute path, where `AsWritten.files` makes a row of each file."""
_ROWS_EXAMINED = 1000


def has_suffix(path: Path, suffixes: Sequence[str]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(tuple(suffixes))


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """List the files with these suffixes in a folder and its subfolders, in sorted order. Hidden files are skipped."""
    found = (path for path in folder.rglob("*") if has_suffix(path, suffixes) and path.is_file()) if suffixes else ()
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def named_in(sheets: Sequence[Sheet], files: Sequence[Path]) -> list[Path]:
    """Select the files with a suffix of which the tables' first rows name a file."""
    columns = [cells for sheet in sheets for cells in sheet.cells.values() if cells.type == pa.large_string()]
    texts = (text for cells in columns for text in cells[:_ROWS_EXAMINED].drop_null().to_pylist()) if files else ()
    names = {name for text in texts for name in re.split(r'[\\/"]', text)}
    suffixes = {path.suffix for path in files if path.name in names}
    return [path for path in files if path.suffix in suffixes]


def list_files(folder: Path, files: Iterable[Path]) -> Sheet:
    """`file` is the name below `folder`, and the column `folder` the first folder in that name."""
    names = [path.relative_to(folder) for path in files]
    columns = {
        PATH: [str(folder / name) for name in names],
        "file": [name.as_posix() for name in names],
        "folder": [name.parts[0] if len(name.parts) > 1 else "" for name in names],
    }
    arrays = ((header, pa.array(values)) for header, values in columns.items())
    return make_sheet(str(folder), folder.name, arrays, len(names), place=lambda row: names[row].as_posix())
