"""Where some image files are: each at a path, or as a run of bytes in a larger file."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data import mapping
from fedsim.data.indices import Indices
from fedsim.data.mapping import Array
from fedsim.data.readers import image_file
from fedsim.data.spool import spooling


@dataclass
class ImageFiles:
    count: int
    path_of: Callable[[int], Any]
    name_of: Callable[[int], str]
    """What a message calls a row."""
    contents: list[Array] = field(default_factory=list)
    spans: Indices | None = None
    """For each row, which of the `contents` holds it, from where and to where. A row with no bytes is at its path."""

    def file_of(self, row: int) -> Any:
        """What Pillow can open."""
        number, start, end = (0, 0, 0) if self.spans is None else self.spans[row].tolist()
        if start == end:
            return self.path_of(row)
        content = self.contents[number][start:end]
        file = io.BytesIO(content.data)
        mapping.give_back(content)
        return file

    def pack(self) -> None:
        """Copy the files that are at a path into `contents`."""
        spans = np.zeros((self.count, 3), np.int64) if self.spans is None else self.spans.copy()
        if not len(loose := np.flatnonzero(spans[:, 1] == spans[:, 2])):
            return
        with spooling(self.name_of(0)) as spool:
            for row in loose.tolist():
                with image_file.naming_errors(self.name_of(row)):
                    content = np.frombuffer(Path(self.path_of(row)).read_bytes(), np.uint8)
                spans[row] = len(self.contents), spool.add(content), spool.size
            self.contents, self.spans = [*self.contents, spool.content()], spans
