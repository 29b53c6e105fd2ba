"""A file's bytes and text, however it was packed and encoded."""

import gzip
import io
import zlib
from pathlib import Path

from fedsim.data import sheet
from fedsim.data.readers.expansion import check_expansion
from fedsim.decoding import decode
from fedsim.errors import InputError


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > sheet.MAX_BYTES:
            raise sheet.too_large(path)
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = _unzipped(content, path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: it is cut off or damaged ({error}). Copy or save it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path and its permissions.") from None
    if not content or content.isspace():
        raise InputError(f"{path}: the file is empty. Save it again with its rows.")
    return content


def _unzipped(content: bytes, path: Path) -> bytes:
    packed, unpacked = io.BytesIO(content), io.BytesIO()
    with gzip.open(packed) as file:
        while block := file.read(4 * 1024**2):
            unpacked.write(block)
            check_expansion(path, unpacked.tell(), "If it is sound, unpack it and name that file.", packed.tell())
    return unpacked.getvalue()


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """The file's text as UTF-8. Most large files are ASCII, which is that already, and so need no copy."""
    content = read_bytes(path)
    if encoding is None and content.isascii() and b"\0" not in content:
        return content
    return decode(content, path, encoding, "Save it as UTF-8, or set data.encoding.").encode()
