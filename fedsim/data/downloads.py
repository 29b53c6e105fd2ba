"""From a publisher's files to the folder that fedsim reads. No archive is extracted, and nothing is unpickled."""

import csv
import gzip
import hashlib
import http.client
import io
import logging
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsim.common.errors import InputError, import_optional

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


Downloads = dict[str, bytes]
"""By file name, with the training file first."""

_ADULT_HEADER = (
    b"age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    b"capital-gain,capital-loss,hours-per-week,native-country,income\n"
)


def as_published(files: Downloads, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def adult(files: Downloads, folder: Path) -> None:
    train, test = files.values()
    (folder / "train.csv").write_bytes(_ADULT_HEADER + train)
    (folder / "test.csv").write_bytes(_ADULT_HEADER + test.partition(b"\n")[2])  # its first line is a remark


def ag_news(files: Downloads, folder: Path) -> None:
    as_published({name: b"label,title,description\n" + content for name, content in files.items()}, folder)


def sst2(files: Downloads, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(*files.values())) as archive:
        as_published({name: archive.read(f"SST-2/{name}") for name in ("train.tsv", "dev.tsv")}, folder)


def trec(files: Downloads, folder: Path) -> None:
    for split, content in zip(("train", "test"), files.values(), strict=True):
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            pairs = (line.decode("latin-1").split(" ", 1) for line in content.splitlines())
            rows = ((text, fine.partition(":")[0], fine) for fine, text in pairs)
            csv.writer(file).writerows([("text", "label", "fine_label"), *rows])


def cifar(files: Downloads, folder: Path) -> None:
    """A record is its label and then 3,072 pixels. CIFAR-100 puts a coarse label before the fine one."""
    ((name, content),) = files.items()
    labels = 2 if "100" in name else 1
    members = dict(sorted(_members(content, ".bin")))
    for split in ("train", "test"):
        packed = b"".join(data for member, data in members.items() if member.startswith("test") == (split == "test"))
        records = np.frombuffer(packed, np.uint8).reshape(-1, labels + 3072)
        np.savez(folder / f"{split}.npz", x=records[:, labels:].reshape(-1, 3, 32, 32), y=records[:, labels - 1])


def femnist(files: Downloads, folder: Path) -> None:
    """TensorFlow Federated's copy: an HDF5 group for each writer, with dark ink on a background of 1."""
    h5py = import_optional("h5py", "femnist")
    (archive,) = files.values()
    for member, content in _members(archive, ".h5"):
        x, y, writers = [], [], []
        with h5py.File(io.BytesIO(content)) as file:
            for writer, rows in file["examples"].items():
                x.append(np.rint(255 * (1 - rows["pixels"][()])).astype(np.uint8))
                y.append(rows["label"][()])
                writers += [writer] * len(y[-1])
        split = "test" if "test" in member else "train"
        np.savez_compressed(folder / f"{split}.npz", x=np.concatenate(x), y=np.concatenate(y), writer=writers)


def _members(content: bytes, suffix: str) -> Iterable[tuple[str, bytes]]:
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for member in archive:
            if member.name.endswith(suffix) and (file := archive.extractfile(member)):
                yield Path(member.name).name, file.read()
