"""The files of Stata, SPSS and SAS."""

import codecs
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedsim.common.errors import InputError
from fedsim.data.readers import readstat_child
from fedsim.data.readers.content import check_expansion, limit_for, read_bytes, stem_of
from fedsim.data.sheet import Reading, Sheet, make_sheet

_TRANSPORT_RECORD = 80


def _read(program: str, function: str, path: Path, reading: Reading) -> Sheet:
    """Every kind of missing value that the file declares is a gap, and dates are dates."""
    content, limit = read_bytes(path), limit_for(path.stat().st_size)
    answer = _ask_child(function, content, limit, reading.encoding)
    if answer is None:
        check_expansion(path, limit + 1, "If the file is valid, export it as CSV.")
    if function == "read_xport" and len(content) % _TRANSPORT_RECORD:  # the library would give the rows before the cut
        answer = "it ends inside a record"
    if isinstance(answer, str):
        raise InputError(
            f"{path}: not a whole, readable {program} file ({answer}). Copy or save it again or, if the problem is in "
            "its text, set data.encoding."
        )
    table, metadata = answer
    kinds, labels = metadata.readstat_variable_types, metadata.variable_value_labels
    columns = (
        (name if isinstance(name, str) else "", _column(table[name], kinds.get(name), labels.get(name, {})))
        for name in table
    )
    return make_sheet(str(path), stem_of(path), columns, len(table))


def _ask_child(function: str, content: bytes, limit: int, encoding: str | None) -> Any:
    command = [sys.executable, "-P", readstat_child.__file__, function, str(limit)]
    if encoding and function != "read_por":  # a portable file has its own table of characters
        command.append(codecs.lookup(encoding).name)
    # Each thread's buffers would count against the child's memory.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run(command, input=content, capture_output=True, env=environment)
    return "the library that reads it crashed" if child.returncode else pickle.loads(child.stdout)


def _column(values: Any, kind: str | None, labels: dict[Any, str]) -> pa.Array:
    """A column gives its labels only if every value has one. A scale with names for its ends stays a number."""
    if labels and (named := values.map(labels)).count() == (values.notna() & values.ne("")).sum():
        values = named
    cells = pa.array(values, from_pandas=True)
    if kind == "float" and pa.types.is_floating(cells.type):
        # Stata's default type has 24 bits. Its shortest decimal is the number that was typed, and that a CSV holds.
        return pc.cast(cells, pa.float32()).cast(pa.string()).cast(pa.float64())
    return cells


READERS: dict[str, Callable[[Path, Reading], Sheet]] = {
    ".dta": partial(_read, "Stata", "read_dta"),
    ".sav": partial(_read, "SPSS", "read_sav"),
    ".zsav": partial(_read, "SPSS", "read_sav"),
    ".por": partial(_read, "SPSS", "read_por"),
    ".sas7bdat": partial(_read, "SAS", "read_sas7bdat"),
    ".xpt": partial(_read, "SAS", "read_xport"),
}
