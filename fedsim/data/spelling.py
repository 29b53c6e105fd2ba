"""When two spellings mean the same name or value."""

import math
import re
import unicodedata
from collections.abc import Iterable

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?")


def name_key(text: str) -> str:
    """A header or name without its letter case, stray spaces and Unicode variants."""
    return " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold().split())


def value_key(text: str) -> str:
    """As `name_key`, and also without a closing full stop, and with 1.0 the same as 1."""
    key = name_key(text)
    if key.isdigit() or not _NUMBER.fullmatch(key):
        return key.removesuffix(".") or key
    if "," in key and len(key.partition(",")[2]) == 3:
        return key  # 1,000 might be one or a thousand
    number = float(key.replace(",", "."))
    return str(int(number)) if number.is_integer() else repr(number)


def is_number(key: str) -> bool:
    return (key.isascii() and key.isdigit()) or ("," not in key and _NUMBER.fullmatch(key) is not None)


def in_order(keys: Iterable[str]) -> list[str]:
    """Numbers by value, then words."""
    return sorted(sorted(keys), key=lambda key: float(key) if is_number(key) else math.inf)
