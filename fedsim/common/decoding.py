"""Turning a file's bytes into text."""

import logging
import re

import charset_normalizer

from fedsim.common.errors import InputError

logger = logging.getLogger("fedsim")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_GARBLED = re.compile("[ÂÃ][\xa1-\xbf]|â€")
"""What UTF-8's commonest characters become in Windows-1252. With them, Zürich would be two categories."""


def decode(
    content: bytes, origin: object, encoding: str | None = None, fix: str = "Save it as UTF-8.", lines_above: int = 0
) -> str:
    """The text in the encoding that its byte order mark names, or else in `encoding`, UTF-8 or Windows-1252."""
    # With no sample to judge, the library goes by validity alone. By its looks, it takes some UTF-8 for another text.
    found = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    try:
        text = str(found) if found and (found.bom or not encoding) else content.decode(encoding or "utf-8")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + lines_above + 1
        expected = encoding or "UTF-8 or Windows-1252"
        raise InputError(f"{origin}, line {line}: this is not whole {expected} text. {fix}") from None
    if encoding and (half := _HALF_CHARACTER.search(text)):  # a few codecs, such as UTF-7, let one through
        line = text.count("\n", 0, half.start()) + lines_above + 1
        raise InputError(f"{origin}, line {line}: this is not whole {encoding} text. {fix}")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + lines_above + 1
        raise InputError(
            f"{origin}, line {line}: there is a NUL character, so this is not plain text, or it is UTF-16 that is cut "
            f"off or has no byte order mark. {fix}"
        )
    if found and found.encoding == "cp1252" and not encoding:
        if garbled := _GARBLED.search(text):
            line = text.count("\n", 0, garbled.start()) + lines_above + 1
            raise InputError(f"{origin}, line {line}: this is UTF-8, but the file is not whole UTF-8 text. {fix}")
        logger.info("%s is not UTF-8, so it is read as Windows-1252. Is it something else? %s", origin, fix)
    return text
