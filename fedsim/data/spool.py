"""Values from a file that can only be read from its start, kept where any row of them can be read."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from fedsim.common.errors import InputError
from fedsim.data import mapping
from fedsim.data.mapping import Array

_IN_MEMORY = 2**20
"""A mapping keeps a file open, and a folder may have thousands of small files."""


class Spool:
    """Its file has no name, so even a run that is killed leaves no copy behind."""

    def __init__(self, file: IO[bytes], origin: object) -> None:
        self._file, self._origin = file, origin
        self.size = 0

    def add(self, values: Array) -> int:
        """Append values, and give the offset in bytes at which they start."""
        start, self.size = self.size, self.size + values.nbytes
        with self._naming_errors():
            self._file.write(np.ascontiguousarray(values).data)
        return start

    def content(self) -> Array:
        """All the bytes. They outlast the spool."""
        with self._naming_errors():
            self._file.seek(0)
            return mapping.map_file(self._file) if self.size > _IN_MEMORY else np.frombuffer(self._file.read(), "u1")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self._origin}: its inputs cannot be unpacked into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room or, for very many files, raise `ulimit -n`."
            ) from None


@contextmanager
def spooling(origin: object) -> Iterator[Spool]:
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
        yield Spool(file, origin)
