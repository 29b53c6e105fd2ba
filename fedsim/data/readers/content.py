"""A file's bytes and text, however it was packed and encoded. A small packed one must not use up the memory."""

import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedsim.common.decoding import decode
from fedsim.common.errors import InputError
from fedsim.data import sheet

_GZIP = b"\x1f\x8b"
_UNPACK = "If the file is valid, unpack it and name that file."
_FIX = "Save it as UTF-8, or set data.encoding."


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: it is cut off or damaged ({error}). Copy or save it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path and its permissions.") from None


def read_start(path: Path, size: int) -> bytes:
    with _naming_errors(path), path.open("rb") as packed:
        return (gzip.GzipFile(fileobj=packed) if packed.peek().startswith(_GZIP) else packed).read(size)


def read_bytes(path: Path) -> bytes:
    with _naming_errors(path):
        if path.stat().st_size > sheet.MAX_BYTES:
            raise sheet.too_large(path)
        content = path.read_bytes()
        if content.startswith(_GZIP):
            content = _unzipped(content, path)
    if not content or content.isspace():
        raise InputError(f"{path}: the file is empty. Save it again with its rows.")
    return content


def _unzipped(content: bytes, path: Path) -> bytes:
    packed, unpacked = io.BytesIO(content), io.BytesIO()
    with gzip.open(packed) as file:
        while block := file.read(4 * 1024**2):
            unpacked.write(block)
            check_expansion(path, unpacked.tell(), _UNPACK, packed.tell())
    return unpacked.getvalue()


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """Read a text file, which may be gzipped, and convert it to UTF-8.

    Args:
        path: The file.
        encoding: Its encoding, or None to detect UTF-8, UTF-16 or Windows-1252.

    Raises:
        InputError: If the file is empty, damaged or too large.
    """
    return _as_utf8(read_bytes(path), path, encoding)


def _as_utf8(content: bytes, path: Path, encoding: str | None, lines_above: int = 0) -> bytes:
    """Convert text to UTF-8. Most large files are ASCII, and so need no copy."""
    if encoding is None and content.isascii() and b"\0" not in content:
        return content
    return decode(content, path, encoding, _FIX, lines_above).encode()


def utf8_blocks(
    path: Path, encoding: str | None, records: Callable[[Iterator[str]], Iterator[object]] = iter
) -> Generator[tuple[bytes, int], None, None]:
    """The text in blocks of whole records, each with the number of lines above it.

    `records` yields once for each record, when it has taken that record's lines and no more.
    """
    with _naming_errors(path), path.open("rb") as packed:
        file = gzip.GzipFile(fileobj=packed) if packed.peek().startswith(_GZIP) else packed
        if b"\0" in file.peek(1024):  # UTF-16, in which a line's end is no single byte
            yield read_utf8(path, encoding), 0
            return
        # Latin-1 leaves each byte as it is.
        text, lines, size, above = io.TextIOWrapper(file, "latin-1", newline=""), list[str](), 0, 0

        def taking() -> Iterator[str]:
            nonlocal size
            for line in iter(partial(text.readline, FLOOR), ""):
                lines.append(line)
                size += len(line)
                yield line

        for _ in records(taking()):
            if size >= sheet.BLOCK_BYTES or len(lines) >= sheet.BLOCK_ROWS:
                check_expansion(path, file.tell(), _UNPACK, packed.tell())
                yield _as_utf8("".join(lines).encode("latin-1"), path, encoding, above), above
                above, size = above + len(lines), 0
                lines.clear()
        if lines:
            yield _as_utf8("".join(lines).encode("latin-1"), path, encoding, above), above


FLOOR = 256 * 1024**2
"""Any file may expand to this many bytes."""
RATIO = 200
"""Beyond the floor, a file may expand to this many times its size."""


def limit_for(packed: int) -> int:
    """The bytes to which `packed` bytes may expand."""
    return min(max(FLOOR, RATIO * packed), sheet.MAX_BYTES)


def check_expansion(path: Path, unpacked: int, fix: str, packed: int | None = None) -> None:
    """Refuse a file whose content takes `unpacked` bytes, if that passes the limit. `fix` ends the message.

    A reader that cannot know the size beforehand calls this as it goes, with the bytes read so far as `packed`.
    """
    check_ratio(path, min(unpacked, sheet.MAX_BYTES), fix, packed)
    if unpacked > sheet.MAX_BYTES:
        raise InputError(f"{path}: it expands to over {sheet.MAX_BYTES >> 30} GiB, the limit. {fix}")


def check_ratio(path: Path, unpacked: int, fix: str, packed: int | None = None) -> None:
    """Check only the ratio of expansion, which is the one limit on content that is not held in memory."""
    if unpacked > max(FLOOR, RATIO * (path.stat().st_size if packed is None else packed)):
        bound = f"{FLOOR >> 20} MiB and to over {RATIO} times its size"
        raise InputError(f"{path}: it expands to over {bound}, the limit. {fix}")
