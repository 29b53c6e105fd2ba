"""Downloading a publisher's file, with its checksum checked."""

import gzip
import hashlib
import http.client
import io
import logging
import urllib.request
import zlib
from dataclasses import dataclass

from fedsim.common.errors import InputError

logger = logging.getLogger("fedsim")
_LARGEST = 512 * 1024**2


@dataclass(frozen=True)
class Published:
    address: str
    checksum: str
    """`algorithm:digest`."""
    is_of_content: bool = False
    """Whether the checksum is that of a gzipped file's content."""

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    def download(self) -> bytes:
        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        logger.info("Downloading %s", self.address)
        console, received = Console(stderr=True), io.BytesIO()
        columns = (*Progress.get_default_columns(), DownloadColumn())
        try:
            with (
                urllib.request.urlopen(self.address, timeout=30) as response,
                Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar,
            ):
                task = bar.add_task(self.name, total=response.length)
                while received.tell() <= _LARGEST and (block := response.read(256 * 1024)):
                    bar.advance(task, received.write(block))
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"{self.address}: cannot be downloaded ({error}).") from None
        if not self._is_intact(received.getvalue()):
            raise InputError(f"{self.address}: the checksum is wrong, so the download is damaged or another file.")
        return received.getvalue()

    def _is_intact(self, content: bytes) -> bool:
        algorithm, _, digest = self.checksum.partition(":")
        try:
            checked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_LARGEST) if self.is_of_content else content
        except (OSError, EOFError, zlib.error):
            return False
        return hashlib.new(algorithm, checked, usedforsecurity=False).hexdigest() == digest
