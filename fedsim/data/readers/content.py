"""A file's bytes and text, however it was packed and encoded."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from fedsim.data import sheet
from fedsim.errors import InputError

logger = logging.getLogger("fedsim")

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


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
            content = _unzipped(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: it is cut off or damaged ({error}). Copy or save it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path and its permissions.") from None
    if not content or content.isspace():
        raise InputError(f"{path}: the file is empty. Save it again with its rows.")
    return content


def _unzipped(path: Path) -> bytes:
    blocks, size = [], 0
    with gzip.open(path) as file:
        while block := file.read(16 * 1024**2):
            blocks.append(block)
            if (size := size + len(block)) > sheet.MAX_BYTES:
                raise sheet.too_large(path)
    return b"".join(blocks)


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """The file's text as UTF-8. Most large files are ASCII, and need no copy."""
    content = read_bytes(path)
    is_ready = encoding is None and content.isascii() and b"\0" not in content
    return content if is_ready else _decoded(content, path, encoding).encode()


def _decoded(content: bytes, path: Path, encoding: str | None) -> str:
    chosen = next((name for mark, name in _MARKS.items() if content.startswith(mark)), encoding)
    even_zeros, odd_zeros = content[:2000:2].count(0), content[1:2000:2].count(0)
    if chosen is None and max(even_zeros, odd_zeros) > len(content[:2000]) / 4:
        chosen = "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    try:
        text = content.decode(chosen or "utf-8")
    except UnicodeError as error:
        start = getattr(error, "start", 0)
        place = f"{path}, line {content.count(10, 0, start) + 1}"
        # Text that was UTF-8 up to here is damaged; it is not in another encoding.
        if chosen or not content[:start].isascii():
            raise InputError(f"{place}: this is not whole {chosen or 'UTF-8'} text. Save it again as UTF-8.") from None
        try:
            text = content.decode("cp1252")
        except UnicodeError:
            raise InputError(f"{place}: this is neither UTF-8 nor Windows-1252 text. Set data.encoding.") from None
        logger.info("%s is not UTF-8, so it is read as Windows-1252. For another, set data.encoding.", path)
    if encoding and (half := _HALF_CHARACTER.search(text)):  # a few codecs, such as UTF-7, let one through
        line = text.count("\n", 0, half.start()) + 1
        raise InputError(f"{path}, line {line}: this is not whole {chosen} text. Save it again as UTF-8.")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}, line {line}: there is a NUL character, so this is not plain text. Save it as CSV.")
    return text
